"""Turns variables into parts that keep every alias, and yet fail one by one.

One joint pickle keeps aliases, but one object that will not load loses everything after it. A pickle for each variable
unties a model from its optimiser. So a trial pickles each variable to nowhere and notes which objects it reaches.
Objects reached by the same set of variables form a part. Whatever an object contains is reached by at least the same
variables, so parts never refer to each other in a circle, and a part that fails takes only the variables that need it.
"""

from __future__ import annotations

import contextlib
import pickle
import sys
import types
import warnings
from typing import TYPE_CHECKING, Any, Callable, Iterator, NamedTuple

from nbgpu.frameworks.keeping import plain_data
from nbgpu.frameworks.keeping.plain_data import NUMBERS, SHORT, STRETCH
from nbgpu.frameworks.keeping.stand_ins import Block, Builder, Call, Cyclic
from nbgpu.kernel.keep.stash import Appender, DiskFault, Part
from nbgpu.kernel.keep.substitution import Substitution

if TYPE_CHECKING:
    from IPython.core.interactiveshell import InteractiveShell

try:
    from cloudpickle import CloudPickler as _BasePickler
except Exception:  # absent, or too new for this Python
    _BasePickler = pickle.Pickler

HAS_CLOUDPICKLE = _BasePickler is not pickle.Pickler
_PROTOCOL = min(5, pickle.HIGHEST_PROTOCOL)


class _Reachers(NamedTuple):
    """A set of variables, as the last one added and the set before it. Objects with equal sets share one of these."""

    name: str
    earlier: _Reachers | None
    size: int

    def names(self) -> Iterator[str]:
        link: _Reachers | None = self
        while link is not None:
            yield link.name
            link = link.earlier


class _Pickler(_BasePickler):  # type: ignore[misc]
    """Every persistent id is a tuple that begins with a tag; `unpacking` reads them."""

    def __init__(self, file: Any, packer: Packer, meet: Callable[[Any], Any], store: Callable[[Block], Any]) -> None:
        super().__init__(file, _PROTOCOL)
        self._packer, self._meet, self._store = packer, meet, store
        self._is_trial = isinstance(file, _Counter)
        self._begun: set[int] = set()
        #: By id, beside the collection itself so that the id is not used again.
        self._long: dict[int, tuple[object, Cyclic | None]] = {}

    def persistent_id(self, item: Any) -> Any:
        kind = type(item)
        if kind in NUMBERS or kind is Call or ((kind is str or kind is bytes) and len(item) < SHORT):
            return None
        if kind is tuple and id(item) not in self._packer.value_ids:
            return None
        if kind is Builder:
            return ("builder", item.name)
        if kind is Block:
            return ("block", *self._store(item))
        return self._packer.live.get(id(item)) or self._meet(item) or self._substitute(item)

    def _substitute(self, item: Any) -> Any:
        if (type(item) is list or type(item) is dict) and len(item) > STRETCH:
            if id(item) not in self._long:
                self._long[id(item)] = (item, plain_data.stand_in(item, self._is_trial))
            stand_in: object = self._long[id(item)][1]
        else:
            stand_in = self._packer.substitution.stand_in_for(item)
        if isinstance(stand_in, Cyclic):
            is_inside = id(item) in self._begun
            self._begun.add(id(item))
            stand_in = stand_in.empty if is_inside else stand_in.whole
        return None if stand_in is None else ("object", stand_in)


class _Counter:
    count = 0

    def write(self, data: Any) -> None:
        self.count += memoryview(data).nbytes


