"""Kernels and servers with nbgpu, with a peer, or with neither. All run on the same Python and the same Jupyter."""

import json
import tempfile

from support import environments
from support.browser import lab_server
from support.kernel import IMPORT_HOLD
from support.machine import Machine
from support.server import Server

_SERVER_EXTENSIONS = {
    "nbgpu": "nbgpu",
    "nvdashboard": "jupyterlab_nvdashboard",
    "resource-usage": "jupyter_resource_usage",
}


def peer_folder(name):
    """The peer's cached environment, which is installed from PyPI on first use."""
    environments.build(name)
    return environments.python_of(name).parents[1]


def lend(name):
    """The variables that add a peer to this Python."""
    folder = peer_folder(name)
    (packages,) = folder.glob("lib/*/site-packages")
    return {"PYTHONPATH": str(packages), "JUPYTER_PATH": str(folder / "share" / "jupyter")}


def using_the_gpu(kernel):
    kernel.ok(f"{IMPORT_HOLD}; hold(100)")
    return kernel


def switch(kernel, name):
    """A kernel plays both parts, since two processes differ by several percent through their memory layouts."""
    kernel.ok("%load_ext nbgpu" if name == "nbgpu" else "%unload_ext nbgpu")
    kernel.ok("__import__('time').sleep(0.1)")  # the stderr relay starts, or ends


def swapping_parts(pair, measure, repeats):
    """For each round, what `measure` makes of two kernels by their parts, and again once they have swapped."""

    def playing(*names):
        parts = dict(zip(names, pair))
        for name, kernel in parts.items():
            switch(kernel, name)
        for kernel in pair:
            kernel.ok("pass")
        return measure(parts)

    return [(playing("nbgpu", "bare"), playing("bare", "nbgpu")) for _ in range(repeats)]


def start_server(parent, tool, lab=False):
    """A server with cards and a home of its own, as `server.machine`. `tool` is `nbgpu`, a peer, or `bare`."""
    machine = Machine(tempfile.mkdtemp(dir=parent.folder))
    parent.cleanup.callback(machine.close)
    extensions = {module: name == tool for name, module in _SERVER_EXTENSIONS.items() if name in (tool, "nbgpu")}
    extensions.update(jupyter_lsp=False, jupyterlab=lab, jupyter_server_terminals=lab)
    arguments = [f"--ServerApp.jpserver_extensions={module}={on}" for module, on in extensions.items()]
    env = {} if tool in ("bare", "nbgpu") else lend(tool)
    if not lab:
        return Server(machine, *arguments, env=env)
    config = machine.home / ".jupyter" / "labconfig"
    config.mkdir(parents=True)
    (config / "page_config.json").write_text(json.dumps({"disabledExtensions": {"nbgpu": tool != "nbgpu"}}))
    return lab_server(machine, *arguments, env=env)


def open_notebook(server, tool, name="work.ipynb"):
    kernel = server.notebook(name)
    if tool == "nbgpu":
        kernel.ok("%load_ext nbgpu")
    return using_the_gpu(kernel)
