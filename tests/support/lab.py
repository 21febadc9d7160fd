"""`make lab`: JupyterLab on the tour, with TensorFlow, on the best GPU that this machine has."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from nbgpu.control.links import link_modules
from nbgpu.probes.nvml import read_gpus
from support import environments
from support.gpu import TF2_VARIABLES, Ledger

NOTEBOOKS = Path(__file__).resolve().parents[2] / "notebooks"
#: The notice about oneDNN is printed at any log level.
QUIET_TENSORFLOW = {"TF_CPP_MIN_LOG_LEVEL": "2", "TF_ENABLE_ONEDNN_OPTS": "0"}


def choose_gpu(folder):
    """Returns the environment that the kernel needs, the server's variables, and what to tell the user."""
    if read_gpus(timeout=30).devices:
        return "lab-cuda", {}, "Using this machine's NVIDIA GPU."
    try:
        variables = Ledger(folder / "ledger").env
    except (environments.Unavailable, subprocess.CalledProcessError) as reason:
        return "lab-cpu", {}, f"No NVIDIA GPU, and no simulated one ({reason}); the tour runs on the CPU."
    return "tf2", variables, "No NVIDIA GPU: using two simulated cards. Memory is accounted for; nothing is computed."


def add_kernels(folder, environment):
    """PyTorch is gigabytes that the tour does not need, so its kernel is there only once the tests have built it."""
    link_modules(folder / "links")
    try:
        environments.build(environment)
        variables = {**QUIET_TENSORFLOW, **(TF2_VARIABLES if environment == "tf2" else {})}
        write_kernelspec(folder, "python3", "TensorFlow", environments.python_of(environment), variables)
    except environments.Unavailable as reason:
        print(f"TensorFlow could not be installed ({reason}); the tour skips the cells that need it.")
    try:
        write_kernelspec(folder, "pytorch", "PyTorch", environments.python_of("torch"), {})
    except environments.Unavailable as reason:
        print(f"Two of the other notebooks need PyTorch, and {reason}")


def write_kernelspec(folder, name, framework, python, variables):
    spec = {
        "argv": [str(python), "-m", "ipykernel_launcher", "-f", "{connection_file}"],
        "display_name": f"Python 3 ({framework})",
        "language": "python",
        "env": {"PYTHONPATH": str(folder / "links"), **variables},
    }
    (folder / "kernels" / name).mkdir(parents=True)
    (folder / "kernels" / name / "kernel.json").write_text(json.dumps(spec))


def main(options):
    with tempfile.TemporaryDirectory(prefix="nbgpu-lab-") as name:
        folder = Path(name)
        environment, variables, message = choose_gpu(folder)
        add_kernels(folder, environment)
        print(f"\n{message}\n", flush=True)
        has_display = sys.platform == "darwin" or any(map(os.environ.get, ("DISPLAY", "WAYLAND_DISPLAY")))
        command = [sys.executable, "-m", "jupyterlab", "--ip=127.0.0.1", "--allow-root"]
        command += [f"--ServerApp.root_dir={NOTEBOOKS}", "--LabApp.default_url=/lab/tree/tour.ipynb"]
        command += [] if has_display else ["--no-browser"]
        inherited = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
        server = subprocess.Popen([*command, *options], env={**inherited, **variables, "JUPYTER_PATH": name})
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C reaches the server, which asks before it stops
        signal.signal(signal.SIGTERM, lambda *_: server.terminate())
        return server.wait()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
