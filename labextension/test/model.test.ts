import assert from 'node:assert/strict';
import { test } from 'node:test';
import { nameKernels } from '../src/format';
import { History } from '../src/kernels/history';
import { Life } from '../src/kernels/life';
import { Model } from '../src/model';
import { CellUse, Timeline } from '../src/records';
import { spread } from '../src/views/spread';
import { kernelRow, Server, until } from './server';

const EMPTY: Timeline = { samples: [], cells: [], events: [], findings: [], until: 1000 };

async function connected(server: Server): Promise<Model> {
  const model = server.model();
  await until(() => model.connection !== 'loading');
  return model;
}

function run(cell_id: string | null, started: number, gpu_delta_bytes = 0): CellUse {
  return { cell_id, started, execution_count: 1, gpu_delta_bytes } as CellUse;
}

for (const [status, connection] of [
  [404, 'missing'],
  [403, 'refused'],
  [503, 'unreachable']
] as const) {
  test(`an answer of ${status} means that the server is ${connection}`, async () => {
    const model = await connected(Object.assign(new Server(), { refusal: status }));
    assert.deepEqual([model.connection, model.refusal, model.snapshot], [connection, 'Not today.', null]);
  });
}

test('a snapshot of a later version is not drawn', async () => {
  const server = new Server();
  server.snapshot.version = 2;
  const model = await connected(server);
  assert.deepEqual([model.connection, model.snapshot], ['incompatible', null]);
});

test('the last figures stay while the server fails, and are marked as old', async () => {
  const server = new Server();
  const model = await connected(server);
  assert.equal(model.staleSeconds, null);
  server.refusal = 503;
  model.hurry();
  await until(() => model.connection === 'unreachable');
  assert.equal(model.kernel('k1')?.pid, 7);
  assert.ok(model.staleSeconds! > 0);
});

test('only what is new in a timeline is asked for, and a kernel that has gone is forgotten', async () => {
  const server = new Server();
  server.snapshot.timeline = { ...EMPTY, samples: [[999, 1, 2]] };
  const model = server.model();
  model.setCurrent('k1');
  assert.deepEqual((await until(() => model.history('k1'))).samples, [[999, 1, 2]]);
  model.setWork('k1', { progress: 'Freeing…' });
  server.snapshot.kernels = [kernelRow({ id: 'k2' })];
  await until(() => model.kernel('k2'));
  assert.match(server.requests.at(-1)!, /kernel=k1&since=1000/);
  assert.deepEqual([model.history('k1'), model.work('k1')], [undefined, {}]);
});

test('a restart is news once, and not if it was there at first sight', async () => {
  const server = new Server();
  const model = await connected(server);
  const news = [5, 5, 6, 6].map(time => model.noteRestart('k1', { ...server.restart, time }));
  assert.deepEqual(news, [false, false, true, false]);
});

test('the next cell clears an outcome, but not work that is under way', async () => {
  const server = new Server();
  server.snapshot.kernels = [kernelRow({ id: 'busy' }), kernelRow({ id: 'done' })];
  const model = await connected(server);
  model.setWork('busy', { progress: 'Saving…' });
  model.setWork('done', { outcome: { text: 'Freed.', failed: false } });
  model.forgetOutcome('busy');
  model.forgetOutcome('done');
  assert.deepEqual([model.work('busy'), model.work('done')], [{ progress: 'Saving…' }, {}]);
});

test('a history keeps ten minutes, and the sample by which the curve enters them', () => {
  const history = new History();
  history.add({ ...EMPTY, samples: [100, 300, 500].map(time => [time, 1, 1]) }, () => undefined);
  assert.deepEqual(
    history.samples.map(([time]) => time),
    [300, 500]
  );
});

test('a life has only the runs of its own process, and a run without an id is looked up again', () => {
  const [history, life] = [new History(), new Life(kernelRow({ started: 900 }))];
  history.add({ ...EMPTY, cells: [run('old', 800), run('new', 950), run(null, 960)] }, () => undefined);
  life.addRuns(history.cells);
  assert.deepEqual([...life.runs.keys()], ['new']);
  history.add(EMPTY, () => 'found');
  life.addRuns(history.cells);
  assert.deepEqual([...life.runs.keys()], ['new', 'found']);
});

test('a cell keeps its figure through runs that take nothing, until one moves memory', () => {
  const life = new Life(kernelRow());
  const runs = [run('a', 10, 2 ** 30), run('a', 20), run('a', 30, -(2 ** 30)), run('a', 40)];
  const shown = runs.map((_, last) => {
    life.addRuns(runs.slice(0, last + 1));
    return life.runs.get('a')?.started;
  });
  assert.deepEqual(shown, [10, 10, 30, 40]);
});

test('only a task under way and the report of the restart that began it reach the next life', () => {
  const outcome = { text: 'Done.', failed: false, lasting: true };
  const works = [{ progress: 'Restarting…' }, { outcome, restarted: 51 }, { outcome, restarted: 49 }, { outcome }];
  const next = works.map(work =>
    Object.assign(new Life(kernelRow()), { work, census: { parts: [], time: 2 } }).following(kernelRow({ started: 50 }))
  );
  assert.deepEqual(
    next.map(life => life.work),
    [works[0], works[1], {}, {}]
  );
  assert.ok(next.every(life => !life.census));
});

test('namesakes are told apart by their folders, or else by their ids', () => {
  const paths = ['x/a/t.ipynb', 'x/b/t.ipynb', 't.ipynb', 'x/u.ipynb', 'Console 1', 'Console 1', null];
  const kernels = paths.map((notebook, index) => kernelRow({ id: `k${index}`, notebook }));
  nameKernels(kernels);
  assert.deepEqual(
    kernels.map(kernel => kernel.name),
    ['a/t.ipynb', 'b/t.ipynb', 't.ipynb', 'u.ipynb', 'Console 1 (k4)', 'Console 1 (k5)', 'Kernel k6']
  );
});

test('marks on the timeline keep their order and their room, however many and wherever they are', () => {
  assert.deepEqual(
    spread(
      [
        [10, 50],
        [50, 50],
        [50, 50],
        [90, 95]
      ],
      2
    ),
    [
      [10, 46],
      [46, 48],
      [48, 50],
      [90, 95]
    ]
  );
  for (const at of [0, 50, 100]) {
    const places = spread(
      Array.from({ length: 100 }, () => [at, at]),
      2
    );
    assert.deepEqual(
      places,
      places.map((_, index) => [index, index + 1])
    );
  }
});
