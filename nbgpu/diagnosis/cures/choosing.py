"""Puts the first pattern that fits, and its fix, into a Finding."""

from __future__ import annotations

import dataclasses
from typing import Sequence

from nbgpu.diagnosis.advice.actions import as_a_list
from nbgpu.diagnosis.code.parsing import NoRewrite
from nbgpu.diagnosis.cures import accumulating, batch, copies, inference, sequences, sessions, trials, weights
from nbgpu.diagnosis.cures.case import Case, Cure, total
from nbgpu.diagnosis.cures.whole_array import whole_array
from nbgpu.diagnosis.failure import Failure
from nbgpu.diagnosis.room.measuring import room_of
from nbgpu.diagnosis.situation import Situation
from nbgpu.model import Action, ActionType, Category, Finding
from nbgpu.units import format_bytes

#: Mistakes come first, since with one of them no size is the right one.
PATTERNS = (
    sessions.graphs_in_loop,
    sessions.graph_built_again,
    trials.models_in_loop,
    copies.array_in_loop,
    copies.second_copy,
    accumulating.graph_accumulated,
    accumulating.results_accumulated,
    inference.graph_in_inference,
    weights.flatten_before_dense,
    whole_array,
    weights.weights,
    weights.optimizer_state,
    sequences.long_sequence,
    batch.activations,
)
#: The causes that say no more than that the work did not fit. Any other has an action of its own that would let it.
_OF_THE_WORK = ("workload_too_large", "larger_than_device", "whole_array_copied", "fragmented", "unknown")
#: Where a mistake is found, what these would say is not the reason.
_GIVING_WAY = ("workload_too_large", "fragmented", "unknown", "pinned_by_notebook")


def with_cure(finding: Finding, failure: Failure, situation: Situation, previous: Finding | None) -> Finding:
    patterns = (whole_array,) if finding.cause == "whole_array_copied" else PATTERNS
    try:
        case = Case(room_of(failure, situation), situation.scene)
        cure = _as_before(case, finding, previous) or next(filter(None, (it(case) for it in patterns)), None)
    except NoRewrite:
        return finding
    if cure is None:
        return dataclasses.replace(finding, actions=_after_freeing(case, finding.actions))
    is_replaced = cure.is_mistake and finding.cause in _GIVING_WAY
    is_ahead = cure.is_mistake or (finding.cause in _OF_THE_WORK and not case.room.is_left_by_growth)
    ahead, rest = ((), finding.actions) if is_ahead else (finding.actions[:1], finding.actions[1:])
    actions = [*ahead, *cure.actions, *(_still_of_use(cure, rest) if finding.cause in _OF_THE_WORK else rest)]
    return dataclasses.replace(
        finding,
        summary=cure.summary if is_replaced else f"{finding.summary} {cure.summary}".strip(),
        pattern=cure.pattern,
        actions=_after_freeing(case, as_a_list(actions)),
    )


def _as_before(case: Case, finding: Finding, previous: Finding | None) -> Cure | None:
    """A cell that is run again fails early, on its own last traceback. Freeing only brings back the first failure."""
    last = case.history.failed.count - 1
    is_repeated = last in case.scene.failed_cells and last in case.history.runs_of(case.history.failed)
    fixes = [action for action in previous.actions if action.cells] if previous else []
    if previous is None or not fixes or not is_repeated or finding.cause != "pinned_by_notebook":
        return None
    summary = "The cell failed before too, and that failure's traceback now holds the card. Its fix still stands."
    return Cure(previous.pattern, summary, fixes, is_mistake=True)


def _still_of_use(cure: Cure, actions: Sequence[Action]) -> list[Action]:
    """What is known to be a mistake is not cured by a smaller batch or a lighter model."""
    if cure.is_mistake and cure.actions:
        return [action for action in actions if action.type not in (ActionType.ADVICE, ActionType.CODE)]
    return [action for action in actions if not cure.is_complete or action.type is not ActionType.ADVICE]


def _after_freeing(case: Case, actions: tuple[Action, ...]) -> tuple[Action, ...]:
    """Whoever follows advice in words would otherwise fail again, on what this failure's traceback holds."""
    in_frames = (it for it in case.of() if all(holder.step is not None for holder in it.holders))
    count = total(holding for holding in in_frames if holding.category is not Category.PINNED)
    first = next((action for action in actions if action.type is ActionType.ADVICE), None)
    if first is None or not case.room.is_telling(count):
        return actions
    label = f"{first.label} First run %gpu_free: this failure's traceback holds {format_bytes(count)}."
    return tuple(dataclasses.replace(action, label=label) if action is first else action for action in actions)
