"""A model that does not fit at any batch size: its weights, or those with what it takes to train them."""

from __future__ import annotations

import ast
import re
import sys

from nbgpu.diagnosis.advice.actions import advice
from nbgpu.diagnosis.code.calls import argument, calls_to, literal, name_called, receiver
from nbgpu.diagnosis.code.cells import cell_of, span_of, text_of, where
from nbgpu.diagnosis.code.flow import later_uses
from nbgpu.diagnosis.code.names import changes
from nbgpu.diagnosis.code.parsing import NoRewrite
from nbgpu.diagnosis.cures import sizing
from nbgpu.diagnosis.cures.case import Case, Cure, total
from nbgpu.diagnosis.cures.fix import Fix, attempt
from nbgpu.diagnosis.site import Clue, Stage
from nbgpu.model import Action, Category
from nbgpu.model.holding import CALL, MODELS
from nbgpu.units import format_bytes
from nbgpu.values import Value

_USABLE = 0.95


def flatten_before_dense(case: Case) -> Cure | None:
    named = _huge_dense_layer(case)
    code = _model_code(case)
    flattens = [call for part in code for call in calls_to(part, "Flatten")]
    if named is None and case.room.stage is Stage.BUILDING_LAYER and len(flattens) == 1:
        named = _dense_being_built(case, flattens[0])
    if named is None:
        return None
    layer, count = named

    def write(fix: Fix) -> Action:
        if len(flattens) != 1 or flattens[0].args or flattens[0].keywords:
            raise NoRewrite
        pooling, function = f"GlobalAveragePooling{_rank_before(flattens[0])}D", flattens[0].func
        package = text_of(function.value) if isinstance(function, ast.Attribute) else None
        fix.replace(function, f"{package or fix.module('keras', function) + '.layers'}.{pooling}")
        fix.remakes += (*MODELS, "keras.KerasTensor")
        return fix.action(
            f"Pool in place of Flatten, so that {layer} has far fewer inputs", count, changes_results=True
        )

    summary = f"A Flatten makes every pixel an input of {layer}, which so has {format_bytes(count)} of weights."
    words = advice(
        f"Before {layer}, use pooling in place of Flatten, or fewer units: its weights are inputs times units."
    )
    return Cure("weights", summary, attempt(case, write) or [words])


