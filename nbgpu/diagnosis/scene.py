"""What the failed process itself shows: who holds its memory, and the user's code and variables."""

from __future__ import annotations

from typing import Callable, Mapping, NamedTuple, Sequence

from nbgpu.model.holding import Holding
from nbgpu.model.network import Network, SessionGraph


class UserFrame(NamedTuple):
    """One of the user's frames in a traceback."""

    function: str
    #: The execution count of the cell that its code is from. With that, the line is the cell's, as it was typed.
    cell: int | None
    line: int
    #: Its live local variables. None at a cell's top level, and in a frame that is still running.
    variables: Mapping[str, object] | None = None

    @property
    def where(self) -> str:
        return f"line {self.line}" if self.cell is None else f"cell {self.cell}, line {self.line}"


class Scene(NamedTuple):
    """It refers to live objects, so nothing may keep it."""

    holdings: tuple[Holding, ...] = ()
    #: Variables that were too large to look through to the end.
    unfinished: tuple[str, ...] = ()
    #: Outermost first.
    steps: tuple[UserFrame, ...] = ()
    variables: Mapping[str, object] = {}
    #: The sources that have been run, by execution count, and the counts of those that failed.
    cells: Sequence[str] = ()
    failed_cells: frozenset[int] = frozenset()
    #: The outermost model in the traceback.
    network: Network | None = None
    session_graph: SessionGraph | None = None
    #: Was in use at the failure, and went with a garbage collection.
    garbage_bytes: int = 0
    #: How many new tokens the `generate` of transformers had made.
    generated_tokens: int = 0
    #: Code that is neither the user's nor PyTorch's called the model.
    is_run_by_library: bool = False
    #: A dry run: from the batch as written, another, and whether it trains, to what the step adds to the memory in use.
    step_bytes: Callable[[int, int, bool], int | None] | None = None
