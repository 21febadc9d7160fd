"""Rounds of allocate, then fail, die or restart, in real CuPy kernels of a real server, on the simulated driver.

    python -m benchmarks.soak [--rounds 200] [--seed 0] [--minutes 40]

Two notebooks take their rounds at once, one on each card, beside neighbours that note every signal they get. Memory is
checked against the simulated driver's own books. A server without nbgpu plays the same rounds meanwhile, for its RSS.
The exit status is 1 if anything went wrong.
"""

import argparse
import collections
import concurrent.futures
import contextlib
import random
import subprocess
import sys
import tempfile
import threading
import time

import psutil

from benchmarks.measures.table import heading
from support import environments
from support.crashes import BAD_ALLOC, SEGFAULT
from support.gpu import CONTEXT_MIB, FAKEGPU, MIB
from support.kernel import IMPORT_HOLD
from support.machine import Machine
from support.server import HOLD_GIL, Server, is_running
from support.waiting import wait_for

CARDS = (0, 1)
WORKER_MIB = 300
#: Caches and the timeline fill in the first rounds, and threads and sockets come and go with each request.
WARM_UP, WINDOW = 0.2, 0.1
#: Python takes memory from the system in arenas of this size.
RSS_SLACK_MIB = 1
LEFT_BEHIND, SIGNALLED, WRONG = "Memory left behind", "Bystanders signalled", "Wrong verdicts or freed figures"
BYSTANDER = f"""{IMPORT_HOLD}
import os, signal, time
for number in signal.valid_signals() - {{signal.SIGKILL, signal.SIGSTOP}}:
    signal.signal(number, lambda number, _: open(f"signal-{{os.getpid()}}-{{number}}", "w").close())
mib, card = map(int, sys.argv[1:])
mib and hold(mib, card)
print(flush=True)
while True:
    pointer = mib and hold(64, card)
    time.sleep(0.5)
    mib and free(pointer)
    time.sleep(0.5)
"""
TOOLS = """import cupy, os, signal, subprocess, sys
def start(*arguments, **options):
    child = subprocess.Popen([sys.executable, *map(str, arguments)], stdout=subprocess.PIPE, **options)
    assert child.stdout.readline()
    return child.pid
"""
PREPARE = f"%load_ext nbgpu\n{TOOLS}"
DEATHS = {
    "die_by_sigkill": "os.kill(os.getpid(), signal.SIGKILL)",
    "die_by_segfault": SEGFAULT,
    "die_by_bad_alloc": BAD_ALLOC,
}


class Notebook:
    """Each of `ROUNDS` is a method. `faults` collects what went wrong, as a heading and the details."""

    def __init__(self, server, card, faults):
        self._kernel = server.notebook(f"soak{card}.ipynb", "cupy")
        self._machine, self._card, self._faults = server.machine, card, faults
        self._neighbours = set(self._machine.gpu.holders(card))
        self._kernel.ok(PREPARE)
        #: Left running on purpose and off the card, so that no restart may end it.
        self.job = self._kernel.eval(f"start('-c', {BYSTANDER!r}, 0, 0, start_new_session=True)")

    def fail_for_the_neighbours(self):
        self._fail(6000, "held_by_others")

    def fail_larger_than_the_card(self):
        self._fail(9000, "larger_than_device")

    def die_by_sigkill(self):
        self._die(DEATHS["die_by_sigkill"], "killed")

    def die_by_segfault(self):
        self._die(SEGFAULT, "crashed")

    def die_by_bad_alloc(self):
        self._die(BAD_ALLOC, "host_oom")

    def restart_idle_with_a_worker(self):
        self._start_worker(detached=False)
        self._restart(self._kernel.restart)

    def restart_stuck_with_a_detached_worker(self):
        self._start_worker(detached=True)
        flag = self._machine.work / f"stuck-{self._pid}"
        self._kernel.send(f"signal.signal(2, signal.SIG_IGN); open({flag.name!r}, 'w').close(); {HOLD_GIL}(600)")
        wait_for(flag.exists)
        self._restart(lambda: self._kernel.restart(end_detached=True))

    def restart_by_magic(self):
        def by_magic():
            before = self._kernel.row["last_restart"]
            self._kernel.ok("%gpu_restart")
            answer = self._kernel.wait_for_row(lambda row: row["last_restart"] != before)["last_restart"]
            self._kernel.connect()
            return answer

        self._start_worker(detached=False)
        self._restart(by_magic)

    def play(self, name, mib):
        self._name = name
        self._kernel.ok(f"{PREPARE}\ncupy.cuda.Device({self._card}).use(); data = cupy.empty({mib * MIB}, 'uint8')")
        self._pid = self._kernel.eval("os.getpid()")
        self._kernel.wait_for_row(lambda row: row["death"] is None and row["gpu_bytes"] >= mib * MIB)
        getattr(self, name)()

    def _fail(self, mib, cause):
        findings = self._kernel.run(f"more = cupy.empty({mib * MIB}, 'uint8')").findings
        found = [(it["kind"], it["cause"], it["requested_bytes"]) for it in findings]
        self._expect(WRONG, found, [("gpu_oom", cause, mib * MIB)])
        self._kernel.ok("del data\n%gpu_free")
        self._expect(LEFT_BEHIND, self._held(), {self._pid: CONTEXT_MIB})

    def _die(self, code, kind):
        self._start_worker(detached=False)
        self._kernel.send(code)
        row = self._kernel.wait_for_row(lambda row: row["death"] and row["pid"] not in (None, self._pid))
        self._kernel.connect()
        self._expect(WRONG, row["death"]["kind"], kind)
        self._expect(LEFT_BEHIND, self._held(), {})

    def _restart(self, restart):
        held = sum(self._held().values()) * MIB
        answer = restart()
        found = answer["freed_bytes"], [process["pid"] for process in answer["remaining"]], self._kernel.row["death"]
        self._expect(WRONG, found, (held, [self.job], None))
        self._expect(LEFT_BEHIND, self._held(), {})

    def _start_worker(self, detached):
        hold = str(FAKEGPU / "hold.py")
        self._kernel.ok(f"start({hold!r}, {WORKER_MIB}, {self._card}, start_new_session={detached})")

    def _held(self):
        holders = self._machine.gpu.holders(self._card)
        return {pid: mib for pid, mib in holders.items() if mib and pid not in self._neighbours}

    def _expect(self, what, found, wanted):
        if found != wanted:
            self._faults.append((what, f"{self._name}: {found} and not {wanted}"))
            print(*self._faults[-1], sep=": ", file=sys.stderr, flush=True)


