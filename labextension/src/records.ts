/** The JSON of nbgpu/model/. A figure that is not known is null, never 0. Times are the server's, in seconds. */

export type Bytes = number | null;

export interface Action {
  type: string;
  label: string;
  code: string | null;
  /** Of a fix: the cells that do the failed one's work, and how they differ from it. */
  cells: string[];
  diff: string | null;
  saves_bytes: Bytes;
  changes_results: boolean | null;
  /** The user's other kernel that the button acts on. */
  kernel_id: string | null;
}

export interface Held {
  category: string;
  bytes: number;
  names: string[];
  where: string | null;
}

export interface Evidence {
  label: string;
  value: string;
  verbatim: boolean;
}

export interface Finding {
  kind: string;
  cause: string;
  confidence: string;
  summary: string;
  evidence: Evidence[];
  actions: Action[];
  held: Held[];
  pattern: string | null;
  run_id: string | null;
  cell_id: string | null;
  time: number | null;
}

export interface Process {
  pid: number;
  used_bytes: Bytes;
  kernel_id: string | null;
  name: string | null;
  user: string | null;
  own: boolean;
}

export interface Device {
  index: number;
  uuid: string | null;
  name: string;
  total_bytes: Bytes;
  used_bytes: Bytes;
  processes: Process[];
  compute_mode: string | null;
  utilization_percent: number | null;
  temperature_celsius: number | null;
  power_watts: number | null;
  mig_index: number | null;
  unified: boolean;
  problem: string | null;
  processes_problem: string | null;
}

export interface Host {
  total_bytes: Bytes;
  available_bytes: Bytes;
  shm_total_bytes: Bytes;
  shm_used_bytes: Bytes;
  limited_by: string;
}

export interface Restart {
  freed_bytes: Bytes;
  remaining: Process[];
  note: string | null;
  time: number | null;
}

export interface Settings {
  growth: boolean;
  limit: { amount: number; is_share: boolean } | null;
  device: string | null;
}

export interface InForce extends Settings {
  /** The settings that wait for a restart. */
  waiting: (keyof Settings)[];
}

export interface Pool {
  framework: string;
  device_uuid: string | null;
  held_bytes: Bytes;
  in_use_bytes: Bytes;
  limit_bytes: Bytes;
}

export interface Cell {
  execution_count: number | null;
  started: number;
  cell_id: string | null;
}

export interface CellUse extends Cell {
  seconds: number;
  first_line: string;
  gpu_before_bytes: Bytes;
  gpu_delta_bytes: Bytes;
  gpu_peak_bytes: Bytes;
  ram_delta_bytes: Bytes;
  ram_peak_bytes: Bytes;
  failed: boolean;
  grows: boolean;
}

export interface Kernel {
  id: string;
  notebook: string | null;
  pid: number | null;
  gpu_bytes: Bytes;
  gpu_source: 'driver' | 'framework' | 'unknown';
  death: Finding | null;
  ram_bytes: Bytes;
  state: string;
  idle_since: number | null;
  remote: boolean;
  last_restart: Restart | null;
  problem: string | null;
  run_id: string | null;
  settings: Settings | null;
  pools: Pool[];
  cell: Cell | null;
  /** Device data that waits in RAM. */
  parked_bytes: number;
  in_force: InForce | null;
  /** When its present process was launched. */
  started: number | null;
  /** Not the server's: the model sets it, to a name that no other kernel has. */
  name?: string;
}

export type Sample = [time: number, gpu: Bytes, ram: Bytes];

export interface TimelineEvent {
  time: number;
  type: 'failure' | 'death' | 'restart';
  label: string;
  cell_id: string | null;
}

export interface Timeline {
  samples: Sample[];
  cells: CellUse[];
  events: TimelineEvent[];
  findings: Finding[];
  until: number;
}

export interface Snapshot {
  version: number;
  devices: Device[];
  host: Host;
  kernels: Kernel[];
  gpu_problem: string | null;
  time: number;
  age_seconds: number;
  timeline?: Timeline;
}

/** What a restart would meet. */
export interface Obstacles {
  busy: boolean;
  detached: Process[];
}

/** What `%gpu_who --json` prints. */
export interface Holdings {
  variables: { name: string; type: string; device_bytes: number }[];
  unattributed_bytes: Bytes;
  /** A kernel's own older nbgpu gives none. */
  parts?: Held[];
}
