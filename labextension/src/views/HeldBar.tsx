import React from 'react';
import { formatBytes } from '../format';
import { Held } from '../records';
import { trans } from '../translation';

const LEAST_IN_LEGEND = 2 ** 20;

/** What fills the card, as one stacked bar. The legend says all that the colours do. */
export function HeldBar({ rows }: { rows: Held[] }) {
  const total = rows.reduce((sum, row) => sum + row.bytes, 0);
  if (total <= 0) {
    return null;
  }
  return (
    <div className="nbgpu-held">
      <div className="nbgpu-held-bar" role="img" aria-label={trans.__('%1 in use on the card', formatBytes(total))}>
        {rows.map((row, index) => (
          <span
            key={index}
            data-category={row.category}
            style={{ width: `${(100 * row.bytes) / total}%` }}
            title={`${caption(row)}: ${formatBytes(row.bytes)}`}
          />
        ))}
      </div>
      <ul className="nbgpu-held-legend">
        {rows
          .filter(row => row.bytes >= LEAST_IN_LEGEND)
          .map((row, index) => (
            <li key={index}>
              <span className="nbgpu-swatch" data-category={row.category} />
              <strong>{formatBytes(row.bytes)}</strong> {caption(row)}
            </li>
          ))}
      </ul>
    </div>
  );
}

function caption({ category, names, where }: Held): string {
  return categoryName(category) + (names.length ? `: ${names.join(', ')}` : '') + (where ? ` (${where})` : '');
}

export function categoryName(category: string): string {
  const labels = new Map([
    ['weights', trans.__('weights')],
    ['gradients', trans.__('gradients')],
    ['optimizer', trans.__('optimiser')],
    ['activations', trans.__('activations')],
    ['data', trans.__('data')],
    ['pinned', trans.__('old tracebacks and outputs')],
    ['unnamed', trans.__('in use, unnamed')],
    ['cache', trans.__('cache')],
    ['outside', trans.__('context and other libraries')],
    ['others', trans.__('other processes')],
    ['unattributed', trans.__('unattributed')]
  ]);
  return labels.get(category) ?? category;
}
