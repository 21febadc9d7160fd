import { Dialog, showDialog } from '@jupyterlab/apputils';
import React from 'react';
import { formatBytes, kernelName, processName } from '../format';
import { Kernel, Obstacles } from '../records';
import { trans } from '../translation';

export interface Consent {
  endDetached: boolean;
}

interface Stakes extends Obstacles {
  isCurrent: boolean;
  keeping: boolean;
}

/** Asks only when more is at stake than the button's label says. Null if the user declines. */
export async function confirmRestart(kernel: Kernel, stakes: Stakes): Promise<Consent | null> {
  const { busy, detached, isCurrent, keeping } = stakes;
  if (isCurrent && !busy && !detached.length) {
    return { endDetached: false };
  }
  const endJobs = Dialog.warnButton({
    label: trans._n('Restart and end the job', 'Restart and end the jobs', detached.length)
  });
  const choices = detached.length
    ? [Dialog.okButton({ label: trans.__('Restart only') }), endJobs]
    : [Dialog.warnButton({ label: trans.__('Restart') })];
  const { button } = await showDialog({
    title: trans.__('Restart %1?', kernelName(kernel)),
    body: (
      <div className="nbgpu-dialog">
        {busy && <p>{trans.__('A cell is running, and will be stopped.')}</p>}
        <p>
          {keeping
            ? trans.__('Variables are saved first, and brought back.')
            : trans.__('All its variables will be lost.')}
        </p>
        {detached.length > 0 && (
          <>
            <p>{trans.__('It started jobs that are detached from it, perhaps on purpose:')}</p>
            <ul>
              {detached.map(process => (
                <li key={process.pid}>
                  {processName(process)}
                  {process.used_bytes ? `: ${formatBytes(process.used_bytes)}` : ''}
                </li>
              ))}
            </ul>
          </>
        )}
      </div>
    ),
    buttons: [Dialog.cancelButton(), ...choices],
    defaultButton: 0
  });
  return button.accept ? { endDetached: button.label === endJobs.label } : null;
}

export function confirmShutDown(kernel: Kernel): Promise<boolean> {
  const loss =
    kernel.state === 'busy'
      ? trans.__('A cell is running. It will be stopped, and all variables will be lost.')
      : trans.__('All its variables will be lost.');
  return warn(trans.__('Shut down %1?', kernelName(kernel)), <p>{loss}</p>, trans.__('Shut down'));
}

export function confirmPartialKeep(losses: string): Promise<boolean> {
  const body = (
    <>
      <p>{trans.__('The kernel has not been restarted, because this would be lost:')}</p>
      <pre>{losses}</pre>
      <p>{trans.__('Cancel to save it yourself first, or go on without it.')}</p>
    </>
  );
  return warn(trans.__('Not everything can be kept'), body, trans.__('Keep what can be kept, and restart'));
}

async function warn(title: string, body: JSX.Element, label: string): Promise<boolean> {
  const { button } = await showDialog({
    title,
    body: <div className="nbgpu-dialog">{body}</div>,
    buttons: [Dialog.cancelButton(), Dialog.warnButton({ label })],
    defaultButton: 0
  });
  return button.accept;
}
