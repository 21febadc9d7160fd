import React from 'react';
import { hasParts } from '../actions/census';
import { cellLabel, describeUse, GPU_WORTH_SHOWING, RAM_WORTH_SHOWING } from '../cellUse';
import { CommandIDs } from '../commandIds';
import { formatBytes, formatChange, formatDuration, joinParts, kernelName } from '../format';
import { CellUse, Finding, Holdings, Kernel, Snapshot } from '../records';
import { trans } from '../translation';
import { CensusBar } from './CensusBar';
import { FindingView, kindName } from './FindingView';
import { inUseOf, limitOf, placeOf, stateOf } from './kernelFacts';
import { CommandButton, Fold, Line, Notice, WorkStatus } from './parts';
import { SettingsForm } from './SettingsForm';
import { Timeline } from './Timeline';
import { useNbgpu } from './widget';

const MOST_CELLS = 3;
const MOST_VARIABLES = 8;

interface Props {
  kernel: Kernel;
  snapshot: Snapshot;
}

export function CurrentNotebook({ kernel, snapshot }: Props) {
  const { model } = useNbgpu();
  const [history, work, args] = [model.history(kernel.id), model.work(kernel.id), { kernelId: kernel.id }];
  const life = model.life(kernel.id);
  const hasGpu = snapshot.devices.length > 0 && !kernel.remote;
  const ram = !hasGpu || kernel.gpu_bytes === null;
  const caveat = hasGpu && caveatOf(kernel);
  return (
    <section className="nbgpu-current" aria-label={trans.__('Current notebook')} data-kernel={kernel.id}>
      <Line
        name={<strong>{kernelName(kernel)}</strong>}
        title={kernel.notebook ?? undefined}
        figure={<State kernel={kernel} now={snapshot.time} />}
      />
      {kernel.remote ? (
        <Notice title={trans.__('Remote kernel')}>
          {trans.__(
            'It runs on another machine, so the figures below are not its own. %gpu_status in a cell shows those.'
          )}
        </Notice>
      ) : (
        <>
          <Figures kernel={kernel} snapshot={snapshot} />
          {history && <Timeline kernel={kernel} history={history} now={snapshot.time} ram={ram} />}
        </>
      )}
      {/* Nothing above may come and go: a click meant for one restart would land on another. */}
      <div className="nbgpu-buttons nbgpu-mod-stack">
        <CommandButton command={CommandIDs.restart} args={args} />
        <CommandButton command={CommandIDs.restartKeep} args={args} />
        <CommandButton command={CommandIDs.restartRunToCell} args={args} />
      </div>
      {hasGpu && (
        <div className="nbgpu-links">
          <CommandButton command={CommandIDs.free} args={args} look="link" />
          <CommandButton command={CommandIDs.who} args={args} look="link" />
          <CommandButton command={CommandIDs.park} args={args} look="link" />
        </div>
      )}
      <WorkStatus kernelId={kernel.id} />
      {kernel.parked_bytes > 0 && !work.outcome && (
        <div className="nbgpu-quiet">
          {trans.__(
            '%1 waits in RAM, and goes back to the GPU before the next cell.',
            formatBytes(kernel.parked_bytes)
          )}
        </div>
      )}
      {work.holdings && <Variables {...work.holdings} />}
      {work.finding && (
        <FindingView finding={work.finding} kernelId={work.finding.run_id === kernel.run_id ? kernel.id : null} />
      )}
      {life?.census && model.preferences.showParts && hasParts(kernel) && (
        <CensusBar census={life.census} kernel={kernel} now={snapshot.time} />
      )}
      {kernel.problem && <Notice warn>{kernel.problem}</Notice>}
      {caveat && <div className="nbgpu-quiet">{caveat}</div>}
      <HeaviestCells kernel={kernel} runs={[...(life?.runs.values() ?? [])]} ram={ram} />
      <div>
        {history && history.findings.length > 0 && (
          <RecentFindings kernel={kernel} findings={history.findings} now={snapshot.time} />
        )}
        {hasGpu && <SettingsForm kernel={kernel} devices={snapshot.devices} />}
      </div>
    </section>
  );
}

export function State({ kernel, now }: { kernel: Kernel; now: number }) {
  return (
    <span className={kernel.state === 'idle' ? 'nbgpu-state' : 'nbgpu-state nbgpu-mod-busy'}>
      {joinParts([kernel.parked_bytes > 0 && trans.__('parked'), stateOf(kernel, now)])}
    </span>
  );
}

