"""Which statements that have already run must run again for a change to take effect, and whether that is safe."""

from __future__ import annotations

import ast
from typing import Iterable

from nbgpu.diagnosis.code.calls import name_called, root_name
from nbgpu.diagnosis.code.cells import DEFINITIONS, cell_of, span_of
from nbgpu.diagnosis.code.names import binds, changes, reads
from nbgpu.diagnosis.code.parsing import NoRewrite
from nbgpu.diagnosis.cures.case import TRAINING, Case
from nbgpu.model.holding import Holder

SCHEDULERS = ("torch.LRScheduler", "torch._LRScheduler", "torch.ReduceLROnPlateau")
_TRAINERS = ("transformers.Trainer", "lightning.Trainer")
#: Making one of these again loses nothing and takes no time, unless it is a trainer that has trained.
CHEAP = (
    *("builtins.int", "builtins.float", "builtins.dict", "argparse.Namespace", "types.SimpleNamespace"),
    *("torch.DataLoader", "tensorflow.DatasetV2", "transformers.TrainingArguments", *_TRAINERS, *SCHEDULERS),
)
#: Methods that are a part of making an object, and those that only use it.
_MAKING = {"add", "add_callback", "build", "compile"}
_USING = {"summary", "evaluate", "predict", "validate", "test", *TRAINING}


class Replay:
    """`remakes` are the kinds of object that may be made again, where one was made from something that has changed."""

    def __init__(self, case: Case, asked_for: Iterable[ast.stmt], remakes: tuple[str, ...]) -> None:
        self._case, self._history, self._remakes = case, case.history, remakes
        self._asked_for = {statement for statement in asked_for if statement not in case.to_run}
        self._is_affected = dict.fromkeys(self._asked_for, True)

    def statements(self) -> list[ast.stmt]:
        """Those asked for, and what the failed work uses that was made from them, in the order in which they ran."""
        case = self._case
        if any(not isinstance(it, DEFINITIONS) or self._remakes != CHEAP for it in self._asked_for):
            used = {name for statement in case.to_run for name in self._history.reads_through(statement)}
            for name in sorted(used - set(case.made_anew)):
                self._follow(name, case.to_run[0])
        chosen = {statement for statement, is_affected in self._is_affected.items() if is_affected}
        for statement in list(chosen):
            self._complete(statement, chosen)
        return sorted(chosen, key=lambda statement: (cell_of(statement).count, span_of(statement)))

    def _follow(self, name: str, before: ast.stmt) -> bool:
        """Whether the variable, as that statement saw it, has to be made again."""
        maker, since = self._history.maker(name, before), self._since_made(name, before)
        making = [maker, *(it for it in since if _methods_called(it, name) & _MAKING)] if maker else []
        for statement in making:
            if statement not in self._is_affected:
                self._is_affected[statement] = False
                if not isinstance(statement, DEFINITIONS):  # those read their variables when they are called
                    inputs = [self._follow(it, statement) for it in sorted(self._history.reads_through(statement))]
                    self._is_affected[statement] = any(inputs)
        if not any(self._is_affected[statement] for statement in making):
            return False
        if not isinstance(maker, DEFINITIONS):
            self._check_nothing_is_lost(name, making, since)
        self._is_affected.update(dict.fromkeys(making, True))
        return True

    def _check_nothing_is_lost(self, name: str, making: list[ast.stmt], since: list[ast.stmt]) -> None:
        value, called = self._case.value_of(Holder(name)), [_methods_called(it, name) for it in since]
        if not self._asked_for.issuperset(making) and not value.is_a(*self._remakes):
            raise NoRewrite
        if any(not methods or not methods <= _MAKING | _USING for methods in called):
            raise NoRewrite
        if value.is_a(*_TRAINERS) and any(methods.intersection(TRAINING) for methods in called):
            raise NoRewrite

    def _complete(self, statement: ast.stmt, chosen: set[ast.stmt]) -> None:
        """A statement that is run again must find what it read the first time, as in `data = data.batch(32)`."""
        if isinstance(statement, DEFINITIONS):
            if self._history.maker(statement.name) is not statement:
                raise NoRewrite
            return
        for name in sorted(reads(statement)):
            then, now = self._history.maker(name, statement), self._history.maker(name, self._case.to_run[0])
            if then is not now and then not in chosen and not isinstance(now, (ast.Import, ast.ImportFrom)):
                if then is None or now not in chosen:
                    raise NoRewrite
                chosen.add(then)
                self._complete(then, chosen)

    def _since_made(self, name: str, before: ast.stmt) -> list[ast.stmt]:
        found = []
        for statement in _without_failed_runs(self._case, name, before):
            if name in binds(statement):
                break
            if name in changes(statement):
                found.append(statement)
        return found


def emptying(case: Case, names: set[str]) -> list[ast.stmt]:
    """The assignments that started these variables off, where nothing but the failed work has used them since."""
    found: list[ast.stmt] = []
    for name in sorted(names):
        about = _without_failed_runs(case, name, case.to_run[0])
        last = next((it for it in about if name in binds(it) | reads(it) and not isinstance(it, DEFINITIONS)), None)
        if not isinstance(last, ast.Assign) or name not in binds(last) or name in reads(last) or binds(last) - names:
            raise NoRewrite
        found.append(last)
    return found


def _without_failed_runs(case: Case, name: str, before: ast.stmt) -> Iterable[ast.stmt]:
    history = case.history
    failures = case.scene.failed_cells.intersection(history.runs_of(history.failed)) - {history.failed.count}
    return (
        it for it in history.statements_about(name, before) if cell_of(it).count not in failures or name in binds(it)
    )


def _methods_called(statement: ast.stmt, name: str) -> set[str | None]:
    calls = (
        node for node in ast.walk(statement) if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
    )
    return {name_called(call) for call in calls if root_name(call.func) == name}
