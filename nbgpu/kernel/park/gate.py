"""Stands between a parked kernel and every message that could run the user's code."""

from __future__ import annotations

import ast
import contextlib
import functools
import re
from typing import Any, Callable

from IPython.core.error import InputRejected

_ASKING = ("complete_request", "inspect_request")
_CALLING = ("comm_open", "comm_msg", "comm_close", "apply_request")
_DEBUGGING = ("inspectVariables", "richInspectVariables", "variables", "evaluate")
_ONLY_MAGICS = r"\s*(%gpu_({})\b[^\n${{]*\s*)*"
_HARMLESS = re.compile(_ONLY_MAGICS.format("park|status|who|history|explain|config|restart(?!.*--k)"))
#: Saving can read a parked tensor from RAM. It wakes the kernel if it can, since a `__getstate__` is the user's code.
_SAVING = re.compile(_ONLY_MAGICS.format("keep|restart"))


class NoRoomToWake(InputRejected):
    def _render_traceback_(self) -> list[str]:
        return [str(self)]


class Gate(ast.NodeTransformer):
    def __init__(self, shell: Any, wake: Callable[[], str | None]) -> None:
        """`wake` returns why it could not."""
        self._shell, self._wake = shell, wake
        self._undo = contextlib.ExitStack()
        self._refusal: str | None = None

    def close(self) -> None:
        self.open()
        kernel = self._shell.kernel
        for table, kinds in (
            (kernel.shell_handlers, ("execute_request", *_ASKING, *_CALLING)),
            (kernel.control_handlers, ("debug_request",)),
        ):
            for kind in set(kinds) & set(table):
                self._undo.callback(table.__setitem__, kind, table[kind])
                table[kind] = functools.partial(self._handle, kind, table[kind])
        self._shell.ast_transformers.insert(0, self)
        self._undo.callback(self._shell.ast_transformers.remove, self)

    def open(self) -> None:
        self._undo.close()

    def visit(self, node: ast.AST) -> ast.AST:
        """Only from here can a cell be kept from running and still get its ordinary error."""
        if self._refusal is not None:
            raise NoRoomToWake(self._refusal)
        return node

    def _handle(self, kind: str, handler: Any, stream: Any, identities: Any, message: dict[str, Any]) -> Any:
        content = message["content"]
        if kind == "execute_request":
            is_harmless = _HARMLESS.fullmatch(content["code"]) and not content.get("user_expressions")
        else:  # JupyterLab asks the debugger for its state whenever a notebook comes to the front
            is_harmless = kind == "debug_request" and content.get("command") not in _DEBUGGING
        refusal = None if is_harmless else self._wake()
        if kind == "execute_request":
            self._refusal = None if _SAVING.fullmatch(content["code"]) else refusal
        if refusal is not None and kind in _ASKING:
            content.update(code="", cursor_pos=0)
        elif refusal is not None and kind == "execute_request":
            content.update(user_expressions={})
        elif refusal is not None:
            return None
        return handler(stream, identities, message)
