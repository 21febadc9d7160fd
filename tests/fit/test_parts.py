"""Seeded checks of the allocators' models, the search and the rollback, and the answers that need no framework."""

import collections
import copy
import functools
import random

import pytest

from nbgpu.frameworks.dry.best_fit import peak_in
from nbgpu.frameworks.dry.bfc import Bfc
from nbgpu.frameworks.dry.engine import Stand
from nbgpu.frameworks.dry.rollback import Rollback
from nbgpu.frameworks.dry.trace import Trace
from nbgpu.frameworks.pytorch.dry.allocator import CachingAllocator
from nbgpu.runtime.fit.search import Tried, largest
from support.fitting import fit

ALLOCATORS = {
    "PyTorch": functools.partial(CachingAllocator, ()),
    "TensorFlow": functools.partial(Bfc, "TensorFlow", Stand([], [None]), ()),
    "JAX": functools.partial(Bfc, "JAX", Stand([], [None]), ()),
}


@pytest.mark.parametrize("framework", ALLOCATORS)
@pytest.mark.parametrize("seed", range(10))
def test_a_peak_covers_what_is_in_use_and_its_rows_add_up_to_it(framework, seed):
    chance, trace, live = random.Random(seed), Trace(), []
    for _ in range(400):
        if live and chance.random() < 0.45:
            trace.free(live.pop(chance.randrange(len(live))))
        else:
            live.append(trace.take(int(2 ** chance.uniform(0, 28))))
    peak = peak_in(ALLOCATORS[framework], trace, None)
    assert trace.peak_bytes <= peak.in_use_bytes <= peak.nbytes == sum(row.bytes for row in peak.held)
    assert peak_in(ALLOCATORS[framework], trace, trace.peak_bytes - 1).nbytes >= trace.peak_bytes


@pytest.mark.parametrize("seed", range(200))
def test_the_search_ends_near_the_largest_value_in_few_tries(seed):
    chance, tried = random.Random(seed), []
    fixed, each, power = chance.uniform(0, 0.9e9), 10 ** chance.uniform(2, 8), chance.choice([1, 1, 2])

    def attempt(value):
        tried.append(value)
        nbytes = int(fixed + each * value**power)
        return Tried(nbytes <= 1e9, nbytes)

    best = int(((1e9 - fixed) / each) ** (1 / power))
    assert 0.96 * best - 1 < largest(attempt, chance.choice([1, 32, 4096]), int(0.95e9)).value <= best
    assert len(tried) <= 20


@pytest.mark.parametrize("seed", range(30))
def test_any_change_to_nested_containers_is_put_back_in_place(seed):
    chance, containers = random.Random(seed), []

    def made(depth):
        if not depth:
            return chance.random()
        items = [made(chance.randrange(depth)) for _ in range(chance.randrange(5))]
        kind = chance.choice([list, collections.deque, dict, collections.OrderedDict])
        containers.append(kind(enumerate(items) if issubclass(kind, dict) else items))
        return (containers[-1],) if chance.random() < 0.2 else containers[-1]

    namespace = {name: made(4) for name in "abcd"}
    before, values = repr(copy.deepcopy(namespace)), list(namespace.values())
    rollback = Rollback(namespace, (), ())
    for container in chance.choices([*containers, namespace], k=40):
        if isinstance(container, dict):
            key = chance.choice([*container, "new"])
            container[key] = container.pop(key, None) if chance.random() < 0.5 else seed
        else:
            chance.choice([container.clear, container.reverse, functools.partial(container.append, seed)])()
    rollback.put_back()
    assert repr(namespace) == before
    assert list(map(id, namespace.values())) == list(map(id, values))


@pytest.mark.parametrize(
    ("environment", "cell", "problem"),
    [
        (None, "open('ran', 'w')", "The work uses none of PyTorch, Keras and JAX, which are what can be dry-run."),
        ("tf1", "open('ran', 'w'); tf.ones(1)", "A dry run needs keras 3.0 or later."),
    ],
)
def test_work_that_no_engine_takes_gets_a_sentence_and_does_not_run(machine, environment, cell, problem):
    kernel = machine.kernel(environment)
    kernel.ok("import tensorflow as tf" if environment else "")
    estimate = fit(kernel, cell)
    assert (estimate["fits"], estimate["problem"], list(machine.work.iterdir())) == (None, problem, [])
