import { ISessionContext } from '@jupyterlab/apputils';
import { ServerConnection } from '@jupyterlab/services';
import { PromiseDelegate } from '@lumino/coreutils';
import { formatBytes, joinParts, processName } from '../format';
import { Restart } from '../records';
import { trans } from '../translation';

/**
 * Runs JupyterLab's own restart, with `restart` standing in for its request to the server.
 *
 * Only JupyterLab's restart cancels running cells, closes comms, holds back new messages and reconnects, and none of
 * those steps is public by itself. Its request goes through the `fetch` of the server settings, which is.
 * What `onBegun` sends is the first thing that the new kernel gets.
 */
export async function restartThrough(
  session: ISessionContext,
  restart: () => Promise<Restart>,
  onBegun?: () => unknown
): Promise<Restart> {
  const kernel = session.session?.kernel;
  if (!kernel || kernel.status === 'dead') {
    return restart();
  }
  const settings: { fetch: ServerConnection.ISettings['fetch'] } = kernel.serverSettings;
  const { fetch } = settings;
  const restore = () => (settings.fetch = fetch);
  let result: Promise<Restart> | undefined;
  const refusal = new PromiseDelegate<never>();
  const standIn: typeof fetch = async (input, init) => {
    const url = typeof input === 'string' ? input : input.url;
    if (!url.includes(`/api/kernels/${kernel.id}/restart`)) {
      return fetch(input, init);
    }
    restore();
    onBegun?.();
    result = restart();
    // After a refusal JupyterLab must reconnect all the same, to learn the kernel's true state.
    await result.catch(error => refusal.reject(error));
    return new Response(JSON.stringify(kernel.model));
  };
  settings.fetch = standIn;
  try {
    // JupyterLab would wait for ever for a kernel that did not come back.
    await Promise.race([session.restartKernel(), refusal.promise]);
  } finally {
    if (settings.fetch === standIn) {
      restore();
    }
  }
  return (
    result ?? { freed_bytes: null, remaining: [], note: trans.__('What was freed could not be checked.'), time: null }
  );
}

export function describeRestart({ freed_bytes, remaining, note }: Restart): string {
  const holders = remaining.map(process =>
    process.used_bytes
      ? trans.__('%1 still holds %2.', processName(process), formatBytes(process.used_bytes))
      : trans.__('%1 is still running.', processName(process))
  );
  const headline = freed_bytes ? trans.__('Restarted: freed %1.', formatBytes(freed_bytes)) : trans.__('Restarted.');
  return joinParts([headline, ...holders, note], ' ');
}
