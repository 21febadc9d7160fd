"""A cell as a syntax tree whose nodes know their place in the text as it was typed."""

from __future__ import annotations

import ast
import re
from typing import Any, Iterator

import asttokens

from nbgpu.diagnosis.code.parsing import NoRewrite, parsed

#: A Finding carries a fix's cells twice, and the journal has room for 64 KiB of Findings.
LONGEST_CELL = 10_000

FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
DEFINITIONS = (*FUNCTIONS, ast.ClassDef)
LOOPS = (ast.For, ast.While)
COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class CellCode:
    def __init__(self, count: int, source: str) -> None:
        if len(source) > LONGEST_CELL:
            raise NoRewrite
        self.count, self.source = count, source.rstrip()
        self._python, self.tree = parsed(self.source)
        self._is_marked = False
        vars(self.tree).update(cell=self, parent=None)
        for node in ast.walk(self.tree):
            for child in ast.iter_child_nodes(node):
                # Python has one object for all the Loads and Adds of the process.
                if child._attributes or child._fields:
                    vars(child).update(cell=self, parent=node)

    def tokens_of(self, node: Any) -> tuple[Any, Any]:
        if not self._is_marked:
            self._tokens, self._is_marked = asttokens.ASTTokens(self._python, tree=self.tree), True
        if not hasattr(node, "first_token"):  # inside an f-string
            raise NoRewrite
        return node.first_token, node.last_token

    def lines_inside_strings(self) -> set[int]:
        """Their indent is part of the string."""
        nodes = (
            node for node in ast.walk(self.tree) if type(node).__name__ in ("Constant", "Str", "Bytes", "JoinedStr")
        )
        spans = [lines_of(node) for node in nodes if not any(isinstance(it, ast.JoinedStr) for it in ancestors(node))]
        return {line for first, last in spans for line in range(first + 1, last + 1)}

    def magic_lines(self) -> dict[int, str]:
        """By number. `%time` is not among them, since what it runs is in the tree."""
        pairs = enumerate(zip(self.source.split("\n"), self._python.split("\n")), 1)
        return {number: typed for number, (typed, python) in pairs if typed != python and "0;" not in python}

    def statement_at(self, line: int) -> ast.stmt | None:
        """The innermost. Of several on one line, the last."""
        statements = (node for node in ast.walk(self.tree) if isinstance(node, ast.stmt))
        around = [node for node in statements if lines_of(node)[0] <= line <= lines_of(node)[1]]
        return max(around, key=lambda node: span_of(node)[0], default=None)


def cell_of(node: ast.AST) -> CellCode:
    cell: CellCode = vars(node)["cell"]
    return cell


def ancestors(node: ast.AST) -> Iterator[ast.AST]:
    """Innermost first, up to the cell's whole tree."""
    parent = vars(node).get("parent")
    while parent is not None:
        yield parent
        parent = vars(parent)["parent"]


def statement_of(node: ast.AST) -> ast.stmt:
    return next(it for it in (node, *ancestors(node)) if isinstance(it, ast.stmt))


def top_level(node: ast.AST) -> ast.stmt:
    return [it for it in (node, *ancestors(node)) if isinstance(it, ast.stmt)][-1]


def function_of(node: ast.AST) -> ast.FunctionDef | ast.AsyncFunctionDef | None:
    return next((it for it in ancestors(node) if isinstance(it, FUNCTIONS)), None)


def enclosing_statements(statement: ast.stmt) -> list[ast.stmt]:
    """Innermost first, itself included, up to the body of its function or cell."""
    found = [statement]
    for outer in ancestors(statement):
        if isinstance(outer, DEFINITIONS):
            break
        found += [outer] if isinstance(outer, ast.stmt) else []
    return found


def following(statement: ast.stmt) -> list[ast.stmt]:
    """The rest of its block."""
    blocks = (block for _, block in ast.iter_fields(next(ancestors(statement))) if isinstance(block, list))
    block = next(block for block in blocks if statement in block)
    return block[block.index(statement) + 1 :]


def span_of(node: ast.AST) -> tuple[int, int]:
    first, last = cell_of(node).tokens_of(node)
    return first.startpos, last.endpos


def lines_of(node: ast.AST) -> tuple[int, int]:
    first, last = cell_of(node).tokens_of(node)
    return first.start[0], last.end[0]


def text_of(node: ast.AST) -> str:
    start, end = span_of(node)
    return cell_of(node).source[start:end]


def words_of_magic(statement: ast.stmt) -> set[str]:
    """Any of them may be a variable that it reads."""
    lines = cell_of(statement).magic_lines()
    inside = (line for number, line in lines.items() if lines_of(statement)[0] <= number <= lines_of(statement)[1])
    return set(re.findall(r"\w+", " ".join(inside)))


def where(node: ast.AST) -> str:
    return f"cell {cell_of(node).count}, line {lines_of(node)[0]}"
