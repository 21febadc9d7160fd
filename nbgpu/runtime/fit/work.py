"""What is to be dry-run: a cell, or a call."""

from __future__ import annotations

import ast
import contextlib
import importlib.util
import inspect
import linecache
import os
import re
import traceback
import types
from pathlib import Path
from typing import Any, Callable, Iterator, Mapping

from nbgpu.diagnosis.code.parsing import NoRewrite, parsed
from nbgpu.frameworks.dry.rewriting import with_short_loops
from nbgpu.frameworks.dry.run import Rehearsal, Settled, is_installed
from nbgpu.runtime.failures.batch_variable import BATCH_NAME, globals_read_by, read_by_functions
from nbgpu.runtime.guard.variable import VariablePath, parse_variable, variable_at
from nbgpu.runtime.workspace import Workspace
from nbgpu.units import BadInput, quote
from nbgpu.values import Value, kinds_of

_LONGEST_CELL = 200_000
_FILE = "<gpu_fit>"
#: They may well fail on the lists of a loop that was cut short, and take nothing of the card.
_REPORTING = ("matplotlib", "seaborn", "sklearn", "pandas", "numpy")
_TIMING = ("%%time", "%%capture", "%%gpu_guard")


class Work:
    def __init__(self, workspace: Workspace) -> None:
        self.workspace, self.globals = workspace, workspace.globals
        #: What it can reach beside the variables.
        self.roots: list[object] = []
        #: The variables that it mentions.
        self.names: list[str] = []
        #: The name of what a `Variation`'s value is given to.
        self.knob: str | None = None

    @property
    def knob_is_a_batch(self) -> bool:
        return (self.knob is not None and "batch" in self.knob.lower()) or bool(BATCH_NAME.fullmatch(self.knob or ""))

    def libraries(self) -> set[str]:
        """Those that it names, or whose objects it reads."""
        raise NotImplementedError

    def variables(self) -> Mapping[str, Any]:
        return self.workspace.variables()

    def perform(self, run: Rehearsal) -> None:
        raise NotImplementedError

    def _read_through(self, names: list[str]) -> list[VariablePath]:
        return list(read_by_functions(names, self.globals, self.globals))


class CellWork(Work):
    def __init__(self, workspace: Workspace, source: str, varied: str | None) -> None:
        super().__init__(workspace)
        if len(source) > _LONGEST_CELL:
            raise BadInput(f"That cell is longer than {_LONGEST_CELL} characters, which is too long to dry-run.")
        self._typed = ["", *source.replace("\r\n", "\n").split("\n")]  # the magic's own line comes first
        self._python = _as_python(self._typed)
        tree = ast.parse(self._python)
        names = set(globals_read_by(compile(tree, _FILE, "exec", dont_inherit=True)))
        paths = [path for path in map(variable_at, ast.walk(tree)) if path is not None and path.name in names]
        self._read = [*paths, *self._read_through([path.name for path in paths])]
        self.names = list(dict.fromkeys(path.name for path in self._read))
        self._imports = [node for node in tree.body if isinstance(node, (ast.Import, ast.ImportFrom))]
        self._variable = self._knob_variable(tree, varied)
        keywords = [node.arg for node in _literal_keywords(tree) if varied in (None, node.arg)]
        self._keyword = next((it for it in keywords if varied or BATCH_NAME.fullmatch(it or "")), None)
        if self._variable is not None and (self._variable in self._read or self._keyword is None):
            self.knob, self._keyword = varied or str(self._variable), None
        else:
            self.knob, self._variable = self._keyword or varied, None

    def libraries(self) -> set[str]:
        """It makes the cell's imports of libraries, which are slow inside a dry run."""
        imported: dict[str, Any] = {}
        for statement in (part for it in self._imports for part in _of_libraries(it)):
            with contextlib.suppress(Exception):  # the run will meet it again
                exec(compile(ast.Module([statement], []), _FILE, "exec"), imported)
        values = [*imported.values(), *(self.workspace.namespace.get(path.name) for path in self._read)]
        return {library for value in values for library in _libraries_of(value)}

    def perform(self, run: Rehearsal) -> None:
        linecache.cache[_FILE] = (0, None, [f"{line}\n" for line in self._typed], _FILE)
        skipped = [n for n, (a, b) in enumerate(zip(self._typed, self._python.split("\n")), 1) if _is_left_out(a, b)]
        if skipped:
            run.note(f"Magics and shell commands are not run: line {', '.join(map(str, skipped))}.")
        tree = with_short_loops(ast.parse(self._python))
        for node in _literal_keywords(tree):
            if node.arg == self._keyword:
                run.written_value = run.written_value or ast.literal_eval(node.value)
                node.value = ast.copy_location(
                    ast.Constant(run.variation.value or ast.literal_eval(node.value)), node.value
                )
        self._turn_knob(run)
        for statement in tree.body:
            self._execute(run, statement)
            if self._variable is not None and self._variable.is_assigned_by(ast.Module([statement], [])):
                self._turn_knob(run, is_new=True)

    def _execute(self, run: Rehearsal, statement: ast.stmt) -> None:
        code = compile(ast.Module([statement], []), _FILE, "exec", dont_inherit=True)
        try:
            exec(code, self.globals, self.workspace.namespace)
        except Settled:
            run.note(f"Line {statement.lineno} was left once its peak had settled.")
        except Exception as error:
            if not run.was_cut:
                raise
            where, frames = run.fail(error), [frame for frame, _ in traceback.walk_tb(error.__traceback__)][2:]
            is_simple = isinstance(statement, (ast.Expr, ast.Assign))
            if not (is_simple and frames and str(frames[0].f_globals.get("__name__")).startswith(_REPORTING)):
                run.lost_from = run.lost_from or where

    def _turn_knob(self, run: Rehearsal, is_new: bool = False) -> None:
        if self._variable is None:
            return
        with contextlib.suppress(LookupError, AttributeError, TypeError):
            value = self._variable.value_in(self.workspace.namespace)
            if type(value) is int and (is_new or run.written_value is None):
                run.written_value = value
                self._variable.set_in(self.workspace.namespace, run.variation.value or value)

    def _knob_variable(self, tree: ast.Module, varied: str | None) -> VariablePath | None:
        if varied is None:
            sizes = (it for it in self._read if BATCH_NAME.fullmatch(str(it.steps[-1].key) if it.steps else it.name))
            return next((it for it in sizes if self._may_be_a_number(it, tree)), None)
        variable = parse_variable(varied)
        if variable is None:
            raise BadInput(f"{quote(varied)} is not a variable; write it like: %%gpu_fit --vary batch_size")
        return variable if variable.name in self.workspace.namespace or variable.is_assigned_by(tree) else None

    def _may_be_a_number(self, variable: VariablePath, tree: ast.Module) -> bool:
        value = Value(self.workspace.namespace.get(variable.name))
        for key, is_attribute in variable.steps:
            value = value.attribute(str(key)) if is_attribute else value.item(key)
        assignments = (it for it in tree.body if isinstance(it, (ast.Assign, ast.AnnAssign)))
        return value.number is not None or any(variable.is_assigned_by(it) for it in assignments)


