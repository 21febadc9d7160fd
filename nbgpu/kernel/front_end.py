"""Which kernel this is, and what is showing its output."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from enum import Enum
from typing import Any

from nbgpu.probes import system
from nbgpu.probes.processes import LAUNCH_MARKER
from nbgpu.settings import SERVER_SESSION


class FrontEnd(Enum):
    #: JupyterLab or Notebook 7, where nbgpu's own extension draws the buttons.
    LAB = "lab"
    VS_CODE = "vs code"
    COLAB = "colab"
    #: Any other browser page on a Jupyter server, such as nbclassic.
    CLASSIC = "classic"
    #: A kernel with no page that could show a widget: nbconvert, papermill, a console.
    HEADLESS = "headless"
    TERMINAL = "terminal"

    @property
    def needs_widgets(self) -> bool:
        return self in (FrontEnd.VS_CODE, FrontEnd.COLAB, FrontEnd.CLASSIC)


def front_end(shell: Any) -> FrontEnd:
    """Judged from the request being served, since one kernel can have several front ends."""
    kernel = getattr(shell, "kernel", None)
    if kernel is None:
        return FrontEnd.TERMINAL
    request = shell.parent_header or {}
    metadata = request.get("metadata") or {}
    if "google.colab" in sys.modules:
        return FrontEnd.COLAB
    if "__vsc_ipynb_file__" in shell.user_ns or str(metadata.get("cellId")).startswith("vscode-"):
        return FrontEnd.VS_CODE
    # Where JupyterLab has the server run its cells, the request is the server's own, and names no cell.
    is_from_server = (request.get("header") or {}).get("session", "") == os.environ.get(SERVER_SESSION)
    if ("cellId" in metadata or is_from_server) and is_served():
        return FrontEnd.LAB
    interactive = (request.get("content") or {}).get("allow_stdin", True)
    return FrontEnd.CLASSIC if interactive and "JPY_SESSION_NAME" in os.environ else FrontEnd.HEADLESS


def in_visible_cell(shell: Any) -> bool:
    running = shell.displayhook.exec_result
    return running is not None and not running.info.silent


def tell_panel(shell: Any, **facts: object) -> None:
    shell.payload_manager.write_payload({"source": "nbgpu", **facts})


def is_served() -> bool:
    """Whether a server with nbgpu's extension launched this very kernel, and not merely an ancestor of it."""
    return os.environ.get(LAUNCH_MARKER, "").partition(":")[0] == kernel_id()


def kernel_id() -> str | None:
    connect = sys.modules.get("ipykernel.connect")
    try:
        name = os.path.basename(connect.get_connection_file()) if connect else None
    except RuntimeError:  # ipykernel is imported, but this is not one of its kernels
        return None
    return name and re.sub(r"^kernel-|\.json$", "", name)


def lasting_id(shell: Any) -> str | None:
    """What this kernel has in common with the one after a restart.

    VS Code gives that one a new connection file, so there it is the notebook, for as long as VS Code runs.
    """
    path = shell.user_ns.get("__vsc_ipynb_file__")
    if not isinstance(path, str) or is_served():
        return kernel_id()
    whose = (path, system.hostname(), system.boot_id(), os.environ.get("VSCODE_PID"))
    return "vscode-" + hashlib.sha256(ascii(whose).encode()).hexdigest()[:32]


def notebook_path(shell: Any) -> str | None:
    path = shell.user_ns.get("__vsc_ipynb_file__") or os.environ.get("JPY_SESSION_NAME")
    return path if isinstance(path, str) else None
