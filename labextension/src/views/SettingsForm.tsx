import React, { useState } from 'react';
import { CommandArguments, CommandIDs } from '../commandIds';
import { deviceName, joinParts } from '../format';
import { Device, Kernel, Settings } from '../records';
import { trans } from '../translation';
import { limitText } from './kernelFacts';
import { Fold, Notice } from './parts';
import { useModel, useNbgpu } from './widget';

/** Sends only what the user changed, so that the rest keeps its source. */
export function SettingsForm({ kernel, devices }: { kernel: Kernel; devices: Device[] }) {
  const { commands } = useNbgpu();
  const [changes, setChanges] = useState<CommandArguments>({});
  const canApply = useModel(() => commands.isEnabled(CommandIDs.configure, { kernelId: kernel.id }));
  const { settings } = kernel;
  const inForce = kernel.in_force ?? settings;
  const waiting = kernel.in_force?.waiting ?? [];
  const change = (more: CommandArguments) => setChanges({ ...changes, ...more });
  const isReady = canApply && Object.keys(changes).length > 0;
  const apply = async (event: React.FormEvent) => {
    event.preventDefault();
    if (isReady && (await commands.execute(CommandIDs.configure, { ...changes, kernelId: kernel.id }))) {
      setChanges({});
    }
  };
  const cards = devices.filter(device => device.mig_index === null);
  const choices = new Map([
    [
      'all',
      !settings || (!settings.device && inForce?.device && !waiting.includes('device'))
        ? trans.__('Not chosen here')
        : trans.__('All GPUs')
    ],
    ['auto', trans.__('The one with most room')],
    ...cards.map(card => [`${card.index}`, deviceName(card)] as const)
  ]);
  if (settings?.device && !choices.has(settings.device)) {
    choices.set(settings.device, settings.device);
  }
  const aside = inForce
    ? joinParts([
        describe(inForce, 'growth'),
        limitText(inForce),
        inForce.device !== null && describe(inForce, 'device')
      ])
    : '';
  return (
    <>
      <Fold title={trans.__('Settings')} aside={aside}>
        <form className="nbgpu-form" onSubmit={event => void apply(event)}>
          <label>
            {trans.__('Limit')}
            <input
              type="text"
              placeholder={trans.__('such as 4GB or 50%')}
              value={changes.limit ?? (settings && limitText(settings)) ?? ''}
              onChange={event => change({ limit: event.target.value })}
            />
          </label>
          <label>
            {trans.__('Device')}
            <select
              value={changes.device ?? settings?.device ?? 'all'}
              onChange={event => change({ device: event.target.value })}
            >
              {[...choices].map(([value, label]) => (
                <option key={value} value={value}>
                  {label}
                </option>
              ))}
            </select>
          </label>
          <label className="nbgpu-check">
            <input
              type="checkbox"
              checked={changes.growth ?? settings?.growth ?? false}
              ref={box => box && void (box.indeterminate = !settings && changes.growth === undefined)}
              onChange={event => change({ growth: event.target.checked })}
            />
            {trans.__('Growth: take memory as needed')}
          </label>
          <button className="nbgpu-button nbgpu-mod-plain" aria-disabled={!isReady}>
            {trans.__('Apply')}
          </button>
        </form>
      </Fold>
      {settings && waiting.length > 0 && (
        <Notice>{trans.__('After a restart: %1', waiting.map(name => describe(settings, name)).join(', '))}</Notice>
      )}
    </>
  );
}

function describe(settings: Settings, name: keyof Settings): string {
  const { growth, device } = settings;
  const limit = limitText(settings);
  const cards = new Map([
    [null, trans.__('all GPUs')],
    ['auto', trans.__('the GPU with most room')],
    ['', trans.__('no GPU')],
    ['-1', trans.__('no GPU')]
  ]);
  return {
    growth: growth ? trans.__('growth on') : trans.__('growth off'),
    limit: limit ? trans.__('limit %1', limit) : trans.__('no limit'),
    device: cards.get(device) ?? trans.__('GPU %1', device)
  }[name];
}
