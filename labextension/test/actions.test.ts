import { JupyterFrontEnd } from '@jupyterlab/application';
import { INotebookTracker } from '@jupyterlab/notebook';
import { CommandRegistry } from '@lumino/commands';
import { Signal } from '@lumino/signaling';
import assert from 'node:assert/strict';
import { readFileSync } from 'node:fs';
import { test } from 'node:test';
import { Actions } from '../src/actions/actions';
import { CensusTaker } from '../src/actions/census';
import { configMagic } from '../src/actions/magics';
import { CommandIDs } from '../src/commandIds';
import { addCommands, buttonFor } from '../src/commands';
import { Documents } from '../src/documents';
import { Kernel } from '../src/records';
import { kernelRow, processRow, Server, until } from './server';

interface Reply {
  prints?: string;
  content?: object;
}

const refusal = (evalue: string, payload: object[] = []): Reply => ({ content: { status: 'error', evalue, payload } });
const NEEDS_FORCE = [{ source: 'nbgpu', refusal: 'needs_force' }];

/** A page with one notebook, whose kernel gives these replies, and otherwise succeeds in silence. */
async function openPage(replies: Record<string, Reply> = {}, row: Partial<Kernel> = {}) {
  const sent: string[] = [];
  const requestExecute = ({ code }: { code: string }) => {
    sent.push(code);
    const { prints = '', content } = replies[code] ?? {};
    const future = {
      onIOPub: (message: object): unknown => message,
      done: Promise.resolve().then(() => {
        future.onIOPub({ header: { msg_type: 'stream' }, content: { name: 'stdout', text: prints } });
        return { content: { status: 'ok', ...content } };
      })
    };
    return future;
  };
  const kernel = { id: 'k1', model: {}, requestExecute, anyMessage: new Signal({}), serverSettings: { fetch } };
  const restartKernel = () => kernel.serverSettings.fetch('/api/kernels/k1/restart');
  const sessionContext = { session: { kernel }, kernelDisplayStatus: 'idle', restartKernel };
  const tracker = {
    currentWidget: { sessionContext, isVisible: true, content: { widgets: [] } },
    widgetAdded: { connect: () => true }
  };
  const app = {} as JupyterFrontEnd;

  const server = new Server();
  server.snapshot.kernels = [kernelRow(row)];
  const [model, commands] = [server.model(), new CommandRegistry()];
  const documents = new Documents(app, tracker as unknown as INotebookTracker);
  const hooks = { openPanel: () => undefined, toggleBadges: () => Promise.resolve() };
  addCommands(
    { model, documents, commands },
    new Actions(model, documents, app.serviceManager, new CensusTaker(model, documents)),
    hooks
  );
  model.setCurrent('k1');
  await until(() => model.current);
  return { server, commands, sent, outcome: () => model.work('k1').outcome };
}

async function press(label: string): Promise<void> {
  const find = () => [...document.querySelectorAll('button')].find(button => button.textContent === label);
  (await until(find)).click();
}

test('a magic is sent, and what it printed is the outcome, without its progress', async () => {
  const page = await openPage({ '%gpu_free': { prints: '\rFreeing 10%\rFreeing 90%\nnbgpu: Freed 1 GiB.\n' } });
  await page.commands.execute(CommandIDs.free);
  assert.deepEqual([page.sent, page.outcome()], [['%gpu_free'], { text: 'Freed 1 GiB.', failed: false }]);
});

test('nbgpu is loaded first where it is not, and nothing more is sent if that does not take', async () => {
  for (const loaded of ['True', 'False']) {
    const content = { user_expressions: { loaded: { data: { 'text/plain': loaded } } } };
    const page = await openPage({ '%load_ext nbgpu': { content } }, { run_id: null });
    assert.equal(await page.commands.execute(CommandIDs.free), loaded === 'True');
    assert.deepEqual(page.sent, loaded === 'True' ? ['%load_ext nbgpu', '%gpu_free'] : ['%load_ext nbgpu']);
  }
});

test('no magic is sent while a cell runs', async () => {
  const page = await openPage({}, { cell: { execution_count: 1, started: 1, cell_id: null } });
  assert.equal(await page.commands.execute(CommandIDs.free), false);
  assert.deepEqual(page.sent, []);
});

