"""TensorFlow 1 and 2.

A card's allocator is built once for the process, from the config of whichever comes first: a session, the eager
context, a server, or a listing of devices. Each of these is hooked, and gets growth and the limit merged into its
config. TF_FORCE_GPU_ALLOW_GROWTH, which is read at that same moment, would do for growth, but TensorFlow warns when it
overrides a config, does not know it before 1.12, and ignores it when the user has written `1` or `True` there.
"""

from __future__ import annotations

import contextlib
import dataclasses
import gc
import importlib
import inspect
import os
from typing import Any, Callable, Mapping, NamedTuple, Sequence

from nbgpu.frameworks import cuda
from nbgpu.frameworks.accounts import accounts
from nbgpu.frameworks.adapter import Adapter, Finder, Fixed, derives_from
from nbgpu.frameworks.tensorflow.limit import device_names, growing, limit_in, limited, ordinals_of
from nbgpu.frameworks.tensorflow.pool import HeldTracker
from nbgpu.frameworks.variables import Variables, is_ours
from nbgpu.model import Device, Pool, Settings
from nbgpu.settings import NO, limit_bytes
from nbgpu.units import MIB

TF_GROWTH = "TF_FORCE_GPU_ALLOW_GROWTH"
#: Obeyed by TensorFlow 1.12 to 1.15, and ignored by 2.22.
TF1_LIMIT = "TF_PER_DEVICE_MEMORY_LIMIT_MB"
#: Without growth, TensorFlow 1 leaves a twentieth of a card free and TensorFlow 2 about a gigabyte.
_LEFT_FREE = 0.2


class _Allocator(NamedTuple):
    #: With the figures that never change.
    pool: Pool
    #: TensorFlow's names for the card: several if the user has split it.
    device_names: tuple[str, ...]
    tracker: HeldTracker
    fixed: Fixed


#: By CUDA's ordinal. The allocators last as long as the process, so this outlives %reload_ext too.
_allocators: dict[int, _Allocator] = {}