class CallWork(Work):
    def __init__(self, workspace: Workspace, function: Callable[..., object], args: Any, kwargs: Any) -> None:
        super().__init__(workspace)
        self._function, self._args, self._kwargs = function, list(args), kwargs
        self._inner: Any = inspect.unwrap(getattr(function, "func", function))
        code = getattr(self._inner, "__code__", None)
        if code is not None and not is_installed(code.co_filename):
            self.globals = self._inner.__globals__
        self.roots = [function, self._args, kwargs, *list(workspace.namespace.values())]
        self._parameters = list(code.co_varnames[inspect.ismethod(self._inner) : code.co_argcount]) if code else []
        self.knob = next(
            (name for name, it in self._given().items() if BATCH_NAME.fullmatch(name) and type(it) is int), None
        )

    def libraries(self) -> set[str]:
        read = list(read_by_functions([""], {**self.globals, "": self._inner}, self.globals))
        cells = [
            cell.cell_contents for cell in getattr(self._inner, "__closure__", None) or () if "empty" not in repr(cell)
        ]
        values = [
            self._function,
            self._inner,
            *cells,
            *self._given().values(),
            *(self.globals.get(it.name) for it in read),
        ]
        return {library for value in values for library in _libraries_of(value)}

    def variables(self) -> Mapping[str, Any]:
        return {**super().variables(), **self._given()}

    def perform(self, run: Rehearsal) -> None:
        if self.knob is not None:
            run.written_value = self._given()[self.knob]
            value = run.variation.value or run.written_value
            if self.knob in self._kwargs:
                self._kwargs[self.knob] = value
            else:
                self._args[self._parameters.index(self.knob)] = value
        with contextlib.suppress(Settled):
            self._function(*self._args, **self._kwargs)

    def _given(self) -> dict[str, Any]:
        names = [*self._parameters, *(f"argument {n + 1}" for n in range(len(self._parameters), len(self._args)))]
        return {**dict(zip(names, self._args)), **self._kwargs}


def _as_python(typed: list[str]) -> str:
    lines = ["" if line.startswith(_TIMING) else line for line in typed]
    try:
        python, tree = parsed("\n".join(lines))
        compile(tree, _FILE, "exec", dont_inherit=True)
    except NoRewrite:
        raise BadInput("The cell is not valid Python; run it without %%gpu_fit to see where.") from None
    except SyntaxError as error:
        raise BadInput(f"Line {error.lineno} cannot be dry-run: {error.msg}.") from None
    return python


def _of_libraries(statement: Any) -> list[Any]:
    """The user's own module may put things on the card, so for one of those, the frameworks that it imports."""
    names = [statement.module or ""] if isinstance(statement, ast.ImportFrom) else [it.name for it in statement.names]
    with contextlib.suppress(ImportError, ValueError, OSError):
        specs = (importlib.util.find_spec(name.partition(".")[0]) for name in names)
        files = [it.origin or next(iter(it.submodule_search_locations or ()), "") for it in specs if it is not None]
        own = [file for file in files if os.path.isabs(file) and not is_installed(file)]
        texts = (Path(file).read_text(errors="replace") for file in own if file.endswith(".py"))
        found = {name for text in texts for name in re.findall(r"(?m)^(?:import|from) (torch|keras|jax)\b", text)}
        return [ast.parse(f"import {name}").body[0] for name in found] if own else [statement]
    return []


def _is_left_out(typed: str, python: str) -> bool:
    return typed != python and not typed.startswith(_TIMING) and "0;" not in python


def _literal_keywords(tree: ast.AST) -> Iterator[ast.keyword]:
    for node in ast.walk(tree):
        if isinstance(node, ast.keyword) and type(getattr(node.value, "value", None)) is int:
            yield node


def _libraries_of(value: Any) -> set[str]:
    if issubclass(type(value), types.ModuleType):
        return {value.__name__.partition(".")[0]}
    if type(value) is types.MethodType:
        return _libraries_of(value.__self__)
    if type(value) is types.FunctionType:
        return {str(value.__module__).partition(".")[0]}
    kinds = [value if issubclass(type(value), type) else type(value), type(Value(value).first.live)]
    return {name.partition(".")[0] for kind in kinds for name in kinds_of(kind)}