test('a double click is one restart', async () => {
  const page = await openPage();
  await Promise.all([page.commands.execute(CommandIDs.restart), page.commands.execute(CommandIDs.restart)]);
  assert.deepEqual(page.server.restarts, [{ end_detached: false }]);
  assert.equal(page.outcome()?.text, 'Restarted: freed 2.0 GiB.');
});

test('a detached job is ended only by the button that says so', async () => {
  const page = await openPage();
  page.server.obstacles.detached = [processRow()];
  for (const label of ['Cancel', 'Restart only', 'Restart and end the job']) {
    await Promise.all([page.commands.execute(CommandIDs.restart), press(label)]);
  }
  assert.deepEqual(page.server.restarts, [{ end_detached: false }, { end_detached: true }]);
});

test("variables are saved and brought back, and the report has only nbgpu's own words", async () => {
  const page = await openPage({
    '%gpu_keep': { prints: 'nbgpu: Kept.' },
    '%gpu_restore --gpu': { prints: 'I0000 Created device\n\rnbgpu: Restoring 1 MiB\nnbgpu: Restored.' }
  });
  await page.commands.execute(CommandIDs.restartKeep);
  assert.deepEqual(page.sent, ['%gpu_keep', '%load_ext nbgpu', '%gpu_restore --gpu']);
  assert.deepEqual(page.outcome(), {
    text: 'Restarted: freed 2.0 GiB.\nKept.\nRestored.',
    failed: false,
    lasting: true
  });
});

test('a kernel whose nbgpu has no --gpu still gets its variables back', async () => {
  const page = await openPage({
    '%gpu_restore --gpu': refusal('Unrecognized arguments: --gpu'),
    '%gpu_restore': { prints: 'nbgpu: Restored.' }
  });
  await page.commands.execute(CommandIDs.restartKeep);
  assert.equal(page.outcome()?.text, 'Restarted: freed 2.0 GiB.\nRestored.');
});

test('the code of a refusal offers to keep a part, whatever its words', async () => {
  const page = await openPage({ '%gpu_keep': refusal('Some other sentence.', NEEDS_FORCE) });
  await Promise.all([page.commands.execute(CommandIDs.restartKeep), press('Cancel')]);
  assert.deepEqual([page.sent, page.server.restarts], [['%gpu_keep'], []]);
  await Promise.all([page.commands.execute(CommandIDs.restartKeep), press('Keep what can be kept, and restart')]);
  assert.deepEqual([page.sent[2], page.server.restarts.length], ['%gpu_keep --force', 1]);
});

test('any other refusal stops the restart, whatever its words', async () => {
  const page = await openPage({ '%gpu_keep': refusal('/scratch/--force is full.') });
  await page.commands.execute(CommandIDs.restartKeep);
  assert.deepEqual(page.outcome(), { text: 'Not restarted. /scratch/--force is full.', failed: true, lasting: true });
  assert.deepEqual(page.server.restarts, []);
});

test('a parked kernel is sent nothing that would wake it', async () => {
  const page = await openPage({}, { gpu_bytes: 1, parked_bytes: 1 });
  for (const command of [CommandIDs.free, CommandIDs.who, CommandIDs.park]) {
    assert.equal(await page.commands.execute(command), false);
  }
  assert.deepEqual(page.sent, []);
});

test('a setting becomes one harmless word, or is refused', () => {
  const magic = configMagic({ limit: ' ４ GB', device: '0,2', growth: false });
  assert.equal(magic, '%gpu_config --limit 4GB --device 0,2 --no-growth');
  assert.equal(configMagic({ limit: '' }), '%gpu_config --limit none');
  for (const limit of ['4GB\nimport os', '{size}', '$size', '--growth']) {
    assert.throws(() => configMagic({ limit }), /not a size/);
  }
  assert.throws(() => configMagic({ device: '0; 1' }), /not a device/);
});

test("each of Python's action types that is a button has a handler, and no other command is one", async () => {
  const { commands } = await openPage();
  const source = readFileSync('../nbgpu/model/finding.py', 'utf-8').split('class ActionType')[1].split('\nclass ')[0];
  const types = [...source.matchAll(/^ {4}[A-Z_]+ = "(\w+)"/gm)].map(([, type]) => type);
  assert.deepEqual(
    types.filter(type => !buttonFor(commands, type)),
    ['advice', 'code']
  );
  for (const type of ['dismiss_death', 'configure', 'restart-keep', 'constructor', '']) {
    assert.equal(buttonFor(commands, type), undefined);
  }
});
