"""A loop that keeps something of every step on the card: its graph, or its result."""

from __future__ import annotations

import ast
from typing import Iterator, NamedTuple

from nbgpu.diagnosis.advice.actions import advice
from nbgpu.diagnosis.code.calls import items_of, name_called, own_parts, receiver, root_name
from nbgpu.diagnosis.code.cells import LOOPS, ancestors, cell_of, enclosing_statements, function_of, text_of, where
from nbgpu.diagnosis.code.flow import is_differentiated, later_uses
from nbgpu.diagnosis.code.names import changes, reads
from nbgpu.diagnosis.code.parsing import NoRewrite
from nbgpu.diagnosis.cures.case import Case, Cure, Spot, listed, total
from nbgpu.diagnosis.cures.fix import Fix, attempt
from nbgpu.diagnosis.site import Clue, Stage
from nbgpu.model import Action, Category
from nbgpu.model.holding import Holder
from nbgpu.units import MIB, format_bytes
from nbgpu.values import Value

_TO_HOST = {"torch.Tensor": ".cpu()", "tensorflow.EagerTensor": ".numpy()", "cupy.ndarray": ".get()"}
_JOINING = ("cat", "concat", "concatenate", "stack", "vstack")


class _Gathering(NamedTuple):
    statement: ast.stmt
    place: Spot
    into: Holder
    #: What each step adds, and one such that is there.
    added: ast.expr
    sample: Value
    is_sum: bool

    @property
    def loop(self) -> ast.stmt:
        return next(it for it in enclosing_statements(self.statement) if isinstance(it, LOOPS))


def graph_accumulated(case: Case) -> Cure | None:
    found = [it for it in _gatherings(case) if case.reached_by(it.into, Category.ACTIVATIONS)]
    count = total(case.held_only_by(_with_aliases(case, found), Category.ACTIVATIONS))
    if not case.would_cure(count):
        return None
    names = _names(found)
    summary = f"The loop keeps every step's graph alive: {names} holds {format_bytes(count)} of activations."
    if any(is_differentiated([it.into.name], it.statement, it.place.callers, case.history) for it in found):
        each = f"Call backward on each step's loss, in the loop ({where(found[0].statement)}): the gradients add up."
        return Cure("graph_accumulated", summary, [advice(each)], is_mistake=True)

    def write(fix: Fix) -> Action:
        for it in found:
            is_large = not it.is_sum and any(part.size >= MIB // 4 for part in it.sample.parts)
            to_host = ".cpu()" if is_large and _can_leave_the_card(case, it, found) else ""
            _call_on_each(fix, it.added, it.sample, {"torch.Tensor": f".detach(){to_host}"})
        fix.start_afresh()
        return fix.action("Keep each step's value without its graph", count)

    words = advice(f"Call .detach() or .item() on what goes into {names} ({where(found[0].statement)}).")
    return Cure("graph_accumulated", summary, attempt(case, write) or [words], is_mistake=True)


def results_accumulated(case: Case) -> Cure | None:
    found = [it for it in _gatherings(case) if not it.is_sum and case.reached_by(it.into, Category.DATA)]
    held = case.held_only_by(_with_aliases(case, found), Category.DATA)
    if not case.would_cure(total(held)) or sum(holding.pieces for holding in held) < 2:
        return _in_a_comprehension(case) or _in_a_trainer(case)

    def write(fix: Fix) -> Action:
        for it in found:
            if not _can_leave_the_card(case, it, found):
                raise NoRewrite
            _call_on_each(fix, it.added, it.sample, _TO_HOST)
        fix.start_afresh()
        return fix.action("Move each result to RAM as it comes", total(held))

    names, method = _names(found), next((_TO_HOST[it] for it in _TO_HOST if found[0].sample.is_a(it)), ".cpu()")
    summary = f"The loop gathers its results on the card: {names} holds {format_bytes(total(held))}."
    words = advice(
        f"Move what goes into {names} to RAM, with {method} ({where(found[0].statement)}), "
        "and also whatever it is later combined with."
    )
    return Cure("results_accumulated", summary, attempt(case, write) or [words], is_mistake=True)


def _in_a_comprehension(case: Case) -> Cure | None:
    """The unfinished list went with the error, and shows only in the difference."""
    parts = ((part, place) for place in case.places for part in own_parts(place.statement))
    found = next(((part, place) for part, place in parts if isinstance(part, ast.ListComp)), None)
    if found is None or any(it.in_graph for it in case.of()) or not case.would_cure(case.vanished):
        return None
    if case.vanished < 4 * case.request:  # one step's temporaries could be as much
        return None
    listing, place = found

    def write(fix: Fix) -> Action:
        is_joined = name_called(next(ancestors(listing))) in _JOINING  # so its items are tensors
        if not is_joined or not _stays_apart(case, place, changes(place.statement), place.statement):
            raise NoRewrite
        fix.call_on(listing.elt, ".cpu()")
        return fix.action("Move each result to RAM as it comes", case.vanished)

    summary = f"The comprehension gathers its results on the card, and had {format_bytes(case.vanished)} of them."
    words = advice(f"Move each result to RAM as it comes, with .cpu() ({where(listing)}).")
    return Cure("results_accumulated", summary, attempt(case, write) or [words], is_mistake=True)


def _in_a_trainer(case: Case) -> Cure | None:
    if case.room.stage is not Stage.GATHERING:
        return None

    def write(fix: Fix) -> Action:
        found = case.call_on("transformers.Trainer")
        if found is None:
            raise NoRewrite
        fix.insert_before(
            found[1].statement, f"{text_of(receiver(found[0]) or found[0])}.args.eval_accumulation_steps = 1"
        )
        return fix.action("Move each batch's results to RAM as they come")

    fixes = attempt(case, write) if case.room.shows(Clue.TRAINER) else []
    return Cure("results_accumulated", "Every batch's results are gathered on the card.", fixes, is_mistake=bool(fixes))


def _gatherings(case: Case) -> Iterator[_Gathering]:
    """In the loops, running or ended, of each function that was running and of the cell."""
    for place in case.places:
        function = function_of(place.statement)
        if getattr(function, "name", None) in ("forward", "call"):  # its loops are over layers or time steps
            break
        for node in ast.walk(function or cell_of(place.statement).tree):
            if isinstance(node, ast.stmt) and function_of(node) is function:
                is_in_loop = any(isinstance(it, LOOPS) for it in enclosing_statements(node)[1:])
                yield from _as_gathering(case, node, place) if is_in_loop else ()


def _as_gathering(case: Case, statement: ast.stmt, place: Spot) -> Iterator[_Gathering]:
    value = getattr(statement, "value", None)
    target: ast.expr | None
    if isinstance(statement, ast.Expr) and isinstance(value, ast.Call) and name_called(value) == "append":
        target, added, is_sum = receiver(value), value.args[0] if len(value.args) == 1 else None, False
    elif isinstance(statement, ast.AugAssign) and isinstance(value, ast.List):
        target, added, is_sum = statement.target, value.elts[0] if len(value.elts) == 1 else None, False
    elif isinstance(statement, ast.AugAssign):
        target, added, is_sum = statement.target, value, True
    elif isinstance(statement, ast.Assign) and isinstance(value, ast.BinOp) and _is_update(statement, value.left):
        target, added, is_sum = statement.targets[0], value.right, True
    elif isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Subscript):
        target, added, is_sum = statement.targets[0].value, value, False
    else:
        return
    name, held = root_name(target), _any_such(case, target, place)
    if name is None or added is None or name in reads(added):  # as in `x = x + layer(x)`
        return
    sample = held if is_sum else held.first
    if any(part.is_a(*_TO_HOST) or part.is_a("builtins.dict") for part in (sample, *sample.parts)):
        yield _Gathering(statement, place, case.holder(name, place), added, sample, is_sum)


