import { caretDownIcon, LabIcon } from '@jupyterlab/ui-components';
import React from 'react';
import { CommandArguments, CommandID, CommandIDs } from '../commandIds';
import { formatBytes } from '../format';
import { Holder, percent } from '../holders';
import { Bytes } from '../records';
import { useModel, useNbgpu } from './widget';

interface CommandButtonProps {
  command: CommandID;
  args: CommandArguments;
  look?: 'primary' | 'plain' | 'link' | 'icon';
  /** The accessible name, where the text alone would not do. */
  name?: string;
  title?: string;
  icon?: LabIcon;
  disabled?: boolean;
  children?: React.ReactNode;
}

/** Takes its label, caption and enabled state from the command. */
export function CommandButton({
  command,
  args,
  look = 'plain',
  name,
  title,
  icon,
  disabled,
  children
}: CommandButtonProps) {
  const { commands } = useNbgpu();
  const enabled = useModel(() => !disabled && commands.isEnabled(command, args));
  return (
    <button
      type="button"
      className={`nbgpu-button nbgpu-mod-${look}`}
      aria-label={name}
      title={title ?? name ?? commands.caption(command, args)}
      // A button that is `disabled` loses the focus, as each would when it is pressed.
      aria-disabled={!enabled}
      onClick={() => enabled && void commands.execute(command, args)}
    >
      {icon ? <Icon icon={icon} /> : (children ?? commands.label(command, args))}
    </button>
  );
}

export function Icon({ icon }: { icon: LabIcon }) {
  return (
    <span className="nbgpu-icon" aria-hidden="true">
      <icon.react tag="span" />
    </span>
  );
}

interface FoldProps {
  title: string;
  count?: number;
  aside?: string;
  open?: boolean;
  major?: boolean;
  children: React.ReactNode;
}

export function Fold({ title, count, aside, open, major, children }: FoldProps) {
  return (
    <details className={major ? 'nbgpu-fold nbgpu-mod-major' : 'nbgpu-fold'} open={open}>
      <summary>
        <Icon icon={caretDownIcon} />
        <span className="nbgpu-fold-title">{title}</span>
        {count && <span className="nbgpu-count">{count}</span>}
        <span className="nbgpu-quiet nbgpu-cut">{aside}</span>
      </summary>
      <div className="nbgpu-fold-body">{children}</div>
    </details>
  );
}

/** A name that is cut short when it must be, and a figure that never is. */
export function Line({ name, title, figure }: { name: React.ReactNode; title?: string; figure: React.ReactNode }) {
  return (
    <div className="nbgpu-line">
      <span className="nbgpu-cut" title={title}>
        {name}
      </span>
      <span className="nbgpu-figure">{figure}</span>
    </div>
  );
}

export function Bar({ label, holders, total }: { label: string; holders: Holder[]; total: Bytes }) {
  return (
    <span className="nbgpu-bar" role="img" aria-label={label}>
      {holders.map(({ role, name, bytes }, index) => (
        <span
          key={index}
          className={`nbgpu-fill nbgpu-mod-${role}`}
          style={{ width: `${percent(bytes, total)}%` }}
          title={`${name}: ${formatBytes(bytes)}`}
        />
      ))}
    </span>
  );
}

export function Swatch({ role }: Pick<Holder, 'role'>) {
  return <span className={`nbgpu-swatch nbgpu-fill nbgpu-mod-${role}`} />;
}

export function Notice({ title, warn, children }: { title?: string; warn?: boolean; children?: React.ReactNode }) {
  return (
    <div className={warn ? 'nbgpu-notice nbgpu-mod-warn' : 'nbgpu-notice'}>
      {title && <strong>{title}</strong>}
      {children}
    </div>
  );
}

/** The progress or the end of what this page last did to a kernel. */
export function WorkStatus({ kernelId }: { kernelId: string }) {
  const progress = useModel(model => model.work(kernelId).progress);
  const outcome = useModel(model => model.work(kernelId).outcome);
  const look = progress ? 'nbgpu-mod-working' : outcome?.failed ? 'nbgpu-mod-warn' : 'nbgpu-mod-done';
  return (
    <div role="status" className={`nbgpu-notice ${outcome?.lasting ? 'nbgpu-report' : 'nbgpu-work'} ${look}`}>
      {outcome?.lasting ? (
        <>
          {outcome.text.split('\n').map((line, index) => (
            <div key={index}>{`${line}\n`}</div>
          ))}
          <CommandButton command={CommandIDs.dismissOutcome} args={{ kernelId }} look="link" />
        </>
      ) : (
        (progress ?? outcome?.text)
      )}
      {outcome?.offer && <CommandButton command={outcome.offer} args={{ kernelId }} />}
    </div>
  );
}
