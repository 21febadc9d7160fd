import { JupyterFrontEnd } from '@jupyterlab/application';
import { ISessionContext } from '@jupyterlab/apputils';
import { Cell, CodeCell } from '@jupyterlab/cells';
import { INotebookTracker, NotebookActions, NotebookPanel } from '@jupyterlab/notebook';
import { Widget } from '@lumino/widgets';
import { CellUse } from './records';

/** A notebook or a console. */
export type KernelDocument = Widget & { sessionContext: ISessionContext };

export function isKernelDocument(widget: Widget | null | undefined): widget is KernelDocument {
  return Boolean(widget && 'sessionContext' in widget);
}

export function kernelIdOf(document: KernelDocument | null | undefined): string | null {
  return document?.sessionContext.session?.kernel?.id ?? null;
}

export function isEnding(status: string): boolean {
  return status === 'restarting' || status === 'autorestarting' || status === 'dead';
}

/** The notebooks and consoles that are open in this page, found by their kernels. */
export class Documents {
  private readonly running = new WeakSet<Cell>();

  constructor(
    private readonly app: JupyterFrontEnd,
    readonly notebooks: INotebookTracker
  ) {
    NotebookActions.executionScheduled.connect((_, { cell }) => this.running.add(cell));
    NotebookActions.executed.connect((_, { cell }) => this.running.delete(cell));
    notebooks.widgetAdded.connect((_, panel) =>
      panel.sessionContext.statusChanged.connect((_, status) => {
        if (isEnding(status)) {
          panel.content.widgets.forEach(cell => this.running.delete(cell));
        }
      }, panel)
    );
  }

  using(kernelId: string): KernelDocument | undefined {
    return this.notebook(kernelId) ?? this.all().find(document => kernelIdOf(document) === kernelId);
  }

  containing(node: Node): KernelDocument | undefined {
    return this.all().find(document => document.node.contains(node));
  }

  notebook(kernelId: string): NotebookPanel | undefined {
    const current = this.notebooks.currentWidget;
    return current && kernelIdOf(current) === kernelId
      ? current
      : this.notebooks.find(panel => kernelIdOf(panel) === kernelId);
  }

  /** Whether the document that the kernel is named after can be seen. A console may share a hidden notebook's kernel. */
  isInSight(kernelId: string): boolean {
    const named = this.notebook(kernelId) ?? (this.pathOf(kernelId) ? undefined : this.using(kernelId));
    return named?.isVisible ?? false;
  }

  followsItsFile(sessionId: string): boolean {
    return this.notebooks.find(panel => panel.sessionContext.session?.id === sessionId) !== undefined;
  }

  /** A cell that takes the GIL at once never reports busy, so the server may not know of it. */
  hasRunningCell(kernelId: string): boolean {
    return this.notebook(kernelId)?.content.widgets.some(cell => this.running.has(cell)) ?? false;
  }

  /** The id of the one cell with this run's count and first line. A count alone may be left from an earlier kernel. */
  cellThatRan(kernelId: string, { execution_count, first_line }: CellUse): string | undefined {
    const cells = (this.notebook(kernelId)?.content.widgets ?? []).filter(
      cell =>
        cell instanceof CodeCell &&
        cell.model.executionCount === execution_count &&
        cell.model.sharedModel.getSource().includes(first_line)
    );
    return execution_count !== null && cells.length === 1 ? cells[0].model.id : undefined;
  }

  /** The path of a kernel's notebook, open here or not. */
  pathOf(kernelId: string): string | undefined {
    const sessions = [...this.app.serviceManager.sessions.running()];
    return sessions.find(session => session.kernel?.id === kernelId && session.type === 'notebook')?.path;
  }

  /** A kernel that has no file, or whose file has gone, gets a console. False in the second case. */
  async open(kernelId: string): Promise<boolean> {
    const { commands, shell, serviceManager } = this.app;
    await serviceManager.sessions.refreshRunning();
    const [document, path] = [this.using(kernelId), this.pathOf(kernelId)];
    if (document && (!path || document === this.notebook(kernelId))) {
      shell.activateById(document.id);
      return true;
    }
    const exists =
      path &&
      (await serviceManager.contents.get(path, { content: false }).then(
        () => true,
        () => false
      ));
    if (exists) {
      await commands.execute('docmanager:open', { path });
    } else if (document) {
      shell.activateById(document.id);
    } else if (commands.hasCommand('console:create')) {
      const own = [...serviceManager.sessions.running()].find(
        it => it.kernel?.id === kernelId && it.type === 'console'
      );
      await commands.execute('console:create', {
        path: own?.path,
        name: own?.name,
        kernelPreference: { id: kernelId }
      });
    }
    return Boolean(exists || !path);
  }

  /** False if the cell is no longer there. */
  async showCell(kernelId: string, cellId: string): Promise<boolean> {
    const panel = this.notebook(kernelId);
    const index = panel ? cellIndex(panel, cellId) : -1;
    if (!panel || index < 0) {
      return false;
    }
    this.app.shell.activateById(panel.id);
    panel.content.deselectAll();
    panel.content.activeCellIndex = index;
    await panel.content.scrollToItem(index, 'start');
    return true;
  }

  /** False if the cell is no longer there. Cells that already stand below it are not added twice. */
  async insertBelow(kernelId: string, cellId: string, sources: string[]): Promise<boolean> {
    const panel = this.notebook(kernelId);
    const next = panel ? cellIndex(panel, cellId) + 1 : 0;
    const notebook = panel?.content.model?.sharedModel;
    if (!notebook || !next) {
      return false;
    }
    if (!sources.every((source, offset) => notebook.cells[next + offset]?.getSource() === source)) {
      const cells = sources.map(source => ({ cell_type: 'code', source, metadata: { trusted: true } }));
      notebook.insertCells(next, cells);
    }
    return this.showCell(kernelId, notebook.cells[next].id);
  }

  all(): KernelDocument[] {
    return [...this.app.shell.widgets('main')].filter(isKernelDocument);
  }
}

export function cellIndex(panel: NotebookPanel, cellId: string): number {
  return panel.content.widgets.findIndex(cell => cell.model.id === cellId);
}
