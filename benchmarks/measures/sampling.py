"""Clocks, and ways of repeating a reading so that a machine's moods touch every contender alike."""

import contextlib
import os
import re
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import psutil

from nbgpu.kernel.stderr import relay


class Effort(NamedTuple):
    quick: bool

    def repeats(self, full):
        return min(full, 2) if self.quick else full

    def amount(self, full):
        """A duration or a count."""
        return max(1, full // 4) if self.quick else full


def cpu_seconds(*pids):
    """For all threads, to the nanosecond; /proc counts in steps of 10 ms. The id is clock_getcpuclockid(3)'s."""
    return sum(time.clock_gettime((~pid << 3) | 2) for pid in pids)


def wakings(tasks):
    """How often these threads or processes, named by their folders in /proc, have been given a core."""
    statuses = "".join(Path(f"/proc/{task}/status").read_text() for task in tasks)
    return sum(map(int, re.findall(r"ctxt_switches:\s*(\d+)", statuses)))


def helpers_of(kernel_pid):
    """nbgpu's stderr relay belongs in a kernel's costs. It is no child of the kernel, but reads its descriptor 2."""
    pipe = os.readlink(f"/proc/{kernel_pid}/fd/2")
    helpers = []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if any(word.endswith(Path(relay.__file__).name) for word in process.cmdline()):
                folder = f"/proc/{process.pid}/fd"
                if pipe in (os.readlink(f"{folder}/{name}") for name in os.listdir(folder)):
                    helpers.append(process.pid)
    return helpers


def interleaved(contenders, repeats):
    """Each contender's readings. They take turns, in an order that rotates, after a round that only warms caches."""
    names = list(contenders)
    readings = {name: [] for name in names}
    for turn in range(repeats + 1):
        for name in names[turn % len(names) :] + names[: turn % len(names)]:
            readings[name].append(contenders[name]())
    return {name: values[1:] for name, values in readings.items()}


def medians(readings):
    return {name: median(values) for name, values in readings.items()}


def median_ratio(readings, name, base):
    """Of the rounds' own ratios, so that a slow spell cancels out."""
    return median(one / other for one, other in zip(readings[name], readings[base]))


def median_interval(values):
    """Holds the true median 95 times in 100, whatever the distribution. From the binomial's normal approximation."""
    ordered = sorted(values)
    outside = max(0, int(len(ordered) / 2 - 0.98 * len(ordered) ** 0.5))
    return ordered[outside], ordered[-1 - outside]


def shares_of_a_core(pids, seconds, repeats, wait=time.sleep):
    """The median use of a core by each list of pids, all over the same windows of time."""
    readings = {name: [] for name in pids}
    for _ in range(repeats):
        began, before = time.monotonic(), {name: cpu_seconds(*group) for name, group in pids.items()}
        wait(seconds)
        for name, group in pids.items():
            readings[name].append((cpu_seconds(*group) - before[name]) / (time.monotonic() - began))
    return medians(readings)
