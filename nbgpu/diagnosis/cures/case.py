"""One failure: its figures, its code, and who holds what."""

from __future__ import annotations

import ast
import operator
from typing import Iterable, Mapping, NamedTuple, Sequence

from nbgpu.diagnosis.code.calls import argument, calls_to, key_of, literal, name_called, own_parts, receiver
from nbgpu.diagnosis.code.cells import (
    DEFINITIONS,
    LOOPS,
    cell_of,
    enclosing_statements,
    function_of,
    span_of,
    statement_of,
    top_level,
)
from nbgpu.diagnosis.code.flow import differentiates
from nbgpu.diagnosis.code.history import CellHistory
from nbgpu.diagnosis.code.names import adds_to, binds
from nbgpu.diagnosis.code.parsing import NoRewrite
from nbgpu.diagnosis.room.arithmetic import Room
from nbgpu.diagnosis.room.held import vanished_bytes
from nbgpu.diagnosis.scene import Scene
from nbgpu.model import Action, Category
from nbgpu.model.holding import CALL, PINNED, Holder, Holding
from nbgpu.values import Value

MODEL_PARTS = (Category.WEIGHTS, Category.GRADIENTS, Category.OPTIMIZER)
TRAINING = ("fit", "train")
_ARITHMETIC = {ast.Add: operator.add, ast.Mult: operator.mul, ast.FloorDiv: operator.floordiv}


class Cure(NamedTuple):
    pattern: str | None
    summary: str
    #: Fixes, and then words.
    actions: Sequence[Action]
    #: The work as it was meant would fit.
    is_mistake: bool = False
    #: Its fixes say all that the general advice would.
    is_complete: bool = False


class Spot(NamedTuple):
    """The statement that one of the user's frames was running."""

    statement: ast.stmt
    step: int
    #: Those of the frames around it, outermost first.
    callers: tuple[ast.stmt, ...]


