"""The cells up to the one that failed: where a variable was made, and which functions some code leads to."""

from __future__ import annotations

import ast
import itertools
import re
from typing import Iterator, Mapping, Sequence

from nbgpu.diagnosis.code.calls import calls_to, name_called, root_name
from nbgpu.diagnosis.code.cells import (
    DEFINITIONS,
    FUNCTIONS,
    LOOPS,
    CellCode,
    ancestors,
    cell_of,
    top_level,
    words_of_magic,
)
from nbgpu.diagnosis.code.names import binds, reads
from nbgpu.diagnosis.code.parsing import NoRewrite
from nbgpu.model.holding import MODELS
from nbgpu.values import Value, kinds_of

#: How far back, among the cells that mention a name, its assignment is looked for.
_MOST_CELLS = 50


class CellHistory:
    def __init__(self, sources: Sequence[str], failed: int, variables: Mapping[str, object]) -> None:
        self._sources = sources
        #: Names only: the trees are cycles, which must not keep the user's objects alive.
        self._classes = {name: _own_classes(value) for name, value in variables.items()}
        self._is_defined = {name for name, value in variables.items() if _is_definition(value)}
        self._parsed: dict[int, CellCode] = {}
        self._definitions: dict[str, ast.stmt | None] = {}
        self.failed = self.cell(failed)

    def cell(self, count: int) -> CellCode:
        if count not in self._parsed:
            self._parsed[count] = CellCode(count, self._sources[count])
        return self._parsed[count]

    def runs_of(self, cell: CellCode) -> list[int]:
        """The counts of all that had the same text."""
        return [count for count, source in enumerate(self._sources) if source.rstrip() == cell.source]

    def statements_about(self, name: str, before: ast.stmt | None = None) -> Iterator[ast.stmt]:
        """The top-level ones that may mention it, the last first. By default all of the failed cell counts."""
        last = cell_of(before) if before else self.failed
        body = last.tree.body
        yield from reversed(body[: body.index(top_level(before))] if before else body)
        word = re.compile(rf"\b{re.escape(name)}\b")
        counts = (count for count in reversed(range(last.count)) if word.search(self._sources[count]))
        for count in itertools.islice(counts, _MOST_CELLS):
            try:
                yield from reversed(self.cell(count).tree.body)
            except NoRewrite:
                if re.search(rf"{word.pattern}[\w, ]*=(?!=)", self._sources[count]):
                    return

    def maker(self, name: str, before: ast.stmt | None = None) -> ast.stmt | None:
        return next((it for it in self.statements_about(name, before) if name in binds(it)), None)

    def reached_from(self, node: ast.AST) -> list[ast.AST]:
        """The node, and the user's functions and classes that running it may run."""
        found, seen = _with_own_methods(node), set()
        waiting = [name for part in found for name in reads(part)]
        while waiting:
            name = waiting.pop()
            if name not in seen:
                seen.add(name)
                waiting += self._classes.get(name, ())
                definition = self._definition(name)
                if definition is not None:
                    found.append(definition)
                    waiting += reads(definition)
        return found

    def reads_through(self, node: ast.AST) -> set[str]:
        return {name for part in self.reached_from(node) for name in reads(part)}

    def made_anew(self, statements: Sequence[ast.stmt]) -> dict[str, ast.stmt]:
        """The variables that they bind before any use, and where. What those hold beforehand is of no account."""
        made: dict[str, ast.stmt] = {}
        self._note_order(statements, made, set())
        return made

    def _note_order(self, statements: Sequence[ast.stmt], made: dict[str, ast.stmt], used: set[str]) -> None:
        for statement in statements:
            is_annotated_assignment = isinstance(statement, ast.AnnAssign) and statement.value is not None
            if isinstance(statement, (*LOOPS, ast.With)):
                heads = [it for it in ast.iter_child_nodes(statement) if not isinstance(it, ast.stmt)]
                body = statement.body
            else:
                heads, body = [statement], []
            for head in heads if not isinstance(statement, DEFINITIONS) else ():
                used.update(self.reads_through(head))
            used.update(words_of_magic(statement) if not body else ())
            if isinstance(statement, (ast.Assign, ast.With, ast.For)) or is_annotated_assignment:
                made.update({name: statement for it in heads for name in binds(it) - used - set(made)})
            self._note_order(body, made, used)
            used.update(name for it in getattr(statement, "orelse", ()) for name in self.reads_through(it))
            if not body and any(isinstance(it, (ast.Break, ast.Continue)) for it in ast.walk(statement)):
                used.update(name for rest in statements for name in binds(rest) | self.reads_through(rest))

    def _definition(self, name: str) -> ast.stmt | None:
        if name not in self._definitions:
            here = (it for it in reversed(self.failed.tree.body) if isinstance(it, DEFINITIONS) and it.name == name)
            found = next(here, None) or (self.maker(name) if name in self._is_defined else None)
            self._definitions[name] = None if isinstance(found, (ast.Import, ast.ImportFrom)) else found
        return self._definitions[name]


def _with_own_methods(node: ast.AST) -> list[ast.AST]:
    """Inside a class, also the methods that it calls on `self`."""
    owner = next((it for it in ancestors(node) if isinstance(it, ast.ClassDef)), None)
    methods = {it.name: it for it in owner.body if isinstance(it, FUNCTIONS)} if owner else {}
    found = [node]
    for part in found:
        called = [name_called(it) for it in calls_to(part, *methods) if root_name(it.func) == "self"]
        found += [methods.pop(name) for name in set(called) if name in methods]
    return found


def _own_classes(value: object) -> list[str]:
    return [kind.partition(".")[2] for kind in kinds_of(type(value)) if kind.startswith("__main__.")]


def _is_definition(value: object) -> bool:
    """A function or a class, or what a decorator has made of one."""
    return callable(value) and not Value(value).is_a(*MODELS)
