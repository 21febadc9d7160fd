"""Turns changes to the user's code into cells that do the failed cell's work."""

from __future__ import annotations

import ast
import difflib
import re
import sys
import textwrap
from typing import Callable

from nbgpu.diagnosis.code.cells import LONGEST_CELL, top_level
from nbgpu.diagnosis.code.names import adds_to, binds, reads
from nbgpu.diagnosis.code.parsing import NoRewrite, parsed
from nbgpu.diagnosis.code.patch import Patch
from nbgpu.diagnosis.cures.case import Case
from nbgpu.diagnosis.cures.replay import CHEAP, Replay, emptying
from nbgpu.model import Action, ActionType
from nbgpu.model.holding import Holder
from nbgpu.units import MIB
from nbgpu.values import Value, kinds_of

_FREE = "%gpu_free  # the failure's traceback still holds its memory"
_CELL_MAGIC = re.compile(r"\s*(?:#.*\s*)*%%.*\n")


class Fix(Patch):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self._case, self._history = case, case.history
        #: Lines that let go of something, and variables to drop, beside those that the fix would bind anew anyway.
        self.freeing: list[str] = []
        self.dropped: list[str] = []
        self.remakes: tuple[str, ...] = CHEAP
        #: Top-level statements of earlier cells that are to run again.
        self.repeated: list[ast.stmt] = []

    def module(self, name: str, near: ast.AST, alias: str | None = None) -> str:
        """What the notebook calls it. If nothing, it is imported ahead of the node."""
        variables, module = self._case.scene.variables, sys.modules.get(name)
        known = next((key for key, value in variables.items() if value is module and module and key[0] != "_"), None)
        if known is not None and known not in binds(top_level(near)):
            return known
        alias = self.unused_name(alias or name)
        self.insert_before(top_level(near), f"import {name}" + f" as {alias}" * (alias != name))
        return alias

    def unused_name(self, name: str) -> str:
        while name in self._case.scene.variables or re.search(rf"(?<![\w.]){name}\b", self._history.failed.source):
            name += "_"
        return name

    def start_afresh(self) -> None:
        """Empties what the failed work has added to, so that lists which belong together stay in step.

        Where it also trains, those steps are not undone, so only what is on the card goes.
        """
        case, work = self._case, top_level(self._case.places[0].statement)
        names = {name for part in self._history.reached_from(work) for name in adds_to(part) & reads(part)}
        filled = {name for name in names - set(case.made_anew) if not case.value_of(Holder(name)).is_blank}
        if case.trains(work):
            filled = {name for name in filled if case.reached_by(Holder(name)) >= MIB}
        self.repeated += emptying(case, filled)

    def action(self, label: str, saves_bytes: int | None = None, changes_results: bool = False) -> Action:
        earlier = Replay(self._case, (*self.changed, *self.repeated), self.remakes).statements()
        made = self._history.made_anew([*earlier, *self._case.to_run])
        stale = [name for name in made if self._case.reached_by(Holder(name)) >= MIB]
        dropped = list(dict.fromkeys([*stale, *self.dropped]))
        freeing = [*self.freeing, *([f"{' = '.join(dropped)} = None"] if dropped else []), _FREE]
        pieces = [self.applied(statement) for statement in earlier]
        again = "\n".join([*(after for _, after in pieces), *self._new_classes(earlier)])
        before, after = self.applied(self._history.failed, self._case.to_run[0])
        cells = tuple(filter(None, ("\n".join(freeing), again, after.lstrip("\n"))))
        header = _CELL_MAGIC.match(cells[-1])
        as_one = (header[0] if header else "") + "\n\n".join([*cells[:-1], cells[-1][header.end() if header else 0 :]])
        if len(ascii(as_one)) > LONGEST_CELL:  # as it is stored
            raise NoRewrite
        parsed(as_one)
        parts = ["\n".join(f"+{line}" for line in freeing), *(_difference(*piece, True) for piece in pieces)]
        diff = "\n...\n".join(filter(None, [*parts, _difference(before, after)]))
        return Action(ActionType.CODE, label, as_one, cells, diff, saves_bytes, changes_results)

    def _new_classes(self, earlier: list[ast.stmt]) -> list[str]:
        """An object keeps the class that it was made with."""
        names = {statement.name for statement in earlier if isinstance(statement, ast.ClassDef)}
        variables = self._case.scene.variables
        classes = {name: kinds_of(type(value))[0].partition("__main__.")[2] for name, value in variables.items()}
        moved = {name: kind for name, kind in classes.items() if kind in names and name not in self._case.made_anew}
        steps = (Value((step.variables or {}).get("self")).live for step in self._case.scene.steps)
        running = [it for it in steps if kinds_of(type(it))[0].partition("__main__.")[2] in names]
        if any(all(it is not value for value in variables.values()) for it in running):
            raise NoRewrite
        return [f"{name}.__class__ = {kind}" for name, kind in moved.items()]


def attempt(case: Case, write: Callable[[Fix], Action]) -> list[Action]:
    try:
        return [write(Fix(case))]
    except NoRewrite:
        return []


def _difference(before: str, after: str, is_always_shown: bool = False) -> str:
    if before == after and is_always_shown:
        return textwrap.indent(before, " ", lambda line: True)
    lines = list(difflib.unified_diff(before.split("\n"), after.split("\n"), lineterm="", n=1))[3:]
    return "\n".join("..." if line.startswith("@@") else line for line in lines)
