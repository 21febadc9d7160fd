/** The server's side of the routes, behind the real `Api`. */
import { ServerConnection } from '@jupyterlab/services';
import { Api } from '../src/api';
import { Model } from '../src/model';
import { Kernel, Obstacles, Process, Restart, Snapshot } from '../src/records';

export function kernelRow(fields: Partial<Kernel> = {}): Kernel {
  return {
    id: 'k1',
    notebook: 'runs/train.ipynb',
    pid: 7,
    gpu_bytes: 0,
    gpu_source: 'driver',
    death: null,
    ram_bytes: 0,
    state: 'idle',
    idle_since: null,
    remote: false,
    last_restart: null,
    problem: null,
    run_id: 'k1.1',
    settings: null,
    pools: [],
    cell: null,
    parked_bytes: 0,
    in_force: null,
    started: 1,
    ...fields
  };
}

export function processRow(fields: Partial<Process> = {}): Process {
  return { pid: 9, used_bytes: null, kernel_id: null, name: 'python', user: 'me', own: true, ...fields };
}

export class Server {
  readonly requests: string[] = [];
  /** Every request gets this status, while it is set. */
  refusal: number | null = null;
  obstacles: Obstacles = { busy: false, detached: [] };
  restart: Restart = { freed_bytes: 2 ** 31, remaining: [], note: null, time: 5 };
  snapshot: Snapshot = {
    version: 1,
    devices: [],
    host: { total_bytes: 8, available_bytes: 4, shm_total_bytes: 2, shm_used_bytes: 1, limited_by: 'machine' },
    kernels: [kernelRow()],
    gpu_problem: null,
    time: 1000,
    age_seconds: 0
  };

  /** The bodies of the restarts that were asked for. */
  readonly restarts: unknown[] = [];

  model(): Model {
    const fetch = (request: RequestInfo) => this.answer(request as Request);
    const settings = ServerConnection.makeSettings({ baseUrl: 'http://localhost/', fetch, Request, Headers });
    return new Model(new Api(settings), () => undefined);
  }

  private async answer(request: Request): Promise<Response> {
    const route = request.url.split('nbgpu/api/')[1];
    this.requests.push(route);
    if (this.refusal) {
      return new Response(JSON.stringify({ message: 'Not today.' }), { status: this.refusal });
    }
    if (request.method === 'POST') {
      this.restarts.push(await request.json());
      return new Response(JSON.stringify(this.restart));
    }
    return new Response(JSON.stringify(route.startsWith('snapshot') ? this.snapshot : this.obstacles));
  }
}

export async function until<T>(condition: () => T): Promise<NonNullable<T>> {
  for (const deadline = Date.now() + 10_000; Date.now() < deadline; await new Promise(setImmediate)) {
    const value = condition();
    if (value) {
      return value;
    }
  }
  throw new Error(`It never came true that ${condition.toString()}`);
}
