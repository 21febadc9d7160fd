import { NotebookActions, NotebookPanel } from '@jupyterlab/notebook';
import { Kernel as Kernels, ServiceManager } from '@jupyterlab/services';
import { CommandArguments, CommandIDs } from '../commandIds';
import { cellIndex, Documents } from '../documents';
import { joinParts, messageOf } from '../format';
import { Model } from '../model';
import { Holdings, Kernel, Restart } from '../records';
import { trans } from '../translation';
import { CensusTaker } from './census';
import { confirmPartialKeep, confirmRestart, confirmShutDown, Consent } from './confirm';
import {
  Answer,
  configMagic,
  loadNbgpu,
  Magic,
  MagicError,
  noticingCells,
  ownWords,
  Printed,
  runMagic
} from './magics';
import { describeRestart, restartThrough } from './restart';
import { LastingError, Progress, Result, runTask, Task } from './task';

/** What the commands do to a kernel. Nothing here runs but on the user's request. */
export class Actions {
  /** From the click until the new kernel answers, so that a double click is one restart. */
  private readonly restarting = new Set<string>();

  constructor(
    private readonly model: Model,
    private readonly documents: Documents,
    private readonly services: ServiceManager.IManager,
    private readonly census: CensusTaker
  ) {}

  readonly canAct = (kernel: Kernel): boolean => this.model.connection === 'live' && !this.restarting.has(kernel.id);

  /** A magic would wait behind a running cell for as long as that takes. */
  readonly canAsk = (kernel: Kernel): boolean =>
    this.canAct(kernel) &&
    !this.model.work(kernel.id).progress &&
    !kernel.cell &&
    (this.census.isAsking(kernel.id) ||
      (this.documents.using(kernel.id)?.sessionContext.kernelDisplayStatus ?? kernel.state) === 'idle');

  /** True if the kernel was restarted. */
  async restart(kernel: Kernel): Promise<boolean> {
    let restart: Restart | undefined;
    await this.runRestart(kernel, async progress => {
      const consent = await this.consent(kernel, false);
      restart = consent ? await this.restartNow(kernel, consent, progress) : undefined;
      return restart ? resultOf(restart) : {};
    });
    return restart !== undefined;
  }

  async restartAndRun(kernel: Kernel, cellId: string | undefined): Promise<void> {
    const panel = this.documents.notebook(kernel.id);
    const target = cellId ?? panel?.content.activeCell?.model.id;
    if (!panel || !target || cellIndex(panel, target) < 0) {
      await runTask(this.model, kernel, () => Promise.reject(new Error(trans.__('That cell is no longer there.'))));
    } else if (await this.restart(kernel)) {
      await runUpTo(panel, target);
    }
  }

  restartAndKeep(kernel: Kernel): Promise<boolean> {
    return this.runRestart(kernel, async progress => {
      const consent = await this.consent(kernel, true);
      const kept = consent && (await this.keep(kernel, progress));
      if (!consent || !kept) {
        return {};
      }
      let queued: Promise<Answer | null> = Promise.resolve(null);
      const queueRestore = () => (queued = this.restoreFirst(kernel, progress));
      const restart = resultOf(await this.restartNow(kernel, consent, progress, queueRestore));
      progress(trans.__('Bringing variables back…'));
      const restored = await queued
        .then(answer => answer ?? this.restoreAgain(kernel, progress))
        .then(
          answer => ({ text: ownWords(answer), warning: answer.facts.incomplete }),
          error => ({
            text: trans.__('%1 The variables stay on disk for %2.', messageOf(error), '%gpu_restore'),
            warning: true
          })
        );
      const warning = restart.warning || restored.warning;
      return {
        text: joinParts([restart.text, ownWords(kept), restored.text], '\n'),
        warning,
        restarted: restart.restarted,
        headline: restored.warning
          ? trans.__('Restarted, but not everything is back. The GPU panel says what.')
          : restart.text
      };
    });
  }

  shutDown(kernel: Kernel): Promise<boolean> {
    return runTask(this.model, kernel, async progress => {
      if (await confirmShutDown(kernel)) {
        progress(trans.__('Shutting down…'));
        const session = [...this.services.sessions.running()].find(session => session.kernel?.id === kernel.id);
        await (session ? this.services.sessions.shutdown(session.id) : this.services.kernels.shutdown(kernel.id));
      }
      return {};
    });
  }

  /** Runs a magic, and shows what it prints. */
  report(kernel: Kernel, magic: Magic, doing: string): Promise<boolean> {
    return runTask(this.model, kernel, progress => this.ask(kernel, magic, doing, progress));
  }

  park(kernel: Kernel): Promise<boolean> {
    return runTask(this.model, kernel, progress =>
      this.ask(kernel, '%gpu_park', trans.__('Parking…'), progress).then(
        answer => ({ text: sentence(ownWords(answer)) }),
        error => {
          if (error instanceof MagicError && error.facts.refusal === 'needs_restart') {
            return { text: error.message, warning: true, offer: CommandIDs.restartKeep };
          }
          throw error;
        }
      )
    );
  }

  who(kernel: Kernel): Promise<boolean> {
    const task = async (progress: Progress) => {
      const { stdout } = await this.ask(kernel, '%gpu_who --json', trans.__('Measuring variables…'), progress);
      return { holdings: JSON.parse(stdout) as Holdings };
    };
    return runTask(this.model, kernel, task, true);
  }

