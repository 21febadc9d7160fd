type Span = [left: number, right: number];

/** Moves spans along an axis from 0 to 100, in their order, until none overlap and each is as wide as there is room for. */
export function spread(spans: Span[], wanted: number): Span[] {
  const width = Math.min(wanted, 100 / spans.length);
  const placed: Span[] = [];
  let edge = 100;
  for (let index = spans.length - 1; index >= 0; index--) {
    const [from, to] = spans[index];
    const right = Math.min(edge, Math.max(to, (index + 1) * width));
    edge = Math.max(index * width, Math.min(from, right - width));
    placed[index] = [edge, right];
  }
  return placed;
}
