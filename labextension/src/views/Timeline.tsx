import React, { useState } from 'react';
import { cellLabel, describeUse } from '../cellUse';
import { CommandIDs } from '../commandIds';
import { formatBytes, formatDuration, joinParts, MIB } from '../format';
import { History, HISTORY_SECONDS } from '../kernels/history';
import { CellUse, Kernel, Sample, TimelineEvent } from '../records';
import { trans } from '../translation';
import { spread } from './spread';
import { useNbgpu } from './widget';

const SPANS = [30, 60, 120, 300, HISTORY_SECONDS];
const MOST_RUNS = 100;
const SAMPLE_GAP_SECONDS = 2;
/** In percent of the narrowest panel: wide enough to hit. */
const RUN_WIDTH = 2.6;
const EVENT_WIDTH = 6.2;
const STILL_SECONDS = 3;
const GLYPHS = { failure: '!', death: '×', restart: '↻' };

interface Mark {
  look: string;
  from: number;
  to?: number;
  label: string;
  cellId: string | null;
  glyph?: string;
}

interface Props {
  kernel: Kernel;
  history: History;
  now: number;
  /** Plot RAM where there is no GPU figure. */
  ram: boolean;
}

export function Timeline({ kernel, history, now, ram }: Props) {
  const { commands } = useNbgpu();
  // The marks move by more than their width each second, so they stand still under a pointer that is taking aim.
  const [still, setStill] = useState<{ plot: JSX.Element; at: number } | null>(null);
  const known = now - (history.samples[0]?.[0] ?? now);
  const span = SPANS.find(seconds => seconds >= known) ?? HISTORY_SECONDS;
  const x = (time: number) => Math.min(100, Math.max(0, 100 - (100 * (now - time)) / span));
  const figure = (sample: Sample) => sample[ram ? 2 : 1];
  const runs = history.cells.filter(use => use.started + use.seconds > now - span).slice(-MOST_RUNS);
  const highest = (samples: Sample[]) => Math.max(0, ...samples.map(sample => figure(sample) ?? 0));
  // A kernel sees spikes in its own cells that fall between the server's samples.
  const spikes = runs.flatMap(use => {
    const bytes = (ram ? use.ram_peak_bytes : use.gpu_peak_bytes) ?? 0;
    const around = history.samples.filter(
      ([time]) => Math.abs(time - middle(use)) < use.seconds / 2 + SAMPLE_GAP_SECONDS
    );
    return bytes > highest(around) ? [{ time: middle(use), bytes }] : [];
  });
  const peak = Math.max(highest(history.samples), ...spikes.map(spike => spike.bytes));
  const y = (bytes: number) => 100 - (96 * bytes) / Math.max(peak, MIB);

  const blocks: Mark[] = [
    ...runs.map(use => ({
      look: use.failed ? 'run nbgpu-mod-failed' : 'run',
      from: use.started,
      to: use.started + use.seconds,
      label: joinParts([describeUse(use), use.failed && trans.__('It failed'), use.first_line], '\n'),
      cellId: use.cell_id
    })),
    // A sample reads the running cell before the finished ones, so a cell can be in both.
    ...(history.cells.some(use => use.started === kernel.cell?.started) ? [] : runningMark(kernel, now))
  ];
  const events = history.events.filter(event => event.time > now - span).map(eventMark);
  const placed = (marks: Mark[], width: number, shift: number) => {
    const sorted = [...marks].sort((a, b) => a.from - b.from);
    const places = spread(
      sorted.map(({ from, to }) => [x(from) + shift, x(to ?? from) + shift]),
      width
    );
    return sorted.map((mark, index) => ({ ...mark, left: places[index][0], right: places[index][1] }));
  };
  const marks = [...placed(blocks, RUN_WIDTH, 0), ...placed(events, EVENT_WIDTH, EVENT_WIDTH / 2)].sort(
    (a, b) => a.from - b.from
  );
  const lastButton = marks.filter(mark => mark.cellId).pop();

  const plot = (
    <>
      <svg viewBox="0 0 100 100" preserveAspectRatio="none" aria-hidden="true">
        <path
          className="nbgpu-curve"
          d={steps(
            history.samples.map(sample => [x(sample[0]), figure(sample)]),
            y
          )}
        />
        <path className="nbgpu-peaks" d={spikes.map(({ time, bytes }) => `M${x(time)},100V${y(bytes)}`).join('')} />
      </svg>
      {marks.map(mark => {
        const { look, from, left, right, label, cellId, glyph } = mark;
        const shared = {
          className: `nbgpu-mark nbgpu-mod-${look}`,
          style: glyph ? { left: `${(left + right) / 2}%` } : { left: `${left}%`, width: `${right - left}%` },
          title: label,
          'aria-label': label,
          children: glyph
        };
        // The same while a cell runs and after it, or the focus would be lost.
        const key = `${glyph}${from}`;
        const show = () => void commands.execute(CommandIDs.showCell, { kernelId: kernel.id, cellId });
        return cellId ? (
          <button key={key} type="button" tabIndex={mark === lastButton ? 0 : -1} onClick={show} {...shared} />
        ) : (
          <span key={key} role="img" {...shared} />
        );
      })}
    </>
  );
  const shown = still && now - still.at < STILL_SECONDS ? still.plot : plot;

  return (
    <div className="nbgpu-timeline" role="group" aria-label={trans.__('Timeline')} onKeyDown={moveFocus}>
      <div
        className="nbgpu-plot"
        onPointerMove={() => still?.at !== now && setStill({ plot: shown, at: now })}
        onPointerLeave={() => setStill(null)}
      >
        {shown}
      </div>
      <div className="nbgpu-line nbgpu-quiet">
        <span>{trans.__('Last %1', formatDuration(span))}</span>
        <span className="nbgpu-figure">
          {ram ? trans.__('RAM peak %1', formatBytes(peak)) : trans.__('peak %1', formatBytes(peak))}
        </span>
      </div>
    </div>
  );
}

