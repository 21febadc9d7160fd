"""`%gpu_park` beside the copies that it cannot do without."""

import statistics
import time

from benchmarks.measures.table import Row

_TENSORS = "import torch\ntensors = [torch.ones(4 << 20).cuda() for _ in range(64)]"
_CELLS = {
    "out": "copies = [it.cpu() for it in tensors]; tensors = None; torch.cuda.empty_cache()",
    "back": "tensors = [it.cuda() for it in copies]; copies = None",
    "Parking": "%gpu_park",
    "Waking": "pass",
}


def park_and_wake(machine, effort):
    """Parking and waking 1 GiB, beside plain copies of the same tensors."""
    kernel = machine.kernel("torch")
    kernel.ok(_TENSORS)
    times = {name: [] for name in _CELLS}
    for _ in range(effort.repeats(7)):
        for name, cell in _CELLS.items():
            began = time.monotonic()
            kernel.ok(cell)
            times[name].append(time.monotonic() - began)
    for ours, plain in (("Parking", "out"), ("Waking", "back")):
        seconds, beside = (statistics.median(times[name]) for name in (ours, plain))
        figures = f"{seconds:.2f} s", f"plain copies {beside:.2f} s"
        yield Row(f"{ours} 1 GiB", *figures, "1.5 times", seconds <= 1.5 * beside)