class Packer:
    def __init__(self, shell: InteractiveShell, values: list[object], members: dict[int, tuple[str, str]]) -> None:
        """`members` are objects to import again, by id, each with its module and name."""
        self.substitution = Substitution(shell.user_ns, values)
        self.value_ids = {id(value) for value in values}
        #: What belongs to the kernel that restores.
        self.live: dict[int, tuple[str, ...]] = {
            **{key: ("member", *member) for key, member in members.items()},
            id(shell.user_ns): ("live", "namespace"),
            id(shell): ("live", "shell"),
            id(sys.stdout): ("live", "stdout"),
            id(sys.stderr): ("live", "stderr"),
        }
        self._variables: dict[str, object] = {}
        #: By id, in the order met: the object, and the variables that reach it.
        self._objects: dict[int, object] = {}
        self._reached_by: dict[int, _Reachers] = {}
        self._blocks: dict[int, Block] = {}
        self._pickled_bytes = 0
        self._placed: dict[int, tuple[str, int, int]] = {}

    @property
    def nbytes(self) -> int:
        """At most this much will be written."""
        return self._pickled_bytes + sum(block.nbytes for block in self._blocks.values())

    def has(self, item: object) -> bool:
        return id(item) in self._objects

    def add(self, name: str, value: object) -> list[types.CodeType]:
        """Gives the code of the notebook's functions that it holds. Raises whatever pickling it raises."""
        met, blocks, nowhere = self._try(value)
        widened: dict[int, _Reachers] = {}
        self._variables[name] = value
        self._blocks.update(blocks)
        self._pickled_bytes += nowhere.count
        held_by_nothing_else = _references({0: object()}, 0)
        for key in list(met):
            if _references(met, key) > held_by_nothing_else:
                self._objects[key] = met[key]
                earlier = self._reached_by.get(key)
                if id(earlier) not in widened:
                    widened[id(earlier)] = _Reachers(name, earlier, earlier.size + 1 if earlier else 1)
                self._reached_by[key] = widened[id(earlier)]
            else:  # it was made for pickling, and may be large
                del met[key]
        return [item.__code__ for item in met.values() if type(item) is types.FunctionType and self._is_own(item)]

    def write(self, pickles: Appender, blocks: Appender, failed: Callable[[str, Exception], None]) -> Written:
        written = Written()
        lost: set[str] = set()
        for reached_by, items, name in self._groups():
            if all(user in lost for user in reached_by.names()):
                continue
            try:
                written.parts.append(self._write_part(items, pickles, blocks))
            except DiskFault:
                raise
            except Exception as error:
                for user in reversed([user for user in reached_by.names() if user not in lost]):
                    failed(user, error)
                    lost.add(user)
                continue
            number = len(written.parts) - 1
            if name is None:
                self._placed.update({id(item): ("shared", number, place) for place, item in enumerate(items)})
            else:
                written.part_of[name] = number
        return written

    def _is_own(self, function: types.FunctionType) -> bool:
        return id(function.__globals__) in self.live

    def _try(self, value: object) -> tuple[dict[int, Any], dict[int, Block], _Counter]:
        met: dict[int, Any] = {}
        blocks: dict[int, Block] = {}
        nowhere = _Counter()

        def meet(item: object) -> None:
            met[id(item)] = item

        def store(block: Block) -> tuple[int, int, int]:
            blocks[id(block)] = block
            return (1 << 40, block.nbytes, 1 << 31)  # as long as the real figures

        pickler = _Pickler(nowhere, self, meet, store)
        with _as_in_a_new_kernel():
            pickler.dump([value])
        pickler.clear_memo()
        return met, blocks, nowhere

    def _groups(self) -> Iterator[tuple[_Reachers, list[object], str | None]]:
        """What several variables share, the most widely shared first, and then each variable with its name."""
        shared: dict[int, tuple[_Reachers, list[object]]] = {}
        for key, reached_by in self._reached_by.items():
            if reached_by.size > 1:
                shared.setdefault(id(reached_by), (reached_by, []))[1].append(self._objects[key])
        for reached_by, items in sorted(shared.values(), key=lambda group: -group[0].size):
            yield reached_by, items, None
        for name, value in self._variables.items():
            yield _Reachers(name, None, 1), [value], name

    def _write_part(self, items: list[object], pickles: Appender, blocks: Appender) -> Part:
        needs: set[int] = set()

        def meet(item: object) -> tuple[str, int, int] | None:
            reference = self._placed.get(id(item))
            if reference:
                needs.add(reference[1])
            return reference

        pickles.finish_span()  # drops what a failed part left
        with _as_in_a_new_kernel():
            _Pickler(pickles, self, meet, lambda block: blocks.append(block.chunks())).dump(items)
        return Part(pickles.finish_span(), tuple(sorted(needs)))


class Written:
    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.part_of: dict[str, int] = {}


def _references(holder: dict[int, Any], key: int) -> int:
    """Means something only beside another of its answers: how many the call itself adds varies with the Python."""
    return sys.getrefcount(holder[key])


@contextlib.contextmanager
def _as_in_a_new_kernel() -> Iterator[None]:
    """pickle saves some of the notebook's objects as bare names, which would fail only after the restart."""
    notebook = sys.modules["__main__"]
    sys.modules["__main__"] = types.ModuleType("__main__")
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        sys.modules["__main__"] = notebook