  configure(kernel: Kernel, changes: CommandArguments): Promise<boolean> {
    const task = (progress: Progress) => this.ask(kernel, configMagic(changes), trans.__('Applying…'), progress);
    return runTask(this.model, kernel, task, true);
  }

  private runRestart(kernel: Kernel, task: Task): Promise<boolean> {
    this.restarting.add(kernel.id);
    return runTask(this.model, kernel, progress => task(progress).finally(() => this.restarting.delete(kernel.id)));
  }

  private async consent(kernel: Kernel, keeping: boolean): Promise<Consent | null> {
    await this.census.ended(kernel.id);
    const { busy, detached } = await this.model.api.obstacles(kernel.id);
    const isCurrent = kernel.id === this.model.currentId && this.documents.isInSight(kernel.id);
    return confirmRestart(kernel, {
      busy: busy || this.documents.hasRunningCell(kernel.id),
      detached,
      isCurrent,
      keeping
    });
  }

  private async restartNow(
    kernel: Kernel,
    { endDetached }: Consent,
    progress: Progress,
    onBegun?: () => unknown
  ): Promise<Restart> {
    progress(trans.__('Restarting…'));
    const restart = () => this.model.api.restart(kernel.id, endDetached);
    const session = this.documents.using(kernel.id)?.sessionContext;
    const result = await (session ? restartThrough(session, restart, onBegun) : restart());
    this.model.noteRestart(kernel.id, result);
    return result;
  }

  /** Null if something cannot be kept and the user would rather not restart. */
  private async keep(kernel: Kernel, progress: Progress): Promise<Printed | null> {
    progress(trans.__('Saving variables…'));
    if (!kernel.run_id) {
      await this.load(kernel);
    }
    return this.save(kernel, '%gpu_keep', progress)
      .catch(async error => {
        if (!(error instanceof MagicError && error.facts.refusal === 'needs_force')) {
          throw error;
        }
        const isWanted = await confirmPartialKeep(error.facts.losses ?? error.message);
        return isWanted ? this.save(kernel, '%gpu_keep --force', progress) : null;
      })
      .catch(error => {
        throw new LastingError(trans.__('Not restarted. %1', messageOf(error)), { cause: error });
      });
  }

  private async save(kernel: Kernel, magic: Magic, progress: Progress): Promise<Printed> {
    const { value, hadCell } = await this.connected(kernel, connection =>
      noticingCells(connection, () => this.magic(kernel, magic, progress))
    );
    if (hadCell) {
      throw new Error(trans.__('A cell was run while saving, and a restart would lose its work. Try again after it.'));
    }
    return value;
  }

  /** Both requests go at once, so that a cell run during the restart waits behind them and finds its variables. */
  private async restoreFirst(kernel: Kernel, progress: Progress): Promise<Answer | null> {
    try {
      return (await Promise.all([this.load(kernel), this.magic(kernel, '%gpu_restore --gpu', progress)]))[1];
    } catch {
      return null;
    }
  }

  /** Another page's failing cell makes the kernel skip requests, and a kernel's own older nbgpu has no `--gpu`. */
  private async restoreAgain(kernel: Kernel, progress: Progress): Promise<Answer> {
    await this.load(kernel);
    return this.magic(kernel, '%gpu_restore --gpu', progress).catch(error => {
      if (error instanceof MagicError) {
        return this.magic(kernel, '%gpu_restore', progress);
      }
      throw error;
    });
  }

  private async ask(kernel: Kernel, magic: Magic, doing: string, progress: Progress): Promise<Printed> {
    progress(doing);
    if (!kernel.run_id) {
      await this.load(kernel);
    }
    return this.magic(kernel, magic);
  }

  private async load(kernel: Kernel): Promise<void> {
    try {
      await this.connected(kernel, loadNbgpu);
    } catch (error) {
      const advice = trans.__(
        'nbgpu could not be loaded in this kernel; "nbgpu kernel add PYTHON" makes one that has it.'
      );
      throw new Error(`${advice}\n${messageOf(error)}`, { cause: error });
    }
  }

  private magic(kernel: Kernel, magic: Magic, progress?: Progress): Promise<Answer> {
    return this.connected(kernel, connection => runMagic(connection, magic, line => line && progress?.(line)));
  }

  /** A kernel whose notebook is closed gets a connection for the time being, which leaves its widgets alone. */
  private connected<T>(kernel: Kernel, work: (connection: Kernels.IKernelConnection) => Promise<T>): Promise<T> {
    const open = this.documents.using(kernel.id)?.sessionContext.session?.kernel;
    if (open) {
      return work(open);
    }
    const borrowed = this.services.kernels.connectTo({ model: { id: kernel.id, name: '' }, handleComms: false });
    return work(borrowed).finally(() => borrowed.dispose());
  }
}

function sentence(text: string): string {
  return text.charAt(0).toUpperCase() + text.slice(1);
}

export function resultOf(restart: Restart): Result {
  return { text: describeRestart(restart), warning: restart.remaining.length > 0, restarted: restart.time };
}

/** The cell itself is run too, as by JupyterLab's own command. */
async function runUpTo(panel: NotebookPanel, cellId: string): Promise<void> {
  const notebook = panel.content;
  const index = cellIndex(panel, cellId);
  if (index >= 0) {
    notebook.deselectAll();
    notebook.activeCellIndex = index;
    notebook.widgets.slice(0, index).forEach(cell => notebook.select(cell));
    await NotebookActions.run(notebook, panel.sessionContext);
  }
}
