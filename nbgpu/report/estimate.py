"""An Estimate as plain text and as HTML."""

from __future__ import annotations

from nbgpu.model.estimate import Estimate, Option
from nbgpu.report import escape, held
from nbgpu.report.finding import wrapped
from nbgpu.units import format_bytes

_COLOURS = {True: "#009e73", False: "#e67e22", None: "#969696"}
_LOOKS = {True: "fits", False: "too-large", None: "unknown"}
_WHAT_RAN = "A dry run: nothing was put on the card and your variables are as they were, but the other Python did run."


class ShownEstimate(Estimate):
    """As the value of a cell it looks like the answer of `%%gpu_fit`."""

    def __str__(self) -> str:
        return as_text(self)

    def _repr_html_(self) -> str:
        return as_html(self)


def as_text(estimate: Estimate) -> str:
    lines = [wrapped(f"nbgpu: {_verdict(estimate)}", ""), *(wrapped(it, "  ") for it in _answers(estimate))]
    lines += [f"  {line}" for line in held.as_lines(estimate.held)]
    lines += ["  To need less:"] * bool(estimate.options)
    lines += [wrapped(f"- {_priced(option)}", "  ") for option in estimate.options]
    return "\n".join([*lines, *(wrapped(note, "  ") for note in (*estimate.notes, _WHAT_RAN))])


def as_html(estimate: Estimate) -> str:
    options = "".join(f"<li>{_with_code(_priced(option))}</li>" for option in estimate.options)
    return (
        f'<div class="nbgpu-estimate nbgpu-mod-{_LOOKS[estimate.fits]}" '
        f'style="border-left:4px solid {_COLOURS[estimate.fits]};padding:.3em .8em">'
        f"<div><b>{escape.as_html(_verdict(estimate))}</b></div>"
        + "".join(f"<div>{_with_code(answer)}</div>" for answer in _answers(estimate))
        + held.as_html(estimate.held)
        + (f'<div><b>To need less</b></div><ul style="margin:0 0 .4em">{options}</ul>' if options else "")
        + "".join(
            f'<div style="font-size:90%;opacity:.8">{_with_code(it)}</div>' for it in (*estimate.notes, _WHAT_RAN)
        )
        + "</div>"
    )


def _verdict(estimate: Estimate) -> str:
    verdict = {True: "It fits", False: "It does not fit", None: "Whether it fits cannot be told"}[estimate.fits]
    if estimate.peak_bytes is None:
        return f"{verdict}."
    peak = f"{'roughly ' * estimate.is_rough}{format_bytes(estimate.peak_bytes)}"
    room = f", and {estimate.card} has room for {format_bytes(estimate.room_bytes)}" if estimate.card else ""
    return f"{verdict}: {estimate.framework} would reserve {peak}{room}."


def _answers(estimate: Estimate) -> list[str]:
    largest = [f"The largest that fits is `{name} = {value}`." for name, value in (estimate.largest or {}).items()]
    return [*filter(None, [estimate.problem]), *largest]


def _priced(option: Option) -> str:
    verdict = {True: ", which fits", False: ", which does not fit", None: ""}[option.fits]
    changes = " The results will change." if option.changes_results else ""
    return f"{format_bytes(option.peak_bytes)}{verdict}. {option.label}.{changes}"


def _with_code(text: str) -> str:
    parts = enumerate(map(escape.as_html, text.split("`")))
    return "".join(f"<code>{part}</code>" if number % 2 else part for number, part in parts)
