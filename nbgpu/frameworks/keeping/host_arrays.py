"""NumPy arrays, streamed with no copy in RAM on any Python, and pandas objects."""

from __future__ import annotations

import mmap
import os
import sys
import tempfile
from typing import Any, Callable, Iterator, Sequence

from nbgpu.frameworks.keeping.instances import attributes_of
from nbgpu.frameworks.keeping.stand_ins import CHUNK_BYTES, Block, Call, Cyclic, Handler, Keeper


class NumPyKeeper(Keeper):
    module_name = "numpy"

    def __init__(self, module: Any, namespace: dict[str, Any], values: Sequence[object]) -> None:
        super().__init__(module, namespace, values)
        # Only variables stay views. Inside pandas, a view that lost its bookkeeping would write to another frame.
        arrays: list[Any] = [value for value in values if type(value) is module.ndarray]
        wanted = {id(self._root(array)) for array in arrays if array.nbytes * 2 >= self._root(array).nbytes}
        self._views = {id(array) for array in arrays if id(self._root(array)) in wanted}

    def handler_for(self, kind: type) -> Handler | None:
        if kind in (self.module.ndarray, self.module.memmap):
            return self._array
        return _with_attributes if self.is_data(kind) and _is_pickled_by_numpy(kind) else None

    def is_data(self, kind: type) -> bool:
        return issubclass(kind, self.module.ndarray)

    def random_state(self) -> object:
        if "numpy.random" not in sys.modules:
            return None
        state = self.module.random.get_state()
        return [state[0], state[1].tolist(), *state[2:]] if isinstance(state, tuple) else None

    def set_random_state(self, state: Any) -> None:
        self.module.random.set_state(tuple(state))

    def _array(self, array: Any) -> Call | None:
        if array.dtype.hasobject or not array.nbytes:
            return None
        root, writable = self._root(array), array.flags.writeable
        is_mapped = type(root) is self.module.memmap and _maps_a_lasting_file(root)
        if root is not array and (is_mapped or id(array) in self._views):
            offset = array.ctypes.data - root.ctypes.data
            return Call("numpy.view", root, offset, array.dtype, array.shape, array.strides, writable)
        order = "F" if array.flags.f_contiguous and not array.flags.c_contiguous else "C"
        if is_mapped:
            return Call("numpy.memmap", str(root.filename), root.offset, root.dtype, root.shape, order, writable)
        block = Block(array.nbytes, lambda: _pieces(array.T if order == "F" else array))
        return Call("numpy.array", block, array.dtype, array.shape, order, writable)

    def _root(self, array: Any) -> Any:
        """The contiguous array that this is a view of, or else itself."""
        root, base = array, array.base
        # Stride tricks put a small object of their own in the chain.
        while isinstance(base, self.module.ndarray) or type(base).__name__ == "DummyArray":
            if type(base) in (self.module.ndarray, self.module.memmap) and base.flags.forc and base.nbytes:
                root = base
            base = base.base
        return array if root.dtype.hasobject else root


class PandasKeeper(Keeper):
    module_name = "pandas"

    def handler_for(self, kind: type) -> Handler | None:
        return _unshared if self.is_data(kind) and self._copies_on_write() else None

    def is_data(self, kind: type) -> bool:
        return issubclass(kind, (self.module.DataFrame, self.module.Series))

    def _copies_on_write(self) -> bool:
        major = int(self.module.__version__.partition(".")[0])
        return major >= 3 or (major == 2 and self.module.get_option("mode.copy_on_write") is True)


def fetched_array(dtype: Any, shape: Sequence[int], fetch: Callable[[], Any]) -> Call:
    """Comes back as a NumPy array. `fetch` gives it as NumPy arrays in row order, and runs only while it is written."""
    count = dtype.itemsize
    for length in shape:
        count *= length
    block = Block(count, lambda: (piece for array in fetch() for piece in _pieces(array)))
    return Call("numpy.array", block, dtype, tuple(shape), "C", True)


def slabs(array: Any) -> Iterator[Any]:
    """Views of about `CHUNK_BYTES` that cover an array in row order."""
    if array.nbytes <= CHUNK_BYTES or not array.ndim:
        yield array
        return
    rows = CHUNK_BYTES // (array.nbytes // len(array))
    for start in range(0, len(array), rows or 1):
        yield from [array[start : start + rows]] if rows else slabs(array[start, ...])


def _is_pickled_by_numpy(kind: type) -> bool:
    """A subclass that pickles itself has chosen what to leave out."""
    owners = (parent for parent in kind.__mro__[:-1] if vars(parent).keys() & {"__reduce__", "__reduce_ex__"})
    return all(parent.__module__.partition(".")[0] == "numpy" for parent in owners)


def _with_attributes(array: Any) -> Cyclic | None:
    """NumPy pickles an array's values, and a masked array's mask, but no attribute."""
    masked = sys.modules.get("numpy.ma")
    numpys_own = vars(masked.array([0])) if masked and isinstance(array, masked.MaskedArray) else {}
    attributes = {name: value for name, value in attributes_of(array).items() if name not in numpys_own}
    if isinstance(array, sys.modules["numpy"].memmap):
        attributes.pop("_mmap", None)
    return Cyclic(Call("add_attributes", array, attributes), None) if attributes else None


def _unshared(frame: Any) -> Any:
    """Under copy-on-write two frames can hold the very same array, and pickle drops the record that they do.

    Writing to one would then change the other. A slice has array objects of its own, and copies nothing.
    """
    sliced = frame.iloc[0 : len(frame)]
    return sliced if type(sliced) is type(frame) else None


def _maps_a_lasting_file(array: Any) -> bool:
    if not isinstance(array.base, mmap.mmap) or array.mode == "c" or not array.filename:
        return False
    path = os.path.realpath(array.filename)
    return os.path.isfile(path) and not path.startswith(os.path.join(os.path.realpath(tempfile.gettempdir()), ""))


def _pieces(array: Any) -> Iterator[Any]:
    import numpy

    array = numpy.asarray(array)
    if array.nbytes:
        for slab in [array] if array.flags.c_contiguous else slabs(array):
            yield _bytes_of(numpy.ascontiguousarray(slab))


def _bytes_of(contiguous: Any) -> Any:
    """Dates and some other types do not offer Python's buffer protocol themselves."""
    return contiguous.reshape(-1, order="A").view("uint8")


def _build_array(block: Any, dtype: Any, shape: tuple[int, ...], order: Any, writable: bool) -> Any:
    import numpy

    array = numpy.empty(shape, dtype, order)
    block.read_into(_bytes_of(array))
    array.flags.writeable = writable
    return array


def _build_view(root: Any, offset: int, dtype: Any, shape: Any, strides: Any, writable: bool) -> Any:
    import numpy

    view = numpy.ndarray(shape, dtype, _bytes_of(root), offset, strides)
    view.flags.writeable = writable and root.flags.writeable
    return view


def _build_memmap(path: str, offset: int, dtype: Any, shape: Any, order: Any, writable: bool) -> Any:
    import numpy

    # Read-only first: that refuses a file that has shrunk, where `r+` would lengthen it.
    readable = numpy.memmap(path, dtype, "r", offset, shape, order)
    return numpy.memmap(path, dtype, "r+", offset, shape, order) if writable else readable


BUILDERS: dict[str, Callable[..., object]] = {
    "numpy.array": _build_array,
    "numpy.view": _build_view,
    "numpy.memmap": _build_memmap,
}
