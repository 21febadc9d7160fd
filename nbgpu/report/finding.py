"""A Finding as plain text and as static HTML, for wherever nbgpu's own renderer is absent."""

from __future__ import annotations

import textwrap

from nbgpu.model import Action, ActionType, Evidence, Finding
from nbgpu.report import escape, held
from nbgpu.units import format_bytes

_WIDTH = 80
_BLOCK = '<pre style="margin:.2em 0;padding:.3em .6em;background:#8881;white-space:pre-wrap">{}</pre>'


def as_text(finding: Finding) -> str:
    lines = [wrapped(f"nbgpu: {finding.summary}", ""), f"  ({_codes(finding)})"]
    lines += [f"  {line}" for line in held.as_lines(finding.held)]
    for evidence in finding.evidence:
        if evidence.verbatim:
            lines += [f"  {escape.as_line(evidence.label)}:", _indent(evidence.value, "    | ")]
        else:
            lines.append(wrapped(f"{evidence.label}: {evidence.value}", "  "))
    actions = _possible_actions(finding)
    if actions:
        lines.append("  What to do:")
    for label, code in actions:
        lines.append(wrapped(f"- {label}", "  "))
        if code:
            lines.append(_indent(code, " " * 8))
    return "\n".join(lines)


def as_html(finding: Finding) -> str:
    rows = "".join(map(_evidence_row, finding.evidence))
    steps = "".join(
        f"<li>{escape.as_html(label)}{_BLOCK.format(escape.as_html(code)) if code else ''}</li>"
        for label, code in _possible_actions(finding)
    )
    return (
        '<div class="nbgpu-finding" style="border-left:4px solid #e67e22;padding:.3em .8em;margin:.3em 0">'
        f"<div><b>{escape.as_html(finding.summary)}</b></div>"
        f'<div style="margin-bottom:.4em;font-size:85%">nbgpu: {escape.as_html(_codes(finding))}</div>'
        f"{held.as_html(finding.held)}{rows}"
        + (f'<div style="margin-top:.4em"><b>What to do</b></div><ul style="margin:0">{steps}</ul>' if steps else "")
        + "</div>"
    )


def _codes(finding: Finding) -> str:
    cause = escape.as_line(finding.cause)
    named, section = ("cause unknown", str(finding.kind)) if cause == "unknown" else (cause, cause)
    if finding.pattern:
        section = escape.as_line(finding.pattern)
        named += f", {section}"
    return f"{finding.kind}, {named}, {finding.confidence}; see `nbgpu explain --cause {section}`"


def _possible_actions(finding: Finding) -> list[tuple[str, str | None]]:
    """A button that has no magic can do nothing here."""
    possible = [it for it in finding.actions if it.type.magic or it.type in (ActionType.ADVICE, ActionType.CODE)]
    fixes = [action for action in possible if action.cells]
    return [_fix(it, fixes.index(it) + 1) if it.cells else (it.label, it.type.magic or it.code) for it in possible]


def _fix(action: Action, number: int) -> tuple[str, str | None]:
    saves = f" It should save {format_bytes(action.saves_bytes)}." if action.saves_bytes else ""
    changes = " The results will change." if action.changes_results else ""
    magic = "%gpu_fix" if number == 1 else f"%gpu_fix {number}"
    return f"{action.label}.{saves}{changes} {magic} puts this in a new cell:", action.diff or action.code


def _evidence_row(evidence: Evidence) -> str:
    value = escape.as_html(evidence.value)
    return f"<div><i>{escape.as_html(evidence.label)}:</i> {_BLOCK.format(value) if evidence.verbatim else value}</div>"


def wrapped(text: str, indent: str) -> str:
    return textwrap.fill(
        escape.as_line(text),
        _WIDTH,
        initial_indent=indent,
        subsequent_indent=indent + "  ",
        break_long_words=False,
        break_on_hyphens=False,
    )


def _indent(text: str, prefix: str) -> str:
    return textwrap.indent(escape.as_block(text).rstrip("\n"), prefix, lambda line: True)
