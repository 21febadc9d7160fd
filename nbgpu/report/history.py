"""Cells' memory figures as a sentence, a table and a small chart."""

from __future__ import annotations

from typing import Sequence

from nbgpu.model import CellUse, Pool
from nbgpu.report import escape
from nbgpu.units import MIB, format_bytes, format_change, format_duration

SHOWN_CELLS = 40

_BAR_CHARACTERS = 12
_CODE_CHARACTERS = 36
_NOTHING_YET = "No cell has run since nbgpu was loaded."


def describe_use(use: CellUse, pools: Sequence[Pool]) -> str:
    parts = [
        f"{name} {_change(change)} (peak {format_bytes(peak)})"
        for name, change, peak in (
            ("GPU", use.gpu_delta_bytes, use.gpu_peak_bytes),
            ("RAM", use.ram_delta_bytes, use.ram_peak_bytes),
        )
        if peak is not None
    ]
    in_use = [pool.in_use_bytes for pool in pools if pool.in_use_bytes is not None]
    if in_use:
        parts.insert(1, f"{format_bytes(sum(in_use))} now in use on the GPU")
    return ", ".join([*parts, format_duration(use.seconds)]) + "."


def as_text(cells: Sequence[CellUse]) -> str:
    shown = cells[-SHOWN_CELLS:]
    if not shown:
        return _NOTHING_YET
    title, shares = _chart(shown)
    headings, figures = _columns(shown)
    rows: list[tuple[str, ...]] = [(*headings, title, "Code")]
    for use, share, row in zip(shown, shares, figures):
        code = escape.as_line(use.first_line)[:_CODE_CHARACTERS]
        rows.append((*row, "█" * round(share * _BAR_CHARACTERS), f"{code}  {_remark(use)}"))
    widths = [max(len(row[column]) for row in rows) for column in range(len(headings))]
    lines = [
        "  ".join([*map(str.rjust, row, widths), row[-2].ljust(_BAR_CHARACTERS), row[-1]]).rstrip() for row in rows
    ]
    return "\n".join([*lines, _footnote(cells)]).rstrip()


def as_html(cells: Sequence[CellUse]) -> str:
    shown = cells[-SHOWN_CELLS:]
    if not shown:
        return _NOTHING_YET
    title, shares = _chart(shown)
    left = 'style="text-align:left"'
    headings, figures = _columns(shown)
    head = "".join(f"<td><b>{name}</b></td>" for name in headings)
    head += "".join(f"<td {left}><b>{name}</b></td>" for name in (title, "Code"))
    rows = "".join(
        "<tr>"
        + "".join(f'<td style="white-space:nowrap">{figure}</td>' for figure in row)
        + f'<td><div style="width:5em"><div style="width:{share:.0%};height:.8em;background:#2196f3"></div></div></td>'
        + f"<td {left}><code>{escape.as_html(use.first_line[:_CODE_CHARACTERS])}</code> <b>{_remark(use)}</b></td></tr>"
        for use, share, row in zip(shown, shares, figures)
    )
    # An export that sanitises knows no th, thead or tbody, and shows such tags as text.
    return f"<table><tr>{head}</tr>{rows}</table>{_footnote(cells)}"


def _columns(cells: Sequence[CellUse]) -> tuple[tuple[str, ...], list[tuple[str, ...]]]:
    """The headings, and a row for each cell."""
    columns = {
        "Cell": [f"[{use.execution_count}]" for use in cells],
        "GPU change": [_change(use.gpu_delta_bytes) for use in cells],
        "GPU peak": [format_bytes(use.gpu_peak_bytes) for use in cells],
        "In use change": [_change(use.in_use_delta_bytes) for use in cells],
        "RAM change": [_change(use.ram_delta_bytes) for use in cells],
        "RAM peak": [format_bytes(use.ram_peak_bytes) for use in cells],
        "Time": [format_duration(use.seconds) for use in cells],
    }
    if not any(use.in_use_peak_bytes for use in cells):
        del columns["In use change"]
    return tuple(columns), list(zip(*columns.values()))


def _change(count: int | None) -> str:
    return "±0" if count is not None and abs(count) < MIB else format_change(count)


def _chart(cells: Sequence[CellUse]) -> tuple[str, list[float]]:
    """Each cell's peak as a share of the highest: of the GPU, or of RAM where no cell used one."""
    on_gpu = any(use.gpu_peak_bytes for use in cells)
    peaks = [(use.gpu_peak_bytes if on_gpu else use.ram_peak_bytes) or 0 for use in cells]
    return "GPU" if on_gpu else "RAM", [peak / (max(peaks) or 1) for peak in peaks]


def _remark(use: CellUse) -> str:
    return ", ".join(text for text, applies in (("failed", use.failed), ("grows on each run", use.grows)) if applies)


def _footnote(cells: Sequence[CellUse]) -> str:
    return f"The last {SHOWN_CELLS} of {len(cells)} cells; --json gives all." if len(cells) > SHOWN_CELLS else ""
