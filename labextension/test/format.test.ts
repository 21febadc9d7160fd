import assert from 'node:assert/strict';
import { test } from 'node:test';
import { parseFinding } from '../src/finding';
import {
  formatBytes,
  formatChange,
  formatDuration,
  formatShare,
  GIB,
  kernelName,
  MIB,
  processName
} from '../src/format';
import { kernelRow, processRow } from './server';

test('a size has one decimal from a GiB to 100, and never reads 1024', () => {
  const sizes = [0, 1023, 1023.6 * MIB, 300 * MIB, 7.77 * GIB, 99.96 * GIB, -2 * GIB];
  assert.deepEqual(sizes.map(formatBytes), ['0 B', '1023 B', '1.0 GiB', '300 MiB', '7.8 GiB', '100 GiB', '−2.0 GiB']);
});

test('an unknown size is not shown as zero', () => {
  assert.equal(formatBytes(null), 'unknown');
  assert.equal(formatShare(null, 8 * GIB), 'unknown / 8.0 GiB');
  assert.equal(formatShare(GIB, null), '1.0 GiB');
});

test('a change has its sign', () => {
  assert.deepEqual([MIB, 0, -MIB].map(formatChange), ['+1 MiB', '0 B', '−1 MiB']);
});

test('a share gives its unit once where both parts have the same', () => {
  const shares = [1.2 * GIB, 300 * MIB, 0].map(used => formatShare(used, 8 * GIB));
  assert.deepEqual(shares, ['1.2 / 8.0 GiB', '300 MiB / 8.0 GiB', '0 / 8.0 GiB']);
});

test('a duration takes the unit that suits it', () => {
  const durations = [-1, 59, 60, 89 * 60, 90 * 60, 48 * 3600].map(formatDuration);
  assert.deepEqual(durations, ['0 s', '59 s', '1 min', '89 min', '2 h', '2 days']);
});

test('what has no name goes by its id', () => {
  assert.equal(kernelName(kernelRow()), 'train.ipynb');
  assert.equal(kernelName(kernelRow({ id: '0123456789', notebook: null })), 'Kernel 01234567');
  assert.equal(processName(processRow()), 'python (pid 9)');
  assert.equal(processName(processRow({ name: null })), 'Process 9');
});

test('a saved Finding is refused if it is malformed or newer, and its fields become text', () => {
  const saved = { version: 1, kind: 'gpu_oom', summary: 'Full.' };
  for (const data of [null, 'text', { ...saved, version: 2 }, { ...saved, summary: 1 }]) {
    assert.equal(parseFinding(data), null);
  }
  const finding = parseFinding({ ...saved, cause: {}, actions: [7, { type: 'code', label: [], code: 'x' }] });
  assert.equal(finding?.cause, 'unknown');
  const noFix = { cells: [], diff: null, saves_bytes: null, changes_results: false, kernel_id: null };
  assert.deepEqual(finding.actions, [{ type: 'code', label: '', code: 'x', ...noFix }]);
  assert.deepEqual(finding.held, []);
});

test('the rows and the cells of a doctored Finding become text and counts', () => {
  const held = [{ category: 3, bytes: -1, names: ['a', {}], where: [] }];
  const finding = parseFinding({ version: 1, kind: 'gpu_oom', summary: '', held, actions: [{ cells: ['x', 1] }] });
  assert.deepEqual(finding?.held, [{ category: 'unattributed', bytes: 0, names: ['a'], where: null }]);
  assert.deepEqual(finding.actions[0].cells, ['x']);
});
