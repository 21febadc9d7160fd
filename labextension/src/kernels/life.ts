import { GPU_WORTH_SHOWING, RAM_WORTH_SHOWING } from '../cellUse';
import { CommandID } from '../commandIds';
import { CellUse, Finding, Held, Holdings, Kernel } from '../records';

export interface Outcome {
  text: string;
  failed: boolean;
  /** It outlasts the cells that run next. */
  lasting?: boolean;
  /** What can be done instead. */
  offer?: CommandID;
}

/** What this page is doing to a kernel, or last did. */
export interface Work {
  progress?: string;
  outcome?: Outcome;
  finding?: Finding;
  holdings?: Holdings;
  /** The server's time for the restart that the outcome reports. */
  restarted?: number | null;
}

/** What held the kernel's memory at an idle moment. */
export interface Census {
  parts: Held[];
  time: number;
}

/** All that this page knows of one process of a kernel. Nothing else keeps any of it, so it ends with the process. */
export class Life {
  work: Work = {};
  census: Census | undefined;
  /** For each cell, by its id, the run that says what it took. */
  readonly runs = new Map<string, CellUse>();

  private readonly pid: number | null;
  private readonly started: number | null;

  constructor({ pid, started }: Kernel) {
    [this.pid, this.started] = [pid, started];
  }

  /** This life, or the one that has followed it. Only a task under way and a restart's report carry over. */
  following(kernel: Kernel): Life {
    if (kernel.pid === this.pid && kernel.started === this.started) {
      return this;
    }
    const next = new Life(kernel);
    const { progress, restarted } = this.work;
    if (progress || (restarted && restarted >= (kernel.started ?? 0))) {
      next.work = this.work;
    }
    return next;
  }

  /** Oldest first. They may be of earlier processes, or known already. */
  addRuns(runs: CellUse[]): void {
    for (const run of this.pid === null ? [] : runs) {
      const known = run.cell_id ? this.runs.get(run.cell_id) : undefined;
      if (run.cell_id && run.started >= (this.started ?? 0) && (!known || replaces(run, known))) {
        this.runs.set(run.cell_id, run);
      }
    }
  }
}

/** A cell that is run again often takes nothing new, since it drops what it made before. It still holds that much. */
function replaces(run: CellUse, known: CellUse): boolean {
  const [change, least] =
    (known.gpu_delta_bytes ?? 0) >= GPU_WORTH_SHOWING || Math.abs(run.gpu_delta_bytes ?? 0) >= GPU_WORTH_SHOWING
      ? (['gpu_delta_bytes', GPU_WORTH_SHOWING] as const)
      : (['ram_delta_bytes', RAM_WORTH_SHOWING] as const);
  const stillHolds = (known[change] ?? 0) >= least && Math.abs(run[change] ?? 0) < least;
  return run.started > known.started && (!stillHolds || run.grows || run.first_line !== known.first_line);
}
