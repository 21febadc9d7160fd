import { Kernel as Kernels } from '@jupyterlab/services';
import { Documents } from '../documents';
import { Life } from '../kernels/life';
import { Model } from '../model';
import { Holdings, Kernel } from '../records';
import { askSilently } from './magics';

/** A cell waits behind a census, so a kernel spends at most a tenth of its time on them. */
const REST_FACTOR = 9;
/** A kernel that does not answer in this time is busy after all. */
const PATIENCE_MS = 3000;

/** While the panel is open, asks the current kernel what holds its memory, once in each of its idle spells. */
export class CensusTaker {
  private readonly taken = new WeakMap<Life, string>();
  private asking: { kernelId: string; answer: Promise<void> } | null = null;
  private restUntil = 0;

  constructor(
    private readonly model: Model,
    private readonly documents: Documents
  ) {
    model.changed.connect(() => this.takeIfDue());
  }

  /** The kernel then says that it is busy, and is so only for a moment. */
  isAsking(kernelId: string): boolean {
    return this.asking?.kernelId === kernelId;
  }

  async ended(kernelId: string): Promise<void> {
    if (this.asking?.kernelId === kernelId) {
      await Promise.race([this.asking.answer, new Promise(resolve => setTimeout(resolve, PATIENCE_MS))]);
    }
  }

  private takeIfDue(): void {
    const { current, snapshot, panelOpen, preferences, staleSeconds } = this.model;
    const life = this.model.life(current?.id);
    const isWanted = panelOpen && preferences.showParts && staleSeconds === null;
    if (
      !current ||
      !snapshot ||
      !life ||
      !isWanted ||
      this.isAsking(current.id) ||
      performance.now() < this.restUntil
    ) {
      return;
    }
    const session = this.documents.using(current.id)?.sessionContext;
    const connection = session?.kernelDisplayStatus === 'idle' ? session.session?.kernel : null;
    const isFree = current.state === 'idle' && !life.work.progress && !this.documents.hasRunningCell(current.id);
    if (connection && isFree && hasParts(current) && this.taken.get(life) !== spellOf(current)) {
      this.taken.set(life, spellOf(current));
      this.asking = { kernelId: current.id, answer: this.take(connection, life, snapshot.time) };
    }
  }

  private async take(connection: Kernels.IKernelConnection, life: Life, time: number): Promise<void> {
    const began = performance.now();
    const { parts } = await askSilently(connection, '%gpu_who --json')
      .then(printed => JSON.parse(printed) as Holdings)
      // The last census stays, with its age.
      .catch(() => ({ parts: undefined }));
    life.census = parts ? { parts: parts.filter(part => !NOT_ITS_OWN.includes(part.category)), time } : life.census;
    this.restUntil = performance.now() + REST_FACTOR * Math.min(performance.now() - began, PATIENCE_MS);
    this.asking = this.isAsking(connection.id) ? null : this.asking;
    this.model.changed.emit();
  }
}

const NOT_ITS_OWN = ['others', 'unattributed'];

/** Only a framework's pools have parts to tell apart. */
export function hasParts(kernel: Kernel): boolean {
  return Boolean(kernel.run_id) && kernel.pools.length > 0 && !kernel.parked_bytes;
}

function spellOf({ idle_since, run_id, gpu_bytes, pools }: Kernel): string {
  return JSON.stringify([idle_since, run_id, gpu_bytes, pools.map(pool => pool.in_use_bytes)]);
}
