"""The notebook's variables, by the device memory that they hold."""

from __future__ import annotations

from dataclasses import dataclass

from nbgpu.control.meter import GpuMeter
from nbgpu.frameworks.running import Frameworks
from nbgpu.model import Held, Pool, Record
from nbgpu.report import held
from nbgpu.report.escape import as_line
from nbgpu.runtime.memory.walk import Walk, share_out
from nbgpu.runtime.workspace import Workspace
from nbgpu.units import MIB, format_bytes
from nbgpu.values import name_of

_ROWS = 30


@dataclass(frozen=True)
class Variable(Record):
    name: str
    type: str
    device_bytes: int
    #: Earlier variables that hold some of the same memory, and under which it is counted.
    shares_with: tuple[str, ...] = ()


@dataclass(frozen=True)
class Holdings(Record):
    #: Largest first.
    variables: tuple[Variable, ...] = ()
    #: In use, but not by any variable that could be found.
    unattributed_bytes: int | None = None
    #: Held by the frameworks and not in use.
    cached_bytes: int | None = None
    #: Variables that were too large to look through to the end.
    unfinished: tuple[str, ...] = ()
    #: Frameworks that do not tell what is in use, so that all that they hold counts as unattributed.
    uncounted: tuple[str, ...] = ()
    #: All that is in use on the cards that this kernel uses.
    held: tuple[Held, ...] = ()
    #: The same, with a row for each variable.
    parts: tuple[Held, ...] = ()

    def __str__(self) -> str:
        lines = _rows(self.variables) or ["No variable holds device memory."]
        if self.unattributed_bytes is None:
            lines.append("How much else this kernel holds is unknown.")
        elif self.unattributed_bytes or self.variables:
            lines.append(f"Not attributed to a variable: {format_bytes(self.unattributed_bytes)}.")
        if self.uncounted and self.unattributed_bytes:
            lines[-1] += f" {' and '.join(self.uncounted)} holds it, and does not tell how much of it is in use."
        elif (self.unattributed_bytes or 0) >= MIB:
            lines[-1] += " Old tracebacks and outputs (see %gpu_free), sessions or a library's own state may hold it."
        if (self.cached_bytes or 0) >= MIB:
            lines.append(f"Held by the frameworks but not in use: {format_bytes(self.cached_bytes)}.")
        if self.unfinished:
            lines.append(f"Too large to look through to the end: {as_line(', '.join(self.unfinished[:_ROWS]))}.")
        return "\n".join([*lines, *held.as_lines(self.held)])


def variables(frameworks: Frameworks, workspace: Workspace, meter: GpuMeter) -> Holdings:
    pools = frameworks.pools()
    if not pools:
        return Holdings(unattributed_bytes=meter.read())
    named = workspace.variables()
    walk = Walk(frameworks)
    shares = share_out({name: walk.blocks(name, [it]) or walk.direct_blocks(it) for name, it in named.items()})
    found = [
        Variable(name, name_of(type(named[name])), share.nbytes, share.counted_under)
        for name, share in shares.items()
        if share.nbytes or share.counted_under
    ]
    found.sort(key=lambda variable: -variable.device_bytes)
    in_use = _in_use(pools)
    unattributed = None if in_use is None else max(0, in_use - sum(variable.device_bytes for variable in found))
    cached = [
        pool.held_bytes - pool.in_use_bytes for pool in pools if pool.held_bytes and pool.in_use_bytes is not None
    ]
    uncounted = tuple(dict.fromkeys(pool.framework for pool in pools if pool.in_use_bytes is None and pool.held_bytes))
    return Holdings(tuple(found), unattributed, sum(cached) if cached else None, tuple(walk.unfinished), uncounted)


def _in_use(pools: tuple[Pool, ...]) -> int | None:
    """TensorFlow 1 does not tell how much of what it holds is in use."""
    figures = [pool.held_bytes if pool.in_use_bytes is None else pool.in_use_bytes for pool in pools]
    return None if None in figures else sum(figure or 0 for figure in figures)


def _rows(found: tuple[Variable, ...]) -> list[str]:
    shown, rest = found[:_ROWS], found[_ROWS:]
    cells = [(as_line(item.name), as_line(item.type), format_bytes(item.device_bytes)) for item in shown]
    widths = [max(map(len, column)) for column in zip(*cells)]
    rows = [
        f"{name:<{widths[0]}}  {kind:<{widths[1]}}  {size:>{widths[2]}}"
        + (f"  (shares memory counted under {as_line(', '.join(item.shares_with[:3]))})" if item.shares_with else "")
        for (name, kind, size), item in zip(cells, shown)
    ]
    if rest:
        rows.append(f"and {len(rest)} more, holding {format_bytes(sum(item.device_bytes for item in rest))}")
    return rows
