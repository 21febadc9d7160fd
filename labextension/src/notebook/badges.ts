import { Cell, CodeCell } from '@jupyterlab/cells';
import { NotebookPanel } from '@jupyterlab/notebook';
import { describeUse, summariseUse } from '../cellUse';
import { kernelIdOf } from '../documents';
import { Model } from '../model';
import { CellUse } from '../records';

/** Marks the cells that moved memory. A badge is a node on the page, never a part of the notebook's model. */
export function addBadges(panel: NotebookPanel, model: Model): void {
  const shown = new WeakMap<Cell, { use: CellUse; node: HTMLElement }>();

  const draw = (cell: Cell) => {
    const run = model.preferences.showBadges ? model.life(kernelIdOf(panel))?.runs.get(cell.model.id) : undefined;
    const use = cell instanceof CodeCell && run && matches(run, cell) ? run : undefined;
    if (shown.get(cell)?.use === use) {
      return;
    }
    shown.get(cell)?.node.remove();
    shown.delete(cell);
    // A cell that has never been scrolled into view has no input area yet.
    const input = cell.inputArea?.parent?.node;
    if (use && input) {
      const node = badgeFor(use);
      input.append(node);
      shown.set(cell, { use, node });
    }
  };

  model.changed.connect(() => panel.content.widgets.forEach(draw), panel);
}

/** A cell that has been rewritten is another cell. */
function matches(use: CellUse, cell: CodeCell): boolean {
  return summariseUse(use) !== '' && cell.model.sharedModel.getSource().includes(use.first_line);
}

function badgeFor(use: CellUse): HTMLElement {
  const node = document.createElement('div');
  node.className = use.grows ? 'nbgpu-badge nbgpu-mod-warn' : 'nbgpu-badge';
  node.textContent = summariseUse(use);
  node.title = describeUse(use);
  node.setAttribute('role', 'note');
  return node;
}
