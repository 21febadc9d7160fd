"""Replaces functions for the length of a dry run, and for its thread alone."""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from typing import Any, Callable

_ABSENT = object()


class Replacements(contextlib.ExitStack):
    def __init__(self) -> None:
        super().__init__()
        self._thread: int | None = threading.get_ident()
        # A module that is imported meanwhile may keep a replacement, which from then on must only pass calls on.
        self.callback(setattr, self, "_thread", None)

    def wrap(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Calls of `owner.name(...)` become `wrapper(original, ...)`. A name that this release lacks is passed over."""
        original = getattr(owner, name, None)
        if owner is None or original is None:
            return

        @functools.wraps(original, updated=())
        def replaced(*args: Any, **kwargs: Any) -> Any:
            if threading.get_ident() == self._thread:
                return wrapper(original, *args, **kwargs)
            return original(*args, **kwargs)

        is_static = isinstance(inspect.getattr_static(owner, name, None), staticmethod)
        self.set(owner, name, staticmethod(replaced) if is_static else replaced)

    def answer(self, owner: Any, name: str, value: object = None) -> None:
        self.wrap(owner, name, lambda *args, **kwargs: value)

    def set(self, owner: Any, name: str, value: object) -> None:
        earlier = vars(owner).get(name, _ABSENT)
        setattr(owner, name, value)
        if earlier is _ABSENT:
            self.callback(delattr, owner, name)
        else:
            self.callback(setattr, owner, name, earlier)

    def recode(self, function: Any, code: Any) -> None:
        """Reaches a function under every name that it has been imported by."""
        self.callback(setattr, function, "__code__", function.__code__)
        function.__code__ = code
