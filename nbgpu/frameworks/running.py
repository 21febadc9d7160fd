"""The frameworks in this process, taken together."""

from __future__ import annotations

import dataclasses
import functools
import os
import sys
from typing import Callable

from nbgpu.frameworks import cuda
from nbgpu.frameworks.accounts import accounts
from nbgpu.frameworks.adapter import Adapter, Finder, Fixed, derives_from
from nbgpu.frameworks.environment import environment, for_frameworks
from nbgpu.frameworks.hooks import AfterImport
from nbgpu.frameworks.registry import ADAPTERS
from nbgpu.frameworks.tensorflow.adapter import TensorFlow
from nbgpu.frameworks.variables import Variables
from nbgpu.model import Kernel, Pool, Settings
from nbgpu.probes import nvml


class Frameworks:
    def __init__(self, say: Callable[[str], None]) -> None:
        self._adapters: list[Adapter] = [kind(say, functools.partial(self._pools_beside, kind)) for kind in ADAPTERS]
        #: The one whose pool has to be inferred from the cards.
        self._tensorflow = next(adapter for adapter in self._adapters if isinstance(adapter, TensorFlow))
        self._import_hook: AfterImport | None = None
        #: The driver's figure for this process when the cards were last looked at.
        self._looked_at: int | None = None
        self._variables = Variables(name for kind in ADAPTERS for name in kind.written_variables)

    def apply(self, settings: Settings) -> None:
        """Puts growth and limit in force for every framework that has not fixed them yet, imported or not."""
        for adapter in self._adapters:
            adapter.settings = for_frameworks(settings)
        # Before any variable changes: they tell how a framework that is already running was started.
        if self._import_hook is None:
            self._attach()
        self._variables.write(self.environment(settings))
        for adapter in self._imported():
            with adapter.contain_faults("configure"):
                adapter.settings_changed()

    @staticmethod
    def environment(settings: Settings) -> dict[str, str]:
        return environment(settings, os.environ, cuda.largest_card_bytes() if settings.limit else None)

    def uninstall(self) -> None:
        if self._import_hook is not None:
            self._import_hook.uninstall()
            self._import_hook = None
        self._variables.undo()
        for adapter in self._imported():
            with adapter.contain_faults("let go of"):
                adapter.detach()
            adapter.module = None

    def started(self) -> list[str]:
        """The frameworks that have begun to use a GPU."""
        return [adapter.name for adapter in self._started()]

    def fixed(self) -> dict[str, Fixed]:
        """The started frameworks whose settings can no longer change."""
        found = {adapter.name: adapter.fixed() for adapter in self._started()}
        return {name: fixed for name, fixed in found.items() if fixed is not None}

    def too_late(self) -> list[tuple[str, Fixed, str]]:
        """Each framework's `growth` or `limit` that only a restart would bring into line with the settings."""
        wanted = self._adapters[0].settings
        return [
            (framework, fixed, name)
            for framework, fixed in self.fixed().items()
            for name in ("growth", "limit")
            if getattr(fixed, name) != getattr(wanted, name) and not (name == "growth" and fixed.growth_is_the_users)
        ]

    def keeping_memory(self) -> list[str]:
        """The started frameworks that give memory back only when the process ends."""
        return [adapter.name for adapter in self._started() if not adapter.returns_memory]

    def remarks(self) -> list[str]:
        """Where the user's own settings have made a framework differ from nbgpu's."""
        return [sentence for adapter in self._imported() for sentence in adapter.remarks.values()]

    def pools(self, gpu_bytes: int | None = None, counted: list[Pool] | None = None) -> tuple[Pool, ...]:
        """Pass `gpu_bytes`, the driver's figure for this kernel, and `counted_pools`, if they are at hand."""
        pools = self.counted_pools() if counted is None else counted
        is_followed = bool(pools) and pools[0].framework == self._tensorflow.name
        is_unknown = gpu_bytes is None and (is_followed or accounts.has_cards)
        if is_unknown or accounts.inferred_shares() or (is_followed and gpu_bytes != self._looked_at):
            pools = self._look_at_cards(pools, gpu_bytes)
        elif is_followed:
            self._tensorflow.note_counters(pools)
        return tuple(self._tensorflow.with_held(pools) if is_followed else pools)

    def counted_pools(self) -> list[Pool]:
        """By the frameworks' own counters alone, which do not say what TensorFlow holds."""
        pools: list[Pool] = []
        for adapter in self._started():
            with adapter.contain_faults("read the memory of"):
                pools += adapter.pools()
        return pools

    def measure(self, kernel: Kernel) -> Kernel:
        """`kernel`, which is this process, with all that only this process can know of its memory."""
        pools = self.pools()
        shares = accounts.inferred_shares()
        return dataclasses.replace(kernel, pools=pools, cuda_order=cuda.order(), inferred_shares=shares)

    def release(self) -> None:
        """Gives the frameworks' caches back to the driver. Collect garbage first."""
        for adapter in self._started():
            with adapter.contain_faults("empty the cache of"):
                adapter.release()

    def is_tensor(self, value: object) -> bool:
        """Whether it is a framework's tensor or variable, on any device, or a symbolic one."""
        for adapter in self._imported():
            with adapter.contain_faults("recognise the tensors of"):
                if derives_from(type(value), *adapter.tensor_types()):
                    return True
        return False

    def finder_for(self, kind: type) -> Finder | None:
        for adapter in self._imported():
            with adapter.contain_faults("recognise the tensors of"):
                finder = adapter.finder_for(kind)
                if finder is not None:
                    return finder
        from nbgpu.frameworks.keras.arrays import finder_for

        return finder_for(kind)

    def card_of(self, framework: str, number: int) -> str | None:
        return next(adapter.card_of(number) for adapter in self._adapters if adapter.name == framework)

    def _attach(self) -> None:
        hooks = {adapter.module_name: functools.partial(self._just_imported, adapter) for adapter in self._adapters}
        self._import_hook = AfterImport(hooks)
        self._import_hook.install()
        for adapter in self._adapters:
            if sys.modules.get(adapter.module_name) is not None:
                adapter.imported()
        for adapter in self._imported():
            with adapter.contain_faults("configure"):
                adapter.notice_earlier_start()

    def _just_imported(self, adapter: Adapter) -> None:
        adapter.imported()
        with adapter.contain_faults("look at the cards for"):
            self._look_at_cards(self.counted_pools())
            nvml.rest()  # a script must not gain a thread, which Python warns of at a fork

    def _look_at_cards(self, before: list[Pool], gpu_bytes: int | None = None) -> list[Pool]:
        """Returns the pools as they are afterwards. A look that another thread has overtaken is not used."""
        updates, was_idle, devices = accounts.updates, accounts.is_idle, cuda.devices()
        after = self.counted_pools()
        if updates == accounts.updates and [pool.held_bytes for pool in before] == [pool.held_bytes for pool in after]:
            # A counter that gives no figure for the moment would make its pool look like a newcomer's.
            is_counted = all(pool.held_bytes is not None or pool.framework == self._tensorflow.name for pool in after)
            was_idle = was_idle and accounts.is_idle and is_counted and not self._tensorflow.has_moved(after)
            accounts.update(devices, after, was_idle)
            self._tensorflow.follow(before, after, devices)
            self._looked_at = gpu_bytes if devices else None
        return after

    def _pools_beside(self, kind: type[Adapter]) -> list[Pool]:
        return [pool for adapter in self._started() if type(adapter) is not kind for pool in adapter.pools()]

    def _imported(self) -> list[Adapter]:
        return [adapter for adapter in self._adapters if adapter.module is not None]

    def _started(self) -> list[Adapter]:
        started = []
        for adapter in self._imported():
            with adapter.contain_faults("read the state of"):
                if adapter.has_started():
                    started.append(adapter)
        return started
