"""Changes to cells, made in their text so that comments and layout stay."""

from __future__ import annotations

import ast
import re
from typing import NamedTuple

from nbgpu.diagnosis.code.calls import argument
from nbgpu.diagnosis.code.cells import CellCode, cell_of, lines_of, span_of, statement_of, top_level
from nbgpu.diagnosis.code.parsing import NoRewrite

_OPERANDS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)


class _Edit(NamedTuple):
    cell: CellCode
    start: int
    end: int
    text: str


class Patch:
    def __init__(self) -> None:
        self._edits: list[_Edit] = []
        #: The top-level statements that have been changed.
        self.changed: list[ast.stmt] = []

    def replace(self, node: ast.AST, text: str) -> None:
        self._edit(node, *span_of(node), text)

    def call_on(self, node: ast.expr, methods: str) -> None:
        """`x` becomes `x.cpu()`, and `x / n` becomes `(x / n).cpu()`."""
        start, end = span_of(node)
        if not isinstance(node, _OPERANDS):
            self._edit(node, start, start, "(")
        self._edit(node, end, end, methods if isinstance(node, _OPERANDS) else f"){methods}")

    def set_argument(self, call: ast.Call, name: str, text: str, position: int | None = None) -> None:
        given = argument(call, name, position)
        if given is not None:
            return self.replace(given, text)
        others = [*call.args, *(keyword.value for keyword in call.keywords)]
        source, closing = cell_of(call).source, span_of(call)[1] - 1
        if not others:
            return self._edit(call, closing, closing, f"{name}={text}")
        if isinstance(others[0], ast.GeneratorExp):
            raise NoRewrite
        end = max(span_of(other)[1] for other in others)
        end += len(re.findall(r"^(?:\s*\))*", source[end:closing])[0])
        on_own_line = re.search(r"\n([ \t]*)[^\n]*$", source[span_of(call)[0] : end])
        ending = re.fullmatch(r"( *,[^\n]*)\n\s*", source[end:closing])
        if on_own_line and ending:
            end += len(ending[1])
            return self._edit(call, end, end, f"\n{on_own_line[1]}{name}={text},")
        return self._edit(call, end, end, f", {name}={text}")

    def remove_argument(self, call: ast.Call, value: ast.expr) -> None:
        """Any but the first."""
        values = sorted([*call.args, *(keyword.value for keyword in call.keywords)], key=span_of)
        if values[0] is value:
            raise NoRewrite
        start, end = span_of(values[values.index(value) - 1])[1], span_of(value)[1]
        source = cell_of(call).source
        between = re.fullmatch(r"\s*,\s*(#.*\s*)*(?:\w+\s*=\s*)?", source[start : span_of(value)[0]])
        comma = re.match(r" *,", source[end:])
        if between is None:
            raise NoRewrite
        if between[1]:  # the comma ahead is followed by a comment, so both stay
            start, end = source.rindex("\n", 0, span_of(value)[0]), end + (comma.end() if comma else 0)
        self._edit(call, start, end, "")

    def insert_before(self, statement: ast.stmt, *lines: str) -> None:
        start, indent = _line_start(statement)
        self._edit(statement, start, start, "".join(f"{indent}{line}\n" if line else "\n" for line in lines))

    def insert_after(self, statement: ast.stmt, *lines: str) -> None:
        end, (_, indent) = _line_end(statement), _line_start(statement)
        self._edit(statement, end, end, "".join(f"\n{indent}{line}" for line in lines))

    def put_under(self, header: str, first: ast.stmt, last: ast.stmt | None = None) -> None:
        """Makes the statements the body of a `with`."""
        cell = cell_of(first)
        self.insert_before(first, header)
        unit = re.search(r"(?m):[ \t]*\n(\t| +)\S", cell.source)
        numbers = set(range(lines_of(first)[0], lines_of(last or first)[1] + 1)) - cell.lines_inside_strings()
        for number, line in enumerate(re.finditer(r"(?m)^([ \t]*)(.*)", cell.source), 1):
            if number in numbers and line[2]:
                self._edit(first, line.end(1), line.end(1), unit[1] if unit else "    ")

    def applied(self, part: CellCode | ast.stmt, first: ast.stmt | None = None) -> tuple[str, str]:
        """One top-level statement, or a cell from its `first` to be run, before and after."""
        cell = part if isinstance(part, CellCode) else cell_of(part)
        start, end = (0, len(cell.source)) if isinstance(part, CellCode) else (_line_start(part)[0], _line_end(part))
        if first is not None and first is not cell.tree.body[0]:
            start = _line_start(first)[0]
        edits = [edit for edit in self._edits if edit.cell is cell and start <= edit.start <= end]
        pieces, done = [], start
        for edit in sorted(edits, key=lambda edit: (edit.start, edit.end)):
            if edit.start < done:
                raise NoRewrite
            pieces += [cell.source[done : edit.start], edit.text]
            done = edit.end
        return cell.source[start:end], "".join(pieces) + cell.source[done:end]

    def _edit(self, node: ast.AST, start: int, end: int, text: str) -> None:
        self._edits.append(_Edit(cell_of(node), start, end, text))
        if top_level(node) not in self.changed:
            self.changed.append(top_level(node))


def _line_start(statement: ast.stmt) -> tuple[int, str]:
    """With its indent. The statement must have the line to itself, but for `%time`."""
    source, start = cell_of(statement).source, span_of(statement_of(statement))[0]
    line_start = source.rfind("\n", 0, start) + 1
    ahead = re.fullmatch(r"([ \t]*)(?:%time\s+)?", source[line_start:start])
    if ahead is None:
        raise NoRewrite
    return line_start, ahead[1]


def _line_end(statement: ast.stmt) -> int:
    source, end = cell_of(statement).source, span_of(statement)[1]
    rest = source[end:].partition("\n")[0]
    if not re.fullmatch(r"[\s;]*(#.*)?", rest):
        raise NoRewrite
    return end + len(rest)
