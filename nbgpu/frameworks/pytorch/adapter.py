"""PyTorch. It always grows, and takes a new limit at any time."""

from __future__ import annotations

from nbgpu.frameworks import cuda
from nbgpu.frameworks.adapter import Adapter, Finder
from nbgpu.frameworks.threads import in_another_thread
from nbgpu.model import Pool


class PyTorch(Adapter):
    name = "PyTorch"
    module_name = "torch"
    returns_memory = True
    keeping = ("nbgpu.frameworks.pytorch.keeping",)

    def attach(self) -> None:
        from nbgpu.frameworks.pytorch.counters import Counters
        from nbgpu.frameworks.pytorch.limit import Limit

        is_fresh = getattr(self.module.__spec__, "_initializing", False)
        self._counters = Counters(self.module, self.patches, was_imported_before=not is_fresh)
        self._limit = Limit(self, self._counters)
        with self.contain_faults("limit"):
            self._limit.prepare()
            if self.has_started():
                self._limit.apply()
            else:
                self.module.cuda._lazy_call(self._on_start)

    def settings_changed(self) -> None:
        self.remarks.clear()
        self._limit.prepare()
        if self.has_started():
            self._limit.apply()
        else:
            # From 1.13 to 2.3 it keeps its first count, and fails to start if fewer cards are visible by then.
            getattr(self.module.cuda.device_count, "cache_clear", lambda: None)()

    def detach(self) -> None:
        super().detach()
        queue = getattr(self.module.cuda, "_queued_calls", [])
        queue[:] = [entry for entry in queue if entry[0] != self._on_start]
        self._limit.undo()

    def has_started(self) -> bool:
        return bool(self.module.cuda.is_initialized())

    def pools(self) -> list[Pool]:
        pools = []
        for ordinal in self._counters.ordinals_in_use():
            limit = None
            with self.contain_faults("limit"):
                limit = self._limit.bytes_on(ordinal)
            pools.append(Pool(self.name, cuda.card(ordinal).uuid, *self._counters.read(ordinal), limit))
        return pools

    def release(self) -> None:
        in_use = self._counters.ordinals_in_use()
        if in_use:
            in_another_thread(self._empty_cache, in_use[0])

    def tensor_types(self) -> tuple[type, ...]:
        return (self.module.Tensor,)

    def finder_for(self, kind: type) -> Finder | None:
        from nbgpu.frameworks.pytorch import arrays

        return arrays.finder_for(self.module, kind)

    def _on_start(self) -> None:
        """An error here would fail the user's first CUDA call."""
        if self.module is not None:
            with self.contain_faults("limit"):
                self._limit.apply()

    def _empty_cache(self, ordinal: int) -> None:
        """Freeing needs a context on the current card, whichever card the memory is on, and would open one."""
        self.module.cuda.set_device(ordinal)
        self.module.cuda.empty_cache()
