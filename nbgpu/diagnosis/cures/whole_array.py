"""All of the data sent to the card at once, by Keras or by tf.data."""

from __future__ import annotations

import ast

from nbgpu.diagnosis.advice.batches import batches_class, in_batches
from nbgpu.diagnosis.code.calls import items_of, name_called
from nbgpu.diagnosis.code.cells import text_of, top_level
from nbgpu.diagnosis.code.parsing import NoRewrite
from nbgpu.diagnosis.cures import batch, sizing
from nbgpu.diagnosis.cures.case import Case, Cure, Spot
from nbgpu.diagnosis.cures.fix import Fix, attempt
from nbgpu.model import Action
from nbgpu.units import format_bytes

_DATA = ("x", "y", "sample_weight", "validation_data")
#: With less of the card than this, the data is not what is in the way.
_TELLING_SHARE = 0.25


def whole_array(case: Case) -> Cure | None:
    if case.room.framework != "TensorFlow" or case.scene.session_graph is not None:
        return None
    return _given_to_keras(case) or _made_into_a_dataset(case)


def _given_to_keras(case: Case) -> Cure | None:
    found, knob = case.call_on("keras.Model"), batch.knob_of(case)
    if found is None or name_called(found[0]) not in ("fit", "evaluate", "predict"):
        return None
    call, place = found
    given = {**dict(zip(("x", "y"), call.args)), **{keyword.arg or "": keyword.value for keyword in call.keywords}}
    count = sum(_host_bytes(case, given[name], place) for name in _DATA if name in given)
    room = sizing.room_for_a_batch(case, trains=sizing.is_training(case))
    if count < _TELLING_SHARE * case.capacity or sizing.keras_batch_bytes(case, knob.size if knob else 1) > room:
        return None

    def write(fix: Fix) -> Action:
        if len(call.args) > (1 if name_called(call) == "predict" else 2):
            raise NoRewrite
        name, statement = fix.unused_name("Batches"), top_level(call)
        modules = fix.module("tensorflow", call, "tf"), fix.module("numpy", call, "np")
        fix.insert_before(statement, *batches_class(name, *modules).split("\n"), "")
        arguments = {key: text_of(node) for key, node in given.items()}
        is_array = "validation_data" in given and _host_bytes(case, given["validation_data"], place) > 0
        for key, text in in_batches(name, arguments, name_called(call) == "fit", is_array).items():
            if text is None:
                fix.remove_argument(call, given[key])
            elif key in given:
                fix.replace(given[key], text)
            else:
                fix.set_argument(call, key, text)
        return fix.action("Feed it in batches, so that the arrays stay in RAM", count)

    summary = f"Keras copies all {format_bytes(count)} of the data to the card, whatever the batch size."
    return Cure(None, summary, attempt(case, write), is_mistake=True)


def _made_into_a_dataset(case: Case) -> Cure | None:
    makers = ("from_tensor_slices", "from_tensors")
    call, place = next(((call, place) for call, place in case.calls() if name_called(call) in makers), (None, None))
    if call is None or place is None or not call.args or case.scene.network is not None:
        return None
    count = _host_bytes(case, call.args[0], place)

    def write(fix: Fix) -> Action:
        fix.put_under(f'with {fix.module("tensorflow", call, "tf")}.device("CPU"):', place.statement)
        return fix.action("Make the data set on the CPU, so that only each batch goes to the card", count)

    summary = f"{name_called(call)} copies all {format_bytes(count)} of the data to the card."
    return Cure(None, summary, attempt(case, write), is_mistake=True) if case.room.is_telling(count) else None


def _host_bytes(case: Case, node: ast.expr, place: Spot) -> int:
    """Of the NumPy arrays that the expression is made from."""
    items = items_of(node)
    if items is not None:
        return sum(_host_bytes(case, item, place) for item in items)
    arrays = [part for part in case.value(node, place).parts if part.is_a("numpy.ndarray") and part.shape is not None]
    return sum(part.size * part.live.itemsize for part in arrays)
