"""What nbgpu costs inside a kernel."""

import time
from functools import partial
from statistics import mean, median
from typing import NamedTuple

import psutil

from benchmarks.measures.contenders import lend, swapping_parts, switch, using_the_gpu
from benchmarks.measures.sampling import cpu_seconds, helpers_of, interleaved, median_ratio, medians, wakings
from benchmarks.measures.table import Row
from nbgpu.runtime.memory.usage import TRUSTED_SECONDS
from support import environments

TRIVIAL, ALLOCATING = "x = 1", "kept = hold(2)"
#: Longer than nbgpu trusts a reading for.
PAUSE_SECONDS = TRUSTED_SECONDS + 0.05
REAL_CALL_MS, SLOW_CALL_MS = 10, 20
BACKING_OFF_SECONDS = 2
SPIKE = "import time; time.sleep({delay}); spike = hold(2000); time.sleep(0.1); free(spike)"


class Load(NamedTuple):
    ms: float
    cpu_ms: float
    relay_cpu_ms: float
    mb: float


def _pids_of(kernel):
    return [kernel.pid, *helpers_of(kernel.pid)]


def _taking_turns(kernel, reading, repeats):
    def turn(name):
        switch(kernel, name)
        return reading(_pids_of(kernel))

    return interleaved({name: partial(turn, name) for name in ("nbgpu", "bare")}, repeats)


def _in_pairs(pair, half, repeats):
    rounds = swapping_parts(pair, half, repeats)
    return {name: [(one[name] + other[name]) / 2 for one, other in rounds] for name in ("nbgpu", "bare")}


def _ratio_row(label, readings, most):
    ratio, cost = median_ratio(readings, "nbgpu", "bare"), medians(readings)
    figure, beside = f"{cost['nbgpu'] * 1e3:.2f} ms, {ratio:.2f} times", f"bare {cost['bare'] * 1e3:.2f} ms"
    return Row(label, figure, beside, f"at most {most} times", ratio <= most)


def _trivial_cells(pair, label, cells, repeats, pause=0):
    def cpu_seconds_as(parts):
        pids = {name: _pids_of(kernel) for name, kernel in parts.items()}
        before = {name: cpu_seconds(*pids[name]) for name in parts}
        for number in range(cells):
            time.sleep(pause)
            for name in sorted(parts, reverse=number % 2):  # the first after a pause meets colder caches
                parts[name].ok(TRIVIAL)
        time.sleep(0.1)  # what a cell leaves to other threads counts too
        return {name: (cpu_seconds(*pids[name]) - before[name]) / cells for name in parts}

    return _ratio_row(f"Kernel CPU for `{TRIVIAL}`{label}", _in_pairs(pair, cpu_seconds_as, repeats), 1.1)


def _replies(pair, label, cells, repeats, pause=0, code=TRIVIAL):
    def seconds_to_reply(kernel):
        time.sleep(pause)
        began = time.perf_counter()
        kernel.ok(code)
        return time.perf_counter() - began

    def seconds_as(parts):
        # In runs, or one kernel's cell would give the other's driver time to answer.
        return {name: mean(seconds_to_reply(kernel) for _ in range(cells)) for name, kernel in parts.items()}

    cell = f"`{code}`" if code == TRIVIAL else "a cell that allocates"
    label = f"From sending {cell} to its reply, {REAL_CALL_MS} ms driver calls{label}"
    return _ratio_row(label, _in_pairs(pair, seconds_as, repeats), 1.2)


def _sleeping_cell(kernel, label, seconds, repeats):
    def share(pids):
        before = cpu_seconds(*pids)
        kernel.ok(f"__import__('time').sleep({seconds})")
        return (cpu_seconds(*pids) - before) / seconds

    shares = medians(_taking_turns(kernel, share, repeats))
    added = shares["nbgpu"] - shares["bare"]
    figure, beside = f"{added:.2%} of a core added", f"bare {shares['bare']:.2%}"
    return Row(f"Sampling while a cell runs{label}", figure, beside, "at most 2%", added <= 0.02)


def reply(machine, effort):
    """How long a trivial cell takes when the driver is slow: one after another, and after a pause."""
    pair = [using_the_gpu(machine.kernel(load=False)) for _ in range(2)]
    machine.gpu.set_faults(delay_ms=REAL_CALL_MS)
    for code in (TRIVIAL, ALLOCATING):
        yield _replies(pair, "", effort.amount(20), effort.repeats(9), code=code)
        yield _replies(pair, ", after a pause", 2, effort.repeats(5), pause=PAUSE_SECONDS, code=code)


def trivial_cell(machine, effort):
    """Kernel CPU for a trivial cell: one after another, after a pause, and with a million live objects."""
    pair = [using_the_gpu(machine.kernel(load=False)) for _ in range(2)]
    cells, repeats = effort.amount(50), effort.repeats(5)
    yield _trivial_cells(pair, "", cells, repeats)
    yield _trivial_cells(pair, ", after a pause", 4, repeats, pause=PAUSE_SECONDS)
    for kernel in pair:
        kernel.ok("objects = [[] for _ in range(1_000_000)]")
    yield _trivial_cells(pair, ", a million live objects", cells, repeats)


