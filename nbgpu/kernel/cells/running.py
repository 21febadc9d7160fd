"""The cell that is running."""

from __future__ import annotations

import contextvars
import sys
import threading
from types import FrameType
from typing import TYPE_CHECKING, Any, Callable

from nbgpu.model import Cell, Finding
from nbgpu.runtime.memory.measurement import Measurement

if TYPE_CHECKING:
    from nbgpu.runtime.guard.guard import Guard


class RunningCell:
    def __init__(self, info: Any, cell: Cell, measurement: Measurement) -> None:
        self.info = info
        self.cell = cell
        self.measurement = measurement
        self.guard: Guard | None = None
        #: Set when the cell can be run again, which `--shrink` needs.
        self.can_repeat = False
        #: A finding shown while it was still running.
        self.early_finding: Finding | None = None
        #: ipykernel finds the cell that output belongs to in context variables, which other threads lack.
        self.context = contextvars.copy_context()
        self.earlier_error = id(getattr(sys, "last_value", None))
        self.thread = threading.get_ident()
        #: What ends each `nbgpu.guard` block that the cell is in.
        self.blocks: list[Callable[[], None]] = []


def is_ipythons(frame: FrameType) -> bool:
    return str(frame.f_globals.get("__name__")).startswith("IPython.")
