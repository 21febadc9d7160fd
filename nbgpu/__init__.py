"""See, limit and free GPU memory in Jupyter, and learn why it ran out."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

    from nbgpu.api import configure, estimate, explain, free, guard, snapshot
    from nbgpu.runtime.guard.guard import NotRun
    from nbgpu.version import __version__ as __version__

__all__ = ["NotRun", "configure", "estimate", "explain", "free", "guard", "snapshot"]


def __getattr__(name: str) -> Any:
    if name == "__version__":
        from nbgpu.version import __version__

        return __version__
    if name not in __all__:
        raise AttributeError(f"module 'nbgpu' has no attribute {name!r}")
    from nbgpu import api

    return getattr(api, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, "__version__"})


def load_ipython_extension(shell: InteractiveShell) -> None:
    from nbgpu.kernel.extension import load

    load(shell)


def unload_ipython_extension(shell: InteractiveShell) -> None:
    from nbgpu.kernel.extension import unload

    unload()


def _jupyter_server_extension_points() -> list[dict[str, Any]]:
    from nbgpu.server.app import Nbgpu

    return [{"module": "nbgpu.server.app", "app": Nbgpu}]
