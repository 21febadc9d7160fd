"""Keeping 1 GiB of arrays, beside a plain protocol-5 pickle of the same variables in the same kernel.

    python -m benchmarks.keep [--mib 1024] [--repeats 7]

Needs Linux, and no GPU. Both write to the same folder with no fsync. Times are medians of interleaved repeats.
"""

import argparse
import contextlib
import os
import statistics
import sys
import tempfile

from support.environments import CACHE
from support.machine import Machine

MOST_EXTRA_RAM, MOST_TIME, MOST_TIME_FOR_SMALL_OBJECTS = 0.10, 1.5, 3
#: How much longer each of 10,000 variables may take than each of 1,000.
MOST_GROWTH = 1.25
WORKLOADS = {
    "One array": "data = random(MIB * {mib})",
    "256 arrays in a dict": "data = {{n: random(MIB * {mib} // 256) for n in range(256)}}",
    "A data frame": "data = pd.DataFrame({{n: random(MIB * {mib} // 16) for n in range(16)}})",
}
SMALL_OBJECTS = {"A million small dicts": "data = [{{'id': n, 'label': str(n)}} for n in range(1000 * {mib})]"}
#: In a module, so that none of it is among the variables that are kept.
INSTRUMENTS = """
import os, pickle, re, time
import numpy as np, pandas as pd

MIB = 1 << 20
shell = __import__("IPython").get_ipython()

def random(nbytes):
    return np.random.default_rng(0).random(nbytes // 8)

def _kib(field):
    return int(re.search(field + r":\\s*(\\d+)", open("/proc/self/status").read())[1])

def _measure(action):
    with open("/proc/self/clear_refs", "w") as file:
        file.write("5")  # resets this process's peak
    before, began = _kib("VmRSS"), time.perf_counter()
    action()
    return time.perf_counter() - began, _kib("VmHWM") / before - 1

def _dump():
    with open("plain.pickle", "wb") as file:
        pickle.dump(shell.user_ns["data"], file, 5)

def _load():
    with open("plain.pickle", "rb") as file:
        shell.user_ns["data"] = pickle.load(file)
    os.unlink("plain.pickle")

def keep_all():
    seconds = _measure(lambda: shell.run_line_magic("gpu_keep", ""))[0]
    shell.run_line_magic("gpu_restore", "--discard")
    return seconds

def round_trip(tool):
    save, load = {
        "pickle": (_dump, _load),
        "nbgpu": (lambda: shell.run_line_magic("gpu_keep", "data"), lambda: shell.run_line_magic("gpu_restore", "")),
    }[tool]
    seconds, extra_ram = _measure(save)
    del shell.user_ns["data"]
    return [seconds, extra_ram, _measure(load)[0]]
"""


def compare(machine, workload, repeats):
    """By tool: the median seconds to save, the largest rise in peak RAM as a share, the median seconds to load."""
    kernel = machine.kernel()
    kernel.ok(f"from instruments import MIB, pd, random, round_trip\n{workload}")
    runs = {"nbgpu": [], "pickle": []}
    for repeat in range(repeats):
        for tool in sorted(runs, reverse=bool(repeat % 2)):
            kernel.ok(f"figures = round_trip({tool!r})")
            runs[tool].append(kernel.eval("figures"))
    kernel.close()
    summaries = (statistics.median, max, statistics.median)
    return {tool: [summary(column) for summary, column in zip(summaries, zip(*rows))] for tool, rows in runs.items()}


def seconds_to_keep(machine, count, repeats):
    kernel = machine.kernel()
    kernel.ok(f"import instruments\nglobals().update({{f'v{{n}}': [n] for n in range({count})}})")
    kernel.ok(f"times = [instruments.keep_all() for _ in range({repeats})]")
    seconds = statistics.median(kernel.eval("times"))
    kernel.close()
    return seconds


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--mib", type=int, default=1024, help="how much to keep")
    parser.add_argument("--repeats", type=int, default=7)
    options = parser.parse_args()
    print(f"{options.mib} MiB; {len(os.sched_getaffinity(0))} cores; load average {os.getloadavg()[0]:.1f}.\n")
    print("| Variables | Save | Pickle | Ratio | Rise in peak RAM | Restore | Unpickle |\n" + "|---" * 7 + "|")
    all_hold = True
    CACHE.mkdir(parents=True, exist_ok=True)
    # Not under /tmp, which may be in RAM.
    with tempfile.TemporaryDirectory(dir=CACHE) as folder, contextlib.closing(Machine(folder, gpu=False)) as machine:
        (machine.work / "instruments.py").write_text(INSTRUMENTS)
        for name, workload in {**WORKLOADS, **SMALL_OBJECTS}.items():
            figures = compare(machine, workload.format(mib=options.mib), options.repeats)
            (save, extra_ram, restore), (dump, _, load) = figures["nbgpu"], figures["pickle"]
            if name in SMALL_OBJECTS:
                all_hold &= save <= MOST_TIME_FOR_SMALL_OBJECTS * dump
            else:
                all_hold &= extra_ram < MOST_EXTRA_RAM and save <= MOST_TIME * dump
            print(
                f"| {name} | {save:.2f} s | {dump:.2f} s | {save / dump:.2f} | {extra_ram:.1%} "
                f"| {restore:.2f} s | {load:.2f} s |",
                flush=True,
            )
        few, many = (seconds_to_keep(machine, count, options.repeats) for count in (1_000, 10_000))
    all_hold &= many <= MOST_GROWTH * 10 * few
    print(f"\n1,000 variables take {few:.2f} s, and 10,000 take {many:.2f} s.")
    print(
        f"Under {MOST_EXTRA_RAM:.0%} more RAM and at most {MOST_TIME} times the pickle's time for arrays, "
        f"{MOST_TIME_FOR_SMALL_OBJECTS} times for small objects, and linear in variables: "
        f"{'yes' if all_hold else 'NO'}."
    )
    return 0 if all_hold else 1


if __name__ == "__main__":
    sys.exit(main())