class Case:
    def __init__(self, room: Room, scene: Scene) -> None:
        first = scene.steps[0] if scene.steps else None
        if first is None or first.cell is None or first.function != "<module>" or room.device is None:
            raise NoRewrite
        self.room, self.scene = room, scene
        self.history = CellHistory(scene.cells, first.cell, scene.variables)
        self.places = self._places()
        on_card = (it for it in scene.holdings if it.device_uuid in (room.device.uuid, None))
        self.holdings = [holding for holding in on_card if holding.framework == room.framework]
        #: The top-level statements of the failed cell that a fix runs, and what those bind anew.
        self.to_run = self._still_to_run()
        self.made_anew = self.history.made_anew(self.to_run)
        self.request = room.request or 0
        #: The most that the framework could have.
        self.capacity = room.reach or room.pool
        self.vanished = vanished_bytes(room)

    def holder(self, name: str, place: Spot) -> Holder:
        is_local = name in (self.scene.steps[place.step].variables or ())
        return Holder(name, place.step if is_local else None)

    def value_of(self, holder: Holder) -> Value:
        if holder in (CALL, PINNED):
            return Value()
        variables = self.scene.variables if holder.step is None else self.scene.steps[holder.step].variables
        return Value((variables or {}).get(holder.name))

    def value(self, node: ast.AST | None, place: Spot | None = None) -> Value:
        """Of a literal, a variable, a part of one or whole-number arithmetic. With no place, at the top level."""
        if isinstance(node, ast.Name):
            return self.value_of(self.holder(node.id, place) if place else Holder(node.id))
        if isinstance(node, ast.Attribute):
            return self.value(node.value, place).attribute(node.attr)
        if isinstance(node, ast.Subscript):
            return self.value(node.value, place).item(key_of(node))
        if isinstance(node, ast.BinOp) and type(node.op) in _ARITHMETIC:
            left, right = self.value(node.left, place).number, self.value(node.right, place).number
            return Value(_ARITHMETIC[type(node.op)](left, right) if left and right else None)
        return Value(literal(node))

    def with_aliases(self, holder: Holder) -> set[Holder]:
        """And the frames that it has been handed to."""
        live = self.value_of(holder).live
        everyone = {other for holding in self.holdings for other in holding.holders}
        return {holder, CALL, *(other for other in everyone if self.value_of(other).live is live is not None)}

    def held_only_by(self, holders: Iterable[Holder], *categories: Category) -> list[Holding]:
        """What goes when they let go, and the old tracebacks do."""
        going = {*holders, PINNED}
        return [it for it in self.of(*categories) if it.holders <= going and it.holders - {CALL, PINNED}]

    def reached_by(self, holder: Holder, *categories: Category) -> int:
        return total(holding for holding in self.of(*categories) if holder in holding.holders)

    def of(self, *categories: Category) -> list[Holding]:
        return [holding for holding in self.holdings if holding.category in categories or not categories]

    def would_cure(self, count: int) -> bool:
        """Whether that much, with what any fix frees, is what stopped the allocation."""
        return self.room.is_telling(count) and count + (self.room.pinned or 0) >= (self.room.shortfall or 0)

    def loops(self) -> list[tuple[ast.For | ast.While, Spot]]:
        """Those that were running, innermost first."""
        return [
            (loop, place)
            for place in reversed(self.places)
            for loop in enclosing_statements(place.statement)
            if isinstance(loop, LOOPS)
        ]

    def calls(self) -> list[tuple[ast.Call, Spot]]:
        """Those in the statements that were running, innermost frame first."""
        parts = ((part, place) for place in reversed(self.places) for part in own_parts(place.statement))
        return [(part, place) for part, place in parts if isinstance(part, ast.Call)]

    def call_on(self, kind: str) -> tuple[ast.Call, Spot] | None:
        """The running call of a method of such an object."""
        return next(((call, at) for call, at in self.calls() if self.value(receiver(call), at).is_a(kind)), None)

    def not_yet_rebound(self, made: Mapping[str, ast.stmt], place: Spot) -> list[Holder]:
        """Those of the variables that still have their values from the last run or round."""
        failing = span_of(place.statement)[0]
        return [self.holder(name, place) for name, binder in made.items() if span_of(binder)[0] >= failing]

    def origin(self, node: ast.expr | None, place: Spot | None = None) -> ast.expr:
        """For a variable, the expression that it was assigned. An argument is followed to the variable that it is."""
        while isinstance(node, ast.Name):
            name, function = node.id, function_of(node)
            scope = ast.walk(function or cell_of(node).tree)
            assignments = (it for it in scope if isinstance(it, ast.Assign) and function_of(it) is function)
            earlier = [it for it in assignments if name in binds(it) and span_of(it)[1] <= span_of(node)[0]]
            maker: ast.stmt | None = max(earlier, key=span_of, default=None)
            if maker is None and function is not None and name in binds(function.args):
                live = self.value(node, place).live if place else None
                same = [key for key, value in self.scene.variables.items() if value is live and type(live) is not int]
                maker = self.history.maker(same[0]) if same and live is not None else None
            elif maker is None:
                maker = self.history.maker(name, None if function else statement_of(node))
            if not isinstance(maker, ast.Assign) or not all(isinstance(it, ast.Name) for it in maker.targets):
                raise NoRewrite
            node = maker.value
        if node is None:
            raise NoRewrite
        return node

    def making_call(self, node: ast.expr | None, place: Spot | None, *endings: str) -> ast.Call:
        """The call, of a name with such an ending, that made it."""
        call = self.origin(node, place)
        if not isinstance(call, ast.Call) or not (name_called(call) or "").endswith(endings):
            raise NoRewrite
        return call

    def training_arguments(self) -> ast.Call:
        """The call that made the settings of the running Trainer of transformers."""
        found = self.call_on("transformers.Trainer")
        if found is None:
            raise NoRewrite
        trainer = self.making_call(receiver(found[0]), found[1], "Trainer")
        return self.making_call(argument(trainer, "args", 1), found[1], "Arguments", "Config")

    def trains(self, statement: ast.stmt) -> bool:
        calls = (call for part in self.history.reached_from(statement) for call in calls_to(part, *TRAINING))
        fits = (call for call in calls if not self.value(receiver(call)).is_a("torch.Module"))  # that only sets a mode
        return any(fits) or differentiates(statement, self.history)

    def _still_to_run(self) -> list[ast.stmt]:
        """All, but for a beginning that has trained, or that would have its effect twice."""
        body = self.history.failed.tree.body
        failing, made = body.index(top_level(self.places[0].statement)), self.history.made_anew(body)
        done = [(place, it) for place, it in enumerate(body[:failing], 1) if not isinstance(it, DEFINITIONS)]
        return body[max((place for place, it in done if adds_to(it) - set(made) or self.trains(it)), default=0) :]

    def _places(self) -> list[Spot]:
        places: list[Spot] = []
        for number, step in enumerate(self.scene.steps):
            if step.cell is None or (number and step.function.startswith("<")):  # a comprehension, a lambda, %time
                continue
            statement = self.history.cell(step.cell).statement_at(step.line)
            if statement is None or getattr(function_of(statement), "name", "<module>") != step.function:
                break
            places.append(Spot(statement, number, tuple(place.statement for place in places)))
        if not places:
            raise NoRewrite
        return places


def total(holdings: Iterable[Holding]) -> int:
    return sum(holding.nbytes for holding in holdings)


def holds(holder: Holder, holdings: Iterable[Holding]) -> bool:
    return any(holder in holding.holders for holding in holdings)


def listed(names: Iterable[str]) -> str:
    *others, last = names
    return f"{', '.join(others)} and {last}" if others else last
