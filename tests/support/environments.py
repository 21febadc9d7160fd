"""The Python environments that test kernels run in, built once and cached outside the checkout.

    python tests/support/environments.py NAME...

Uses the standard library alone, since it runs before anything is installed.
"""

from __future__ import annotations

import contextlib
import fcntl
import hashlib
import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

USER_CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
CACHE = Path(os.environ.get("NBGPU_DEV_CACHE") or USER_CACHE / "nbgpu-dev")
CAN_SIMULATE = sys.platform == "linux" and platform.machine() == "x86_64"
# The pip that these Pythons bring is too old to know today's wheel tags.
_LAST_PIP = {"3.6": "21.3.1", "3.7": "24.0"}
# pip uses one core at most, and none while it downloads.
_BUILDS_AT_ONCE = 3


class Unavailable(Exception):
    """This machine cannot provide something; the message says why."""


@dataclass(frozen=True)
class Recipe:
    python: str
    packages: str
    needs_simulator: bool = True
    #: Installed without its requirements, which are gigabytes of libraries that the simulator stands in for.
    bare: str = field(default="", repr=False)


FOR_TESTS = {
    "tf2": Recipe("3.11", "ipykernel ipywidgets tensorflow==2.22.0 nvidia-cuda-nvcc-cu12==12.9.86"),
    "tf1": Recipe("3.7", "ipykernel tensorflow-gpu==1.13.1 protobuf<3.21 numpy<1.17 h5py<3"),
    "tf115": Recipe("3.7", "ipykernel tensorflow-gpu==1.15.5 protobuf<3.21 h5py<3"),
    "py36": Recipe("3.6", "ipykernel==5.5.6 ipython==7.16.3", needs_simulator=False),
    "py314": Recipe("3.14", "ipykernel cloudpickle", needs_simulator=False),
    "ipykernel5": Recipe("3.7", "ipykernel==5.5.6 ipython_genutils", needs_simulator=False),
    "torch": Recipe("3.11", "ipykernel torch==2.14.1 numpy pandas cloudpickle"),
    # Built for CUDA 10.2, so it warns about any card newer than 7.5.
    "torch-oldest": Recipe("3.9", "ipykernel numpy<2 pandas cloudpickle typing_extensions", bare="torch==1.12.1"),
    # Colab's published pins.
    "colab": Recipe(
        "3.13",
        "ipython==7.34.0 ipykernel==6.17.1 ipywidgets==7.7.1 jupyter_client==7.4.9 numpy pandas cloudpickle"
        " filelock fsspec jinja2 networkx setuptools sympy typing_extensions",
        bare="torch==2.8.0",
    ),
    "jax": Recipe("3.11", "ipykernel cloudpickle jax[cuda12-local]==0.10.2"),
    "cupy": Recipe("3.11", "ipykernel cloudpickle cupy-cuda12x==12.3.0"),
    "dask": Recipe("3.11", "ipykernel distributed cupy-cuda12x==12.3.0"),
    "jax-cpu": Recipe("3.11", "ipykernel jax==0.10.2"),
    "hub": Recipe("3.11", "jupyterhub==6.1.1 configurable-http-proxy==0.4.0 jupyterlab<5 markdown-it-py", False),
    # The lower bounds of pyproject.toml.
    "oldest-server": Recipe(
        "3.9",
        "jupyter_server==2.4.0 jupyter_client==7.4.4 jupyter_core==4.12.0 ipykernel==6.29.5 prometheus_client==0.9.0"
        " nbconvert==7.2.9 nbclient==0.7.2 nbformat==5.7.3 jupyter_events==0.6.3"  # or pip searches for ever
        " markdown-it-py==2.2.0 psutil==5.9.0 nvidia-ml-py==11.515.48",
        needs_simulator=False,
    ),
    # A GPU node: frameworks, and no IPython or Jupyter.
    "gpu-node": Recipe(
        "3.12",
        "jax[cuda12-local]==0.11.2 nvidia-cuda-nvcc-cu12==12.9.86"
        " filelock fsspec jinja2 networkx setuptools sympy typing_extensions",
        bare="torch==2.8.0",
    ),
    # Lent to the torch environment, which spares a second copy of PyTorch.
    "trainers": Recipe(
        "3.11",
        "transformers==4.57.1 lightning_utilities pillow",
        bare="accelerate==1.10.1 pytorch_lightning==2.5.5 torchmetrics torchvision==0.29.1 peft==0.17.1",
    ),
    # Other users of NVML, which tests put ahead of the tests' own packages.
    "pynvml11": Recipe("3.11", "--no-deps pynvml==11.5.3"),
    "nvidia-ml-py3": Recipe("3.11", "--no-deps nvidia-ml-py3==7.352.0"),
    "gpustat": Recipe("3.11", "--no-deps gpustat==1.1.1 blessed==1.20.0 six wcwidth"),
    "nvitop": Recipe("3.11", "--no-deps nvitop==1.7.2 nvidia-ml-py<13.616"),
    # Runs cells from the server. It is lent to the tests' own.
    "nbmodel": Recipe("3.11", "--no-deps jupyter-server-nbmodel==0.2.9", needs_simulator=False),
    # Older front ends, which browser tests put ahead of the tests' own JupyterLab.
    "lab40": Recipe("3.11", "--no-deps jupyterlab==4.0.13", needs_simulator=False),
    "notebook7": Recipe("3.11", "--no-deps notebook==7.2.3 jupyterlab==4.2.7 httpx httpcore h11", False),
}
#: Built only when they are asked for by name.
NOT_FOR_TESTS = {
    "lab-cuda": Recipe("3.11", "ipykernel ipywidgets tensorflow[and-cuda]", needs_simulator=False),
    "lab-cpu": Recipe("3.11", "ipykernel ipywidgets tensorflow", needs_simulator=False),
    # Benchmarks lend each peer to the tests' own Python so that all tools run on the same Jupyter.
    "nvdashboard": Recipe("3.11", "--no-deps jupyterlab-nvdashboard==0.15.0"),
    "resource-usage": Recipe("3.11", "--no-deps jupyter-resource-usage==1.3.0"),
}
RECIPES = {**FOR_TESTS, **NOT_FOR_TESTS}


