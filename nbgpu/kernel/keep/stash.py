"""One stash's files, as docs/keeping-variables.md describes them. Every version must stay readable for ever."""

from __future__ import annotations

import contextlib
import json
import os
import stat
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO, Callable, Iterable, Iterator, NamedTuple

from nbgpu.frameworks.keeping.stand_ins import CHUNK_BYTES
from nbgpu.journal import Unreadable, files
from nbgpu.kernel.keep.surroundings import Surroundings
from nbgpu.model import Record
from nbgpu.probes.host import read_host
from nbgpu.units import MIB, format_bytes

try:  # the same sums, several times as fast
    from zlib_ng.zlib_ng import crc32 as _crc32
except ImportError:  # a kernel from `nbgpu kernel add`, or a processor with no wheel
    from zlib import crc32 as _crc32

VERSION = 2
MANIFEST, PICKLES, BLOCKS, SETTLED = "manifest.json", "pickles", "blocks", "settled.json"
OUTDATED = "outdated.json"
IMPORT, DEFINITION, CONSTANT, DATA = KINDS = ("import", "definition", "constant", "data")

_WORTH_A_THREAD = MIB
_WORTH_ASKING_FOR_RAM = 64 * MIB


class Span(NamedTuple):
    offset: int
    length: int
    crc32: int


@dataclass(frozen=True)
class Part(Record):
    """One pickled list of objects."""

    span: Span
    #: The earlier parts whose objects it refers to.
    needs: tuple[int, ...] = ()


@dataclass(frozen=True)
class KeptVariable(Record):
    name: str
    kind: str
    #: The part whose first object is its value.
    part: int


@dataclass(frozen=True)
class Loss(Record):
    name: str
    reason: str


@dataclass(frozen=True)
class Manifest(Record):
    run_id: str
    notebook: str | None
    surroundings: Surroundings
    parts: tuple[Part, ...]
    variables: tuple[KeptVariable, ...]
    left_behind: tuple[Loss, ...] = ()
    remarks: tuple[str, ...] = ()
    #: Shown only if device data stays on the host.
    host_remarks: tuple[str, ...] = ()
    #: By library, the state of its global random generators as JSON.
    random_states: dict[str, str] = field(default_factory=dict)
    version: int = VERSION


class DiskFault(Exception):
    """Writing the stash failed, as opposed to an object's own code."""


class Appender:
    """Writes one span after another to a new private file."""

    def __init__(self, path: Path, advance: Callable[[int], None]) -> None:
        self._file = os.fdopen(files.open_private(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL), "wb")
        self._advance = advance
        self._checker = ThreadPoolExecutor(1)
        self._start = self._end = self._crc32 = 0

    def write(self, data: Any) -> None:
        # Summing can take as long as writing, and both release the GIL.
        summing = self._start_summing(_flat(data))
        try:
            for chunk in _chunks(data):
                self._file.write(chunk)
                self._end += len(chunk)
                self._advance(len(chunk))
        except OSError as error:
            raise DiskFault(error.strerror) from error
        finally:
            self._crc32 = summing()  # also after a fault, since the caller may then free the memory

    def finish_span(self) -> Span:
        span = Span(self._start, self._end - self._start, self._crc32)
        self._start, self._crc32 = self._end, 0
        return span

    def append(self, buffers: Iterable[Any]) -> Span:
        self.finish_span()  # drops what a failed write left
        for buffer in buffers:
            self.write(buffer)
        return self.finish_span()

    def close(self) -> None:
        self._checker.shutdown()
        self._file.close()

    def _start_summing(self, data: memoryview) -> Callable[[], int]:
        if len(data) >= _WORTH_A_THREAD:
            return self._checker.submit(_crc32, data, self._crc32).result
        return lambda: _crc32(data, self._crc32)


def write_manifest(folder: Path, manifest: Manifest) -> None:
    _write_sealed(folder / MANIFEST, manifest.to_json())


def _write_sealed(path: Path, content: dict[str, Any]) -> None:
    files.replace_file(path, json.dumps({**content, "crc32": _sum_of(content)}).encode())


def _unsealed(content: Any) -> Any:
    if not isinstance(content, dict) or content.pop("crc32", None) != _sum_of(content):
        raise Unreadable("it is damaged")
    return content


def _sum_of(content: dict[str, Any]) -> int:
    return int(_crc32(json.dumps(content, sort_keys=True).encode()))


