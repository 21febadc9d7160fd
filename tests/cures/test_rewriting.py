"""Cells keep their meaning, their comments and their layout through each kind of change."""

import ast
import inspect
import random
import textwrap

import pytest

from nbgpu.diagnosis.code.calls import argument, calls_to
from nbgpu.diagnosis.code.cells import LONGEST_CELL, CellCode, text_of
from nbgpu.diagnosis.code.flow import is_differentiated
from nbgpu.diagnosis.code.history import CellHistory
from nbgpu.diagnosis.code.parsing import NoRewrite
from nbgpu.diagnosis.code.patch import Patch


def changed(source, change):
    cell, patch = CellCode(1, source), Patch()
    change(patch, cell)
    return patch.applied(cell)[1]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("f()", "f(size=8)"),
        ("f(a,)", "f(a, size=8,)"),
        ("f((a + b))", "f((a + b), size=8)"),
        ("f('é日本', 64)  # size=1", "f('é日本', 8)  # size=1"),
        ("f(a, size = n * 2)", "f(a, size = 8)"),
        ("f(\n    a,  # first\n    b=2,  # second\n)", "f(\n    a,  # first\n    b=2,  # second\n    size=8,\n)"),
        ("f(a,\n  b=2  # last\n)", "f(a,\n  b=2, size=8  # last\n)"),
        (
            "%%time\n!ls\nfiles = !ls\nf?\ny = (1\n  % 2)\n%time f(a)",
            "%%time\n!ls\nfiles = !ls\nf?\ny = (1\n  % 2)\n%time f(a, size=8)",
        ),
        ("if a:\r\n\tf(a)\r\nb = 1", "if a:\r\n\tf(a, size=8)\r\nb = 1"),
    ],
)
def test_an_argument_is_set(before, after):
    assert changed(before, lambda patch, cell: patch.set_argument(calls_to(cell.tree, "f")[0], "size", "8", 1)) == after


@pytest.mark.parametrize("source", ["f(**options)", "f(*parts)", "f(x for x in y)", "f(", "x" * (LONGEST_CELL + 1)])
def test_what_cannot_be_seen_through_is_refused(source):
    with pytest.raises(NoRewrite):
        changed(source, lambda patch, cell: patch.set_argument(calls_to(cell.tree, "f")[0], "size", "8", 1))


def test_an_argument_is_removed_with_its_line():
    def remove(patch, cell):
        (call,) = calls_to(cell.tree, "f")
        patch.remove_argument(call, argument(call, "b"))

    assert changed("f(\n    a,\n    b=2,\n    c=3,  # stays\n)", remove) == "f(\n    a,\n    c=3,  # stays\n)"
    assert changed("f(\n    a,  # stays\n    b=2,\n)", remove) == "f(\n    a,  # stays\n)"


@pytest.mark.parametrize("source", ["a = 1; b = 2", "if a: b = 2"])
def test_a_statement_that_shares_its_line_is_not_wrapped(source):
    with pytest.raises(NoRewrite):
        changed(source, lambda patch, cell: patch.put_under("with x:", cell.statement_at(1)))


class Unwrapped(ast.NodeTransformer):
    def visit_With(self, node):
        self.generic_visit(node)
        return node.body if getattr(node.items[0].context_expr, "id", None) == "added" else node


@pytest.mark.parametrize("seed", range(40))
def test_wrapping_any_statement_of_real_code_changes_nothing_else(seed):
    chance = random.Random(seed)
    functions = [it for module in (textwrap, inspect, random) for it in vars(module).values() if inspect.isfunction(it)]
    source = textwrap.dedent(inspect.getsource(chance.choice(functions))).rstrip()
    cell, patch = CellCode(1, source), Patch()
    statements = [node for node in ast.walk(cell.tree) if isinstance(node, ast.stmt)]
    patch.put_under("with added:", chance.choice([it for it in statements if not text_of(it).startswith("elif")]))
    after = patch.applied(cell)[1]
    assert ast.dump(Unwrapped().visit(ast.parse(after))) == ast.dump(ast.parse(source))
    assert after.replace("with added:", "").split() == source.split()


@pytest.mark.parametrize(
    ("source", "anew"),
    [
        ("a = make(); b = a + c; c = 1", {"a", "b"}),
        ("a = a.half()", set()),
        ("a += 1", set()),
        ("if better: a = make()", set()),
        ("try:\n    a = make()\nexcept E:\n    pass", set()),
        ("b = show()\na = make()", {"b"}),
        ("b = [a for a in c]\na = make()", {"a", "b"}),
        ("for i in c:\n    if i: break\n    a = make()", {"i"}),
        ("for i in c:\n    b = a\n    a = make()", {"i", "b"}),
        ("for i in c:\n    pass\nelse:\n    b = a\na = make()", {"i"}),
        ("%store a\na = make()", set()),
        ("a: int", set()),
    ],
)
def test_only_what_is_surely_bound_before_any_use_is_dropped(source, anew):
    history = CellHistory(["", "def show():\n    return a", source], 2, {"show": lambda: None})
    assert set(history.made_anew(history.failed.tree.body)) == anew


@pytest.mark.parametrize(
    ("rest", "expected"),
    [
        ("out.sum().backward()", True),
        ("loss = f(out)\nif loss:\n    loss.backward()", True),
        ("losses.append(out)\nsum(losses).backward()", True),
        ("learn(out)", True),
        ("out = other()\nout.backward()", False),
        ("n = out.item()\n(loss * n).backward()", False),
        ("loss.backward()", False),
    ],
)
def test_a_value_is_followed_to_its_backward_pass(rest, expected):
    history = CellHistory(
        ["", "def learn(it):\n    it.backward()", f"out = model(x)\n{rest}"], 2, {"learn": lambda: None}
    )
    assert is_differentiated(["out"], history.failed.tree.body[0], (), history) == expected
