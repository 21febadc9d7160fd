import { ServerConnection } from '@jupyterlab/services';
import { Poll } from '@lumino/polling';
import { Signal } from '@lumino/signaling';
import { Api } from './api';
import { nameKernels } from './format';
import { History } from './kernels/history';
import { Life, Work } from './kernels/life';
import { DEFAULT_PREFERENCES, Preferences } from './preferences';
import { CellUse, Kernel, Restart, Snapshot } from './records';

const SHORTEST_GAP_MS = 1000;
const IDLE_EXTRA_MS = 300;
const CLOSED_PANEL_FACTOR = 5;
const HURRY_MS = 4000;
const MISSING_SERVER_MS = 60_000;
const OLD_SAMPLE_SECONDS = 10;

export type Connection = 'loading' | 'live' | 'unreachable' | 'missing' | 'refused' | 'incompatible';

/** What this page keeps for a kernel id. */
interface Followed {
  life: Life;
  history?: History;
  restartTime?: number;
}

/** Everything that the views draw. It alone asks the server for snapshots. */
export class Model {
  readonly changed = new Signal<this, void>(this);

  connection: Connection = 'loading';
  /** The last good one, kept while the server cannot be reached. */
  snapshot: Snapshot | null = null;
  /** The server's own words, if it answered the last request with an error. */
  refusal: string | null = null;
  preferences: Preferences = DEFAULT_PREFERENCES;
  currentId: string | null = null;
  /** The name of the notebook or console in front, which may have no kernel. */
  currentTitle: string | null = null;
  panelOpen = false;

  private followed = new Map<string, Followed>();
  private readonly poll: Poll;
  private askedAt = -Infinity;
  private answeredAt = 0;
  private hurryUntil = 0;
  private asking = false;
  private failures = 0;

  constructor(
    readonly api: Api,
    private readonly findCell: (kernelId: string, use: CellUse) => string | undefined
  ) {
    this.poll = new Poll({ name: 'nbgpu', factory: () => this.ask(), standby: () => document.hidden });
    document.addEventListener('visibilitychange', () => this.hurry());
  }

  get current(): Kernel | undefined {
    return this.kernel(this.currentId);
  }

  /** The age of the figures in seconds, once they are too old to pass as current. */
  get staleSeconds(): number | null {
    if (!this.snapshot || (this.connection === 'live' && this.snapshot.age_seconds < OLD_SAMPLE_SECONDS)) {
      return null;
    }
    return this.snapshot.age_seconds + (performance.now() - this.answeredAt) / 1000;
  }

  kernel(id: string | null | undefined): Kernel | undefined {
    return this.snapshot?.kernels.find(kernel => kernel.id === id);
  }

  history(id: string | null | undefined): History | undefined {
    return this.followed.get(id ?? '')?.history;
  }

  life(id: string | null | undefined): Life | undefined {
    return this.followed.get(id ?? '')?.life;
  }

  work(id: string): Work {
    return this.life(id)?.work ?? {};
  }

  setWork(id: string, work: Work): void {
    const life = this.life(id);
    if (life) {
      life.work = work;
      this.changed.emit();
    }
  }

  /** True if this restart is news. One from before the kernel was first noted is not. */
  noteRestart(id: string, restart: Restart | null): boolean {
    const followed = this.followed.get(id);
    const [known, time] = [followed?.restartTime, restart?.time ?? 0];
    if (followed) {
      followed.restartTime = Math.max(known ?? 0, time);
    }
    return known !== undefined && time > known;
  }

  /** A report or a list of variables is out of date once another cell runs. */
  forgetOutcome(id: string | null): void {
    if (id && !this.work(id).progress && !this.work(id).outcome?.lasting && Object.keys(this.work(id)).length) {
      this.setWork(id, {});
    }
  }

  setCurrent(id: string | null, title: string | null = null): void {
    if (id !== this.currentId || title !== this.currentTitle) {
      [this.currentId, this.currentTitle] = [id, title];
      this.changed.emit();
      this.hurry();
    }
  }

  setPanelOpen(open: boolean): void {
    this.panelOpen = open;
    this.reschedule();
  }

  setPreferences(preferences: Preferences): void {
    this.preferences = preferences;
    this.changed.emit();
    this.reschedule();
  }

  /** Something has just happened to a kernel: ask at the fastest rate for a few seconds. */
  hurry(): void {
    this.hurryUntil = performance.now() + HURRY_MS;
    this.reschedule();
  }

  private get interval(): number {
    if (this.connection === 'missing') {
      return MISSING_SERVER_MS;
    }
    if (this.failures) {
      return SHORTEST_GAP_MS * Math.min(2 ** (this.failures - 1), 10);
    }
    if (performance.now() < this.hurryUntil) {
      return SHORTEST_GAP_MS;
    }
    const factor = this.panelOpen ? 1 : CLOSED_PANEL_FACTOR;
    return SHORTEST_GAP_MS * this.preferences.refreshSeconds * factor + this.idleExtra;
  }

  /** Counted from when the server took its sample, so figures get no older for it, and tabs come to share samples. */
  private get idleExtra(): number {
    const { snapshot } = this;
    const isIdle = snapshot?.kernels.every(kernel => kernel.state !== 'busy');
    return snapshot && isIdle ? Math.max(0, IDLE_EXTRA_MS - 1000 * snapshot.age_seconds) : 0;
  }

  /** Counts from the last request, so that no run of events makes more than one a second. */
  private reschedule(): void {
    if (!this.asking) {
      const interval = Math.max(0, this.askedAt + this.interval - performance.now());
      void this.poll.schedule({ interval, phase: 'refreshed' });
    }
  }

  private async ask(): Promise<void> {
    const kernelId = this.currentId;
    this.asking = true;
    this.askedAt = performance.now();
    try {
      this.accept(await this.api.snapshot(kernelId, this.history(kernelId)?.until), kernelId);
      this.failures = 0;
    } catch (error) {
      this.connection = connectionAfter(error);
      this.refusal = error instanceof ServerConnection.ResponseError ? error.message : null;
      this.failures++;
    }
    this.asking = false;
    this.changed.emit();
    this.reschedule();
  }

  private accept(snapshot: Snapshot, kernelId: string | null): void {
    if (snapshot.version !== 1) {
      this.connection = 'incompatible';
      return;
    }
    this.connection = 'live';
    nameKernels(snapshot.kernels);
    this.snapshot = snapshot;
    this.answeredAt = performance.now();
    this.followed = new Map(
      snapshot.kernels.map(kernel => {
        const known = this.followed.get(kernel.id);
        return [kernel.id, { ...known, life: known?.life.following(kernel) ?? new Life(kernel) }];
      })
    );
    const followed = this.followed.get(kernelId ?? '');
    if (kernelId && followed && snapshot.timeline) {
      followed.history ??= new History();
      followed.history.add(snapshot.timeline, use => this.findCell(kernelId, use));
      followed.life.addRuns(followed.history.cells);
    }
  }
}

function connectionAfter(error: unknown): Connection {
  const status = error instanceof ServerConnection.ResponseError ? error.response.status : null;
  if (status === 404) {
    return 'missing';
  }
  return status === 401 || status === 403 ? 'refused' : 'unreachable';
}