class StoredBlock:
    def __init__(self, file: BinaryIO, span: Span, advance: Callable[[int], None]) -> None:
        self.nbytes = span.length
        self._file, self._span, self._advance = file, span, advance
        available = read_host().available_bytes if span.length >= _WORTH_ASKING_FOR_RAM else None
        if available is not None and span.length > available:
            raise MemoryError(f"it needs {format_bytes(span.length)} of RAM, and {format_bytes(available)} is free")

    def read_into(self, buffer: Any) -> None:
        _read_checked(self._file, self._span, _chunks(buffer), self._advance)


class Stash:
    """A finished stash. Raises `Unreadable` for one that is foreign, damaged or newer."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        content = self._read_json(MANIFEST)
        version = content.get("version") if isinstance(content, dict) else None
        if isinstance(version, int) and version > VERSION:
            raise Unreadable("it was written by a newer nbgpu")
        try:
            self.manifest = Manifest.from_json(content if version == 1 else _unsealed(content))
        except ValueError:
            raise Unreadable("it is damaged") from None
        if len({variable.part for variable in self.manifest.variables}) < len(self.manifest.variables):
            raise Unreadable("it is damaged")  # version 1 has no checksum to show that
        self._taken_out = self._read_names(SETTLED)
        #: Variables that were deleted, or could not be kept, by the time of a later save.
        self.outdated = self._read_names(OUTDATED)
        self.nbytes = 0
        for name in (PICKLES, BLOCKS):
            with self.open(name) as file:
                self.nbytes += os.fstat(file.fileno()).st_size

    @property
    def variables(self) -> list[KeptVariable]:
        return [variable for variable in self.manifest.variables if variable.name not in self._taken_out]

    def take_out(self, names: Iterable[str]) -> None:
        """Takes variables out that a newer stash has replaced, or that the user has discarded."""
        self._taken_out.update(names)
        self._write_names(SETTLED, self._taken_out)

    def mark_outdated(self, names: Iterable[str]) -> None:
        self.outdated.update(names)
        self._write_names(OUTDATED, self.outdated)

    def open(self, name: str) -> BinaryIO:
        """Unpickling runs code, so it is the open file that is checked, and not a path that could be swapped."""
        try:
            file = os.fdopen(files.open_private(self.folder / name, os.O_RDONLY), "rb")
            with contextlib.ExitStack() as unless_trusted:
                unless_trusted.enter_context(file)
                status = os.fstat(file.fileno())
                statuses = (status, self.folder.stat(), self.folder.parent.stat())
                if not stat.S_ISREG(status.st_mode) or not all(map(files.is_private, statuses)):
                    raise Unreadable("another user could have written it")
                unless_trusted.pop_all()
        except OSError as error:
            raise Unreadable(f"its file {name} cannot be read ({error.strerror})") from error
        return file

    def _read_names(self, name: str) -> set[str]:
        if not (self.folder / name).exists():
            return set()
        content = self._read_json(name)
        return set(content if self.manifest.version == 1 else _unsealed(content)["names"])

    def _write_names(self, name: str, names: set[str]) -> None:
        if self.manifest.version == 1:
            files.replace_file(self.folder / name, json.dumps(sorted(names)).encode())
        else:
            _write_sealed(self.folder / name, {"names": sorted(names)})

    def _read_json(self, name: str) -> Any:
        with self.open(name) as file:
            try:
                return json.load(file)
            except ValueError:
                raise Unreadable("it is damaged") from None


def verify(file: BinaryIO, span: Span, advance: Callable[[int], None]) -> None:
    """Checks a span without holding it, and leaves the file at its start."""
    scratch = memoryview(bytearray(min(span.length, CHUNK_BYTES)))
    _read_checked(file, span, (scratch[: span.length - done] for done in range(0, span.length, CHUNK_BYTES)), advance)
    file.seek(span.offset)


def _read_checked(file: Any, span: Span, chunks: Iterable[memoryview], advance: Callable[[int], None]) -> None:
    file.seek(span.offset)
    length = crc32 = 0
    for chunk in chunks:
        length += file.readinto(chunk)
        crc32 = _crc32(chunk, crc32)
        advance(len(chunk))
    if (length, crc32) != (span.length, span.crc32):
        raise Unreadable("its data on disk is damaged")


def _chunks(data: Any) -> Iterator[memoryview]:
    flat = _flat(data)
    return (flat[start : start + CHUNK_BYTES] for start in range(0, len(flat), CHUNK_BYTES))


def _flat(data: Any) -> memoryview:
    # Protocol 5 hands over a PickleBuffer, which may be in Fortran order.
    view: memoryview = data.raw() if type(data).__name__ == "PickleBuffer" else memoryview(data)
    return view.cast("B") if view.nbytes else memoryview(b"")
