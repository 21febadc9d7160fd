"""What is pickled in place of an object that pickle would copy in RAM, lose or put back on a GPU."""

from __future__ import annotations

from typing import Any, Callable, Iterable, NamedTuple, Sequence

#: How much of an array is copied, written or read at a time.
CHUNK_BYTES = 8 << 20


class CannotKeep(Exception):
    """The message says what the object is, such as `a generator`."""


class Builder:
    """A function by its name in the stash's format, which stays the same when code moves."""

    def __init__(self, name: str) -> None:
        self.name = name

    def __call__(self) -> None:
        raise TypeError("only the unpickler resolves a builder, but pickle insists on a callable")


class Call:
    """Comes back as the builder's result."""

    def __init__(self, builder: str, *arguments: object) -> None:
        self._reduced = (Builder(builder), arguments)

    def __reduce__(self) -> tuple[Builder, tuple[object, ...]]:
        return self._reduced


class Cyclic(NamedTuple):
    """An object that can contain itself: `whole` fills `empty`, which is what references from inside get.

    With no `empty`, those are left to pickle, so `whole` can take the object itself and add to what pickle makes of it.
    """

    whole: Call
    empty: Call | None


class Block(NamedTuple):
    """Raw bytes, written beside the pickle. A builder is given a `stash.StoredBlock` for it."""

    nbytes: int
    #: Gives buffers, and is not called until there is known to be room for them.
    chunks: Callable[[], Iterable[Any]]


#: Gives an object's stand-in, or None to leave it to pickle. May raise `CannotKeep`.
Handler = Callable[[Any], object]


class Keeper:
    """Knows one library's objects. It exists for one save, and only if that library has been imported."""

    module_name: str

    def __init__(self, module: Any, namespace: dict[str, Any], values: Sequence[object]) -> None:
        self.module = module
        self.namespace = namespace
        #: The values of the variables being kept.
        self.values = values
        #: Sentences to show after restoring.
        self.remarks: set[str] = set()
        #: Those that hold only while device data is on the host.
        self.host_remarks: set[str] = set()

    def handler_for(self, kind: type) -> Handler | None:
        return self.stand_in if self.is_data(kind) else None

    def stand_in(self, data: Any) -> object:
        raise NotImplementedError

    def is_data(self, kind: type) -> bool:
        """Whether objects of this type are arrays or models, whose loss stops a restart."""
        return False

    def disposable(self, kind: type) -> str | None:
        """What objects of this type are, if they mean nothing in another process."""
        return None

    def random_state(self) -> object:
        """That of the library's global generators, for JSON. Asking must not start a device."""
        return None

    def set_random_state(self, state: Any) -> None:
        raise NotImplementedError
