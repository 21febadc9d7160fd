"""Where the user's objects live: in a script, `__main__` and the last error. A kernel adds IPython's outputs."""

from __future__ import annotations

import sys
from typing import Any, Pattern

_LAST_ERROR = ("last_type", "last_value", "last_traceback", "last_exc")


class Workspace:
    def __init__(self) -> None:
        self.namespace: dict[str, Any] = vars(sys.modules["__main__"])
        self.globals = self.namespace
        #: The execution counts of the cells that have been seen to fail.
        self.failed_cells: set[int] = set()

    def is_kernel(self) -> bool:
        """Whether a Finding's buttons and magics can work here."""
        return False

    def can_keep(self) -> bool:
        """Whether a restart could keep the variables."""
        return False

    def native_log(self) -> str:
        """What native code has written to stderr during this cell."""
        return ""

    def variables(self) -> dict[str, object]:
        """In the order in which they were first assigned."""
        return {name: value for name, value in list(self.namespace.items()) if type(name) is str}

    def cells(self) -> list[str]:
        """The sources that have been run, as they were typed, by execution count."""
        return []

    def last_cell_with(self, pattern: Pattern[str]) -> int | None:
        """The execution count of the last cell whose source matches."""
        return next(
            (count for count, source in reversed(list(enumerate(self.cells()))) if pattern.search(source)), None
        )

    def publishers(self) -> list[object]:
        """Each has a `publish` by which the user's code shows things."""
        return []

    def outputs(self) -> list[object]:
        return []

    def forget_outputs(self) -> int:
        """Returns how many there were."""
        return 0

    def tracebacks(self) -> list[object]:
        return [vars(sys)[name] for name in _LAST_ERROR if vars(sys).get(name) is not None]

    def forget_failure(self) -> None:
        # Deleted and not set to None: that is how %debug knows that there is nothing to debug.
        for name in _LAST_ERROR:
            vars(sys).pop(name, None)
