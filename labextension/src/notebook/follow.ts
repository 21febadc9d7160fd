import { NotebookActions, NotebookPanel } from '@jupyterlab/notebook';
import { Context } from '../context';
import { addBadges } from './badges';
import { reportEndings } from './endings';
import { explainFailures } from './failures';

/** Gives each notebook its badges and findings. */
export function followNotebooks(context: Context): void {
  const { model } = context;
  const { notebooks } = context.documents;

  const follow = (panel: NotebookPanel) => {
    addBadges(panel, model);
    explainFailures(panel, context);
    reportEndings(panel, context);
  };

  notebooks.forEach(follow);
  notebooks.widgetAdded.connect((_, panel) => follow(panel));
  NotebookActions.executionScheduled.connect(() => model.hurry());
  NotebookActions.executed.connect(() => model.hurry());
}
