"""A batch whose activations fill the card."""

from __future__ import annotations

import ast
import contextlib
import functools
from typing import Callable, NamedTuple

from nbgpu.diagnosis.advice.actions import advice
from nbgpu.diagnosis.code.calls import argument, calls_to, literal, name_called, receiver
from nbgpu.diagnosis.code.cells import ancestors, cell_of, function_of, where
from nbgpu.diagnosis.code.names import reads
from nbgpu.diagnosis.code.parsing import NoRewrite
from nbgpu.diagnosis.cures import sizing
from nbgpu.diagnosis.cures.case import Case, Cure, Spot, total
from nbgpu.diagnosis.cures.fix import Fix, attempt
from nbgpu.diagnosis.site import Clue, Stage
from nbgpu.model import Action, Category
from nbgpu.units import format_bytes

_KERAS_BATCH, _LARGEST_TRIED = 32, 1 << 20
_RUNNING = (None, Stage.FORWARD, Stage.ATTENTION, Stage.BACKWARD)


class Knob(NamedTuple):
    """Where the size of the batch is set."""

    size: int
    #: The call that takes it, and the argument's name and position.
    call: Callable[[], ast.Call]
    name: str
    position: int | None = None
    #: The same for the number of batches whose gradients a trainer adds up, with that number.
    accumulation: tuple[Callable[[], ast.Call], str, int] | None = None
    #: The size has other uses than the argument, so only its variable may be changed. It may be a window and no batch.
    needs_variable: bool = False


def activations(case: Case) -> Cure | None:
    if case.room.stage not in _RUNNING or (case.scene.network is None and not case.of(Category.ACTIVATIONS)):
        return None
    trains, knob = sizing.is_training(case), knob_of(case)
    room, need = sizing.room_for_a_batch(case, trains=trains), sizing.batch_bytes(case, knob.size if knob else None)
    if room <= 0 or not case.room.is_telling(int(need)) or need < sizing.MARGIN * room:
        return None
    size = smaller_size(case, knob) if knob else 0
    fixes = [*_in_ram(case), *(_with_smaller_batch(case, knob, size, need) if knob and size else [])]
    if not fixes and (knob is None or size):
        share = size or f"about {min(50, max(1, int(100 * sizing.MARGIN * room / need)))}% of its size"
        fixes = [advice(f"Lower the batch to {share}, which should fit ({_where_it_is_set(case, knob)}).")]
    batch = f"A batch of {knob.size}" if knob else "The batch"
    left = f"and {format_bytes(room)} is left for them" if need > room else "nearly all that is left"
    summary = f"{batch} needs about {format_bytes(int(need))} for its activations, {left}."
    return Cure("activations", summary, fixes, is_complete=any(fix.cells for fix in fixes))


def knob_of(case: Case) -> Knob | None:
    try:
        return _of_a_trainer(case) or _of_keras(case) or _of_a_loader(case) or _of_a_range(case)
    except NoRewrite:
        return None


