"""TensorFlow 1: a graph that is built more than once, and sessions that are left open."""

from __future__ import annotations

import ast
from typing import Iterable

from nbgpu.diagnosis.advice.actions import advice
from nbgpu.diagnosis.code.calls import calls_to, name_called, root_name
from nbgpu.diagnosis.code.cells import cell_of, where
from nbgpu.diagnosis.code.flow import later_uses
from nbgpu.diagnosis.code.names import changes
from nbgpu.diagnosis.code.parsing import NoRewrite
from nbgpu.diagnosis.cures.case import Case, Cure, Spot
from nbgpu.diagnosis.cures.fix import Fix, attempt
from nbgpu.model import Action
from nbgpu.model.holding import MODELS, Holder
from nbgpu.units import format_bytes

_SESSION = "tensorflow.BaseSession"
_IN_A_GRAPH = (*MODELS, _SESSION, "tensorflow.Tensor", "tensorflow.Variable", "tensorflow.Operation")
_OPENING = ("Session", "InteractiveSession")
#: Adam's variables are twice the weights, and Keras 2 adds a few small ones.
_MOST_WITH_AN_OPTIMISER = 3.1
_WORDS = "Close each Session, and call tf.reset_default_graph() before the graph is built"


def graphs_in_loop(case: Case) -> Cure | None:
    graph = case.scene.session_graph
    trials = [(loop, place) for loop, place in case.loops() if _starts_afresh(case, loop)]
    if graph is None or not trials or not case.room.is_telling(graph.variable_bytes):
        return None
    network = case.scene.network
    has_other_models = network is not None and graph.variable_bytes > _MOST_WITH_AN_OPTIMISER * network.weight_bytes
    if max(graph.copies, graph.open_sessions) < 2 and not has_other_models:
        return None
    loop, place = trials[0]

    def write(fix: Fix) -> Action:
        _check_self_contained(case, loop, set(case.history.made_anew(loop.body)), place)
        fix.insert_before(loop.body[0], _reset(case, fix, loop, case.made_anew))
        for statement in loop.body:
            if isinstance(statement, ast.Assign) and name_called(statement.value) in _OPENING:
                _close_after(fix, loop, place, statement)
        fix.freeing += _closing(case, case.made_anew)
        return fix.action("Close each trial's session, and build the next in an empty graph")

    summary = f"Each trial's graph or session stays on the card: {_state(case)}."
    actions = attempt(case, write) or [advice(f"{_WORDS} ({where(loop)}).")]
    return Cure("models_in_loop", summary, actions, is_mistake=True)


def graph_built_again(case: Case) -> Cure | None:
    graph, history = case.scene.session_graph, case.history
    if graph is None or graph.copies < 2 or not case.room.is_telling(graph.variable_bytes):
        return None
    if graph.variable_bytes / graph.copies > case.capacity:
        return None
    used = [name for name in history.reads_through(history.failed.tree) if name not in case.made_anew]
    makers = [history.maker(name) for name in used if case.value_of(Holder(name)).is_a(*_IN_A_GRAPH)]
    builders = {cell_of(maker) for maker in makers if maker is not None} or {history.failed}
    if not any(len(history.runs_of(cell)) > 1 for cell in builders):
        return None

    def write(fix: Fix) -> Action:
        if None in makers or case.to_run != history.failed.tree.body:
            raise NoRewrite
        again = sorted(builders - {history.failed}, key=lambda cell: cell.count)
        fix.repeated += [statement for cell in again for statement in cell.tree.body]
        made = set(history.made_anew([*fix.repeated, *history.failed.tree.body]))
        for cell in (*again, history.failed):
            _check_self_contained(case, cell.tree, made, case.places[0])
        first = (again or [history.failed])[0].tree.body[0]
        imports = (it for it in cell_of(first).tree.body if not isinstance(it, (ast.Import, ast.ImportFrom)))
        fix.insert_before(next(imports), _reset(case, fix, first, made))
        fix.freeing += _closing(case, sorted(made))
        fix.remakes = ("builtins.object",)
        return fix.action("Close the sessions, and build the graph once")

    summary = f"Each run of the cell has added its variables to the same graph: {_state(case)}."
    return Cure("second_copy", summary, attempt(case, write) or [advice(f"{_WORDS}.")], is_mistake=True)


def _starts_afresh(case: Case, loop: ast.stmt) -> bool:
    making = (*_OPENING, "global_variables_initializer", "compile")
    return any(calls_to(part, *making) for part in case.history.reached_from(loop))


def _check_self_contained(case: Case, code: ast.AST, made: set[str], place: Spot) -> None:
    """Nothing of the old graph can be used in a new one."""
    used = case.history.reads_through(code) - made
    if any(case.value_of(case.holder(name, place)).is_a(*_IN_A_GRAPH) for name in used - changes(code)):
        raise NoRewrite


def _close_after(fix: Fix, loop: ast.For | ast.While, place: Spot, opening: ast.Assign) -> None:
    session = opening.targets[0]
    if not isinstance(session, ast.Name):
        raise NoRewrite
    keeping = (call for call in calls_to(loop, "append") if any(root_name(it) == session.id for it in call.args))
    if any(later_uses({session.id, *(root_name(call.func) or "" for call in keeping)}, loop, place.callers)):
        raise NoRewrite
    fix.insert_after(loop.body[-1], f"{session.id}.close()")


def _closing(case: Case, made: Iterable[str]) -> list[str]:
    """Only the sessions that the work opens anew. Any other may hold a trained model."""
    lines = []
    for name in made:
        value = case.value_of(Holder(name))
        if value.is_a(_SESSION):
            lines.append(f"{name}.close()")
        elif value.is_a("builtins.list") and value.first.is_a(_SESSION):
            lines.append(f"[session.close() for session in {name}]")
    return lines


def _reset(case: Case, fix: Fix, near: ast.stmt, made: Iterable[str]) -> str:
    """Keras has one session of its own for all models, and its `clear_session` resets the graph as well."""
    tf = fix.module("tensorflow", near, "tf")
    models = {name for name in case.scene.variables if case.value_of(Holder(name)).is_a(*MODELS)}
    if case.scene.network is None and not models:
        is_version_1 = case.scene.session_graph is not None and case.scene.session_graph.is_version_1
        return f"{tf}{'' if is_version_1 else '.compat.v1'}.reset_default_graph()"
    if models.difference(made):
        raise NoRewrite
    return f"{'keras' if 'keras' in case.scene.variables else tf + '.keras'}.backend.clear_session()"


def _state(case: Case) -> str:
    graph = case.scene.session_graph
    assert graph is not None
    sessions = f", and {graph.open_sessions} sessions are open" if graph.open_sessions > 1 else ""
    return f"the default graph has {format_bytes(graph.variable_bytes)} of variables{sessions}"
