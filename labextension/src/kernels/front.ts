import { JupyterFrontEnd } from '@jupyterlab/application';
import { KernelMessage } from '@jupyterlab/services';
import { Widget } from '@lumino/widgets';
import { Context } from '../context';
import { isEnding, isKernelDocument, KernelDocument, kernelIdOf } from '../documents';

/** Keeps the model on the kernel of the notebook or console that was last in front. */
export function followFront(shell: JupyterFrontEnd.IShell, { model, documents }: Context): void {
  let recent: KernelDocument[] = [];

  const tell = () => {
    recent = recent.filter(document => !document.isDisposed);
    const [front] = recent;
    model.setCurrent(kernelIdOf(front), front?.title.label ?? null);
  };

  const watch = (document: KernelDocument) => {
    const { sessionContext } = document;
    recent.push(document);
    document.disposed.connect(tell);
    document.title.changed.connect(tell, document);
    sessionContext.kernelChanged.connect(tell, document);
    sessionContext.statusChanged.connect((_, status) => isEnding(status) && model.hurry(), document);
    // Whoever ran the cell: this page, another one, or the server.
    sessionContext.iopubMessage.connect((_, message) => {
      if (KernelMessage.isExecuteInputMsg(message)) {
        model.forgetOutcome(kernelIdOf(document));
        model.hurry();
      }
    }, document);
  };

  const look = (front: Widget | null | undefined) => {
    const open = new Set([...documents.all(), ...(isKernelDocument(front) ? [front] : [])]);
    [...open].filter(document => !recent.includes(document)).forEach(watch);
    recent.sort((a, b) => +(b === front) - +(a === front));
    tell();
  };

  shell.currentChanged?.connect(() => look(shell.currentWidget));
  // A restored page has its notebooks before any of them has had the focus.
  documents.notebooks.currentChanged.connect((_, notebook) =>
    look(isKernelDocument(shell.currentWidget) ? shell.currentWidget : notebook)
  );
  look(shell.currentWidget);
}
