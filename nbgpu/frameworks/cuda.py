"""Which cards this process sees, and whether it has begun to use them, found out without starting CUDA."""

from __future__ import annotations

import contextlib
import ctypes
import os
from typing import Any, NamedTuple

from nbgpu.model import Device
from nbgpu.probes import system
from nbgpu.probes.nvml import BRIEF_SECONDS, read_gpus
from nbgpu.probes.visibility import visible_devices

_LIBRARY = "nvcuda.dll" if os.name == "nt" else "libcuda.so.1"

_initialised: list[ctypes.CDLL] = []
_known_cards: list[tuple[Card, ...]] = []


class Card(NamedTuple):
    uuid: str | None
    total_bytes: int | None


def is_initialised() -> bool:
    """True from the first CUDA call on, after which CUDA_VISIBLE_DEVICES is no longer read."""
    return _driver() is not None


def cards() -> tuple[Card, ...]:
    """In CUDA's order, so that `[n]` is a framework's device n."""
    return _cuda_cards() if is_initialised() else _expected_cards()


def card(ordinal: int) -> Card:
    known = cards()
    return known[ordinal] if ordinal < len(known) else Card(None, None)


def largest_card_bytes() -> int | None:
    return max((card.total_bytes or 0 for card in cards()), default=0) or None


def ordinals_in_use() -> list[int]:
    """The cards on which this process has a context."""
    driver = _driver()
    flags, active = ctypes.c_uint(), ctypes.c_int()
    return [
        ordinal
        for ordinal in range(len(_cuda_cards()) if driver else 0)
        if driver.cuDevicePrimaryCtxGetState(ordinal, ctypes.byref(flags), ctypes.byref(active)) == 0 and active.value
    ]


def resident_threads(ordinal: int) -> int | None:
    """How many threads the card runs at once. None until CUDA has been initialised."""
    driver, multiprocessors, each = _driver(), ctypes.c_int(), ctypes.c_int()
    for figure, attribute in ((multiprocessors, 16), (each, 39)) if driver else ():
        driver.cuDeviceGetAttribute(ctypes.byref(figure), attribute, ordinal)
    return multiprocessors.value * each.value or None


def devices() -> tuple[Device, ...]:
    """As the driver has them now, or none if it is slow to answer."""
    return read_gpus(timeout=BRIEF_SECONDS).devices


def order() -> tuple[str, ...]:
    """The UUIDs of this process's cards, once CUDA has numbered them."""
    return tuple(card.uuid or "" for card in _cuda_cards()) if is_initialised() else ()


def _driver() -> Any:
    """The CUDA driver, if someone else has initialised it. Until then it refuses every call."""
    # Windows cannot say whether it is loaded; loading it initialises nothing.
    if not _initialised and system.is_library_loaded(_LIBRARY) is not False:
        with contextlib.suppress(OSError):
            driver = ctypes.CDLL(_LIBRARY)
            if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0:
                _initialised.append(driver)
    return _initialised[0] if _initialised else None


def _expected_cards() -> tuple[Card, ...]:
    visible = visible_devices(read_gpus().devices, os.environ)
    return tuple(Card(device.uuid, device.usable_bytes) for device in visible)


def _cuda_cards() -> tuple[Card, ...]:
    """CUDA's own list, which holds whatever its order is and whatever has happened to the variable since."""
    if _known_cards:
        return _known_cards[0]
    gpus = read_gpus()
    driver, count = _driver(), ctypes.c_int()
    driver.cuDeviceGetCount(ctypes.byref(count))
    # Only the newer call tells MIG instances apart, and drivers before CUDA 9.2 have neither.
    get_uuid = getattr(driver, "cuDeviceGetUuid_v2", None) or getattr(driver, "cuDeviceGetUuid", None)
    uuids = {device.uuid[4:].replace("-", ""): device.uuid for device in gpus.devices if device.uuid}
    found = []
    for ordinal in range(count.value):
        raw, total = ctypes.create_string_buffer(16), ctypes.c_size_t()
        driver.cuDeviceTotalMem_v2(ctypes.byref(total), ordinal)
        uuid = uuids.get(raw.raw.hex()) if get_uuid and get_uuid(raw, ordinal) == 0 else None
        expected = () if uuid else _expected_cards()
        if len(expected) == count.value:
            uuid = expected[ordinal].uuid
        found.append(Card(uuid, total.value or None))
    if not gpus.is_unanswered:
        _known_cards.append(tuple(found))
    return tuple(found)
