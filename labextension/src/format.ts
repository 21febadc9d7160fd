import { Bytes, Device, Kernel, Process } from './records';
import { trans } from './translation';

export const MIB = 2 ** 20;
export const GIB = 2 ** 30;

const UNITS = ['B', 'KiB', 'MiB', 'GiB', 'TiB', 'PiB'];

/** Rounds as `format_bytes` in nbgpu/units.py does, so that the panel and a cell agree. */
export function formatBytes(count: Bytes): string {
  if (count === null) {
    return trans.__('unknown');
  }
  let size = Math.abs(count);
  let power = 0;
  for (; size >= 1023.5 && power < UNITS.length - 1; power++) {
    size /= 1024;
  }
  return `${count < 0 ? '−' : ''}${size.toFixed(power >= 3 && size < 99.95 ? 1 : 0)} ${UNITS[power]}`;
}

export function formatChange(count: number): string {
  return (count > 0 ? '+' : '') + formatBytes(count);
}

/** `1.2 / 7.8 GiB`, or `300 MiB / 7.8 GiB` where the units differ. */
export function formatShare(used: Bytes, total: Bytes): string {
  if (total === null) {
    return formatBytes(used);
  }
  const [part, whole] = [formatBytes(used), formatBytes(total)];
  const [number, unit] = part.split(' ');
  return `${used === 0 || whole.endsWith(` ${unit}`) ? number : part} / ${whole}`;
}

export function formatDuration(seconds: number): string {
  if (seconds < 60) {
    return trans.__('%1 s', Math.max(0, Math.round(seconds)));
  }
  if (seconds < 90 * 60) {
    return trans.__('%1 min', Math.round(seconds / 60));
  }
  const hours = Math.round(seconds / 3600);
  return hours < 48 ? trans.__('%1 h', hours) : trans.__('%1 days', Math.round(hours / 24));
}

export function kernelName(kernel: Kernel): string {
  return kernel.name ?? endOfPath(kernel, 1);
}

/** Gives namesakes as many of their folders as tell them apart, or else their ids. */
export function nameKernels(kernels: Kernel[]): void {
  const names = kernels.map(kernel => endOfPath(kernel, 1));
  kernels.forEach((kernel, index) => {
    const namesakes = kernels.filter((other, place) => other !== kernel && names[place] === names[index]);
    // One more than it has, for a path that is the end of another.
    const own = `/${kernel.notebook}`
      .split('/')
      .map((_, folders) => folders + 1)
      .find(parts => namesakes.every(other => endOfPath(other, parts) !== endOfPath(kernel, parts)));
    kernel.name = own ? endOfPath(kernel, own) : `${names[index]} (${kernel.id.slice(0, 8)})`;
  });
}

function endOfPath({ notebook, id }: Kernel, parts: number): string {
  return notebook ? notebook.split('/').slice(-parts).join('/') : trans.__('Kernel %1', id.slice(0, 8));
}

export function deviceName(device: Device): string {
  return device.mig_index === null
    ? trans.__('GPU %1', device.index)
    : trans.__('GPU %1 MIG %2', device.index, device.mig_index);
}

export function processName(process: Process): string {
  return process.name ? trans.__('%1 (pid %2)', process.name, process.pid) : trans.__('Process %1', process.pid);
}

/** Joins the parts that there are. */
export function joinParts(parts: (string | false | null | undefined)[], separator = ' · '): string {
  return parts.filter(Boolean).join(separator);
}

export function messageOf(error: unknown): string {
  return error instanceof Error ? error.message : String(error);
}
