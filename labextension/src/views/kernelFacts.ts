import { deviceName, formatBytes, formatDuration } from '../format';
import { devicesOf, sum } from '../holders';
import { Kernel, Settings, Snapshot } from '../records';
import { trans } from '../translation';

export function stateOf(kernel: Kernel, now: number): string {
  const idle = now - (kernel.idle_since ?? now);
  const states = new Map([
    ['idle', idle < 60 ? trans.__('idle') : trans.__('idle %1', formatDuration(idle))],
    ['busy', trans.__('busy')],
    ['starting', trans.__('starting')],
    ['restarting', trans.__('restarting')],
    ['dead', trans.__('dead')]
  ]);
  return states.get(kernel.state) ?? '';
}

export function placeOf(kernel: Kernel, snapshot: Snapshot): string {
  const devices = devicesOf(kernel, snapshot);
  return devices.length > 2 ? trans.__('%1 GPUs', devices.length) : devices.map(deviceName).join(', ');
}

export function inUseOf(kernel: Kernel): string | null {
  const bytes = sum(kernel.pools.map(pool => pool.in_use_bytes));
  return bytes === null ? null : formatBytes(bytes);
}

/** What a framework enforces, which is the smaller of nbgpu's limit and the user's own; before that, the setting. */
export function limitOf({ pools, settings, in_force }: Kernel): string | null {
  const limits = pools.flatMap(pool => pool.limit_bytes ?? []);
  const set = in_force ?? settings;
  return limits.length ? formatBytes(Math.min(...limits)) : set && limitText(set);
}

export function limitText({ limit }: Settings): string | null {
  return limit && (limit.is_share ? `${+(100 * limit.amount).toFixed(1)}%` : formatBytes(limit.amount));
}