def smaller_size(case: Case, knob: Knob) -> int:
    """0 if not even one sample fits."""
    sizes = [it for it in range(min(knob.size // 2, _LARGEST_TRIED), 0, -1) if _is_usable(it, knob)]
    tried = sizing.largest_by_dry_run(case, knob.size, sizes)
    if tried is not None:
        return tried
    room = sizing.room_for_a_batch(case, trains=sizing.is_training(case))
    most = knob.size * sizing.MARGIN * room / sizing.batch_bytes(case, knob.size)
    return next((size for size in sizes if size <= most), 0)


def _is_usable(size: int, knob: Knob) -> bool:
    return knob.size % size == 0 if knob.accumulation is not None else size & (size - 1) == 0


def _where_it_is_set(case: Case, knob: Knob | None) -> str:
    with contextlib.suppress(NoRewrite):
        if knob is not None:
            return where(knob.call())
    return where(case.places[0].statement)


def _with_smaller_batch(case: Case, knob: Knob, size: int, need: float) -> list[Action]:
    def write(by_variable: bool, fix: Fix) -> Action:
        call = knob.call()
        if by_variable:
            assigned = case.origin(argument(call, knob.name, knob.position))
            if literal(assigned) != knob.size:
                raise NoRewrite
            fix.replace(assigned, str(size))
        elif knob.needs_variable or _has_other_uses(case, argument(call, knob.name, knob.position)):
            raise NoRewrite
        else:
            fix.set_argument(call, knob.name, str(size), knob.position)
        label = f"Use a batch of {size} in place of {knob.size}"
        saves = sizing.saved_by_dry_run(case, knob.size, size) or int(need * (1 - size / knob.size))
        if knob.accumulation is None:
            return fix.action(label, saves, changes_results=sizing.is_training(case) or knob.needs_variable)
        taker, name, steps = knob.accumulation
        fix.set_argument(taker(), name, str(steps * knob.size // size))
        return fix.action(f"{label}, and add up the gradients of {knob.size // size} for each step", saves)

    return attempt(case, functools.partial(write, True)) or attempt(case, functools.partial(write, False))


def _has_other_uses(case: Case, given: ast.expr | None) -> bool:
    """Whether the failed cell reads the same variable elsewhere, as to divide by it."""
    if given is None or not reads(given):
        return False
    parts = (node for part in case.history.reached_from(case.history.failed.tree) for node in ast.walk(part))
    same = [node for node in parts if type(node) is type(given) and ast.dump(node) == ast.dump(given)]
    return any(node is not given and not isinstance(next(ancestors(node)), ast.keyword) for node in same)


def _in_ram(case: Case) -> list[Action]:
    """For a loop of the user's own, where nothing adds up gradients, it is the one fix that leaves results alone."""
    is_plain = not case.room.shows(Clue.TRAINER) and not case.room.shows(Clue.LIGHTNING)
    if not is_plain or case.room.stage not in (Stage.FORWARD, Stage.ATTENTION) or not case.of(Category.ACTIVATIONS):
        return []

    def write(fix: Fix) -> Action:
        scopes = ((function_of(it.statement) or cell_of(it.statement).tree, it) for it in reversed(case.places))
        place = next((place for scope, place in scopes if calls_to(scope, "backward")), case.places[0])
        torch = fix.module("torch", place.statement)
        fix.put_under(f"with {torch}.autograd.graph.save_on_cpu():", place.statement)
        label = "Keep the activations in RAM until the backward pass, which is slower"
        return fix.action(label, total(case.of(Category.ACTIVATIONS)))

    return attempt(case, write) if sizing.fits_with_the_graph_in_ram(case) else []


def _of_a_trainer(case: Case) -> Knob | None:
    found = case.call_on("transformers.Trainer")
    if found is None:
        return None
    settings, trains = case.value(receiver(found[0]), found[1]).attribute("args"), sizing.is_training(case)
    name = f"per_device_{'train' if trains else 'eval'}_batch_size"
    size, steps = settings.attribute(name).number, settings.attribute("gradient_accumulation_steps").number
    accumulation = (case.training_arguments, "gradient_accumulation_steps", steps or 1) if trains else None
    return Knob(size, case.training_arguments, name, None, accumulation) if size else None


def _of_keras(case: Case) -> Knob | None:
    found = case.call_on("keras.Model")
    if found is None or name_called(found[0]) not in ("fit", "evaluate", "predict"):
        return None
    call, place = found
    data = argument(call, "x", 0)
    if case.value(data, place).is_a("tensorflow.DatasetV2") or calls_to(data or call, "batch"):
        return _of_a_dataset(case, data, place)
    if case.value(data, place).is_a("keras.Sequence", "keras.PyDataset", "builtins.generator"):
        return None
    position = 1 if name_called(call) == "predict" else 2
    given = argument(call, "batch_size", position)
    size = _KERAS_BATCH if given is None else case.value(given, place).number
    return Knob(size, lambda: call, "batch_size", position) if size else None


def _of_a_dataset(case: Case, data: ast.expr | None, place: Spot) -> Knob | None:
    """Goes up a chain such as `data.batch(512).prefetch(2)`, through the variables on the way."""
    while True:
        call = case.origin(data, place)
        if not isinstance(call, ast.Call):
            return None
        position = 0 if name_called(call) in ("batch", "padded_batch") else None
        given = argument(call, "batch_size", position)
        if given is not None:
            size = case.value(given, place).number
            return Knob(size, functools.partial(_itself, call), "batch_size", position) if size else None
        data = receiver(call)


def _of_a_loader(case: Case) -> Knob | None:
    sources = [(loop.iter, place) for loop, place in case.loops() if isinstance(loop, ast.For)] + case.calls()
    parts = [(part, place) for source, place in sources for part in ast.walk(source) if isinstance(part, ast.expr)]
    loaders = [it for it in parts if case.value(*it).is_a("torch.DataLoader") or name_called(it[0]) == "DataLoader"]
    trainer, trains = case.call_on("lightning.Trainer"), sizing.is_training(case)
    if not loaders:
        return None
    loader, place = loaders[-1 if trainer and not trains else 0]
    if isinstance(loader, ast.Call):
        size = case.value(argument(loader, "batch_size", 1), place).number
    else:
        size = case.value(loader, place).attribute("batch_size").number
    accumulation = None
    if trainer is not None and trains:
        steps = case.value(receiver(trainer[0]), trainer[1]).attribute("accumulate_grad_batches").number
        maker = functools.partial(case.making_call, receiver(trainer[0]), trainer[1], "Trainer")
        accumulation = (maker, "accumulate_grad_batches", steps or 1)
    call = functools.partial(case.making_call, loader, place, "DataLoader")
    return Knob(size, call, "batch_size", 1, accumulation) if size else None


def _of_a_range(case: Case) -> Knob | None:
    """As in `for start in range(0, len(x), size)`."""
    for loop, place in case.loops():
        for call in calls_to(loop.iter, "range", "trange") if isinstance(loop, ast.For) else ():
            size = case.value(call.args[2], place).number if len(call.args) == 3 else None
            if size:
                return Knob(size, functools.partial(_itself, call), "step", 2, needs_variable=True)
    return None


def _itself(call: ast.Call) -> ast.Call:
    return call
