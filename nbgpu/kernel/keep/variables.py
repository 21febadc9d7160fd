"""Which names are the user's variables, and how much it would hurt to lose one."""

from __future__ import annotations

import gc
import itertools
import re
import types
from typing import TYPE_CHECKING, Any

from nbgpu.frameworks.keeping.stand_ins import CannotKeep
from nbgpu.kernel.keep.packing import HAS_CLOUDPICKLE, Packer
from nbgpu.kernel.keep.stash import CONSTANT, DATA, DEFINITION, IMPORT

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

TOO_DEEP = "nested more deeply than pickle can follow"

#: What Python, IPython and front ends write to the namespace.
_NOT_THE_USERS = re.compile(
    r"_{1,3}|_i{1,3}|_[iod]h|_exit_code|__(name|doc|package|loader|spec|builtins?|file|cached|session|warningregistry"
    r"|annotate|(conditional_)?annotations|vsc_\w+|DW_SCOPE)__"
)
#: IPython's only while they hold what it put there.
_LIKE_IPYTHONS = re.compile(r"_i?\d+|__\w+__")
_SUPPLIED = ("In", "Out", "get_ipython", "exit", "quit", "open")
_CONSTANTS = (int, float, bool, complex, str, bytes, type(None))
_CONTAINERS = (list, tuple, dict, set, frozenset)
_LONG = 1000
_DEEPEST, _WIDEST = 8, 50_000
_LONGEST_REASON = 160
_FEWEST_RESULTS, _WIDEST_OF_FIGURES = 3, 30
#: By package and class: what fails for a reason deep inside it that would tell the user nothing.
_MACHINERY = {
    ("tqdm", "tqdm"): "a progress bar",
    ("ipywidgets", "Widget"): "a widget",
    ("concurrent", "Executor"): "a pool of workers",
    ("multiprocessing", "Pool"): "a pool of workers",
    ("logging", "Handler"): "a log handler",
    ("sqlite3", "Connection"): "a database connection",
    ("sqlite3", "Cursor"): "a database cursor",
}


def of_user(shell: InteractiveShell) -> dict[str, object]:
    """Includes what start-up files defined, which IPython hides from %who, since a cell may have changed it."""
    return {
        name: value
        for name, value in list(shell.user_ns.items())
        if isinstance(name, str) and not _NOT_THE_USERS.fullmatch(name)
        if not (is_supplied(shell, name) and _LIKE_IPYTHONS.fullmatch(name))
        if not (is_supplied(shell, name) and (name in _SUPPLIED or kind_of(value) in (IMPORT, DEFINITION)))
    }


def is_supplied(shell: InteractiveShell, name: str) -> bool:
    """Whether the name is as this kernel's start-up left it."""
    return name in shell.user_ns_hidden and shell.user_ns_hidden[name] is shell.user_ns[name]


def kind_of(value: object) -> str:
    kind = type(value)
    if issubclass(kind, types.ModuleType):
        return IMPORT
    is_wrapper = callable(value) and "__wrapped__" in _attributes(value)
    if is_wrapper or issubclass(kind, (type, types.FunctionType, types.BuiltinFunctionType)):
        return DEFINITION if getattr(value, "__module__", None) == "__main__" else IMPORT
    return CONSTANT if is_constant(value) else DATA


def is_constant(value: Any) -> bool:
    if type(value) in (str, bytes):
        return len(value) < _LONG
    if type(value) is tuple:
        return len(value) < _LONG and all(type(item) is not tuple and is_constant(item) for item in value)
    return type(value) in _CONSTANTS


def is_same_constant(one: Any, other: Any) -> bool:
    if type(one) is not type(other) or not is_constant(one):
        return False
    if type(one) is tuple:
        return len(one) == len(other) and all(map(is_same_constant, one, other))
    # NaN is the same as itself, and -0.0 is not 0.0.
    return repr(one) == repr(other) if type(one) in (float, complex) else bool(one == other)


def holds_work(value: object, packer: Packer) -> bool:
    """Whether it is or holds a model, an array, a long collection or figures that no other variable keeps."""
    if _figures_in(value, packer, depth=4) >= _FEWEST_RESULTS:
        return True
    level, seen = [value], set(packer.live)
    for depth in range(_DEEPEST):
        fresh = [item for item in level if id(item) not in seen and not packer.has(item)]
        seen.update(map(id, fresh))
        kinds = {kind for kind in set(map(type, fresh)) if not _is_opaque(kind, packer)}
        if any(packer.substitution.is_data(kind) or _is_model(kind) for kind in kinds):
            return True
        if depth <= 2 and any(type(item) in _CONTAINERS and len(item) >= _LONG for item in fresh):  # type: ignore[arg-type]
            return True
        inside = (gc.get_referents(item) for item in fresh if type(item) in kinds)
        level = list(itertools.islice(itertools.chain.from_iterable(inside), _WIDEST))
    return False


def why_not_kept(value: object, error: Exception, packer: Packer) -> str:
    kind = type(value)
    if _machinery(kind):
        return str(_machinery(kind))
    if isinstance(error.__cause__ or error, RecursionError):
        return TOO_DEEP
    if isinstance(error, CannotKeep):
        is_itself = packer.substitution.disposable(kind) or packer.substitution.is_data(kind)
        return str(error) if is_itself else f"holds {error}"
    if "__main__" in str(error) and not HAS_CLOUDPICKLE:
        return "the notebook's own classes need cloudpickle, which this kernel lacks"
    return describe(error)


def describe(error: BaseException) -> str:
    message = next(iter(str(error).strip().splitlines()), "")
    ending = "..." if len(message) > _LONGEST_REASON else ""
    return f"{type(error).__name__}: {message[:_LONGEST_REASON].rstrip('.')}{ending}"


def _attributes(value: object) -> Any:
    try:
        return object.__getattribute__(value, "__dict__")
    except AttributeError:
        return ()


def _figures_in(item: object, packer: Packer, depth: int) -> int:
    """Floats in containers and in the notebook's own objects, as in a history of losses. Libraries' do not count."""
    kind = type(item)
    is_own = issubclass(kind, _CONTAINERS) or kind is types.SimpleNamespace or kind.__module__ == "__main__"
    if not depth or not is_own or packer.has(item):
        return int(issubclass(kind, float))
    return sum(_figures_in(inner, packer, depth - 1) for inner in gc.get_referents(item)[:_WIDEST_OF_FIGURES])


def _machinery(kind: type) -> str | None:
    keys = ((str(base.__module__).partition(".")[0], base.__name__) for base in kind.__mro__)
    return next(filter(None, map(_MACHINERY.get, keys)), None)


def _is_model(kind: type) -> bool:
    return hasattr(kind, "fit") and (hasattr(kind, "predict") or hasattr(kind, "transform"))


def _is_opaque(kind: type, packer: Packer) -> bool:
    """From these, references lead to the whole process."""
    is_code = issubclass(kind, (type, types.ModuleType, types.FunctionType))
    return is_code or bool(packer.substitution.disposable(kind) or _machinery(kind))
