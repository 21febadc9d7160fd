"""Finds what can be parked, or the reason why nothing may be."""

from __future__ import annotations

import asyncio
import contextlib
import gc
import sys
from typing import Any

from nbgpu.frameworks.adapter import DeviceBlock
from nbgpu.frameworks.pytorch import parking
from nbgpu.frameworks.running import Frameworks
from nbgpu.frameworks.threads import is_users_only_thread
from nbgpu.probes.host import read_host
from nbgpu.runtime.memory.walk import Walk, enclosing, without_collections
from nbgpu.runtime.workspace import Workspace
from nbgpu.units import BadInput, format_bytes
from nbgpu.values import kinds_of

#: These can borrow a tensor's memory where nbgpu cannot see it.
_BORROWERS = ("numba.cuda", "cudf", "pycuda", "warp", "tensorrt", "vllm", "deepspeed")
#: The rest is left, so that parking is not what gets a process killed.
_SHARE_OF_RAM = 0.8


def storages_to_park(frameworks: Frameworks, workspace: Workspace) -> list[Any]:
    """Raises BadInput with the reason."""
    keeping = frameworks.keeping_memory()
    if keeping:
        raise BadInput(
            f"{' and '.join(keeping)} cannot give GPU memory back while the kernel lives, so nothing was parked; "
            "use Restart, keep variables (%gpu_restart --keep)."
        )
    if "PyTorch" not in frameworks.started():
        raise BadInput("PyTorch has nothing on a GPU here, so there is nothing to park.")
    storages, reason = _survey(frameworks, workspace)
    if reason is not None:
        raise BadInput(f"Nothing was parked, because {reason}.")
    return storages


def _survey(frameworks: Frameworks, workspace: Workspace) -> tuple[list[Any], str | None]:
    """Apart from the refusal, whose traceback would keep alive all that is looked at here."""
    gc.collect()
    everything = [*workspace.variables().values(), *gc.get_objects()]
    kinds = {kind: kinds_of(kind) for kind in set(map(type, everything))}
    blocks = _blocks_in(frameworks, workspace, [it for it in everything if _may_hold_memory(kinds[type(it)])])
    storages = [block.owner for block in blocks if block.place[0] == "PyTorch"]
    reason = parking.hazard(sys.modules["torch"], storages) or _other_hazard(workspace, blocks, kinds)
    need = sum({block.address: block.nbytes for block in blocks if block.place[0] == "PyTorch"}.values())
    available = read_host().available_bytes
    if reason is None and available is not None and need > _SHARE_OF_RAM * available:
        reason = f"it would take {format_bytes(need)} of RAM, and only {format_bytes(available)} is free"
    return (storages, None) if reason is None else ([], reason)


def _may_hold_memory(kinds: list[str]) -> bool:
    return "torch.Tensor" in kinds or "torch.UntypedStorage" in kinds


@without_collections()
def _blocks_in(frameworks: Frameworks, workspace: Workspace, arrays: list[object]) -> list[DeviceBlock]:
    """The garbage collector knows every tensor, but neither CuPy's arrays nor what has been frozen."""
    walk = Walk(frameworks)
    return [block for root in (arrays, list(workspace.variables().values())) for block in walk.blocks("", root)]


def _other_hazard(workspace: Workspace, blocks: list[DeviceBlock], kinds: dict[type, list[str]]) -> str | None:
    whole = enclosing(blocks)
    if any(block.place[0] != whole[id(block)].place[0] for block in blocks) or _has_a_capsule(workspace):
        return "another library may be using a tensor's memory, through DLPack or the like"
    borrower = next((name for name in _BORROWERS if name in sys.modules), None)
    if borrower is not None:
        return f"{borrower} may be using a tensor's memory"
    if any("torch.CUDAGraph" in names for names in kinds.values()):
        return "a CUDA graph depends on where the tensors are"
    if not is_users_only_thread(beside=("tqdm",)) or _has_a_task(workspace):
        return "a thread or a task of yours is still at work, and may use a tensor at any moment"
    return None


def _has_a_capsule(workspace: Workspace) -> bool:
    return any(type(it).__name__ == "PyCapsule" and "dltensor" in repr(it) for it in workspace.variables().values())


def _has_a_task(workspace: Workspace) -> bool:
    with contextlib.suppress(RuntimeError):  # no loop is running
        frames = (frame for task in asyncio.all_tasks() - {asyncio.current_task()} for frame in task.get_stack())
        return any(frame.f_globals is workspace.globals for frame in frames)
    return False
