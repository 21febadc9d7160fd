"""An evaluation that records a graph which nobody differentiates."""

from __future__ import annotations

import ast

from nbgpu.diagnosis.advice.actions import advice
from nbgpu.diagnosis.code.calls import calls_to
from nbgpu.diagnosis.code.cells import LOOPS, enclosing_statements, following, function_of, text_of, where
from nbgpu.diagnosis.code.flow import differentiates, is_differentiated
from nbgpu.diagnosis.code.names import changes, reads
from nbgpu.diagnosis.code.parsing import NoRewrite
from nbgpu.diagnosis.cures.case import Case, Cure, Spot, total
from nbgpu.diagnosis.cures.fix import Fix, attempt
from nbgpu.diagnosis.cures.sizing import fits_without_a_graph
from nbgpu.diagnosis.site import Clue, Stage
from nbgpu.model import Action, Category
from nbgpu.model.holding import OPTIMISERS, Holder
from nbgpu.units import format_bytes


def graph_in_inference(case: Case) -> Cure | None:
    room, count = case.room, total(case.of(Category.ACTIVATIONS))
    if room.stage in (Stage.BACKWARD, Stage.STEPPING) or room.shows(Clue.TRAINER) or room.shows(Clue.LIGHTNING):
        return None
    if case.scene.is_run_by_library:  # which may well differentiate it
        return None
    if not case.would_cure(count + case.vanished) or not room.is_telling(count) or not fits_without_a_graph(case):
        return None
    summary = f"The evaluation recorded a graph that nothing differentiates, with {format_bytes(count)} of activations."
    found = _evaluation(case)
    if found is None:
        fixes = attempt(case, lambda fix: _only_when_training(case, fix, count))
        return Cure("graph_in_inference", summary, fixes, is_mistake=True) if fixes else None
    statement, place = found

    def write(fix: Fix) -> Action:
        function = _evaluating_function(case, statement, place)
        no_grad = f"{fix.module('torch', function or statement)}.no_grad()"
        if function is not None:
            fix.insert_before(function, f"@{no_grad}")
        else:
            fix.put_under(f"with {no_grad}:", statement, _last_to_run_a_model(case, statement, place))
        fix.start_afresh()
        return fix.action("Evaluate without recording a graph", count)

    words = advice(f"Run it under torch.no_grad() ({where(statement)}): model.eval() still keeps every activation.")
    return Cure("graph_in_inference", summary, attempt(case, write) or [words], is_mistake=True)


def _evaluation(case: Case) -> tuple[ast.stmt, Spot] | None:
    """The largest statement around the failure of which no result is differentiated."""
    history, is_training = case.history, case.scene.network is None or case.scene.network.is_training
    has_optimiser = any(case.value_of(Holder(name)).is_a(*OPTIMISERS) for name in case.scene.variables)
    for place in case.places:
        for statement in reversed(enclosing_statements(place.statement)):
            if differentiates(statement, history):
                continue
            if is_differentiated(changes(statement), statement, place.callers, history):
                return None
            # In training mode the next cell may hold the backward pass, unless this one goes over many batches.
            repeats = any(inner.step > place.step or loop in ast.walk(statement) for loop, inner in case.loops())
            used = (case.value_of(case.holder(name, place)) for name in history.reads_through(statement))
            if is_training and any(value.is_a(*OPTIMISERS) for value in used):
                return None
            return (statement, place) if not is_training or repeats or not has_optimiser else None
    return None


def _only_when_training(case: Case, fix: Fix, count: int) -> Action:
    """One loop serves both ends, and differentiates under a condition such as `phase == "train"` that is now false."""
    for place in case.places:
        later = [it for it in following(place.statement) if differentiates(it, case.history)]
        branch = later[0] if len(later) == 1 else None
        if not isinstance(branch, ast.If) or any(differentiates(it, case.history) for it in branch.orelse):
            continue
        outer = [it for around in enclosing_statements(place.statement)[1:] for it in following(around)]
        is_fixed = not any(changes(it) & reads(branch.test) for it in (place.statement, *following(place.statement)))
        if (
            is_fixed
            and _is_false(case, branch.test, place)
            and not any(differentiates(it, case.history) for it in outer)
        ):
            torch = fix.module("torch", place.statement)
            fix.put_under(f"with {torch}.set_grad_enabled({text_of(branch.test)}):", place.statement)
            return fix.action("Record a graph only when training", count)
    raise NoRewrite


def _is_false(case: Case, test: ast.expr, place: Spot) -> bool:
    if isinstance(test, ast.Compare) and len(test.ops) == 1 and isinstance(test.ops[0], ast.Eq):
        left, right = case.value(test.left, place).live, case.value(test.comparators[0], place).live
        return type(left) is type(right) is str and left != right
    return case.value(test, place).live is False


def _evaluating_function(case: Case, statement: ast.stmt, place: Spot) -> ast.stmt | None:
    """One that goes over batches in evaluation mode is for nothing else, so every caller gets the fix."""
    inner = case.places[case.places.index(place) + 1 :]
    function = function_of(inner[0].statement) if inner and not isinstance(statement, LOOPS) else None
    if function is None or calls_to(function, "train") or not any(isinstance(it, LOOPS) for it in function.body):
        return None
    return function if any(isinstance(it, ast.Expr) and calls_to(it, "eval") for it in function.body) else None


def _last_to_run_a_model(case: Case, statement: ast.stmt, place: Spot) -> ast.stmt:
    last = statement
    for later in following(statement):
        if differentiates(later, case.history) or is_differentiated(changes(later), later, place.callers, case.history):
            break
        values = (case.value_of(case.holder(name, place)) for name in case.history.reads_through(later))
        last = later if any(value.is_a("torch.Module") for value in values) else last
    return last
