import React, { useState } from 'react';
import { formatBytes, formatDuration, MIB } from '../format';
import { percent, sum } from '../holders';
import { Census } from '../kernels/life';
import { Held, Kernel } from '../records';
import { trans } from '../translation';
import { categoryName } from './HeldBar';
import { Line } from './parts';

/** What holds the current kernel's memory. The legend is the way in for a keyboard, and for a part too thin to hit. */
export function CensusBar({ census, kernel, now }: { census: Census; kernel: Kernel; now: number }) {
  const [chosen, setChosen] = useState<string | null>(null);
  const bytesOf = (rows: Held[]) => sum(rows.map(row => row.bytes)) ?? 0;
  const total = bytesOf(census.parts);
  const parts = [...new Set(census.parts.map(row => row.category))]
    .map(category => ({ category, rows: census.parts.filter(row => row.category === category) }))
    .map(part => ({ ...part, bytes: bytesOf(part.rows) }))
    .filter(part => part.bytes >= MIB);
  if (!parts.length) {
    return null;
  }
  const toggle = (category: string) => setChosen(category === chosen ? null : category);
  const isPast = kernel.state !== 'idle' || (kernel.idle_since ?? 0) > census.time;
  const moment = isPast ? trans.__('when idle, %1 ago', formatDuration(now - census.time)) : trans.__('when last idle');
  return (
    <div className="nbgpu-held nbgpu-census" role="group" aria-label={trans.__('What holds its memory')}>
      <div className="nbgpu-quiet">
        <Line name={trans.__('What holds it')} figure={moment} />
      </div>
      <div className="nbgpu-held-bar" aria-hidden="true">
        {parts.map(({ category, bytes }) => (
          <span
            key={category}
            data-category={category}
            className={chosen && chosen !== category ? 'nbgpu-mod-thin' : undefined}
            style={{ width: `${percent(bytes, total)}%` }}
            title={`${categoryName(category)}: ${formatBytes(bytes)}`}
            onClick={() => toggle(category)}
          />
        ))}
      </div>
      <ul className="nbgpu-legend">
        {parts.map(({ category, bytes, rows }) => (
          <li key={category}>
            <button
              type="button"
              className="nbgpu-button nbgpu-line"
              aria-expanded={chosen === category}
              onClick={() => toggle(category)}
            >
              <span className="nbgpu-cut">
                <span className="nbgpu-swatch" data-category={category} />
                {categoryName(category)}
              </span>
              <span className="nbgpu-figure">{formatBytes(bytes)}</span>
            </button>
            {chosen === category && <Names category={category} rows={rows} />}
          </li>
        ))}
      </ul>
    </div>
  );
}

function Names({ category, rows }: { category: string; rows: Held[] }) {
  const notes = new Map([
    ['pinned', trans.__('No variable holds this. Free cached memory gives it back.')],
    ['unnamed', trans.__('In use by a framework, and reached from no variable.')],
    ['cache', trans.__('Reserved by a framework, which will use it again.')],
    ['outside', trans.__('No variable holds this. A restart gives it back.')]
  ]);
  return (
    <div className="nbgpu-names">
      {notes.has(category) ? (
        <span className="nbgpu-quiet">{notes.get(category)}</span>
      ) : (
        rows.map(({ names, bytes }, index) => (
          <Line
            key={index}
            name={<code>{names.join(', ')}</code>}
            title={names.join(', ')}
            figure={formatBytes(bytes)}
          />
        ))
      )}
    </div>
  );
}
