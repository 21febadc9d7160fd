"""A search whose every trial leaves its model on the card."""

from __future__ import annotations

import ast

from nbgpu.diagnosis.advice.actions import advice
from nbgpu.diagnosis.code.calls import calls_to, own_parts, receiver
from nbgpu.diagnosis.code.cells import COMPREHENSIONS, function_of, statement_of, text_of, where
from nbgpu.diagnosis.code.names import changes
from nbgpu.diagnosis.code.parsing import NoRewrite
from nbgpu.diagnosis.cures.case import MODEL_PARTS, Case, Cure, Spot, holds, listed, total
from nbgpu.diagnosis.cures.fix import Fix, attempt
from nbgpu.diagnosis.cures.replay import emptying
from nbgpu.diagnosis.cures.sizing import fits_without
from nbgpu.diagnosis.site import Stage
from nbgpu.model import Action, Category
from nbgpu.model.holding import MODELS, Holder
from nbgpu.units import format_bytes

_COLLECT = "{}.collect()  # a model can be a reference cycle, which only this frees"
_LABEL = "Free each trial's model before the next is made"
_SUMMARY = "Each trial's model stays on the card: {} {} of earlier ones."


def models_in_loop(case: Case) -> Cure | None:
    return next(filter(None, (_in_loop(case, *running) for running in case.loops())), None) or _in_comprehension(case)


def _in_loop(case: Case, loop: ast.For | ast.While, place: Spot) -> Cure | None:
    made = case.history.made_anew(loop.body)
    names = [name for name in made if case.reached_by(case.holder(name, place), *MODEL_PARTS)]
    if not any(case.value_of(case.holder(name, place)).is_a(*MODELS) for name in names) and not _has_own_model(
        case, place
    ):
        return None
    filled = [case.holder(name, place) for name in sorted(changes(loop) - set(made))]
    filled = [holder for holder in filled if case.value_of(holder).is_a("builtins.list", "builtins.dict")]
    old = case.held_only_by([*case.not_yet_rebound(made, place), *filled], *MODEL_PARTS)
    count = total(old) + case.scene.garbage_bytes
    if not case.would_cure(count) or not fits_without(case, total(old)):
        return None
    keepers = [holder for holder in filled if holds(holder, old)]

    def write(fix: Fix) -> Action:
        if keepers:
            _part_history_from_model(case, fix, loop, keepers)
        collect = _COLLECT.format(fix.module("gc", loop))
        fix.insert_before(loop.body[0], *([f"{' = '.join(names)} = None"] if names else []), collect)
        return fix.action(_LABEL, count)

    if keepers:
        kept_in = listed([holder.name for holder in keepers])
        summary = _SUMMARY.format(f"{kept_in} keeps", format_bytes(count))
        words = f"Keep each trial's results or saved weights in {kept_in}, and not its model ({where(loop)})."
    else:
        summary = _SUMMARY.format("nothing had freed", format_bytes(count))
        words = f"At the top of the loop ({where(loop)}), drop {listed(names or ['the model'])} and call gc.collect()."
    return Cure("models_in_loop", summary, attempt(case, write) or [advice(words)], is_mistake=True)


def _in_comprehension(case: Case) -> Cure | None:
    pairs = zip(case.places, case.places[1:])
    inner = (it for place, it in pairs if any(isinstance(part, COMPREHENSIONS) for part in own_parts(place.statement)))
    trial, garbage = next((function_of(place.statement) for place in inner), None), case.scene.garbage_bytes
    if trial is None or not case.would_cure(garbage) or not fits_without(case, 0):
        return None

    def write(fix: Fix) -> Action:
        fix.insert_before(trial.body[ast.get_docstring(trial) is not None], _COLLECT.format(fix.module("gc", trial)))
        return fix.action(_LABEL, garbage)

    words = advice(f"Call gc.collect() at the top of {trial.name} ({where(trial)}).")
    summary = _SUMMARY.format("nothing had freed", format_bytes(garbage))
    return Cure("models_in_loop", summary, attempt(case, write) or [words], is_mistake=True)


def _has_own_model(case: Case, place: Spot) -> bool:
    """Whether what the loop calls has a model that it was not handed, or was building one."""
    steps = ([holder.step for holder in holding.holders] for holding in case.of(Category.WEIGHTS))
    is_inner = any(all(step is not None and not 0 <= step <= place.step for step in some) for some in steps)
    return is_inner or case.room.stage in (Stage.LOADING, Stage.BUILDING_LAYER)


def _part_history_from_model(case: Case, fix: Fix, loop: ast.stmt, keepers: list[Holder]) -> None:
    """Keeping `.history` would do too, but would break the code that later reads it from each History."""
    kept = [part for keeper in keepers for part in case.value_of(keeper).first.parts]
    fits = [call for part in case.history.reached_from(loop) for call in calls_to(part, "fit")]
    model = receiver(fits[0]) if len(fits) == 1 else None
    if not isinstance(model, ast.Name) or any(it.is_a(*MODELS) for it in kept):
        raise NoRewrite
    if not any(part.is_a("keras.History") for part in kept):
        raise NoRewrite
    statement = statement_of(fits[0])
    detach = f"{model.id}.history.set_model(None)  # or the History would keep its model"
    if isinstance(statement, ast.Return) and statement.value is fits[0]:
        fix.insert_before(statement, text_of(fits[0]), detach)
        fix.replace(fits[0], f"{model.id}.history")
    elif isinstance(statement, (ast.Assign, ast.Expr)):
        fix.insert_after(statement, detach)
    else:
        raise NoRewrite
    fix.repeated += emptying(case, {it.name for it in keepers if it.step is None} - set(case.made_anew))