def with_tensorflow(machine, effort):
    """`x = 1` and sampling once TensorFlow 2 is on the card, whose counters are then read too."""
    environments.build("tf2")
    pair = [machine.kernel("tf2") for _ in range(2)]
    for kernel in pair:
        kernel.ok("import tensorflow as tf; held = tf.zeros(1 << 24)")
        assert kernel.pid in machine.gpu.holders(), "TensorFlow did not find the card"
    yield _trivial_cells(pair, ", TensorFlow running", effort.amount(50), effort.repeats(5))
    yield _sleeping_cell(pair[0], ", TensorFlow running", effort.amount(2), effort.repeats(3))


def sampling(machine, effort):
    """Sampling while a cell runs, while idle, and on a slow driver."""
    kernel = using_the_gpu(machine.kernel(load=False))
    yield _sleeping_cell(kernel, "", effort.amount(2), effort.repeats(3))
    switch(kernel, "nbgpu")
    yield _spikes(kernel, effort.amount(40))
    yield _while_idle(machine, kernel, effort.amount(4))
    yield _on_a_slow_driver(machine, kernel, effort.amount(16))


def _spikes(kernel, count):
    """What the sampling is for. Each spike begins at another moment of its cell."""
    for number in range(count):
        kernel.ok(SPIKE.format(delay=0.2 * number / count))
    cells = kernel.ok("%gpu_history --json").json()[-count:]
    seen = sum(cell["gpu_peak_bytes"] >= 2000 << 20 for cell in cells)
    return Row("Spikes of 100 ms in a cell's peak", f"{seen} of {count}", "", "all", seen == count)


def _while_idle(machine, kernel, seconds):
    ours = kernel.eval("[it.native_id for it in __import__('threading').enumerate() if it.name.startswith('nbgpu')]")
    assert ours, "nbgpu's threads were not found"
    tasks = [f"{kernel.pid}/task/{thread}" for thread in ours] + helpers_of(kernel.pid)
    time.sleep(1)
    before = wakings(tasks)
    calls = _calls_a_second(machine, seconds)
    woken = wakings(tasks) - before
    figure = f"{calls:g} driver calls/s; its threads and relay woke {woken} times in {seconds} s"
    return Row("Sampling while idle", figure, "", "none", calls == woken == 0)


def _on_a_slow_driver(machine, kernel, seconds):
    """A slow call of the simulated driver sleeps. A real one may spin, so all time in the driver counts as CPU."""
    kernel.collect(kernel.send("import time; print(flush=True); time.sleep(600)"), until=lambda cell: cell.stdout)
    machine.gpu.set_faults(delay_ms=SLOW_CALL_MS)
    time.sleep(BACKING_OFF_SECONDS)
    calls = _calls_a_second(machine, seconds, delay_ms=SLOW_CALL_MS)
    share = calls * SLOW_CALL_MS / 1000
    figure = f"{calls:.1f} calls/s, in the driver {share:.1%} of the time"
    label = f"Sampling once driver calls take {SLOW_CALL_MS} ms"
    return Row(label, figure, "", "backs off, to at most 2%", 0 < share <= 0.02)


def _calls_a_second(machine, seconds, **faults):
    machine.gpu.set_faults(log_calls=True, **faults)
    before = len(machine.gpu.calls())
    time.sleep(seconds)
    return (len(machine.gpu.calls()) - before) / seconds


def loading(machine, effort):
    """`%load_ext nbgpu` beside `import nvitop`, each in fresh kernels."""
    # Both are timed from compiled files, as after a pip install; the first round writes those.
    compiled = {"PYTHONDONTWRITEBYTECODE": "", "PYTHONPYCACHEPREFIX": str(machine.folder / "compiled")}

    def one_load(code, env):
        kernel = machine.kernel(load=False, env={**compiled, **env})
        kernel.ok("import time; time.sleep(0.1)")
        process = psutil.Process(kernel.pid)
        rss, cpu, began = process.memory_info().rss, cpu_seconds(kernel.pid), time.perf_counter()
        kernel.ok(code)
        seconds = time.perf_counter() - began
        time.sleep(0.2)  # for whatever it left to a thread or another process
        helpers = helpers_of(kernel.pid)
        grown = process.memory_info().rss - rss + sum(psutil.Process(pid).memory_full_info().uss for pid in helpers)
        load = Load(seconds * 1e3, (cpu_seconds(kernel.pid) - cpu) * 1e3, cpu_seconds(*helpers) * 1e3, grown / 1e6)
        kernel.close()
        return load

    contenders = {
        "nbgpu": partial(one_load, "%load_ext nbgpu", {}),
        "nvitop": partial(one_load, "import nvitop", lend("nvitop")),
    }
    ours, theirs = (Load(*map(median, zip(*loads))) for loads in interleaved(contenders, effort.repeats(21)).values())
    figure = f"{ours.ms:.0f} ms; CPU {ours.cpu_ms:.0f} ms, and {ours.relay_cpu_ms:.0f} ms in the relay"
    beside = f"`import nvitop` {theirs.ms:.0f} ms; CPU {theirs.cpu_ms:.0f} ms"
    yield Row("`%load_ext nbgpu`, start to finish", figure, beside, "faster", ours.ms < theirs.ms)
    figure, beside = f"{ours.mb:.1f} MB, the relay included", f"nvitop {theirs.mb:.1f} MB"
    yield Row("`%load_ext nbgpu`, more RSS", figure, beside, "at most 15 MB", ours.mb <= 15)
