"""Kernels that belong to a notebook, and the stashes that they leave."""

import os

from support.machine import python_of

IMPORTS = "import threading, numpy as np\nfrom tripwire import Tripwire\n"
#: Stops the kernel at a chosen point of saving or restoring: wherever pickle meets it, once `armed` exists.
TRIPWIRE_MODULE = """
import os, signal

class Tripwire:
    def __init__(self, action):
        self.action = action
        self.pickled = 0

    def __reduce__(self):
        self.pickled += 1
        if self.pickled == 2 and self.action == "die saving":  # the first time is the trial
            os.kill(os.getpid(), signal.SIGKILL)
        if self.pickled == 2 and self.action == "interrupt saving":
            raise KeyboardInterrupt
        if self.pickled % 2 == 0 and self.action == "fail saving":
            raise RuntimeError("device-side assert triggered")
        return rebuild, (self.action,)

def rebuild(action):
    if os.path.exists("armed") and action == "die loading":
        os.kill(os.getpid(), signal.SIGKILL)
    if os.path.exists("armed") and action == "interrupt loading":
        raise KeyboardInterrupt
    if os.path.exists("armed") and action == "fail loading":
        raise ValueError("not today")
    return Tripwire(action)
"""


def notebook(machine, name="analysis.ipynb", environment=None, env=None, **options):
    return machine.kernel(environment, env={"JPY_SESSION_NAME": str(machine.work / name), **(env or {})}, **options)


def restart(kernel):
    """A new process under the same kernel id. Gives what loading nbgpu printed."""
    if kernel.manager.is_alive():
        kernel.manager.signal_kernel(9)
        kernel.manager.provisioner.process.wait()
    kernel.restart()
    return kernel.ok("%load_ext nbgpu").stdout


def added_kernel(machine, environment):
    """Made by `nbgpu kernel add`, which lends cloudpickle where it can run."""
    assert machine.nbgpu("kernel", "add", python_of(environment), "--name", "added").returncode == 0
    variables = {name: value for name, value in machine.variables_for(environment).items() if name != "PYTHONPATH"}
    return notebook(machine, spec="added", env=variables)


def defined(kernel, *names):
    return kernel.eval(f"[name for name in {names!r} if name in globals()]")


def refused(kernel, code):
    result = kernel.run(code)
    assert (result.status, result.errors) == ("error", []), result.text
    return result.stderr


def untrue(kernel, *facts):
    return [fact for fact in facts if not kernel.eval(f"bool({fact})")]


def shelf(machine):
    return machine.home / ".cache" / "nbgpu" / "kept"


def stashes(machine):
    return sorted(shelf(machine).glob("*"))


def age(stash, days):
    for path in (*stash.iterdir(), stash):
        then = path.stat().st_mtime - days * 86400
        os.utime(path, (then, then))
