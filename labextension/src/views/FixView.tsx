import { Notification } from '@jupyterlab/apputils';
import React from 'react';
import { formatBytes } from '../format';
import { Action } from '../records';
import { trans } from '../translation';
import { useNbgpu } from './widget';

interface Props {
  fix: Action;
  /** Null once the kernel that the fix was written for has gone. */
  kernelId: string | null;
  cellId: string | undefined;
  isLeading: boolean;
}

/** The difference from the user's code, and the button that adds the cells. It runs nothing and replaces nothing. */
export function FixView({ fix, kernelId, cellId, isLeading }: Props) {
  const { documents } = useNbgpu();
  const insert = async () => {
    if (!kernelId || !cellId || !(await documents.insertBelow(kernelId, cellId, fix.cells))) {
      Notification.info(trans.__('The failed cell is not in an open notebook. Run %gpu_fix to get the fix.'), {
        autoClose: 5000
      });
    }
  };
  return (
    <li className="nbgpu-fix">
      {fix.label}
      {fix.saves_bytes ? <span className="nbgpu-tag">{trans.__('saves %1', formatBytes(fix.saves_bytes))}</span> : null}
      <span className="nbgpu-tag">{fix.changes_results ? trans.__('results change') : trans.__('same results')}</span>
      <div className="nbgpu-diff" role="group" aria-label={trans.__('The change to your code')} tabIndex={0}>
        {(fix.diff ?? fix.cells.join('\n')).split('\n').map((line, index) => (
          <div key={index} data-change={fix.diff ? line[0] : undefined}>
            {line}
          </div>
        ))}
      </div>
      <button
        type="button"
        className={`nbgpu-button nbgpu-mod-${isLeading ? 'primary' : 'plain'}`}
        title={trans.__('Add the corrected cells below the failed one. Nothing is run or replaced.')}
        aria-disabled={!kernelId}
        onClick={() => kernelId && void insert()}
      >
        {trans.__('Insert the fix')}
      </button>
    </li>
  );
}