function Figures({ kernel, snapshot }: Props) {
  if (!snapshot.devices.length) {
    return <Headline figure={formatBytes(kernel.ram_bytes)} words={trans.__('of RAM')} />;
  }
  const place = placeOf(kernel, snapshot);
  const facts = [
    kernel.parked_bytes
      ? [trans.__('Parked'), formatBytes(kernel.parked_bytes)]
      : [trans.__('In use'), inUseOf(kernel)],
    [trans.__('Limit'), kernel.run_id && (limitOf(kernel) ?? trans.__('none'))],
    [trans.__('RAM'), formatBytes(kernel.ram_bytes)]
  ].filter(([, value]) => value);
  return (
    <>
      {kernel.gpu_bytes === null ? (
        <Headline figure={trans.__('Unknown')} words={trans.__('GPU memory')} />
      ) : (
        <Headline
          figure={formatBytes(kernel.gpu_bytes)}
          words={place ? trans.__('held on %1', place) : trans.__('of GPU memory held')}
        />
      )}
      <dl className="nbgpu-facts">
        {facts.map(([name, value]) => (
          <div key={name}>
            <dt>{name}</dt>
            <dd>{value}</dd>
          </div>
        ))}
      </dl>
    </>
  );
}

function Headline({ figure, words }: { figure: string; words: string }) {
  return (
    <div className="nbgpu-headline">
      <strong>{figure}</strong> <span>{words}</span>
    </div>
  );
}

function caveatOf({ gpu_bytes, gpu_source, run_id }: Kernel): string | null {
  if (gpu_source === 'framework') {
    return trans.__('As its framework counts it: the driver withholds the figure.');
  }
  if (gpu_bytes === null) {
    return trans.__('The driver does not say how much this notebook holds.');
  }
  return gpu_bytes && !run_id ? trans.__('Run %load_ext nbgpu for more, such as what each cell used.') : null;
}

function HeaviestCells({ kernel, runs, ram }: { kernel: Kernel; runs: CellUse[]; ram: boolean }) {
  const taken = (use: CellUse) => (ram ? use.ram_delta_bytes : use.gpu_delta_bytes) ?? 0;
  const heaviest = runs
    .filter(use => taken(use) >= (ram ? RAM_WORTH_SHOWING : GPU_WORTH_SHOWING))
    .sort((a, b) => taken(b) - taken(a))
    .slice(0, MOST_CELLS);
  if (!heaviest.length) {
    return null;
  }
  const title = ram ? trans.__('Cells that took the most RAM') : trans.__('Cells that took the most');
  return (
    <div>
      <div className="nbgpu-quiet" aria-hidden="true">
        {title}
      </div>
      <ul className="nbgpu-cells" aria-label={title}>
        {heaviest.map(use => (
          <li key={use.cell_id}>
            <CommandButton
              command={CommandIDs.showCell}
              args={{ kernelId: kernel.id, cellId: use.cell_id! }}
              look="link"
              title={describeUse(use)}
            >
              <code className="nbgpu-cut">{`${cellLabel(use)} ${use.first_line}`}</code>
              <span className="nbgpu-figure">{formatChange(taken(use))}</span>
            </CommandButton>
          </li>
        ))}
      </ul>
    </div>
  );
}

function Variables({ variables, unattributed_bytes }: Holdings) {
  return (
    <ul className="nbgpu-variables" aria-label={trans.__('Largest variables')}>
      {variables.slice(0, MOST_VARIABLES).map(({ name, type, device_bytes }) => (
        <li key={name}>
          <Line
            name={
              <>
                <code>{name}</code> <span className="nbgpu-quiet">{type}</span>
              </>
            }
            title={`${name}: ${type}`}
            figure={formatBytes(device_bytes)}
          />
        </li>
      ))}
      {variables.length === 0 && <li>{trans.__('No variable holds GPU memory.')}</li>}
      {unattributed_bytes !== 0 && (
        <li className="nbgpu-quiet">
          <Line name={trans.__('Not attributed')} figure={formatBytes(unattributed_bytes)} />
        </li>
      )}
    </ul>
  );
}

function RecentFindings({ kernel, findings, now }: { kernel: Kernel; findings: Finding[]; now: number }) {
  const { model } = useNbgpu();
  return (
    <Fold title={trans.__('Recent findings')} count={findings.length}>
      <ul className="nbgpu-recent">
        {[...findings].reverse().map((finding, index) => (
          <li key={finding.time ?? index}>
            <Line
              name={<strong>{kindName(finding.kind)}</strong>}
              figure={
                finding.time && (
                  <span className="nbgpu-quiet">{trans.__('%1 ago', formatDuration(now - finding.time))}</span>
                )
              }
            />
            {finding.summary}
            <div className="nbgpu-links">
              {finding.cell_id && (
                <CommandButton
                  command={CommandIDs.showCell}
                  args={{ kernelId: kernel.id, cellId: finding.cell_id }}
                  look="link"
                />
              )}
              <a href={model.api.docsUrl(finding)} target="_blank" rel="noopener noreferrer">
                {trans.__('About this cause')}
              </a>
            </div>
          </li>
        ))}
      </ul>
    </Fold>
  );
}
