import { Kernel as Kernels, KernelMessage } from '@jupyterlab/services';
import { CommandArguments } from '../commandIds';
import { FINDING_MIME_TYPE, parseFinding } from '../finding';
import { Finding } from '../records';
import { trans } from '../translation';

/** With what `loadNbgpu` sends, the only code that this extension sends to a kernel. No text from a notebook is one. */
export type Magic = `%gpu_${string}`;

const IS_LOADED = "'nbgpu' in __import__('IPython').get_ipython().extension_manager.loaded";

export interface Printed {
  stdout: string;
  /** Both streams, without the lines that counted progress. */
  text: string;
  finding?: Finding;
}

/** What a reply tells the panel beside its words. */
export interface Facts {
  /** Why the kernel refused, if the panel can do something about it. */
  refusal?: string;
  losses?: string;
  incomplete?: boolean;
}

export interface Answer extends Printed {
  facts: Facts;
}

/** The kernel refused; the message is what it printed. */
export class MagicError extends Error {
  constructor(
    message: string,
    readonly facts: Facts = {}
  ) {
    super(message);
  }
}

/** Runs a magic outside the notebook's history. `onProgress` gets each newest line. */
export async function runMagic(
  kernel: Kernels.IKernelConnection,
  code: Magic,
  onProgress?: (line: string) => void
): Promise<Answer> {
  return (await execute(kernel, { code }, onProgress)).printed;
}

/** A silent request is no cell to the kernel's hooks, and no work to whoever counts its idle time. */
export async function askSilently(kernel: Kernels.IKernelConnection, code: Magic): Promise<string> {
  return (await execute(kernel, { code, silent: true })).printed.stdout;
}

/** Runs `work`, and tells whether this page sent the kernel a cell meanwhile. */
export async function noticingCells<T>(
  kernel: Kernels.IKernelConnection,
  work: () => Promise<T>
): Promise<{ value: T; hadCell: boolean }> {
  let hadCell = false;
  const notice = (_: unknown, { msg, direction }: Kernels.IAnyMessageArgs) => {
    const isRequest = direction === 'send' && msg.header.msg_type === 'execute_request';
    hadCell ||= isRequest && (msg as KernelMessage.IExecuteRequestMsg).content.store_history !== false;
  };
  kernel.anyMessage.connect(notice);
  const value = await work().finally(() => kernel.anyMessage.disconnect(notice));
  return { value, hadCell };
}

export async function loadNbgpu(kernel: Kernels.IKernelConnection): Promise<void> {
  // IPython reports success when a folder called nbgpu is all that it found.
  const { printed, values } = await execute(kernel, {
    code: '%load_ext nbgpu',
    user_expressions: { loaded: IS_LOADED }
  });
  if (values?.loaded?.data?.['text/plain'] === 'False') {
    throw new MagicError(printed.text);
  }
}

type Values = Partial<Record<string, { data?: Record<string, unknown> }>>;

async function execute(
  kernel: Kernels.IKernelConnection,
  request: KernelMessage.IExecuteRequestMsg['content'],
  onProgress?: (line: string) => void
): Promise<{ printed: Answer; values?: Values }> {
  const printed: Printed = { stdout: '', text: '' };
  const future = kernel.requestExecute({ ...request, store_history: false, allow_stdin: false, stop_on_error: false });
  future.onIOPub = message => {
    if (KernelMessage.isStreamMsg(message)) {
      printed.stdout += message.content.name === 'stdout' ? message.content.text : '';
      printed.text += message.content.text;
      onProgress?.(
        tidy(
          printed.text
            .trimEnd()
            .split(/[\r\n]/)
            .pop() ?? ''
        )
      );
    } else if (KernelMessage.isDisplayDataMsg(message)) {
      printed.finding = parseFinding(message.content.data[FINDING_MIME_TYPE]) ?? printed.finding;
    }
  };
  const { content } = await future.done.catch(() => {
    throw new Error(trans.__('The kernel ended before it answered.'));
  });
  const text = tidy(withoutProgress(printed.text));
  const { payload } = content as { payload?: (Facts & { source?: unknown })[] };
  const facts: Facts = payload?.find(item => item.source === 'nbgpu') ?? {};
  if (content.status === 'ok') {
    return { printed: { ...printed, text, facts }, values: content.user_expressions as Values };
  }
  const reason = content.status === 'error' ? content.evalue : trans.__('The kernel did not run the request.');
  throw new MagicError(text.includes(tidy(reason)) ? text : `${text}\n${reason}`.trim(), facts);
}

/** Checks only that each value is one harmless word. What the values mean is for the kernel to judge. */
export function configMagic({ limit, device, growth }: CommandArguments): Magic {
  const words: string[] = [];
  if (limit !== undefined) {
    const size =
      limit
        .normalize('NFKC')
        .trim()
        .replace(/(\d) +(?=[a-z%])/i, '$1') || 'none';
    if (!/^[\w.,][\w.,%]{0,30}$/.test(size)) {
      throw new Error(trans.__('That is not a size; write it like 4GB, 512MB or 50%.'));
    }
    words.push('--limit', size);
  }
  if (device !== undefined) {
    if (!/^(auto|all|\d+(,\d+)*)$/.test(device)) {
      throw new Error(trans.__('That is not a device; write it like auto, 1 or 0,2.'));
    }
    words.push('--device', device);
  }
  if (growth !== undefined) {
    words.push(growth ? '--growth' : '--no-growth');
  }
  return `%gpu_config ${words.join(' ')}`;
}

/** Leaves out what libraries log meanwhile, as TensorFlow does by the page. */
export function ownWords({ stdout }: Printed): string {
  const lines = withoutProgress(stdout).split('\n');
  return tidy(lines.filter(line => line.startsWith('nbgpu: ')).join('\n'));
}

function withoutProgress(text: string): string {
  return text.replace(/\r[^\r\n]+\n?/g, '');
}

function tidy(text: string): string {
  return text.replace(/^(nbgpu|UsageError): /gm, '').trim();
}
