"""No reply waits for a slow driver, and every cell still gets its own figures."""

import time

import pytest

from nbgpu.journal import Store
from nbgpu.runtime.memory.usage import FRESH_SECONDS, SAMPLE_SECONDS
from support.gpu import CONTEXT_MIB, MIB
from support.kernel import IMPORT_HOLD
from support.waiting import wait_for

SLOW = {"delay_ms": 30}
WAITING = "while not os.path.exists('go'): {sleep}(0.02)\n    hold(500); open('done', 'w').close()"


def slowed(machine, kernel):
    machine.gpu.set_faults(**SLOW)
    for _ in range(3):
        kernel.ok(f"__import__('time').sleep({SAMPLE_SECONDS})")  # long enough to be read
    return kernel


@pytest.fixture
def kernel(machine):
    kernel = machine.kernel()
    kernel.ok(f"{IMPORT_HOLD}; import asyncio, os, threading, time; free(hold(2))")
    return slowed(machine, kernel)


def journal(machine):
    return Store(machine.runtime / "nbgpu").runs()[0]


def last_cells(kernel, count):
    return kernel.ok("%gpu_history --json").json()[-count:]


def changes_and_peaks(kernel, count):
    cells = last_cells(kernel, count)
    return [(cell["gpu_delta_bytes"] / MIB, cell["gpu_peak_bytes"] / MIB - CONTEXT_MIB) for cell in cells]


def run_all(kernel, *cells):
    sent = [kernel.send(cell) for cell in cells]
    assert [kernel.collect(message).status for message in sent] == ["ok"] * len(cells)


def hanging_after(machine, code):
    """The driver stops answering just as this cell ends."""
    return f"{code}; open({str(machine.gpu.folder / 'faults')!r}, 'w').write('hang=1\\n');"


def test_a_reply_comes_while_the_driver_is_held_and_the_figures_follow(kernel, machine):
    kernel.ok(hanging_after(machine, "kept = hold(700)"))
    assert (journal(machine).state().cell, journal(machine).state().gpu_bytes) == (None, CONTEXT_MIB * MIB)
    machine.gpu.set_faults(**SLOW)
    wait_for(lambda: 700 * MIB in [use.gpu_delta_bytes for use in journal(machine).cells()], "the cell's record")
    assert journal(machine).state().gpu_bytes == (700 + CONTEXT_MIB) * MIB
    assert changes_and_peaks(kernel, 1) == [(700, 700)]


def test_a_driver_that_stays_hung_costs_only_the_figures(kernel, machine):
    run_all(kernel, hanging_after(machine, "kept = hold(700)"), "x = 1", "more = hold(100)")
    assert [cell["gpu_delta_bytes"] for cell in last_cells(kernel, 3)] == [None] * 3
    machine.gpu.set_faults(**SLOW)
    wait_for(lambda: kernel.ok("pass") and last_cells(kernel, 1)[0]["gpu_delta_bytes"] == 0, "the driver to be read")
    run_all(kernel, "free(kept)")
    assert changes_and_peaks(kernel, 1) == [(-700, 800)]


@pytest.mark.parametrize("environment", [None, "tf1"], ids=["current", "python3.7"])
def test_cells_sent_back_to_back_are_each_charged_their_own(machine, environment):
    kernel = machine.kernel(environment)
    kernel.ok(f"{IMPORT_HOLD}; free(hold(2))")
    run_all(slowed(machine, kernel), "a = hold(100)", "free(a)", "b = hold(300)", "x = 1", "c = hold(20)", "free(b)")
    assert changes_and_peaks(kernel, 6) == [(100, 100), (-100, 100), (300, 300), (0, 300), (20, 320), (-300, 320)]


def test_a_literal_that_replaces_the_owner_of_memory_is_charged_with_freeing_it(kernel):
    kernel.ok("class Owner:\n    def __init__(self): self.at = hold(400)\n    def __del__(self): free(self.at)")
    run_all(kernel, "x = Owner()", "x = 1")
    assert changes_and_peaks(kernel, 2) == [(400, 400), (-400, 400)]


def test_a_silent_request_is_charged_to_no_cell(kernel):
    sent = [kernel.send("a = hold(100)"), kernel.send("b = hold(500)", silent=True), kernel.send("c = hold(20)")]
    assert [kernel.collect(message).status for message in sent] == ["ok"] * 3
    assert changes_and_peaks(kernel, 2) == [(100, 100), (20, 620)]


def test_a_requests_expressions_are_charged_to_no_cell(kernel):
    kernel.ok("a = hold(100)", user_expressions={"b": "hold(500)"})
    kernel.ok("c = hold(20)")
    assert changes_and_peaks(kernel, 2) == [(100, 100), (20, 620)]


