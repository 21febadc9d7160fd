"""Parses a cell as it was typed, magics and all."""

from __future__ import annotations

import ast
import re
import warnings

_MAGIC = re.compile(r"(?P<ahead>\s*(?:[\w, ]+=\s*)?)(?:(?P<timed>%time\s+)|[%!].*)|\s*\S+\?\s*$")


class NoRewrite(Exception):
    """The code is not of a form that can be changed with certainty."""


def parsed(source: str) -> tuple[str, ast.Module]:
    """With each magic replaced by Python of the same length. Only the parser can tell `% 2` from a magic."""
    lines = source.split("\n")
    while True:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")  # the user has had those about their code already
                return "\n".join(lines), ast.parse("\n".join(lines) + "\n")
        except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
            number = min(getattr(error, "lineno", None) or 1, len(lines)) - 1
            magic = _MAGIC.match(lines[number])
            if magic is None:
                raise NoRewrite from None
            ahead = magic["ahead"] if magic["ahead"] is not None else magic[0][: len(magic[0]) - len(magic[0].lstrip())]
            stand_in = ahead + ("0;" if magic["timed"] else "0")
            lines[number] = stand_in.ljust(magic.end()) + lines[number][magic.end() :]
