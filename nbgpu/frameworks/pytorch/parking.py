"""Moves the content of PyTorch's storages to RAM and back. Each stays the same object, only emptied meanwhile."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Iterable

from nbgpu.frameworks.threads import in_another_thread

#: By each parked storage's own number: the storage, and its content. It outlives %reload_ext.
_parked: dict[int, tuple[Any, Any]] = {}


def parked_bytes() -> int:
    return sum(content.nbytes() for _, content in _parked.values())


def content_of(storage: Any) -> Any:
    """The storage itself, unless it is parked."""
    return _parked.get(storage._cdata, (None, storage))[1]


def hazard(torch: Any, storages: Iterable[Any]) -> str | None:
    """Why something may hold on to the addresses that these storages have now."""
    if not all(hasattr(storage, "resizable") for storage in storages):
        return "this release of PyTorch is too old for it"
    if torch.cuda.get_allocator_backend() != "native":
        return "PyTorch does not use its own allocator here"
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        return "`torch.distributed` is running, and other processes may use this memory"
    shared = getattr(sys.modules.get("torch.multiprocessing.reductions"), "shared_cache", {})
    if any(isinstance(key, bytes) and not storage.expired() for key, storage in list(shared.items())):
        return "a tensor is shared with another process"
    if not all(storage.resizable() for storage in storages):
        return "a tensor's memory belongs to another library or process"
    if any(any(segment.get("segment_pool_id", ())) for segment in torch.cuda.memory_snapshot()):
        return "a CUDA graph or a memory pool of your own depends on where the tensors are"
    return None


def park(torch: Any, storages: Iterable[Any]) -> None:
    """It may be interrupted at any point: a storage is emptied only once its content is listed."""
    storages = list({storage._cdata: storage for storage in storages}.values())
    for device in {storage.device for storage in storages}:
        torch.cuda.synchronize(device)
    for storage in storages:
        _parked[storage._cdata] = storage, torch.UntypedStorage(storage.nbytes()).copy_(storage)
        storage.resize_(0)
    for device in {storage.device for storage in storages}:
        in_another_thread(_give_back, torch, device)


def wake(torch: Any) -> bool:
    """False if there is no room, and then all stays parked. The largest go first, since the rest fit in their gaps."""
    try:
        for storage, content in sorted(_parked.values(), key=lambda pair: -pair[1].nbytes()):
            if not storage.nbytes():
                storage.resize_(content.nbytes())
    except torch.cuda.OutOfMemoryError:
        for storage, _ in _parked.values():
            storage.resize_(0)
        in_another_thread(_give_back, torch, storage.device)
        return False
    for key, (storage, content) in list(_parked.items()):
        storage.copy_(content)
        del _parked[key]
    return True


def _give_back(torch: Any, device: Any) -> None:
    torch.cuda.set_device(device)
    with contextlib.suppress(AttributeError):
        torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
