"""One sample whose attention, or whose cache in generation, is too large."""

from __future__ import annotations

import ast

from nbgpu.diagnosis.code.calls import argument, calls_to, literal, name_called
from nbgpu.diagnosis.code.parsing import NoRewrite
from nbgpu.diagnosis.cures import batch, sizing
from nbgpu.diagnosis.cures.case import Case, Cure
from nbgpu.diagnosis.cures.fix import Fix, attempt
from nbgpu.diagnosis.site import Clue, Stage
from nbgpu.model import Action
from nbgpu.model.holding import Holder
from nbgpu.units import format_bytes


def long_sequence(case: Case) -> Cure | None:
    room = case.room
    if room.stage is Stage.ATTENTION and room.is_telling(case.request) and not room.shows(Clue.DIFFUSERS):
        knob = batch.knob_of(case)
        if knob is not None and batch.smaller_size(case, knob):
            return None
        fixes = [] if room.shows(Clue.FUSED_ATTENTION) else attempt(case, lambda fix: _fused(case, fix))
        summary = (
            f"Attention asked for {format_bytes(case.request)} at once, which grows with the square of the length."
        )
        return Cure("long_sequence", summary, fixes, is_complete=bool(fixes))
    if room.shows(Clue.GENERATING) and case.scene.generated_tokens:
        summary = f"The cache of generation filled the card after {case.scene.generated_tokens} new tokens."
        return Cure("long_sequence", summary, attempt(case, lambda fix: _fewer_tokens(case, fix)))
    return None


def _fused(case: Case, fix: Fix) -> Action:
    label = "Use fused attention, which never holds all the scores at once"
    code = case.history.failed.tree
    if any(keyword.arg == "output_attentions" for keyword in ast.walk(code) if isinstance(keyword, ast.keyword)):
        raise NoRewrite
    models = [name for name in sorted(case.history.reads_through(code)) if _can_fuse(case, name)]
    if len(models) != 1:
        raise NoRewrite
    if models[0] in case.made_anew:
        loads = calls_to(case.made_anew[models[0]], "from_pretrained", "from_config")
        if not loads:
            raise NoRewrite
        fix.set_argument(loads[0], "attn_implementation", '"sdpa"')
    elif case.value_of(Holder(models[0])).attribute("set_attn_implementation").live is not None:  # from 4.54 on
        fix.insert_before(case.to_run[0], f'{models[0]}.set_attn_implementation("sdpa")')
    else:
        raise NoRewrite
    return fix.action(label, case.request)


def _can_fuse(case: Case, name: str) -> bool:
    value = case.value_of(Holder(name))
    return value.is_a("transformers.PreTrainedModel") and value.attribute("_supports_sdpa").live is True


def _fewer_tokens(case: Case, fix: Fix) -> Action:
    call = next((call for call, _ in case.calls() if name_called(call) == "generate"), None)
    count = int(sizing.MARGIN * case.scene.generated_tokens)
    if call is None or not count or argument(call, "max_length") is not None:
        raise NoRewrite
    fix.set_argument(call, "max_new_tokens", str(count))
    if (literal(argument(call, "min_new_tokens")) or 0) > count:
        fix.set_argument(call, "min_new_tokens", str(count))
    return fix.action(f"Generate at most {count} new tokens", changes_results=True)
