"""How much the sampler slows a cell that never rests."""

from statistics import median

from benchmarks.measures.contenders import swapping_parts, using_the_gpu
from benchmarks.measures.sampling import median_interval
from benchmarks.measures.table import Row
from support import environments

#: Four of the sampler's periods, and short enough that both cells of a pair meet the same machine.
CELL_SECONDS = 0.3
PAIRS_A_TURN, ROUNDS = 5, 20
MOST = 0.01
TIMED = """
import time
def timed(seconds):
    steps, began, cpu = 0, time.perf_counter(), time.thread_time()
    while time.perf_counter() - began < seconds:
        step()
        steps += 1
    took = time.perf_counter() - began
    print([took / steps, took / (time.thread_time() - cpu) - 1])
"""
ARITHMETIC = """
def step():
    total = 0
    for number in range(2000):
        total += number * number % 7
"""
TRAINING = """
import torch
model = torch.nn.Sequential(torch.nn.Linear(16, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1)).cuda()
optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.01), torch.zeros(8, 16, device="cuda")
torch.autograd.set_multithreading_enabled(False)  # so that all of a step is this thread's time
def step():
    optimizer.zero_grad()
    model(batch).sum().backward()
    optimizer.step()
step()
"""


def cpu_bound_cell(machine, effort):
    """A CPU-bound Python cell."""
    pair = [using_the_gpu(machine.kernel(load=False)) for _ in range(2)]
    yield from _rows("A CPU-bound Python cell", pair, ARITHMETIC, effort)


def tiny_steps(machine, effort):
    """A PyTorch training loop of tiny steps."""
    environments.build("torch")
    yield from _rows("A PyTorch loop of tiny steps", [machine.kernel("torch") for _ in range(2)], TRAINING, effort)


def _rows(label, pair, step, effort):
    def pairs_of(parts):
        orders = (sorted(parts, reverse=number % 2) for number in range(PAIRS_A_TURN))
        return [{name: parts[name].ok(f"timed({CELL_SECONDS})").json() for name in order} for order in orders]

    for kernel in pair:
        kernel.ok(TIMED + step)
    rounds = swapping_parts(pair, pairs_of, effort.repeats(ROUNDS))
    # Each pair is joined with one in which the kernels had swapped parts, which cancels what differs between them.
    joined = [both for turns in rounds for both in zip(*turns)]
    pairs = [cells for both in joined for cells in both]
    slower = [(_ratio(one) * _ratio(other)) ** 0.5 - 1 for one, other in joined]
    beside = f"bare {median(cells['bare'][0] for cells in pairs) * 1e6:.0f} µs a step; {len(pairs)} pairs"
    yield Row(label, _with_interval(slower), beside, f"at most {MOST:.0%} slower", median(slower) <= MOST)
    # A shared machine's speed drifts by far more than 1%. This share does not, but it misses any slowing of the thread.
    added = [cells["nbgpu"][1] - cells["bare"][1] for cells in pairs]
    beside = f"bare {median(cells['bare'][1] for cells in pairs):.1%}"
    label = "The same cell's time spent waiting, as for the GIL"
    yield Row(label, _with_interval(added), beside, f"at most {MOST:.0%} added", median(added) <= MOST)


def _ratio(cells):
    return cells["nbgpu"][0] / cells["bare"][0]


def _with_interval(shares):
    low, high = median_interval(shares)
    return f"{median(shares):+.1%} (95%: {low:+.1%} to {high:+.1%})"
