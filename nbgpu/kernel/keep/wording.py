"""Lists of variables, as the user reads them."""

from __future__ import annotations

import shlex
from typing import Iterable, Sequence

from nbgpu.kernel.keep.stash import IMPORT, KINDS, KeptVariable, Loss

_MOST_LISTED = 20


def split_names(words: Sequence[str]) -> list[str]:
    """People write both `a b` and `a, b`."""
    return list(dict.fromkeys(name for word in words for name in word.split(",") if name))


def count(number: int) -> str:
    return f"{number} variable{'' if number == 1 else 's'}"


def some(names: Iterable[str]) -> str:
    names = list(names)
    more = f" and {len(names) - _MOST_LISTED} more" if len(names) > _MOST_LISTED else ""
    return ", ".join(names[:_MOST_LISTED]) + more


def as_arguments(names: Sequence[str]) -> str:
    """For a line to run. With too many to list, no names mean all of them."""
    return " ".join(map(shlex.quote, names)) if len(names) <= _MOST_LISTED else ""


def summary(variables: Sequence[KeptVariable]) -> str:
    """Data first, since that is what the user looks for. Imports are only counted."""
    ordered = sorted(variables, key=lambda variable: -KINDS.index(variable.kind))
    names = [variable.name for variable in ordered if variable.kind != IMPORT]
    imports = len(variables) - len(names)
    if not names or not imports:
        return some(variable.name for variable in ordered)
    return f"{some(names)}, with {imports} import{'' if imports == 1 else 's'}"


def losses(lost: Iterable[Loss]) -> str:
    """Every name, since a loss must never be silent."""
    by_reason: dict[str, list[str]] = {}
    for loss in lost:
        by_reason.setdefault(loss.reason, []).append(loss.name)
    return "; ".join(f"{', '.join(names)} ({reason})" for reason, names in by_reason.items())
