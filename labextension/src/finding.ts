import { Finding } from './records';

export const FINDING_MIME_TYPE = 'application/vnd.nbgpu.finding+json';

const MOST_ITEMS = 50;

type Fields = Record<string, unknown>;

const isFields = (value: unknown): value is Fields => typeof value === 'object' && value !== null;
const text = (value: unknown) => (typeof value === 'string' ? value : null);
const count = (value: unknown) => (typeof value === 'number' && value >= 0 ? value : null);
const texts = (value: unknown) =>
  Array.isArray(value) ? value.slice(0, MOST_ITEMS).flatMap(item => text(item) ?? []) : [];
const items = (value: unknown) => (Array.isArray(value) ? value.slice(0, MOST_ITEMS).filter(isFields) : []);

/** Reads a notebook's output, which anyone may have written. Null if it is malformed, or from a later release. */
export function parseFinding(data: unknown): Finding | null {
  if (!isFields(data) || data.version !== 1 || typeof data.kind !== 'string' || typeof data.summary !== 'string') {
    return null;
  }
  return {
    kind: data.kind,
    summary: data.summary,
    cause: text(data.cause) ?? 'unknown',
    confidence: text(data.confidence) ?? 'possible',
    evidence: items(data.evidence).map(item => ({
      label: text(item.label) ?? '',
      value: text(item.value) ?? '',
      verbatim: item.verbatim === true
    })),
    actions: items(data.actions).map(item => ({
      type: text(item.type) ?? '',
      label: text(item.label) ?? '',
      code: text(item.code),
      cells: texts(item.cells),
      diff: text(item.diff),
      saves_bytes: count(item.saves_bytes),
      changes_results: item.changes_results === true,
      kernel_id: text(item.kernel_id)
    })),
    held: items(data.held).map(item => ({
      category: text(item.category) ?? 'unattributed',
      bytes: count(item.bytes) ?? 0,
      names: texts(item.names),
      where: text(item.where)
    })),
    pattern: text(data.pattern),
    run_id: text(data.run_id),
    cell_id: text(data.cell_id),
    time: typeof data.time === 'number' ? data.time : null
  };
}
