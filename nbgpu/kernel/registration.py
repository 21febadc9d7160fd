"""Puts the magics in a shell without importing them: building their parsers would be a quarter of the load."""

from __future__ import annotations

import functools
from typing import Any

from nbgpu.kernel.cells.guard_syntax import rewrite_guard_line
from nbgpu.kernel.session import Session

NAMES = {
    "line": (
        "gpu_config",
        "gpu_explain",
        "gpu_fit",
        "gpu_fix",
        "gpu_free",
        "gpu_guard",
        "gpu_history",
        "gpu_keep",
        "gpu_park",
        "gpu_restart",
        "gpu_restore",
        "gpu_status",
        "gpu_watch",
        "gpu_who",
    ),
    "cell": ("gpu_fit", "gpu_guard"),
}


def add_magics(session: Session) -> None:
    shell = session.shell
    for form, names in NAMES.items():
        table = shell.magics_manager.magics[form]
        for name in names:
            table[name] = _StandIn(session, name)
            session.undo.callback(table.pop, name, None)
    session.undo.callback(session.live_view.close)
    rewrite = functools.partial(rewrite_guard_line, shell)
    shell.input_transformers_cleanup.append(rewrite)
    session.undo.callback(shell.input_transformers_cleanup.remove, rewrite)


class _StandIn:
    # IPython's own `register_lazy` is missing from version 7, and cannot be undone.

    def __init__(self, session: Session, name: str) -> None:
        self._session, self._name = session, name

    @property
    def __wrapped__(self) -> Any:
        from nbgpu.kernel.magics import MAGICS

        return MAGICS[self._name]

    @property
    def __doc__(self) -> Any:  # type: ignore[override]
        return self.__wrapped__.__doc__

    def __call__(self, *arguments: Any) -> Any:
        with self._session.voice.answering():
            return self.__wrapped__(self._session, *arguments)

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self.__wrapped__, attribute)
