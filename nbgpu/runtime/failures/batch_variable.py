"""Finds the variable, if there is one, whose halving would make the failed cell's batch smaller."""

from __future__ import annotations

import ast
import dis
import inspect
import linecache
import re
import traceback
from types import CodeType, FunctionType
from typing import Any, Iterator

from nbgpu.runtime.guard.variable import VariablePath, assigned_by, variable_at
from nbgpu.runtime.workspace import Workspace

BATCH_NAME = re.compile(r"(\w+_)?(batch_?size|bs|bsz|batch)", re.IGNORECASE)
#: These take the size when they are built, and keep it.
_BATCHERS = ("DataLoader", "DataLoaders", "Trainer", "TrainingArguments", "DatasetV2", "Sequence", "PyDataset")


def batch_variable(workspace: Workspace, error: BaseException) -> str | None:
    """One that the cell, or a function that it names, reads and that `--shrink` would accept."""
    own = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_globals is workspace.globals)
    source = "".join(linecache.getlines(next((frame.f_code.co_filename for frame in own), "")))
    if re.search(r"gpu_guard.*--shrink", source):
        return None
    try:
        cell = ast.parse(source)
    except (SyntaxError, ValueError, RecursionError):
        return None
    variables = workspace.variables()
    in_cell = list(filter(None, map(variable_at, ast.walk(cell))))
    read = [*in_cell, *read_by_functions([variable.name for variable in in_cell], variables, workspace.globals)]
    made_here = {variable.name for variable in assigned_by(cell) if not variable.steps}
    if any(_keeps_a_batch_size(variables.get(variable.name)) for variable in read if variable.name not in made_here):
        return None
    sizes = (it for it in read if BATCH_NAME.fullmatch(str(it.steps[-1].key) if it.steps else it.name))
    return next((str(it) for it in sizes if _is_above_one(it, variables) and not it.is_assigned_by(cell)), None)


def read_by_functions(
    names: list[str], variables: dict[str, Any], own_globals: dict[str, Any]
) -> Iterator[VariablePath]:
    seen = set()
    while names:
        function = variables.get(names.pop())
        if type(function) is FunctionType and function.__globals__ is own_globals and function not in seen:
            seen.add(function)
            found = list(globals_read_by(function.__code__))
            names += found
            yield from map(VariablePath, found)


def globals_read_by(code: CodeType) -> Iterator[str]:
    """`co_names` would add every attribute."""
    yield from (step.argval for step in dis.get_instructions(code) if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"))
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from globals_read_by(inner)


def _keeps_a_batch_size(value: object) -> bool:
    return any(base.__name__ in _BATCHERS and base.__module__ != "collections.abc" for base in type(value).__mro__)


def _is_above_one(variable: VariablePath, variables: dict[str, Any]) -> bool:
    """It runs none of the user's code, so a property is passed over."""
    value: Any = variables.get(variable.name)
    for key, is_attribute in variable.steps:
        if is_attribute:
            value = inspect.getattr_static(value, str(key), None)
        else:
            value = dict.get(value, key) if issubclass(type(value), dict) else None
    return type(value) is int and value > 1
