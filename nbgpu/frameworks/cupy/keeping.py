"""Keeps CuPy arrays, as NumPy arrays: CuPy has none of its own on the host."""

from __future__ import annotations

import contextlib
from typing import Any, Callable

from nbgpu.frameworks.keeping.homes import Home, Mover, away_from
from nbgpu.frameworks.keeping.host_arrays import fetched_array, slabs
from nbgpu.frameworks.keeping.stand_ins import Keeper


class CuPyKeeper(Keeper):
    module_name = "cupy"

    def is_data(self, kind: type) -> bool:
        return issubclass(kind, self.module.ndarray)

    def stand_in(self, array: Any) -> object:
        self.host_remarks.add("CuPy arrays are NumPy arrays now; cupy.asarray(x) moves one back.")
        values = fetched_array(array.dtype, array.shape, lambda: (slab.get() for slab in slabs(array)))
        return away_from(Home(self.module_name, array.device.id), array, values)


class CuPyMover(Mover):
    def copy(self, item: Any, device: int) -> object:
        with self.module.cuda.Device(device):
            return self.module.asarray(item)

    def release(self) -> None:
        with contextlib.suppress(self.module.cuda.runtime.CUDARuntimeError):  # there is no card
            self.module.get_default_memory_pool().free_all_blocks()


KEEPER, MOVER = CuPyKeeper, CuPyMover
BUILDERS: dict[str, Callable[..., object]] = {}
