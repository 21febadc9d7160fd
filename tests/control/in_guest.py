"""Runs inside the guest, as root. It provokes real OOM kills and writes what nbgpu said, for test_real_oom_kill.py."""

import json
import os
import subprocess
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))

from jupyter_client import KernelManager

from nbgpu.control.ending.postmortem import LastSeen, explain_death, previous_death
from nbgpu.journal import Store
from nbgpu.probes import processes
from nbgpu.probes.oom import counters
from support.guest import RESULTS
from support.kernel import Kernel

LIMIT_MIB = 200
FILL = "chunks = []\nwhile True:\n    chunks.append(b'x' * (4 << 20))"
FILL_IN_WORKER = f"import concurrent.futures as f\nf.ProcessPoolExecutor(1).submit(exec, {FILL!r}).result()"
#: Only one grows. If all did, the fullest sample could be one from just after the kill, which lacks the victim.
RANK = """import os, time
rows = b'x' * (30 << 20)
time.sleep(15 if os.environ['OMPI_COMM_WORLD_RANK'] == '0' else 600)
rows = [b'x' * (1 << 20) for _ in range(999)]"""


def save(name, value):
    Path(RESULTS, f"{name}.json").write_text(json.dumps(value))


def confine(pid, name):
    group = Path("/sys/fs/cgroup", name)
    group.mkdir()
    (group / "memory.max").write_text(f"{LIMIT_MIB}M")
    (group / "cgroup.procs").write_text(str(pid))


def guard_and_then_kill_a_kernel():
    manager = KernelManager(transport="ipc", ip="/var/tmp/kernel")
    manager.start_kernel()
    kernel = Kernel(manager)
    kernel.ok("%load_ext nbgpu")
    confine(kernel.pid, "notebook")
    kernel.ok("precious = 42")
    guarded = kernel.run(f"%%gpu_guard --ram auto\n{FILL}")
    save("guarded", {"status": guarded.status, "findings": guarded.findings, "precious": kernel.eval("precious")})

    kernel.ok("del chunks")
    save("worker", kernel.run(FILL_IN_WORKER).findings)

    last_seen = LastSeen(processes.identify(kernel.pid), counters.read_counters(kernel.pid))
    kernel.run(FILL)
    returncode = manager.provisioner.process.wait()
    store = Store()
    [run] = store.runs()
    save("as_root", explain_death(last_seen, returncode, run).to_json())
    info = run.info()
    save("from_journal", previous_death(store, "a-new-id", info.notebook, info.cwd, None).to_json())
    os.seteuid(1000)
    as_user = explain_death(last_seen, returncode, None)
    os.seteuid(0)
    save("as_user", as_user.to_json())


def kill_a_rank():
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3", sys.executable, "-S", "-c", RANK]
    job = subprocess.Popen([sys.executable, "-m", "nbgpu", "run", "--", *mpirun], stderr=subprocess.PIPE, text=True)
    confine(job.pid, "job")
    save("mpirun", {"stderr": job.communicate()[1], "status": job.returncode})


if __name__ == "__main__":
    guard_and_then_kill_a_kernel()
    kill_a_rank()
