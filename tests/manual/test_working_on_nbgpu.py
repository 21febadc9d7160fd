"""What docs/contributing.md promises to someone with a clone."""

import contextlib
import json
import signal
import sys
from pathlib import Path

import pytest

from nbgpu.probes.nvml import read_gpus
from support import environments
from support.machine import python_of
from support.server import Client, kill_tree
from support.waiting import wait_for

ROOT = Path(__file__).resolve().parents[2]
IGNORED = "[signal.getsignal(it) == signal.SIG_IGN for it in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT)]"


def test_what_a_test_starts_heeds_signals(machine_without_gpu):
    result = machine_without_gpu.run(sys.executable, "-c", f"import signal; print({IGNORED})")
    assert result.stdout.strip() == "[False, False, False]"


@pytest.mark.parametrize("workers", ["0", "1"])
def test_that_holds_in_a_run_that_ignores_them_as_under_nohup(machine_without_gpu, workers):
    def ignore():
        for number in (signal.SIGHUP, signal.SIGINT, signal.SIGQUIT):
            signal.signal(number, signal.SIG_IGN)

    result = machine_without_gpu.run(
        *(sys.executable, "-m", "pytest", f"{__file__}::test_what_a_test_starts_heeds_signals", "-n", workers),
        *("-p", "no:cacheprovider", f"--basetemp={machine_without_gpu.folder / 'inner'}"),
        preexec_fn=ignore,
    )
    assert "1 passed" in result.stdout, result.stdout


def test_make_lab_runs_tensorflow_2_and_a_tensorflow_1_kernel_beside_it(machine_without_gpu):
    machine = machine_without_gpu
    if read_gpus(timeout=30).devices:
        pytest.skip("`make lab` would use this machine's real GPU")
    python_of("tf2")  # skips, where `make lab` would build it
    lab = machine.start(
        *(sys.executable, "-m", "support.lab", "--no-browser", "--port=0"),
        env={
            "PYTHONPATH": str(ROOT / "tests"),
            "NBGPU_DEV_CACHE": str(environments.CACHE),
            "TMPDIR": str(machine.work),
        },
    )
    machine.cleanup.callback(kill_tree, lab.pid)
    about = json.loads(wait_for(lambda: "".join(map(Path.read_text, machine.runtime.glob("jpserver-*.json")))))
    server = Client(machine, about["url"], about["token"])
    wait_for(server.answers, "the server to answer")

    new = server.notebook("new.ipynb", spec="python3")
    new.ok("import os, tensorflow as tf")
    assert new.eval("[len(tf.config.list_physical_devices('GPU')), 'XLA_FLAGS' in os.environ]") == [2, True]
    old = server.notebook("old.ipynb", "tf1")
    old.ok("import tensorflow as tf; session = tf.Session()")
    assert "GPU" in old.eval("[device.device_type for device in session.list_devices()]")
    with contextlib.suppress(environments.Unavailable):
        environments.python_of("torch")
        assert server.notebook("other.ipynb", spec="pytorch").eval("__import__('torch').cuda.device_count()") == 2
