"""What to do when other processes are in the way."""

from __future__ import annotations

import os

from nbgpu.diagnosis.advice.actions import advice, code, in_kernel, look_at_cards, magic, round_size
from nbgpu.diagnosis.room.arithmetic import Room
from nbgpu.diagnosis.site import Clue
from nbgpu.diagnosis.situation import Situation
from nbgpu.model import Action, ActionType, Device, Kernel
from nbgpu.units import GIB, format_bytes

_WHO_HOLDS = "See who holds the card, and end what is yours and no longer needed"
#: nbgpu reads NVIDIA's cards only.
_OTHER_MAKERS = {
    "AMD": code(_WHO_HOLDS, "rocm-smi --showpids"),
    "Intel": code(_WHO_HOLDS, "xpu-smi ps"),
    "Apple": advice("Quit the programs that Activity Monitor shows to hold much memory: the GPU shares it with them."),
    "Google": advice("End any other program that uses the TPU."),
}
_RESTART_SESSION = advice("Restart the session, which has the card to itself, to free what earlier cells left there.")


def looking_for_others(room: Room) -> Action:
    label = "See whether another process, such as an idle notebook, holds the card"
    return _without_nbgpu(room) or look_at_cards(room.situation, label)


def naming_a_small_holder(room: Room) -> list[Action]:
    """Too small to be the cause, but the message shows it, and without it this allocation would have passed."""
    is_stated = room.device is None and room.failure.stated.process_bytes is not None and not room.shows(Clue.HOSTED)
    if not is_stated or room.request is None or (room.others or 0) < max(room.request, GIB):
        return []
    label = f"See who holds the card: other processes have {format_bytes(room.others)}, more than was asked for"
    return [_without_nbgpu(room) or look_at_cards(room.situation, label)]


def ways_past_others(room: Room, need: int | None) -> list[Action]:
    """See who it is, use another card, or wait."""
    situation = room.situation
    elsewhere = None if room.device else _without_nbgpu(room)
    if elsewhere is not None:
        return [elsewhere]
    is_capped = room.capacity is not None and room.wanted > room.capacity
    size = _size_to_wait_for(room, need, is_anew=is_capped or not in_kernel(situation)) if need else "50%"
    if situation is None or not situation.in_kernel:
        look = look_at_cards(situation, _WHO_HOLDS)
        wait = code("Take a free GPU, or wait for room", f"nbgpu run --device auto --need {size} --wait 1h -- COMMAND")
        return [look] if situation and situation.on_dask_worker else [look, wait]
    actions = [*_for_an_idle_notebook(room, situation), Action(ActionType.OPEN_PANEL, "Show who holds the GPU")]
    roomier = _roomier_card(room, situation, _for_a_new_process(room, need) if need else 0)
    if roomier is not None:
        label = f"Use {roomier.label}, which has {format_bytes(roomier.free_bytes)} free (this needs a restart)"
        actions.append(magic(situation, label, f"%gpu_config --device {roomier.index}"))
    if situation.kernel and situation.kernel.run_id:
        restart = f"restart, since {room.framework} takes no more than was free as it started, and " * is_capped
        cell = f"the cell that first uses {room.framework}" if is_capped else "the cell"
        label = f"Or {restart}begin {cell} with this, to wait for room"
        return [*actions, code(label, f"%%gpu_guard --need {size} --wait 30m")]
    return [*actions, advice("Or wait until the card is free, and run the cell again.")]


def _for_an_idle_notebook(room: Room, situation: Situation) -> list[Action]:
    """One of the user's own that runs nbgpu, where parking it alone would make room."""

    def parkable_bytes(kernel: Kernel) -> int:
        pools = [pool for pool in kernel.pools if room.device and pool.device_uuid == room.device.uuid]
        is_idle = kernel.state == "idle" and kernel.id != situation.kernel_id
        return sum(pool.held_bytes or 0 for pool in pools) * (is_idle and {it.framework for it in pools} == {"PyTorch"})

    kernel = max(situation.snapshot.kernels, key=parkable_bytes, default=None)
    is_capped = room.capacity is not None and room.wanted > room.capacity
    if kernel is None or is_capped or not parkable_bytes(kernel) or not room.would_cure(parkable_bytes(kernel)):
        return []
    name = os.path.basename(kernel.notebook or "") or "Another notebook of yours"
    return [
        advice(
            f"{name} is idle and holds {format_bytes(parkable_bytes(kernel))}. Park it, which loses nothing "
            "(%gpu_park in that notebook), and run this cell again."
        ),
        Action(ActionType.PARK, "Park it", kernel_id=kernel.id),
        Action(ActionType.SHUT_DOWN, "Shut it down", kernel_id=kernel.id),
    ]


def _without_nbgpu(room: Room) -> Action | None:
    """Where `nbgpu status` would show nothing, or nobody else."""
    is_alone = room.situation.is_hosted if room.situation else room.shows(Clue.HOSTED)
    return _RESTART_SESSION if is_alone else _OTHER_MAKERS.get(room.failure.maker or "")


def _for_a_new_process(room: Room, pool: int) -> int:
    """It needs its context, its other pools and the framework's reserve as well."""
    return room.outside + room.in_rivals + room.reserve.enough_for(pool)


def _size_to_wait_for(room: Room, need: int, is_anew: bool) -> str:
    most = (room.free or 0) + (room.others or 0) + room.split.unattributed
    if is_anew and room.request is not None:
        need = _for_a_new_process(room, room.pool + room.request)
    most += (room.own or 0) if is_anew else room.spare
    return round_size(need, None if room.free is None else most)


def _roomier_card(room: Room, situation: Situation, need: int) -> Device | None:
    def is_open(device: Device) -> bool:
        is_taken = device.compute_mode == "prohibited" or (device.compute_mode == "exclusive" and device.processes)
        return not is_taken and (device.free_bytes or 0) > max(need, (device.total_bytes or 0) // 2)

    # A card that is hidden from the kernel may not be this user's to take.
    others = [device for device in situation.visible_devices if room.device is None or device.uuid != room.device.uuid]
    return max(filter(is_open, others), key=lambda device: device.free_bytes or 0, default=None)
