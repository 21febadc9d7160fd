import { ILayoutRestorer, JupyterFrontEnd, JupyterFrontEndPlugin } from '@jupyterlab/application';
import { ICommandPalette } from '@jupyterlab/apputils';
import { INotebookTracker } from '@jupyterlab/notebook';
import { IRenderMimeRegistry } from '@jupyterlab/rendermime';
import { ISettingRegistry } from '@jupyterlab/settingregistry';
import { IStatusBar } from '@jupyterlab/statusbar';
import { ITranslator } from '@jupyterlab/translation';
import { Actions } from './actions/actions';
import { CensusTaker } from './actions/census';
import { watchForShortage } from './alerts';
import { Api } from './api';
import { addCommands } from './commands';
import { Documents } from './documents';
import { followFront } from './kernels/front';
import { followRenames } from './kernels/renames';
import { Model } from './model';
import { followNotebooks } from './notebook/follow';
import { findingRendererFactory } from './notebook/renderer';
import { Preferences } from './preferences';
import { setTranslator, trans } from './translation';
import { Panel } from './views/Panel';
import { StatusItem } from './views/StatusItem';

const PLUGIN_ID = 'nbgpu:plugin';

const plugin: JupyterFrontEndPlugin<void> = {
  id: PLUGIN_ID,
  description: 'Shows who holds GPU memory, explains failures, and restarts so that the card is freed.',
  autoStart: true,
  requires: [INotebookTracker, IRenderMimeRegistry, ISettingRegistry, ITranslator],
  optional: [ICommandPalette, IStatusBar, ILayoutRestorer],
  activate
};

function activate(
  app: JupyterFrontEnd,
  notebooks: INotebookTracker,
  renderers: IRenderMimeRegistry,
  settings: ISettingRegistry,
  translator: ITranslator,
  palette: ICommandPalette | null,
  statusBar: IStatusBar | null,
  restorer: ILayoutRestorer | null
): void {
  setTranslator(translator);
  const documents = new Documents(app, notebooks);
  const model = new Model(new Api(app.serviceManager.serverSettings), (id, use) => documents.cellThatRan(id, use));
  const context = { model, documents, commands: app.commands };

  const panel = new Panel(context);
  app.shell.add(panel, 'right', { rank: 50 });
  restorer?.add(panel, panel.id);

  const actions = new Actions(model, documents, app.serviceManager, new CensusTaker(model, documents));
  const inPalette = addCommands(context, actions, {
    openPanel: () => app.shell.activateById(panel.id),
    toggleBadges: () => settings.set(PLUGIN_ID, 'showBadges', !model.preferences.showBadges)
  });
  inPalette.forEach(command => palette?.addItem({ command, category: trans.__('GPU Memory') }));

  if (statusBar) {
    const item = new StatusItem(context);
    statusBar.registerStatusItem(PLUGIN_ID, {
      item,
      align: 'left',
      rank: 2,
      isActive: () => item.isWanted,
      activeStateChanged: model.changed
    });
  }

  renderers.addFactory(findingRendererFactory(context));
  followNotebooks(context);
  followFront(app.shell, context);
  followRenames(app.serviceManager, documents);
  watchForShortage(context);

  void settings.load(PLUGIN_ID).then(loaded => {
    const apply = () => model.setPreferences(loaded.composite as Preferences);
    loaded.changed.connect(apply);
    apply();
  });
}

export default plugin;
