import { CellUse, Finding, Sample, Timeline, TimelineEvent } from '../records';

export const HISTORY_SECONDS = 600;

const MOST_CELLS = 500;
const MOST_FINDINGS = 5;
const RETRIED_CELLS = 10;

/** One kernel's recent past, built from the pieces of timeline that each snapshot brings. It outlives restarts. */
export class History {
  samples: Sample[] = [];
  cells: CellUse[] = [];
  events: TimelineEvent[] = [];
  findings: Finding[] = [];
  until: number | undefined;

  /** `findCell` is for a run that the kernel was given no id for, as when the server runs the cells. */
  add(piece: Timeline, findCell: (use: CellUse) => string | undefined): void {
    const oldest = piece.until - HISTORY_SECONDS;
    const samples = [...this.samples, ...piece.samples];
    // The last sample before the window says where the curve enters it.
    this.samples = samples.filter((_, index) => (samples[index + 1]?.[0] ?? Infinity) > oldest);
    this.cells = [...this.cells, ...piece.cells].slice(-MOST_CELLS);
    this.events = [...this.events, ...piece.events].filter(event => event.time > oldest);
    this.findings = [...this.findings, ...piece.findings].slice(-MOST_FINDINGS);
    this.until = piece.until;
    // The page may learn a cell's execution count later than the server reports its run.
    const unnamed = this.cells.slice(-Math.max(piece.cells.length, RETRIED_CELLS)).filter(use => !use.cell_id);
    unnamed.forEach(use => (use.cell_id = findCell(use) ?? null));
  }
}