def weights(case: Case) -> Cure | None:
    room, network = case.room, case.scene.network
    if room.stage is Stage.READING_CHECKPOINT:
        fixes = attempt(case, lambda fix: _onto_the_host(case, fix))
        return Cure("weights", "The checkpoint was being read straight onto the card.", fixes)
    if room.stage not in (Stage.LOADING, Stage.BUILDING_LAYER):
        return None
    others = total(
        it
        for it in case.of()
        if CALL not in it.holders and it.owner.step is None and it.owner.name not in case.made_anew
    )
    if network is None or network.weight_bytes < case.capacity - others:
        return Cure("weights", "", []) if room.is_telling(total(case.of(Category.WEIGHTS)) + case.request) else None

    def write(fix: Fix) -> Action:
        loads = calls_to(case.history.failed.tree, "from_pretrained")
        loads = [call for call in loads if re.search("Model|For[A-Z]|Pipeline", text_of(call.func))]
        if len(loads) != 1 or room.shows(Clue.TRAINER) or network.weight_bytes / 2 > _USABLE * (case.capacity - others):
            raise NoRewrite
        if any(argument(loads[0], name) for name in ("torch_dtype", "dtype", "quantization_config")):
            raise NoRewrite
        fix.set_argument(loads[0], "torch_dtype", f"{fix.module('torch', loads[0])}.float16")
        return fix.action("Load the weights in 16 bits", network.weight_bytes // 2, changes_results=True)

    return Cure("weights", f"The model's weights alone are {format_bytes(network.weight_bytes)}.", attempt(case, write))


def optimizer_state(case: Case) -> Cure | None:
    room, trained = case.room, sizing.trained_bytes(case)
    left = sizing.room_for_a_batch(case, trains=True)
    if not sizing.is_training(case) or not room.is_telling(trained) or (room.stage is not Stage.STEPPING and left > 0):
        return None
    state = sizing.state_per_weight(case) * trained
    largest = max((it.largest for it in case.of(Category.WEIGHTS)), default=0)

    def one_at_a_time(fix: Fix) -> Action:
        # PyTorch steps all parameters together on a GPU, through a temporary as large as the weights.
        call = _optimiser_call(case)
        if 3 * largest > _USABLE * left or argument(call, "foreach") or argument(call, "fused"):
            raise NoRewrite
        fix.set_argument(call, "foreach", "False")
        return fix.action("Have the optimiser step one parameter at a time", trained - largest)

    def lighter(fix: Fix) -> Action:
        if not state or 3 * largest > _USABLE * (left + state):
            raise NoRewrite
        if room.shows(Clue.TRAINER):
            fix.set_argument(case.training_arguments(), "optim", '"adafactor"')
            return fix.action("Train with Adafactor, which keeps next to no state", state, changes_results=True)
        call = _optimiser_call(case)
        if len(call.args) > 2 or any(it.arg not in ("params", "lr", "weight_decay") for it in call.keywords):
            raise NoRewrite
        has_adafactor = Value(sys.modules.get("torch.optim")).attribute("Adafactor").live is not None
        name = "Adafactor" if has_adafactor else "SGD"
        package = text_of(call.func.value) if isinstance(call.func, ast.Attribute) else None
        fix.replace(call.func, f"{package or fix.module('torch', call) + '.optim'}.{name}")
        if argument(call, "lr", 1) is None:
            fix.set_argument(call, "lr", "1e-3")
        return fix.action(f"Train with {name}, which keeps next to no state", state, changes_results=True)

    summary = (
        f"At any batch size, training takes {format_bytes(trained)} of weights, as much of gradients, "
        f"and {format_bytes(state)} of the optimiser's state."
    )
    return Cure("optimizer_state", summary, [*attempt(case, one_at_a_time), *attempt(case, lighter)])


def _optimiser_call(case: Case) -> ast.Call:
    """That of the notebook's one Adam."""
    holders = {holder for holding in case.of(Category.WEIGHTS) for holder in holding.holders}
    holders = {holder for holder in holders if case.value_of(holder).is_a("torch.Optimizer")}
    found = case.call_on("torch.Optimizer")
    if found is not None:
        return case.making_call(receiver(found[0]), found[1], "Adam", "AdamW")
    maker = case.history.maker(holders.pop().name) if len(holders) == 1 else None
    if not isinstance(maker, ast.Assign):
        raise NoRewrite
    return case.making_call(maker.value, None, "Adam", "AdamW")


def _onto_the_host(case: Case, fix: Fix) -> Action:
    call, place = next(((call, place) for call, place in case.calls() if name_called(call) == "load"), (None, None))
    if call is None or place is None:
        raise NoRewrite
    # A whole model, or tensors to compute with, would be on the wrong device afterwards.
    uses = [place.statement, *(use for use, _ in later_uses(changes(place.statement), place.statement, place.callers))]
    if not any(calls_to(use, "load_state_dict") for use in uses):
        raise NoRewrite
    fix.set_argument(call, "map_location", '"cpu"', 1)
    return fix.action("Read the checkpoint into RAM; load_state_dict copies it into the model")


def _huge_dense_layer(case: Case) -> tuple[str, int] | None:
    """Its gradient, and Adam's state, are three times as much again."""
    layers = case.scene.network.layers if case.scene.network else ()
    after = [
        next((it for it in layers[place:] if it.kind == "Dense"), None)
        for place, layer in enumerate(layers)
        if layer.kind == "Flatten"
    ]
    factor = 4 if sizing.is_training(case) else 1
    huge = (it for it in after if it is not None and factor * it.weight_bytes > sizing.MARGIN * case.capacity)
    return next(((f"the layer {layer.name}", layer.weight_bytes) for layer in huge), None)


def _dense_being_built(case: Case, flatten: ast.Call) -> tuple[str, int] | None:
    later = [call for call in calls_to(cell_of(flatten).tree, "Dense") if span_of(call)[1] > span_of(flatten)[0]]
    dense = min(later, key=span_of, default=None)
    if dense is None or not case.room.is_telling(case.request):
        return None
    return f"the Dense at {where(dense)}", case.request


def _model_code(case: Case) -> list[ast.AST]:
    """The failed cell, the cell that made the model, and the functions that they call."""
    found = case.call_on("keras.Model")
    name = getattr(receiver(found[0]), "id", None) if found else None
    maker = case.history.maker(name) if name else None
    cells = {case.history.failed, *([cell_of(maker)] if maker else [])}
    reached = [part for cell in cells for part in case.history.reached_from(cell.tree)]
    return list(dict.fromkeys(it for it in reached if isinstance(it, ast.Module) or cell_of(it) not in cells))


def _rank_before(flatten: ast.Call) -> int:
    calls = (it for it in ast.walk(cell_of(flatten).tree) if isinstance(it, ast.Call))
    for call in sorted((it for it in calls if span_of(it)[1] <= span_of(flatten)[0]), key=span_of, reverse=True):
        name = name_called(call) or ""
        shape = literal(argument(call, "shape", 0)) if name == "Input" else None
        if re.search(r"[123]D$", name):
            return int(name[-2])
        if isinstance(shape, (tuple, list)) and 2 <= len(shape) <= 4:
            return len(shape) - 1
    raise NoRewrite
