"""What `loss.item()` gives in a dry run."""

from __future__ import annotations

import operator
from typing import Any, Callable

from nbgpu.frameworks.dry.run import Rehearsal

_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")


class Unknown(float):
    """Passes for 1, stays unknown in arithmetic, and tells the run when a branch or a size is made of it."""

    _run: Rehearsal

    def __new__(cls, run: Rehearsal) -> Unknown:
        number = super().__new__(cls, 1)
        number._run = run
        run.on_leak()
        return number

    def __bool__(self) -> bool:
        return self._run.branch(False)

    def __index__(self) -> int:
        return self._run.whole_number()

    __int__ = __trunc__ = __floor__ = __ceil__ = __index__
    __hash__ = float.__hash__

    def __round__(self, digits: Any = None) -> Any:
        return int(self) if digits is None else self

    def __format__(self, spec: str) -> str:
        return "?"

    def __reduce__(self) -> tuple[Any, ...]:
        return float, (1.0,)

    def __deepcopy__(self, memo: object) -> Unknown:
        return self


def _still_unknown(self: Unknown, other: object = 0) -> Any:
    return self if isinstance(other, (int, float)) else NotImplemented


def _comparison(compare: Callable[[float, Any], bool]) -> Callable[[Unknown, Any], Any]:
    def ask(self: Unknown, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        return self._run.branch(bool(compare(1.0, 1.0 if isinstance(other, Unknown) else other)))

    return ask


for _name in (*_ARITHMETIC, *(f"r{name}" for name in _ARITHMETIC), "neg", "pos", "abs"):
    setattr(Unknown, f"__{_name}__", _still_unknown)
for _name in ("lt", "le", "gt", "ge", "eq", "ne"):
    setattr(Unknown, f"__{_name}__", _comparison(getattr(operator, _name)))
