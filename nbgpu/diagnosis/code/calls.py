"""Finds calls and their arguments in a syntax tree."""

from __future__ import annotations

import ast
from typing import Any, Iterator

from nbgpu.diagnosis.code.parsing import NoRewrite


def name_called(node: ast.AST) -> str | None:
    """`fit` of `model.fit(x)`, and of `fit(x)`."""
    function = node.func if isinstance(node, ast.Call) else None
    return function.attr if isinstance(function, ast.Attribute) else getattr(function, "id", None)


def calls_to(node: ast.AST, *names: str) -> list[ast.Call]:
    return [call for call in ast.walk(node) if isinstance(call, ast.Call) and name_called(call) in names]


def receiver(call: ast.Call) -> ast.expr | None:
    return call.func.value if isinstance(call.func, ast.Attribute) else None


def argument(call: ast.Call, name: str, position: int | None = None) -> ast.expr | None:
    """None if it is left at its default."""
    given = next((keyword.value for keyword in call.keywords if keyword.arg == name), None)
    if given is not None:
        return given
    ahead = [] if position is None else call.args[: position + 1]
    if any(keyword.arg is None for keyword in call.keywords) or any(isinstance(it, ast.Starred) for it in ahead):
        raise NoRewrite
    return ahead[position] if position is not None and position < len(ahead) else None


def literal(node: ast.AST | None) -> Any:
    """None unless it is written out."""
    try:
        return None if node is None else ast.literal_eval(node)
    except (ValueError, TypeError):
        return None


def items_of(node: ast.AST) -> list[ast.expr] | None:
    """Of a list, a tuple or a dict that is written out."""
    return node.elts if isinstance(node, (ast.Tuple, ast.List)) else node.values if isinstance(node, ast.Dict) else None


def key_of(node: ast.Subscript) -> Any:
    inside: Any = node.slice
    return literal(inside.value if type(inside).__name__ == "Index" else inside)  # before Python 3.9


def root_name(node: ast.AST | None) -> str | None:
    """`logs` of `logs["loss"].values`."""
    while isinstance(node, (ast.Attribute, ast.Subscript)):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def own_parts(statement: ast.stmt) -> Iterator[ast.AST]:
    """Its nodes, without those of the statements inside it."""
    for child in ast.iter_child_nodes(statement):
        if not isinstance(child, (ast.stmt, ast.ExceptHandler)):
            yield from ast.walk(child)