class StockNotebook:
    """Gives a server without nbgpu the same failures, deaths, restarts, connections and polls. It checks nothing."""

    def __init__(self, server, card):
        self._server, self._card = server, card
        self._kernel = server.notebook(f"soak{card}.ipynb", "cupy")

    def play(self, name, mib):
        kernel, route = self._kernel, f"api/kernels/{self._kernel.id}"
        kernel.ok(f"{TOOLS}\ncupy.cuda.Device({self._card}).use(); data = cupy.empty({mib * MIB}, 'uint8')")
        pid, known = kernel.pid, self._server.kernel_pids()
        self._server.get(route)
        if name.startswith("fail_"):
            kernel.run(f"more = cupy.empty({9000 * MIB}, 'uint8')")
            kernel.ok("del data; cupy.get_default_memory_pool().free_all_blocks()")
            return
        if name in DEATHS:
            kernel.send(DEATHS[name])
            wait_for(lambda: self._server.get(route).ok and not is_running(pid) and self._has_successor(known))
        else:
            assert self._server.post(f"{route}/restart").ok
        kernel.connect()

    def _has_successor(self, known):
        for pid in self._server.kernel_pids() - known:
            with contextlib.suppress(psutil.Error):
                if self._kernel.id in " ".join(psutil.Process(pid).cmdline()):
                    return True
        return False


ROUNDS = [name for name in vars(Notebook) if name.startswith(("fail_", "die_", "restart_"))]


def start_neighbours(server):
    """On each card a program from outside, and a detached job of a notebook that takes no part."""
    kernel = server.notebook("neighbour.ipynb", "cupy")
    kernel.ok(f"{PREPARE}\n{IMPORT_HOLD}; hold(100)")
    pids = [kernel.eval("os.getpid()")]
    for card in CARDS:
        outsider = server.machine.start(sys.executable, "-c", BYSTANDER, 2000, card, stdout=subprocess.PIPE)
        assert outsider.stdout.readline()
        pids += [outsider.pid, kernel.eval(f"start('-c', {BYSTANDER!r}, 500, {card}, start_new_session=True)")]
    return pids


def start_server(machine, options, is_bare=False):
    extensions = {"nbgpu": not is_bare, "jupyter_lsp": False, "jupyterlab": False, "jupyter_server_terminals": False}
    arguments = [f"--ServerApp.jpserver_extensions={name}={is_on}" for name, is_on in extensions.items()]
    # Jupyter gives up on a kernel that dies five times running, each within ten seconds of the last.
    return Server(machine, f"--KernelRestarter.restart_limit={options.rounds}", *arguments)


