"""nbgpu beside its peers, in one run, on the simulated driver. All measures take about twenty minutes.

    python -m benchmarks.speed [--quick] [MEASURE ...]

Figures are medians of interleaved repeats. Compare them only within one run, and run it on a quiet machine.
"""

import argparse
import contextlib
import sys
import tempfile
import time
import traceback

import pytest

from benchmarks.measures import MEASURES, table
from benchmarks.measures.sampling import Effort
from support.environments import Unavailable
from support.machine import Machine


def take(name, effort):
    """One measure's rows, on a machine of its own. One that cannot be taken costs only its own rows."""
    print(f"Measuring {name}...", file=sys.stderr, flush=True)
    try:
        with tempfile.TemporaryDirectory(prefix="nbgpu-") as folder, contextlib.closing(Machine(folder)) as machine:
            yield from MEASURES[name](machine, effort)
    except (Unavailable, pytest.skip.Exception) as reason:
        yield table.Row(name, f"not measured: {reason}")
    except Exception as error:
        traceback.print_exc()
        yield table.Row(name, f"not measured: {type(error).__name__}")


def main():
    listed = "\n".join(f"  {name:<12}{measure.__doc__.splitlines()[0]}" for name, measure in MEASURES.items())
    parser = argparse.ArgumentParser(
        description=__doc__, epilog=f"measures:\n{listed}", formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("names", nargs="*", metavar="MEASURE", help="take only these")
    parser.add_argument("--quick", action="store_true", help="few and short repeats, only to see that it runs")
    options = parser.parse_args()
    for name in set(options.names) - set(MEASURES):
        parser.error(f"{name!r} is not one of {', '.join(MEASURES)}")
    heading = table.heading(options.quick)
    rows, began = [], time.monotonic()
    for name in options.names or MEASURES:
        for row in take(name, Effort(options.quick)):
            print(f"{time.monotonic() - began:5.0f} s  {table.line(row)}", file=sys.stderr, flush=True)
            rows.append(row)
    print(heading, table.markdown(rows), sep="\n\n")
    return 1 if any(row.holds is None for row in rows) else 0


if __name__ == "__main__":
    sys.exit(main())
