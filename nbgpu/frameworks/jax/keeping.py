"""Keeps JAX arrays. They come back on the CPU but not committed to it, so the next computation moves them."""

from __future__ import annotations

from typing import Any, Callable

from nbgpu.frameworks.jax.adapter import twin_of
from nbgpu.frameworks.keeping.homes import Home, Mover, away_from
from nbgpu.frameworks.keeping.host_arrays import fetched_array
from nbgpu.frameworks.keeping.stand_ins import Call, CannotKeep, Keeper


class JaxKeeper(Keeper):
    module_name = "jax"

    def is_data(self, kind: type) -> bool:
        # Typed random keys and tracers are also `jax.Array`s. A key pickles itself around one of these.
        return kind.__name__ == "ArrayImpl" and kind.__module__.startswith("jax")

    def stand_in(self, array: Any) -> object:
        if array.is_deleted():
            raise CannotKeep("a JAX array that was deleted or donated")
        home = home_of(array)
        if home:
            self.host_remarks.add("JAX arrays are on the CPU now, and move to the GPU when they are used.")
        values = fetched_array(array.dtype, array.shape, lambda: [self.module.device_get(twin_of(array))])
        return away_from(home, array, Call("jax.array", values))


class JaxMover(Mover):
    def is_on_host(self, item: Any) -> bool:
        return not item.is_deleted()

    def copy(self, item: Any, device: dict[str, Any]) -> object:
        import numpy

        jax, values = self.module, numpy.asarray(twin_of(item))
        present = {each.id: each for each in jax.devices(device["platform"])}
        if not present.keys() >= set(device["ids"]):
            raise LookupError(f"JAX has no device {max(device['ids'])}")
        devices = [present[number] for number in device["ids"]]
        target = devices[0] if device["committed"] else None
        if "mesh" in device:
            shape, names, options = device["mesh"]
            mesh = jax.sharding.Mesh(numpy.array(devices).reshape(shape), names, **options)
            target = jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec(*device["spec"]))
        with _all_64_bits(), jax.default_device(devices[0]):
            return jax.device_put(values, target).block_until_ready()


def home_of(array: Any) -> Home | None:
    mesh = getattr(array.sharding, "mesh", None)
    devices = list(mesh.devices.flat) if mesh else sorted(array.devices(), key=lambda device: device.id)
    if devices[0].platform == "cpu":
        return None
    place = {"platform": devices[0].platform, "ids": [each.id for each in devices], "committed": array._committed}
    if mesh:
        options = {"axis_types": mesh.axis_types} if hasattr(mesh, "axis_types") else {}
        place.update(mesh=(mesh.devices.shape, mesh.axis_names, options), spec=tuple(array.sharding.spec))
    return Home("jax", place)


def _all_64_bits() -> Any:
    """The notebook may have turned 64 bits on, and this kernel has not: the values would be rounded without a word."""
    import jax
    import jax.experimental

    return (jax if hasattr(jax, "enable_x64") else jax.experimental).enable_x64(True)


def _build_array(values: Any) -> Any:
    import jax

    with _all_64_bits(), jax.default_device(jax.devices("cpu")[0]):
        return jax.device_put(values)


KEEPER, MOVER = JaxKeeper, JaxMover
BUILDERS: dict[str, Callable[..., object]] = {"jax.array": _build_array}
