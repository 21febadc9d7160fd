"""Rewrites the user's loops so that a dry run can end them."""

from __future__ import annotations

import ast
import contextlib
import functools
import linecache
import types
from typing import Any, Iterable, Iterator

from nbgpu.frameworks.dry.patching import Replacements

#: The built-ins that rewritten loops call. A name that ends in two underscores is left alone inside a class.
SHORTENED, WAY, DOUBTS = "__nbgpu_shortened__", "__nbgpu_way__", "__nbgpu_doubts__"
#: These hide the length of their first argument.
_WRAPPERS = ("enumerate", "zip")
_COUNTING = (ast.Mod, ast.Lt, ast.LtE, ast.Gt, ast.GtE, ast.Eq)
_LEAVING = (ast.Break, ast.Continue, ast.Return, ast.Raise)


class _Shortener(ast.NodeTransformer):
    def __init__(self) -> None:
        self._counters: set[str] = set()

    def _count_on(self, loop: ast.For | ast.While) -> None:
        steps = [it.target for it in ast.walk(loop) if isinstance(it, ast.AugAssign)]
        parts = (part for target in (getattr(loop, "target", loop), *steps) for part in ast.walk(target))
        outer = self._counters
        self._counters = outer | {it.id for it in parts if isinstance(it, ast.Name) and isinstance(it.ctx, ast.Store)}
        self.generic_visit(loop)
        self._counters = outer

    def visit_If(self, node: Any) -> ast.AST:
        self.generic_visit(node)
        test = list(ast.walk(node.test))
        is_on_a_counter = any(isinstance(it, ast.Name) and it.id in self._counters for it in test)
        is_arithmetic = any(isinstance(it, _COUNTING) for it in test) and not any(
            isinstance(it, ast.Attribute) for it in test
        )
        if is_on_a_counter and is_arithmetic and not any(isinstance(it, _LEAVING) for it in ast.walk(node)):
            key = node.lineno, node.col_offset, ast.dump(node.test)
            call: Any = _located(ast.parse(f"{WAY}({key!r}, {DOUBTS}())", mode="eval").body, node.test)
            call.args.append(node.test)
            node.test = call
        return node  # type: ignore[no-any-return]

    visit_IfExp = visit_If

    def visit_For(self, node: ast.For) -> ast.AST:
        self._count_on(node)
        node.iter = _wrapped(node.iter)
        return node

    def visit_While(self, node: ast.While) -> ast.AST:
        self._count_on(node)
        if node.orelse:
            return node
        loop: Any = _located(ast.parse(f"for __nbgpu_turn__ in {SHORTENED}():\n if not 0: break").body[0], node.test)
        loop.body[0].test.operand = node.test
        loop.body += node.body
        return loop  # type: ignore[no-any-return]


def with_short_loops(tree: ast.Module) -> ast.Module:
    return _Shortener().visit(tree)  # type: ignore[no-any-return]


def shorten_functions(values: Iterable[object], own_globals: dict[str, Any], replacements: Replacements) -> None:
    """The user's functions and methods among these, as far as their source is at hand."""
    rewritten = functools.lru_cache(maxsize=None)(_rewritten_codes)
    for function in {it for value in values for it in _functions_in(value) if it.__globals__ is own_globals}:
        code = rewritten(function.__code__.co_filename).get(_identity(function.__code__))
        if code is not None:
            replacements.recode(function, code)


def _functions_in(value: Any) -> Iterator[Any]:
    if issubclass(type(value), type):
        yield from (it for field in vars(value).values() if type(field) is not type for it in _functions_in(field))
    elif type(value) is types.MethodType:
        yield from _functions_in(value.__func__)
    elif type(value) is types.FunctionType:
        yield value
        yield from _functions_in(vars(value).get("__wrapped__"))


def _rewritten_codes(file: str) -> dict[object, types.CodeType]:
    """Of those functions alone whose source still compiles to the code that they have."""
    source = "".join(linecache.getlines(file))
    with contextlib.suppress(SyntaxError, ValueError):
        trees = ast.parse(source), with_short_loops(ast.parse(source))
        plain, short = (list(_codes_in(compile(tree, file, "exec", dont_inherit=True))) for tree in trees)
        return {_identity(old): new for old, new in zip(plain, short) if old.co_code != new.co_code}
    return {}


def _identity(code: types.CodeType) -> object:
    constants = [repr(it) for it in code.co_consts if not isinstance(it, types.CodeType)]
    return code.co_name, code.co_firstlineno, code.co_freevars, code.co_names, code.co_varnames, tuple(constants)


def _codes_in(code: types.CodeType) -> Iterator[types.CodeType]:
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            yield inner
            yield from _codes_in(inner)


def _wrapped(items: ast.expr) -> ast.expr:
    is_wrapper = isinstance(items, ast.Call) and getattr(items.func, "id", None) in _WRAPPERS
    if isinstance(items, ast.Call) and is_wrapper and items.args and not isinstance(items.args[0], ast.Starred):
        items.args[0] = _wrapped(items.args[0])
        return items
    call: Any = _located(ast.Call(ast.Name(SHORTENED, ast.Load()), [], []), items)
    call.args.append(items)
    return call  # type: ignore[no-any-return]


def _located(new: ast.AST, old: ast.AST) -> ast.AST:
    for node in ast.walk(new):
        ast.copy_location(node, old)
    return new