function middle(use: CellUse): number {
  return use.started + use.seconds / 2;
}

function runningMark({ cell }: Kernel, now: number): Mark[] {
  if (!cell) {
    return [];
  }
  return [
    {
      look: 'run nbgpu-mod-running',
      from: cell.started,
      to: now,
      label: trans.__('Cell %1 is running', cellLabel(cell)),
      cellId: cell.cell_id
    }
  ];
}

function eventMark({ type, time, label, cell_id }: TimelineEvent): Mark {
  const name = { failure: trans.__('Failure'), death: trans.__('Kernel died'), restart: null }[type];
  return {
    look: `event nbgpu-mod-${type}`,
    from: time,
    label: joinParts([name, label], ': '),
    cellId: cell_id,
    glyph: GLYPHS[type]
  };
}

/** Memory holds until the next sample, and an unknown figure leaves a gap. */
function steps(points: [x: number, bytes: number | null][], y: (bytes: number) => number): string {
  const pieces = points.map(([x, bytes], index) => {
    const wasKnown = (points[index - 1]?.[1] ?? null) !== null;
    if (bytes === null) {
      return wasKnown ? `H${x}V100` : '';
    }
    return `${wasKnown ? `H${x}` : `M${x},100`}V${y(bytes)}`;
  });
  return pieces.join('') + ((points[points.length - 1]?.[1] ?? null) === null ? '' : 'H101V100');
}

/** The timeline is one stop for Tab; the arrow keys move within it. */
function moveFocus(event: React.KeyboardEvent<HTMLElement>): void {
  const step = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (step) {
    const buttons = [...event.currentTarget.querySelectorAll('button')];
    buttons[buttons.indexOf(event.target as HTMLButtonElement) + step]?.focus();
    event.preventDefault();
  }
}