@pytest.mark.parametrize(
    "background",
    [
        f"def work():\n    {WAITING.format(sleep='time.sleep')}\nthreading.Thread(target=work).start()",
        f"async def work():\n    {WAITING.format(sleep='await asyncio.sleep')}\ntask = asyncio.ensure_future(work())",
        "def work():\n"
        "    if not os.path.exists('go'): return asyncio.get_running_loop().call_later(0.02, work)\n"
        "    hold(500); open('done', 'w').close()\n"
        "work();",
    ],
    ids=["thread", "task", "timer"],
)
def test_memory_taken_during_a_pause_is_charged_to_neither_cell(kernel, machine, background):
    kernel.ok(f"kept = hold(100)\n{background}")
    wait_for(lambda: journal(machine).state().gpu_bytes == (100 + CONTEXT_MIB) * MIB)
    (machine.work / "go").touch()
    wait_for((machine.work / "done").exists)
    wait_for_a_pause(machine)
    kernel.ok("more = hold(20)")
    assert changes_and_peaks(kernel, 2) == [(100, 100), (20, 620)]


def wait_for_a_pause(machine):
    state = journal(machine).folder / "state"
    wait_for(lambda: time.time() - state.stat().st_mtime > 2 * FRESH_SECONDS, "the last reading to age")


def test_after_a_pause_in_which_nothing_ran_a_cell_begins_with_no_call(kernel, machine):
    machine.gpu.set_faults(log_calls=True, **SLOW)
    log = str(machine.gpu.folder / "calls")

    def begins_with_no_call():  # Python's own heap may have grown in a pause, which counts as a sign of work
        wait_for_a_pause(machine)
        before = len(machine.gpu.calls())
        return kernel.eval(f"os.path.exists({log!r}) and len(open({log!r}).readlines())") == before

    wait_for(begins_with_no_call)


def test_quick_cells_that_leave_the_gpu_alone_share_a_reading(kernel, machine):
    machine.gpu.set_faults(log_calls=True, **SLOW)

    def calls_for(cells):
        before = len(machine.gpu.calls())
        run_all(kernel, *cells)
        last_cells(kernel, 1)
        return len(machine.gpu.calls()) - before

    wait_for(lambda: calls_for(["print(sorted('run'))"] * 20) < calls_for(["hold(2)"] * 20) / 2)


def test_a_quick_cell_that_leaves_only_a_context_is_charged_with_it(machine):
    kernel = machine.kernel()
    run_all(kernel, IMPORT_HOLD, "free(hold(2))", "free(hold(2, device=1))", "x = 1")
    assert [cell["gpu_delta_bytes"] / MIB for cell in last_cells(kernel, 3)] == [CONTEXT_MIB, CONTEXT_MIB, 0]


def test_a_growing_cell_is_told_so_under_that_cell(kernel):
    kernel.ok("leak = []")
    said = ["on each of its last 3 runs" in kernel.ok("leak.append(hold(100))").stdout for _ in range(4)]
    assert said == [False, False, True, False]


def test_the_cell_before_a_death_is_in_the_journal(kernel, machine):
    kernel.send("kept = hold(700)")
    assert kernel.run("os.kill(os.getpid(), 9)").status == "died"
    run = journal(machine)
    assert run.cells()[-1].gpu_delta_bytes == 700 * MIB
    assert (run.state().cell.first_lines, run.state().gpu_bytes) == ("os.kill(os.getpid(), 9)", 810 * MIB)


def test_a_frameworks_pool_is_followed_from_cell_to_cell(machine):
    kernel = machine.kernel("tf2")
    kernel.ok("import tensorflow as tf; first = tf.zeros(1 << 20)")
    run_all(slowed(machine, kernel), "big = tf.zeros(1 << 27)", "x = 1", "del big")
    grown, same, dropped = last_cells(kernel, 3)
    assert [round(cell["in_use_delta_bytes"] / MIB) for cell in (grown, same, dropped)] == [512, 0, -512]
    assert grown["gpu_before_bytes"] + grown["gpu_delta_bytes"] == sum(map(machine.gpu.used_mib, (0, 1))) * MIB
    assert (grown["gpu_delta_bytes"] >= 512 * MIB, same["gpu_delta_bytes"], dropped["gpu_delta_bytes"]) == (True, 0, 0)
    assert journal(machine).state().pools[0].held_bytes >= 512 * MIB


@pytest.mark.slow
def test_parking_and_waking_are_charged_to_no_cell(machine):
    kernel = machine.kernel("torch")
    kernel.ok("import torch; weights = torch.zeros(8 << 20, device='cuda')")
    held = machine.gpu.used_mib()
    slowed(machine, kernel).ok("%gpu_park")
    assert machine.gpu.used_mib() < held
    run_all(kernel, "x = 1", "y = abs(1)")
    figures = [(cell["gpu_delta_bytes"], cell["gpu_peak_bytes"] / MIB) for cell in last_cells(kernel, 3)]
    assert figures == [(0, held)] * 3