def python_of(name: str) -> Path:
    """The interpreter of an environment that has been built."""
    if not _stamp(name).exists():
        raise Unavailable(f"the {name} environment is not built; run: python {__file__} {name}")
    return _folder(name) / "bin" / "python"


def build(name: str) -> None:
    recipe = RECIPES[name]
    if recipe.needs_simulator and not CAN_SIMULATE:
        raise Unavailable("the frameworks' GPU builds exist for x86-64 Linux only")
    with _locked(name):
        if _stamp(name).exists():
            return
        print(f"Building the {name} environment in {_folder(name)}", flush=True)
        _run(find_python(recipe.python), "-m", "venv", "--clear", _folder(name))
        pip = (_folder(name) / "bin" / "python", "-m", "pip", "install", "--quiet", "--no-compile")
        if recipe.python in _LAST_PIP:
            _run(*pip, f"pip=={_LAST_PIP[recipe.python]}")
        _run(*pip, *recipe.packages.split())
        if recipe.bare:
            _run(*pip, "--no-deps", *recipe.bare.split())
        _stamp(name).touch()


def find_python(version: str) -> Path:
    """An interpreter of that version from PATH or pyenv, or else from conda-forge."""
    installed = installed_python(version)
    if installed is not None:
        return installed
    conda = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if conda is None:
        raise Unavailable(f"Python {version} was not found, and there is no conda to fetch it")
    prefix = CACHE / f"python{version}"
    with _locked("conda"):
        if installed_python(version) is None:
            _run(conda, "create", "-qy", "-p", prefix, "--override-channels", "-c", "conda-forge", f"python={version}")
    return prefix / "bin" / "python"


def installed_python(version: str) -> Path | None:
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    from_conda = CACHE / f"python{version}" / "bin" / "python"
    for candidate in (*pyenv.glob(f"versions/{version}.*/bin/python"), shutil.which(f"python{version}"), from_conda):
        if candidate and Path(candidate).exists() and _can_make_environments(candidate):
            return Path(candidate)
    return None


def _can_make_environments(python: str | Path) -> bool:
    return subprocess.run([python, "-c", "import ensurepip"], capture_output=True).returncode == 0


@contextlib.contextmanager
def _locked(name: str) -> Iterator[None]:
    CACHE.mkdir(parents=True, exist_ok=True)
    with open(CACHE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        yield


def _folder(name: str) -> Path:
    return CACHE / name


def _stamp(name: str) -> Path:
    digest = hashlib.sha256((repr(RECIPES[name]) + RECIPES[name].bare).encode()).hexdigest()[:12]
    return _folder(name) / f"built-{digest}"


def _run(*command: str | Path) -> None:
    if subprocess.run(command).returncode:
        raise Unavailable("this failed: " + " ".join(map(str, command)))


def _build_or_say_why_not(name: str) -> None:
    try:
        build(name)
    except Unavailable as reason:
        print(f"No {name} environment: {reason}. Tests that need it will be skipped.")


if __name__ == "__main__":
    with ThreadPoolExecutor(_BUILDS_AT_ONCE) as builders:
        list(builders.map(_build_or_say_why_not, FOR_TESTS if sys.argv[1:] == ["--all"] else sys.argv[1:]))
