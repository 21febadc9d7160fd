import { Clipboard } from '@jupyterlab/apputils';
import { checkIcon, copyIcon } from '@jupyterlab/ui-components';
import React, { useState } from 'react';
import { CommandID, CommandIDs } from '../commandIds';
import { buttonFor } from '../commands';
import { kernelName } from '../format';
import { Action, Evidence, Finding } from '../records';
import { trans } from '../translation';
import { FixView } from './FixView';
import { HeldBar } from './HeldBar';
import { CommandButton, Icon } from './parts';
import { useModel, useNbgpu } from './widget';

interface Props {
  finding: Finding;
  /** The kernel that the buttons act on. Without one they are disabled. */
  kernelId: string | null;
  cellId?: string | null;
  title?: string;
  /** Controls for the heading. */
  tools?: React.ReactNode;
  /** Shows quoted text in full. Elsewhere it is cut to a line, since the traceback above has said it. */
  unfolded?: boolean;
  children?: React.ReactNode;
}

export function FindingView({ finding, kernelId, cellId, title, tools, unfolded, children }: Props) {
  const { model, commands } = useNbgpu();
  // A button takes its label from its command, so that no saved output can misname one.
  const commandOf = (action?: Action) => action && buttonFor(commands, action.type);
  const advice = finding.actions.filter(action => !commandOf(action));
  const buttons = finding.actions.filter(
    (action, index) => commandOf(action) && finding.actions.findIndex(it => it.type === action.type) === index
  );
  const args = { kernelId: kernelId ?? undefined, cellId: cellId ?? finding.cell_id ?? undefined };
  return (
    <div
      className="nbgpu-finding"
      role="group"
      aria-label={title ?? kindName(finding.kind)}
      data-kind={finding.kind}
      data-cause={finding.cause}
    >
      <div className="nbgpu-finding-head">
        <strong>{title ?? kindName(finding.kind)}</strong>
        <span className="nbgpu-tag">{confidenceName(finding.confidence)}</span>
        <a href={model.api.docsUrl(finding)} target="_blank" rel="noopener noreferrer">
          {trans.__('About this cause')}
        </a>
        {tools}
      </div>
      <div className="nbgpu-finding-summary">{finding.summary}</div>
      <HeldBar rows={finding.held} />
      {finding.evidence.length > 0 && (
        <dl className="nbgpu-evidence">
          {finding.evidence.map((item, index) => (
            <Fact key={index} {...item} unfolded={unfolded} />
          ))}
        </dl>
      )}
      {advice.length > 0 && (
        <ul className="nbgpu-advice">
          {advice.map((action, index) =>
            action.cells.length ? (
              <FixView
                key={index}
                fix={action}
                kernelId={kernelId}
                cellId={args.cellId}
                isLeading={action === finding.actions[0]}
              />
            ) : (
              <Advice key={index} {...action} />
            )
          )}
        </ul>
      )}
      {buttons.length > 0 && (
        <div className="nbgpu-buttons">
          {buttons.map(action => {
            const command = commandOf(action)!;
            return FOR_ANOTHER_KERNEL.includes(command) ? (
              <OtherKernelButton key={command} command={command} kernelId={kernelId && action.kernel_id} />
            ) : (
              <CommandButton
                key={command}
                command={command}
                args={args}
                disabled={!kernelId}
                look={action === finding.actions[0] ? 'primary' : 'plain'}
              />
            );
          })}
        </div>
      )}
      {children}
    </div>
  );
}

/** Whatever a saved output says, no other command reaches beyond the notebook's own kernel. */
const FOR_ANOTHER_KERNEL: CommandID[] = [CommandIDs.park, CommandIDs.shutDown];

function OtherKernelButton({ command, kernelId }: { command: CommandID; kernelId: string | null }) {
  const { commands } = useNbgpu();
  const name = useModel(model => {
    const kernel = model.kernel(kernelId);
    return kernel && kernelName(kernel);
  });
  const args = { kernelId: kernelId ?? undefined, isNamed: true };
  return (
    <CommandButton
      command={command}
      args={args}
      disabled={!name}
      title={name && `${name}: ${commands.caption(command, args)}`}
    />
  );
}

function Fact({ label, value, verbatim, unfolded }: Evidence & Pick<Props, 'unfolded'>) {
  const quoted = unfolded ? (
    <pre>{value}</pre>
  ) : (
    <details className="nbgpu-quote">
      <summary title={trans.__('Show all, or one line')}>
        <code>{value}</code>
      </summary>
    </details>
  );
  return (
    <>
      <dt>{label}</dt>
      <dd>{verbatim ? quoted : value}</dd>
    </>
  );
}

function Advice({ label, code }: Action) {
  return (
    <li>
      {label}
      {code && <Code code={code} />}
    </li>
  );
}

export function Code({ code }: { code: string }) {
  const [copied, setCopied] = useState(false);
  const name = copied ? trans.__('Copied') : trans.__('Copy');
  const copy = () => {
    Clipboard.copyToSystem(code);
    setCopied(true);
  };
  return (
    <div className="nbgpu-code">
      <pre>{code}</pre>
      <button
        type="button"
        className="nbgpu-button nbgpu-mod-icon"
        aria-label={name}
        title={name}
        onClick={copy}
        onBlur={() => setCopied(false)}
      >
        <Icon icon={copied ? checkIcon : copyIcon} />
      </button>
    </div>
  );
}

export function kindName(kind: string): string {
  const names = new Map([
    ['gpu_oom', trans.__('Out of GPU memory')],
    ['gpu_library_init', trans.__('A GPU library could not start')],
    ['gpu_busy', trans.__('The GPU is taken')],
    ['gpu_context_lost', trans.__('The GPU needs a new process')],
    ['gpu_unavailable', trans.__('No usable GPU')],
    ['config_too_late', trans.__('The setting came too late')],
    ['host_oom', trans.__('Out of RAM')],
    ['shm_exhausted', trans.__('Out of shared memory')],
    ['killed', trans.__('Killed')],
    ['crashed', trans.__('Crashed')]
  ]);
  return names.get(kind) ?? 'nbgpu';
}

function confidenceName(confidence: string): string {
  return confidence === 'certain'
    ? trans.__('certain')
    : confidence === 'likely'
      ? trans.__('likely')
      : trans.__('possible');
}