def soak(machine, options):
    server, faults = start_server(machine, options), []
    bystanders = start_neighbours(server)
    notebooks = [Notebook(server, card, faults) for card in CARDS]
    bystanders += [notebook.job for notebook in notebooks]
    for notebook in notebooks:  # orphans by the end, so that stopping the server would miss them
        machine.cleanup.callback(end, psutil.Process(notebook.job))
    played, usage = play_rounds("nbgpu", server, notebooks, options)
    faults += [(SIGNALLED, path.name) for path in machine.work.glob("signal-*")]
    faults += [(SIGNALLED, f"{pid} has ended") for pid in bystanders if not is_running(pid)]
    faults += [("Faults in the server's log", line) for line in server.log.splitlines() if "nbgpu could not" in line]
    return played, faults, usage


def soak_bare(machine, options):
    server = start_server(machine, options, is_bare=True)
    server.notebook("neighbour.ipynb", "cupy").ok(TOOLS)
    return play_rounds("bare", server, [StockNotebook(server, card) for card in CARDS], options)[1]


def play_rounds(label, server, notebooks, options):
    usage = []
    dice = random.Random(options.seed)
    plan = collections.deque((dice.choice(ROUNDS), dice.randrange(200, 1000, 2)) for _ in range(options.rounds))
    played, process, lock = collections.Counter(), psutil.Process(server.process.pid), threading.Lock()
    deadline = time.monotonic() + options.minutes * 60

    def play(notebook):
        while time.monotonic() < deadline:
            with lock:
                if not plan:
                    return
                name, mib = plan.popleft()
            try:
                notebook.play(name, mib)
            except Exception:
                print(f"{name} could not be played. The server's log ends:\n{server.log[-6000:]}", file=sys.stderr)
                with lock:
                    plan.clear()
                raise
            with lock:
                played[name] += 1
                usage.append((process.memory_info().rss / MIB, process.num_threads(), process.num_fds()))
                print(label, len(usage), name, *usage[-1], file=sys.stderr, flush=True)

    with concurrent.futures.ThreadPoolExecutor() as pool:
        list(pool.map(play, notebooks))
    return played, usage


def end(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        process.kill()


def rows_of(rounds, played, faults, usage, bare_usage):
    """Each a measure, its figure, and whether that is as it should be."""
    by_kind = ", ".join(f"{count} {name.replace('_', ' ')}" for name, count in sorted(played.items()))
    yield "Rounds", f"{len(usage)}: {by_kind}", len(usage) == len(bare_usage) == rounds
    for what in (LEFT_BEHIND, SIGNALLED, WRONG, "Faults in the server's log"):
        details = [detail for kind, detail in faults if kind == what]
        yield what, "; ".join([str(len(details)), *details[:3]]), not details
    (rss, *others), (bare_rss, *_) = early_and_late(usage), early_and_late(bare_usage)
    figure = f"{rss[0]:.1f}, {rss[1]:.1f}; without nbgpu {bare_rss[0]:.1f}, {bare_rss[1]:.1f}"
    is_level = rss[1] - rss[0] <= bare_rss[1] - bare_rss[0] + RSS_SLACK_MIB
    yield "Server's RSS in MiB, after warm-up and at the end", figure, is_level
    for name, (early, late) in zip(("threads", "descriptors"), others):
        yield f"Server's {name}, after warm-up and at the end", f"{early}, {late}", late <= early


def early_and_late(usage):
    first, width = int(len(usage) * WARM_UP), max(1, int(len(usage) * WINDOW))
    return [(min(column[first : first + width]), min(column[-width:])) for column in zip(*usage)]


def on_a_machine(work, options):
    with tempfile.TemporaryDirectory(prefix="nbgpu-") as folder, contextlib.closing(Machine(folder)) as machine:
        return work(machine, options)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--minutes", type=float, default=40, help="start no round after this long")
    options = parser.parse_args()
    environments.build("cupy")
    print(heading(quick=False), end="\n\n")
    with concurrent.futures.ThreadPoolExecutor() as pool:
        ours, bare = (pool.submit(on_a_machine, work, options) for work in (soak, soak_bare))
        rows = list(rows_of(options.rounds, *ours.result(), bare.result()))
    print("| Measure | Figure | Holds |\n|---|---|---|")
    for measure, figure, holds in rows:
        print(f"| {measure} | {figure} | {'yes' if holds else '**no**'} |")
    return 0 if all(holds for *_, holds in rows) else 1


if __name__ == "__main__":
    sys.exit(main())
