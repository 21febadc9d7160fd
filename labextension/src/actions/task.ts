import { Notification } from '@jupyterlab/apputils';
import { CommandID } from '../commandIds';
import { kernelName, messageOf } from '../format';
import { Work } from '../kernels/life';
import { Model } from '../model';
import { Kernel } from '../records';

const TOAST_MS = 8000;
/** JupyterLab cuts a longer notification. */
const TOAST_LENGTH = 140;

export interface Result extends Pick<Work, 'finding' | 'holdings' | 'restarted'> {
  text?: string;
  /** It worked only in part. */
  warning?: boolean;
  /** For a text too long for the notification, which says this instead. The panel shows the text until dismissed. */
  headline?: string;
  /** It was refused, and this can be done instead. */
  offer?: CommandID;
}

/** The panel shows it until dismissed, since a cell that is already queued would clear it unread. */
export class LastingError extends Error {}

export type Progress = (text: string) => void;
export type Task = (progress: Progress) => Promise<Result>;

/** Runs one task on a kernel, and shows its progress and end in the panel, and in a notification unless `quiet`. */
export async function runTask(model: Model, kernel: Kernel, task: Task, quiet = false): Promise<boolean> {
  const toast = quiet ? null : new Toast(kernel);
  let result: Result;
  let [failed, lasting] = [false, false];
  try {
    result = await task(progress => {
      model.setWork(kernel.id, { progress });
      toast?.show(progress, 'in-progress');
    });
  } catch (error) {
    result = { text: messageOf(error) };
    [failed, lasting] = [true, error instanceof LastingError];
  }
  const { text, warning, headline, offer, ...details } = result;
  const manner = headline
    ? { failed: Boolean(warning), lasting: true }
    : offer
      ? { failed: true, offer }
      : { failed, ...(lasting && { lasting }) };
  model.setWork(kernel.id, { ...details, outcome: text ? { text, ...manner } : undefined });
  model.hurry();
  toast?.show(headline ?? text, failed ? 'error' : warning ? 'warning' : 'success');
  return !failed;
}

/** One notification that changes as a task goes on. */
class Toast {
  private id: string | null = null;

  constructor(private readonly kernel: Kernel) {}

  show(text: string | undefined, type: Notification.TypeOptions): void {
    if (!text) {
      return this.id ? Notification.dismiss(this.id) : undefined;
    }
    const [name, said] = [kernelName(this.kernel), text.replace(/\s*\n/g, ' ')];
    const message = name.length + said.length < TOAST_LENGTH - 3 ? `${name} · ${said}` : said;
    const autoClose = type === 'success' ? TOAST_MS : false;
    if (!this.id || !Notification.update({ id: this.id, message, type, autoClose })) {
      this.id = Notification.emit(message, type, { autoClose });
    }
  }
}