class TensorFlow(Adapter):
    name = "TensorFlow"
    module_name = "tensorflow"
    growth_switch = TF_GROWTH
    # TensorFlow 1 reads its limit's variable earlier than the hooks need the limit, which could then not be raised.
    written_variables = (TF_GROWTH,)
    keeping = ("nbgpu.frameworks.keras.keeping", "nbgpu.frameworks.tensorflow.keeping")

    @staticmethod
    def variables(settings: Settings, total_bytes: int | None, own: Mapping[str, str]) -> dict[str, str]:
        count = limit_bytes(settings.limit, total_bytes)
        return {**({TF_GROWTH: "true"} if settings.growth else {}), **({TF1_LIMIT: str(count // MIB)} if count else {})}

    @staticmethod
    def refuses_growth(own: Mapping[str, str]) -> bool:
        """TensorFlow reads only `true` and `false`, but whoever writes `0` or `False` means the same."""
        return own.get(TF_GROWTH, "").strip().lower() in NO

    def attach(self) -> None:
        self._eager = _internal("python.eager.context")
        self._config_type = _internal("core.protobuf.config_pb2").ConfigProto
        self._eager_config = b""
        wrap = self.patches.wrap
        self._session_type = _internal("python.client.session").BaseSession
        wrap(self._session_type, "__init__", self._new_session)
        self._eager_api = getattr(self._eager, "pywrap_tfe", None) or self._eager.pywrap_tensorflow
        wrap(self._eager_api, "TFE_ContextOptionsSetConfig", self._set_eager_config)
        wrap(self._eager_api, "TFE_NewContext", self._new_eager_context)
        # Below list_local_devices, which people import by name, perhaps before nbgpu is loaded.
        device_lib = _internal("python.client.device_lib")
        if hasattr(device_lib, "_pywrap_device_lib"):
            wrap(device_lib._pywrap_device_lib, "list_devices", self._list_devices)
        else:
            wrap(device_lib.pywrap_tensorflow, "list_devices", self._list_devices_1)
        wrap(_internal("python.training.server_lib").Server, "__init__", self._new_server)
        if hasattr(self._eager.Context, "set_memory_growth"):
            wrap(self._eager.Context, "set_memory_growth", self._set_memory_growth)

    def notice_earlier_start(self) -> None:
        in_use = cuda.ordinals_in_use()
        if _allocators or not in_use:
            return
        sessions = self._live_sessions()
        configs = self._live_configs(sessions)
        if not configs and self._other_pools():
            return
        config = configs[0] if configs else self._config_type()
        is_eager = self._eager_handle() is not None
        fixed = self._fixed_by(config, config)._replace(limit=None, is_inferred=not is_eager)
        # A listing of devices, or the variable set too late, defeats growth and leaves no other trace than this.
        if fixed.growth and not is_eager and not is_ours(TF_GROWTH) and self._has_taken_a_card(in_use):
            fixed = Fixed(growth=False, limit=None, is_inferred=True)
        if is_ours(TF1_LIMIT) and self.settings.limit and self.module.__version__.startswith("1."):
            config, fixed = self._candidates(config)[0] or config, fixed._replace(limit=self.settings.limit)
        self._record(config, None, fixed, self._capacities(self._eager_handle() or next(iter(sessions), None)))

    def has_started(self) -> bool:
        return bool(_allocators)

    def fixed(self) -> Fixed | None:
        return next(iter(_allocators.values())).fixed

    def pools(self) -> list[Pool]:
        # Asking would start the eager context, and TensorFlow 1 has nothing to ask.
        get_info = getattr(self._eager_api, "TFE_GetMemoryInfo", None)
        handle = self._eager_handle() if get_info else None
        pools = []
        for allocator in list(_allocators.values()):
            pool = allocator.pool
            if get_info and handle is not None:
                with contextlib.suppress(ValueError):  # a session's card that the eager context does not see
                    parts = [get_info(handle, name) for name in allocator.device_names]
                    in_use, peak = (sum(part[figure] for part in parts) for figure in ("current", "peak"))
                    pool = dataclasses.replace(pool, in_use_bytes=in_use, peak_in_use_bytes=peak)
            pools.append(pool)
        return pools

    def has_moved(self, pools: Sequence[Pool]) -> bool:
        return any(tracker.has_moved(pool) for tracker, pool in self._tracked(pools))

    def follow(self, before: Sequence[Pool], after: Sequence[Pool], devices: Sequence[Device]) -> None:
        """Takes in a reading of the cards, which the accounts have had too, and the pools on both sides of it."""
        free = {device.uuid: device.free_bytes or 0 for device in devices}
        for (tracker, earlier), (_, pool) in zip(self._tracked(before), self._tracked(after)):
            uncounted = accounts.uncounted_bytes(pool.device_uuid, after)
            if uncounted is not None and pool.device_uuid in free:
                tracker.update(earlier, pool, uncounted, free[pool.device_uuid])

    def note_counters(self, pools: Sequence[Pool]) -> None:
        for tracker, pool in self._tracked(pools):
            tracker.note_counters(pool)

    def with_held(self, pools: Sequence[Pool]) -> list[Pool]:
        own = [dataclasses.replace(pool, held_bytes=tracker.held_bytes(pool)) for tracker, pool in self._tracked(pools)]
        return [*own, *(pool for pool in pools if pool.framework != self.name)]

    def tensor_types(self) -> tuple[type, ...]:
        return self.module.Tensor, self.module.Variable, self.module.SparseTensor

    def finder_for(self, kind: type) -> Finder | None:
        from nbgpu.frameworks.tensorflow import arrays

        return arrays.finder_for(kind, _internal("python.framework.ops").EagerTensor, self.module.Variable)

    def card_of(self, number: int) -> str | None:
        return next((it.pool.device_uuid for it in _allocators.values() if f"GPU:{number}" in it.device_names), None)

    def _new_session(self, original: Any, session: Any, target: Any = "", graph: Any = None, config: Any = None) -> Any:
        __tracebackhide__ = True
        if target:  # its devices are another process's, or a server's that has started them
            return original(session, target, graph, config)
        # From 1.14 on, a session without a config takes the one that tf.config has built.
        theirs = self._eager.context().config if config is None and hasattr(self._eager.Context, "config") else config
        return self._start(theirs, lambda merged: original(session, target, graph, merged or config), session)

    def _set_eager_config(self, original: Any, options: Any, serialized: bytes) -> Any:
        self._eager_config = serialized
        return original(options, serialized)

    def _new_eager_context(self, original: Any, options: Any) -> Any:
        __tracebackhide__ = True

        def create(merged: Any) -> Any:
            __tracebackhide__ = True
            if merged:
                self._eager_api.TFE_ContextOptionsSetConfig(options, merged.SerializeToString())
            return original(options)

        try:
            return self._start(self._config_type.FromString(self._eager_config), create)
        finally:
            self._eager_config = b""

    def _list_devices(self, original: Any, serialized: bytes | None = None) -> Any:
        __tracebackhide__ = True
        theirs = self._config_type.FromString(serialized or b"")
        return self._start(theirs, lambda merged: original(merged.SerializeToString() if merged else serialized))

    def _list_devices_1(self, original: Any, session_config: Any = None) -> Any:
        __tracebackhide__ = True
        return self._start(session_config, lambda merged: original(merged or session_config))

    def _new_server(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        __tracebackhide__ = True
        call = inspect.signature(original).bind(*args, **kwargs).arguments
        definition = call["server_or_cluster_def"]
        theirs = call.get("config") or getattr(definition, "default_session_config", None)
        return self._start(theirs, lambda merged: original(**{**call, "config": merged or call.get("config")}))

    def _set_memory_growth(self, original: Any, context: Any, dev: Any, enable: bool) -> Any:
        __tracebackhide__ = True
        try:
            return original(context, dev, enable)
        except RuntimeError:
            # TensorFlow allows repeating a setting after its start, but does not know that growth is on.
            if enable and _allocators and all(allocator.fixed.growth for allocator in _allocators.values()):
                return None
            raise

    def _start(self, theirs: Any, create: Callable[[Any], Any], session: Any = None) -> Any:
        """Calls `create` with a merged copy of their config, or with None where theirs will do."""
        __tracebackhide__ = True
        theirs = self._config_type() if theirs is None else theirs
        if not isinstance(theirs, self._config_type):
            return create(None)  # for TensorFlow to refuse in its own words
        candidates = [None]
        with self.contain_faults("configure"):
            built = {ordinal for ordinal, allocator in _allocators.items() if not allocator.fixed.is_inferred}
            if not built or set(ordinals_of(theirs, len(cuda.cards()))) - built:
                self._look_at_cards()  # the last moment at which all that is on them may be other processes'
                self._respect_no_growth()
                candidates = self._candidates(theirs)
        for merged in candidates:
            try:
                created = create(merged)
                break
            except self.module.errors.OpError:
                if merged is candidates[-1]:
                    raise
        with self.contain_faults("read the state of"):
            if set(cuda.ordinals_in_use()) - set(_allocators):
                fixed = self._fixed_by(merged or theirs, theirs)
                self._record(merged or theirs, theirs, fixed, self._capacities(created if session is None else session))
        return created

    def _respect_no_growth(self) -> None:
        if self._user_refused_growth() and is_ours(TF_GROWTH):
            Variables([TF_GROWTH]).write({})

    def _candidates(self, theirs: Any) -> list[Any]:
        cards = cuda.cards()
        chosen = [cards[ordinal] for ordinal in ordinals_of(theirs, len(cards))]
        if not chosen:
            return [None]
        merged = growing(theirs) if self.settings.growth and not self._user_refused_growth() else None
        return limited(merged or theirs, self.settings.limit, chosen) if self.settings.limit else [merged]

    def _record(self, config: Any, theirs: Any, fixed: Fixed, capacities: Mapping[str, int]) -> None:
        """Notes the allocators that `config` has just built. `theirs` is None if they were built unseen."""
        in_use = cuda.ordinals_in_use()
        if not self.module.test.is_built_with_cuda():
            return
        if fixed.growth_is_the_users and fixed.growth != self.settings.growth:
            self.remarks["growth"] = f"Growth is {'on' if fixed.growth else 'off'} in TensorFlow, by your own setting."
        free, other_pools = self._look_at_cards(), self._other_pools()
        ordinals = [ordinal for ordinal in ordinals_of(config, len(cuda.cards())) if ordinal in in_use]
        for place, (ordinal, names) in enumerate(zip(ordinals, device_names(config, len(ordinals)))):
            if ordinal in _allocators:
                continue
            uuid, total = cuda.card(ordinal)
            limit = limit_in(config, place, total)
            capacity = sum(capacities.get(name, 0) for name in names) or limit
            # Starting a device allocates nothing yet, so the card is still as TensorFlow found it.
            # With a fraction or a size to go by, it does not look at what is free.
            ceiling = None if limit or theirs is None else free.get(uuid)
            context = None if theirs is None else accounts.uncounted_bytes(uuid, other_pools)
            pool = Pool(self.name, uuid, limit_bytes=limit, ceiling_bytes=ceiling, capacity_bytes=capacity)
            _allocators[ordinal] = _Allocator(pool, names, HeldTracker(context, fixed.growth), fixed)
            ours, their_limit = limit_bytes(fixed.limit, total), theirs and limit_in(theirs, place, total)
            if ours and their_limit:
                self.smaller_limit(ours, their_limit, "in its config")
            elif ours and not limit and ours < (total or 0):
                self.remark("limit", "TensorFlow started without the limit, as the driver gave no size for the card.")

    def _fixed_by(self, config: Any, theirs: Any) -> Fixed:
        forced, limit = os.environ.get(TF_GROWTH), self.settings.limit
        if forced in ("true", "false"):
            return Fixed(forced == "true", limit, growth_is_the_users=not is_ours(TF_GROWTH))
        is_the_users = theirs.gpu_options.allow_growth or self._user_refused_growth()
        return Fixed(config.gpu_options.allow_growth, limit, is_the_users)

    def _user_refused_growth(self) -> bool:
        asked = getattr(self._eager.context_safe(), "_memory_growth_map", None) or {}
        by_call = any(value is not None and not value for value in asked.values())
        return by_call or self.refuses_growth(os.environ)

    def _live_sessions(self) -> list[Any]:
        """The local ones that still exist, unless the eager context has started."""
        kinds = self._session_type.__subclasses__()
        found = gc.get_referrers(*kinds) if self._eager_handle() is None else ()
        return [it for it in found if derives_from(type(it), self._session_type) and not vars(it).get("_target")]

    def _live_configs(self, sessions: Sequence[Any]) -> list[Any]:
        if self._eager_handle() is not None:
            context = self._eager.context_safe()
            return [getattr(context, "config", None) or context._config or self._config_type()]
        configs = [vars(session).get("_config") or self._config_type() for session in sessions]
        return [config for config in configs if ordinals_of(config, len(cuda.cards()))]

    def _has_taken_a_card(self, ordinals: Sequence[int]) -> bool:
        free, other_pools = self._look_at_cards(), self._other_pools()
        for uuid in (cuda.card(ordinal).uuid for ordinal in ordinals):
            left = free.get(uuid)
            if left is not None and left < _LEFT_FREE * (accounts.uncounted_bytes(uuid, other_pools) or 0):
                return True
        return False

    def _capacities(self, source: Any) -> dict[str, int]:
        with self.contain_faults("read the capacity of"):
            from nbgpu.frameworks.tensorflow.devices import capacities_of

            return capacities_of(source)
        return {}

    def _look_at_cards(self) -> dict[str | None, int | None]:
        """Returns what is free on each."""
        devices = cuda.devices()
        accounts.update(devices, self._other_pools(), was_idle=False)
        return {device.uuid: device.free_bytes for device in devices}

    def _tracked(self, pools: Sequence[Pool]) -> list[tuple[HeldTracker, Pool]]:
        own = [pool for pool in pools if pool.framework == self.name]
        return [(allocator.tracker, pool) for allocator, pool in zip(list(_allocators.values()), own)]

    def _eager_handle(self) -> Any:
        return getattr(self._eager.context_safe(), "_context_handle", None)


def _internal(name: str) -> Any:
    return importlib.import_module(f"tensorflow.{name}")