def _is_update(statement: ast.Assign, left: ast.expr) -> bool:
    return text_of(left) == text_of(statement.targets[0])


def _any_such(case: Case, target: ast.expr | None, place: Spot) -> Value:
    """For `logs[name]`, any item of `logs`."""
    value = case.value(target, place)
    if value.live is None and isinstance(target, ast.Subscript):
        return _any_such(case, target.value, place).first
    return value


def _call_on_each(fix: Fix, added: ast.expr, sample: Value, methods: dict[str, str]) -> None:
    parts = items_of(added)
    if parts is None:
        method = next((method for kind, method in methods.items() if sample.is_a(kind)), None)
        if method is None:
            raise NoRewrite
        if not text_of(added).endswith(method):
            fix.call_on(added, method)
    elif len(parts) != len(sample.parts):
        raise NoRewrite
    for part, value in zip(parts or (), sample.parts):
        if value.shape is not None and not value.is_a("numpy.ndarray"):
            _call_on_each(fix, part, value, methods)


def _can_leave_the_card(case: Case, gathering: _Gathering, all_moved: list[_Gathering]) -> bool:
    writers = {part for it in all_moved for part in ast.walk(it.statement)}
    names = (it for it in ast.walk(gathering.loop) if isinstance(it, ast.Name) and it not in writers)
    if any(it.id == gathering.into.name and name_called(next(ancestors(it))) != "len" for it in names):
        return False
    return _stays_apart(case, gathering.place, {it.into.name for it in all_moved}, gathering.loop)


def _stays_apart(case: Case, place: Spot, moved: set[str], statement: ast.stmt) -> bool:
    """Whether nothing later mixes the results with what is on the card, or hands them to a GPU library."""
    for use, tainted in later_uses(moved, statement, place.callers):
        names = {part.id for part in own_parts(use) if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Load)}
        others = [case.holder(name, place) for name in names - tainted if use not in place.callers]
        libraries = [case.value_of(holder).attribute("__name__").live for holder in others]
        if any(map(case.reached_by, others)) or "cupy" in libraries or "tensorflow" in libraries:
            return False
    return True


def _with_aliases(case: Case, found: list[_Gathering]) -> set[Holder]:
    return {alias for it in found for alias in case.with_aliases(it.into)}


def _names(found: list[_Gathering]) -> str:
    return listed(list(dict.fromkeys(it.into.name for it in found)))
