import { refreshIcon, stopIcon } from '@jupyterlab/ui-components';
import React from 'react';
import { CommandIDs } from '../commandIds';
import { deviceName, formatBytes, joinParts, kernelName, processName } from '../format';
import { otherProcesses, sum } from '../holders';
import { parkIcon } from '../icons';
import { Kernel, Snapshot } from '../records';
import { trans } from '../translation';
import { inUseOf, placeOf, stateOf } from './kernelFacts';
import { CommandButton, Fold, Line, WorkStatus } from './parts';
import { useNbgpu } from './widget';

const byName = new Intl.Collator(undefined, { numeric: true });

export function OtherNotebooks({ snapshot }: { snapshot: Snapshot }) {
  const { model } = useNbgpu();
  const size = (kernel: Kernel) => (snapshot.devices.length ? kernel.gpu_bytes : kernel.ram_bytes) ?? 0;
  const kernels = snapshot.kernels
    .filter(kernel => kernel.id !== model.currentId)
    .sort((a, b) => size(b) - size(a) || byName.compare(kernelName(a), kernelName(b)));
  if (!kernels.length) {
    return null;
  }
  const held = sum(kernels.map(kernel => kernel.gpu_bytes));
  const title = model.current ? trans.__('Other notebooks') : trans.__('Notebooks');
  return (
    <Fold title={title} count={kernels.length} aside={held ? formatBytes(held) : ''} open major>
      <ul className="nbgpu-rows">
        {kernels.map(kernel => (
          <NotebookRow key={kernel.id} kernel={kernel} snapshot={snapshot} />
        ))}
      </ul>
    </Fold>
  );
}

function NotebookRow({ kernel, snapshot }: { kernel: Kernel; snapshot: Snapshot }) {
  const [name, args, inUse] = [kernelName(kernel), { kernelId: kernel.id }, inUseOf(kernel)];
  const ram = trans.__('RAM %1', formatBytes(kernel.ram_bytes));
  const gpu = kernel.gpu_bytes === 0 ? '–' : formatBytes(kernel.gpu_bytes);
  const hasGpu = snapshot.devices.length > 0;
  const details = joinParts([
    kernel.death && trans.__('died'),
    kernel.parked_bytes > 0 && trans.__('%1 parked', formatBytes(kernel.parked_bytes)),
    stateOf(kernel, snapshot.time),
    placeOf(kernel, snapshot),
    !kernel.parked_bytes && inUse && trans.__('%1 in use', inUse),
    kernel.gpu_source === 'framework' && trans.__('by its own count'),
    hasGpu && !kernel.remote && ram
  ]);
  return (
    <li className="nbgpu-row" data-kernel={kernel.id}>
      <div className="nbgpu-line">
        <CommandButton
          command={CommandIDs.openNotebook}
          args={args}
          look="link"
          name={trans.__('Open %1', name)}
          title={kernel.notebook ?? name}
        >
          <span className="nbgpu-cut">{name}</span>
        </CommandButton>
        <strong className="nbgpu-figure">{kernel.remote ? trans.__('remote') : hasGpu ? gpu : ram}</strong>
      </div>
      <div className="nbgpu-line">
        <span className="nbgpu-quiet nbgpu-cut" title={details}>
          {details}
        </span>
        {hasGpu && !kernel.remote && kernel.gpu_bytes !== 0 && (
          <CommandButton
            command={CommandIDs.park}
            args={args}
            look="icon"
            icon={parkIcon}
            name={trans.__('Park %1 in RAM', name)}
          />
        )}
        <CommandButton
          command={CommandIDs.restart}
          args={args}
          look="icon"
          icon={refreshIcon}
          name={trans.__('Restart %1 (variables are lost)', name)}
        />
        <CommandButton
          command={CommandIDs.shutDown}
          args={args}
          look="icon"
          icon={stopIcon}
          name={trans.__('Shut down %1', name)}
        />
      </div>
      <WorkStatus kernelId={kernel.id} />
    </li>
  );
}

export function OtherProcesses({ snapshot }: { snapshot: Snapshot }) {
  const rows = snapshot.devices
    .flatMap(device => otherProcesses(device, snapshot).map(process => ({ process, place: deviceName(device) })))
    .sort((a, b) => (b.process.used_bytes ?? 0) - (a.process.used_bytes ?? 0));
  if (!rows.length) {
    return null;
  }
  return (
    <Fold title={trans.__('Other processes')} count={rows.length} open major>
      <ul className="nbgpu-rows">
        {rows.map(({ process, place }) => (
          <li key={place + process.pid} className="nbgpu-row" data-pid={process.pid}>
            <Line
              name={processName(process)}
              title={processName(process)}
              figure={<strong>{formatBytes(process.used_bytes)}</strong>}
            />
            <div className="nbgpu-quiet nbgpu-cut">
              {joinParts([process.own ? trans.__('yours') : (process.user ?? trans.__('owner unknown')), place])}
            </div>
          </li>
        ))}
      </ul>
    </Fold>
  );
}
