"""What holds the card, as one stacked bar with its legend."""

from __future__ import annotations

import itertools
from typing import NamedTuple, Sequence

from nbgpu.model import Category, Held
from nbgpu.report import escape
from nbgpu.units import MIB, format_bytes

_BAR_WIDTH = 60


class _Style(NamedTuple):
    label: str
    mark: str
    colour: str


_STYLES = {
    Category.WEIGHTS: _Style("weights", "W", "#0072b2"),
    Category.GRADIENTS: _Style("gradients", "G", "#56b4e9"),
    Category.OPTIMIZER: _Style("optimiser", "O", "#009e73"),
    Category.ACTIVATIONS: _Style("activations", "A", "#e69f00"),
    Category.DATA: _Style("data", "D", "#cc79a7"),
    Category.PINNED: _Style("old tracebacks and outputs", "P", "#d55e00"),
    Category.UNNAMED: _Style("in use, unnamed", "U", "#8c6d31"),
    Category.CACHE: _Style("cache", ".", "#c7c7c7"),
    Category.OUTSIDE: _Style("context and other libraries", "-", "#969696"),
    Category.OTHERS: _Style("other processes", "#", "#636363"),
    Category.UNATTRIBUTED: _Style("unattributed", "?", "#7b7fa8"),
}


def as_lines(rows: Sequence[Held]) -> list[str]:
    total = sum(row.bytes for row in rows)
    if not total:
        return []
    ends = [0, *(round(_BAR_WIDTH * end / total) for end in itertools.accumulate(row.bytes for row in rows))]
    bar = "".join(_STYLES[row.category].mark * (end - start) for row, start, end in zip(rows, ends, ends[1:]))
    legend = (
        f"  {_STYLES[row.category].mark} {format_bytes(row.bytes):>9}  {_caption(row)}" for row in _in_legend(rows)
    )
    return [f"[{bar}] {format_bytes(total)}", *legend]


def as_html(rows: Sequence[Held]) -> str:
    total = sum(row.bytes for row in rows)
    if not total:
        return ""
    bar = "".join(
        f'<div style="width:{100 * row.bytes / total:.2f}%;background:{_STYLES[row.category].colour}"></div>'
        for row in rows
    )
    legend = "".join(
        f'<span style="display:inline-block;margin-right:1.2em"><span style="color:{_STYLES[row.category].colour}">'
        f"&#9632;</span> <b>{format_bytes(row.bytes)}</b> {escape.as_html(_caption(row))}</span> "
        for row in _in_legend(rows)
    )
    return (
        f'<div class="nbgpu-static-bar" style="display:flex;height:1.1em;max-width:50em;margin:.3em 0">{bar}</div>'
        f'<div style="margin-bottom:.4em">{legend}</div>'
    )


def _in_legend(rows: Sequence[Held]) -> list[Held]:
    return [row for row in rows if row.bytes >= MIB]


def _caption(row: Held) -> str:
    names = f": {escape.as_line(', '.join(row.names))}" if row.names else ""
    return _STYLES[row.category].label + names + (f" ({escape.as_line(row.where)})" if row.where else "")
