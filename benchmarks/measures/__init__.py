"""The measures of `speed.py`. Each takes a machine and an effort, and yields rows of the table."""

from benchmarks.measures import browser, fit, kernel, loops, parking, restart, server, snapshot

MEASURES = {
    "reply": kernel.reply,
    "cell": kernel.trivial_cell,
    "sampling": kernel.sampling,
    "tensorflow": kernel.with_tensorflow,
    "compute": loops.cpu_bound_cell,
    "steps": loops.tiny_steps,
    "load": kernel.loading,
    "panel": browser.open_panel,
    "idle": server.no_browser,
    "snapshot": snapshot.one_snapshot,
    "scale": server.many_kernels,
    "latency": browser.allocation_to_panel,
    "death": browser.death_to_notice,
    "restart": restart.restart,
    "bundle": browser.bundle_size,
    "park": parking.park_and_wake,
    "fit": fit.pytorch,
    "fit-keras": fit.keras,
}
