"""How much the whole of a step needs, judged from the part of it that ran."""

from __future__ import annotations

from nbgpu.diagnosis.cures.case import Case, total
from nbgpu.diagnosis.site import Stage
from nbgpu.model import Category
from nbgpu.model.holding import CALL, Holder

#: A pool cannot use all that it has, and the part that ran may have been the lighter one.
MARGIN = 0.7
#: A dry run of the model alone sees neither the user's own loss nor the pool's gaps.
_DRY_RUN_MARGIN = 0.85
#: Where the graph does not show how far the forward pass had come.
_ASSUMED_PROGRESS = 1 / 8
#: A layer has its input, its output and a temporary at once, and in the backward pass a gradient of each.
_LIVE_IN_A_LAYER = 3
#: Each output of a Keras layer is kept, most of them before and after an activation, and some with a gradient.
_KEPT_BY_KERAS = 2.5


def is_training(case: Case) -> bool:
    if case.room.framework == "PyTorch":
        return case.room.stage in (Stage.BACKWARD, Stage.STEPPING) or any(it.in_graph for it in case.of())
    return any(getattr(call.func, "attr", None) in ("fit", "train_on_batch") for call, _ in case.calls())


def state_per_weight(case: Case) -> int:
    """Adam's, unless the notebook's optimiser is a lighter one."""
    values = (case.value_of(Holder(name)) for name in case.scene.variables)
    optimisers = [value for value in values if value.is_a("torch.Optimizer")]
    if optimisers and all(value.is_a("torch.SGD", "torch.Adafactor") for value in optimisers):
        return int(any(value.attribute("defaults").item("momentum").live for value in optimisers))
    return 2


def trained_bytes(case: Case) -> int:
    network = case.scene.network
    if network is None:
        return total(case.of(Category.WEIGHTS))
    return network.weight_bytes if network.trained_bytes is None else network.trained_bytes


def room_for_a_batch(case: Case, *, trains: bool) -> int:
    """What is left beside all that does not grow with the batch, whether or not that is on the card yet."""
    weights, network = total(case.of(Category.WEIGHTS)), case.scene.network
    learning = total(case.of(Category.GRADIENTS, Category.OPTIMIZER))
    to_learn = (1 + state_per_weight(case)) * trained_bytes(case) if trains else 0
    data = total(it for it in case.of(Category.DATA) if any(holder.step is None for holder in it.holders))
    return case.capacity - max(weights, network.weight_bytes if network else 0) - max(learning, to_learn) - data


def largest_by_dry_run(case: Case, written: int, sizes: list[int]) -> int | None:
    """The first of these sizes that fits. None without a dry run, or with one that does not account for the failure."""
    room = _DRY_RUN_MARGIN * room_for_a_batch(case, trains=False)
    tried, need = written, _by_dry_run(case, written, written)
    for size in sizes if need is not None and need > room else ():
        if need is not None and need * size <= room * tried:  # at best, all of it shrinks with the batch
            tried, need = size, _by_dry_run(case, written, size)
            if need is not None and need <= room:
                return size
    return None


def saved_by_dry_run(case: Case, written: int, size: int) -> int | None:
    before, after = _by_dry_run(case, written, written), _by_dry_run(case, written, size)
    return None if before is None or after is None else before - after


def _by_dry_run(case: Case, written: int, size: int) -> int | None:
    step_bytes = case.scene.step_bytes if case.room.framework == "PyTorch" and not case.scene.unfinished else None
    return step_bytes(written, size, is_training(case)) if step_bytes else None


def batch_bytes(case: Case, batch: int | None = None) -> float:
    """What one step would have needed for the batch, had it run to its end."""
    in_call = total(it for it in case.of(Category.DATA) if all(holder.step is not None for holder in it.holders))
    if case.room.framework != "PyTorch":
        seen = max(0, (case.room.in_use or 0) - total(case.of()) - case.scene.garbage_bytes) + in_call + case.request
        return max(seen, keras_batch_bytes(case, batch or 0))
    seen = total(case.of(Category.ACTIVATIONS)) + case.vanished + case.request
    return in_call + seen / _progress(case) + (_LIVE_IN_A_LAYER - 1) * case.request


def keras_batch_bytes(case: Case, batch: int) -> float:
    outputs = [layer.output_bytes for layer in case.scene.network.layers] if case.scene.network else []
    return batch * (_KEPT_BY_KERAS * sum(outputs) if is_training(case) else _LIVE_IN_A_LAYER * max(outputs, default=0))


def fits_without(case: Case, freed: int) -> bool:
    """Whether all of the work fits once that much is freed, and not only the allocation that failed."""
    network, history = case.scene.network, case.history
    if any(count not in case.scene.failed_cells for count in history.runs_of(history.failed)[:-1]):
        return True
    if network is None:
        return case.request <= freed + case.scene.garbage_bytes
    if case.room.stage is Stage.LOADING:
        arrived = total(it for it in case.of(Category.WEIGHTS) if CALL in it.holders)
        rest = total(case.of()) - total(case.of(Category.PINNED)) - freed - arrived
        return rest + network.weight_bytes <= case.capacity
    return batch_bytes(case) <= room_for_a_batch(case, trains=False) + freed


def fits_without_a_graph(case: Case) -> bool:
    return _LIVE_IN_A_LAYER * _largest_activation(case) <= room_for_a_batch(case, trains=False)


def fits_with_the_graph_in_ram(case: Case) -> bool:
    available = case.room.situation.snapshot.host.available_bytes if case.room.situation else None
    fits_card = 2 * _LIVE_IN_A_LAYER * _largest_activation(case) <= room_for_a_batch(case, trains=True)
    # What two nodes save is copied for each.
    return fits_card and 2 * (batch_bytes(case) + trained_bytes(case)) <= MARGIN * (available or 0)


def _largest_activation(case: Case) -> int:
    return max([case.request, *(it.largest for it in case.of(Category.ACTIVATIONS))])


def _progress(case: Case) -> float:
    """By the share of the model's weights that the graph has reached."""
    if not is_training(case) or case.room.stage is Stage.BACKWARD:
        return 1
    weights = case.of(Category.WEIGHTS)
    owners = {it.owner for it in weights if it.in_graph}
    reached, whole = (sum(it.pieces for it in weights if it.owner in owners and it.in_graph >= flag) for flag in (1, 0))
    return reached / whole if reached else _ASSUMED_PROGRESS
