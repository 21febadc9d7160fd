"""`%%gpu_fit`: how near it comes, how long it takes, and its RAM."""

import statistics
import time

from benchmarks.measures.table import Row
from support import fit_models
from support.fitting import fit, keras_estimated_and_real, keras_kernel, kernel_with_model_libraries
from support.gpu import MIB

_TIMED = {"ResNet-50": fit_models.vision("resnet50", 32), "GPT-2": fit_models.text(fit_models.GPT2, 4, 512)}


def pytorch(machine, effort):
    """PyTorch's estimates against runs on the simulator and against published peaks, their time and their RAM."""
    machine.gpu.set_cards(1, mib=12288)
    kernel = kernel_with_model_libraries(machine)
    before = _peak_ram_mib(kernel)
    fit(kernel, fit_models.text(fit_models.SEVEN_BILLION, 1, 512))
    more = _peak_ram_mib(kernel) - before
    yield Row("RAM to estimate training 7 billion parameters", f"{more} MiB more", "", "under 1 GiB", more < 1024)

    kernel.ok("torch.backends.cudnn.enabled = True")  # as on their card
    published = [(fit(kernel, cell)["peak_bytes"], mib * MIB) for cell, mib in _some(fit_models.PUBLISHED, effort)]
    yield _errors("Estimate against peaks published for an RTX 3060", published, "median 3%", 0.03)
    kernel.ok("torch.backends.cudnn.enabled = False")

    for name, cell in _TIMED.items():
        varied = "batch_size = 4\n" + fit_models.with_batch_variable(cell)
        for measure, flags, most in ((", with its options priced", "", 3), (", `--vary`", "--vary batch_size", 10)):
            seconds = statistics.median(_seconds(kernel, varied, flags) for _ in range(1 if effort.quick else 3))
            yield Row(f"Estimate of {name}{measure}", f"{seconds:.1f} s", "", f"{most} s", seconds <= most)

    simulated = [fit_models.estimated_and_real(kernel, cell) for cell in _some(fit_models.WORK, effort)]
    yield _errors("Estimate against `max_memory_reserved`", simulated, "median 2%, worst 10%", 0.02, 0.1)

    shares = [_share_of_largest(kernel, fit_models.WORK[name]) for name in ("MLP with dropout", "BERT, small")]
    figure = ", ".join(f"{share:.0%}" for share in shares)
    yield Row(
        "`--vary`, as a share of the largest batch that runs",
        figure,
        "",
        "90 to 100%",
        0.9 <= min(shares) <= max(shares) <= 1,
    )


def keras(machine, effort):
    """Keras's estimates against runs on the simulator."""
    kernel = keras_kernel(machine)
    kernel.ok("tf.ones(1);")
    pairs = [keras_estimated_and_real(kernel, cell) for cell in _some(fit_models.KERAS_WORK, effort)]
    yield _errors("Keras estimate against the most in use", pairs, "none", 1)


def _some(work, effort):
    return list(work.values())[: effort.repeats(len(work))]


def _errors(measure, pairs, target, most_median, most_worst=1):
    errors = [estimated / real - 1 for estimated, real in pairs]
    median = statistics.median(map(abs, errors))
    figure = f"median {median:.1%}, from {min(errors):+.1%} to {max(errors):+.1%}"
    return Row(
        f"{measure}, {len(pairs)} models",
        figure,
        "",
        target,
        median <= most_median and max(map(abs, errors)) <= most_worst,
    )


def _seconds(kernel, cell, flags):
    began = time.monotonic()
    assert fit(kernel, cell, flags)["fits"]
    return time.monotonic() - began


def _peak_ram_mib(kernel):
    return kernel.eval("__import__('resource').getrusage(0).ru_maxrss >> 10")


def _share_of_largest(kernel, cell):
    """Above 1 if the advised batch does not run."""
    cell = fit_models.with_batch_variable(cell)
    kernel.ok(f"%gpu_free\n{fit_models.AFRESH}\nbatch_size = 8")
    advised = fit(kernel, cell, "--vary batch_size")["largest"]["batch_size"]
    low, high = advised // 2, 2 * advised
    while high - low > max(1, low // 200):
        size = advised if low < advised < high else (low + high) // 2
        kernel.ok(f"%gpu_free\n{fit_models.AFRESH}")
        low, high = (size, high) if kernel.run(f"batch_size = {size}\n{cell}").status == "ok" else (low, size)
    return advised / low
