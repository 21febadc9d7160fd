"""Recognises a cell that only gives names to literals, such as a notebook's parameters. It cannot reach a GPU."""

from __future__ import annotations

import re
from typing import Any

_LINE = re.compile(r"""(?:(\w+) *= *(?:-?\d[\d_.]*(?:e-?\d+)?|True|False|None|'[^'\\]*'|"[^"\\]*") *)?(?:#.*)?""")
#: Dropping any other value may free memory, or run a finaliser.
_PLAIN = (type(None), bool, int, float, str)


def is_inert(shell: Any, source: str) -> bool:
    namespace = shell.user_ns
    if shell.ast_transformers or type(namespace) is not dict or not source.isascii():
        return False
    for line in source.splitlines():
        match = _LINE.fullmatch(line)
        if match is None:
            return False
        kind = type(namespace.get(match[1]))
        if type(kind) is not type or kind not in _PLAIN:  # a metaclass could answer the comparison
            return False
    return True
