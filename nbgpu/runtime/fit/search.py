"""Finds the largest whole value that fits, in few tries, since memory is nearly a straight line in it."""

from __future__ import annotations

from typing import Callable, NamedTuple

#: The search ends once the largest value known to fit is this close to the smallest known not to.
_CLOSE_ENOUGH = 0.03
_MOST_TRIES, _LARGEST_LEAP = 24, 64


class Tried(NamedTuple):
    fits: bool
    #: In use at the peak. None where the work cannot run with that value at all.
    nbytes: int | None


class Largest(NamedTuple):
    #: 0 if nothing fits.
    value: int
    #: Memory stopped growing at this value, so it is not the card that sets it.
    is_level: bool = False


def largest(attempt: Callable[[int], Tried], start: int, room_bytes: int) -> Largest:
    tried = {start: attempt(start)}
    for count in range(_MOST_TRIES):
        low = max((value for value, it in tried.items() if it.fits), default=0)
        high = min((value for value, it in tried.items() if not it.fits and value > low), default=None)
        if high is not None and high - low <= max(1, _CLOSE_ENOUGH * low):
            break
        level = [value for value, it in tried.items() if it.nbytes == tried[max(tried)].nbytes]
        if high is None and len(level) > 1 and max(level) >= 4 * min(level):
            return Largest(min(level), is_level=True)
        value = _next(tried, low, high, room_bytes, may_guess=count % 4 != 3)
        tried[value] = attempt(value)
    return Largest(max((value for value, it in tried.items() if it.fits), default=0))


def _next(tried: dict[int, Tried], low: int, high: int | None, room_bytes: int, may_guess: bool) -> int:
    points = [(value, it.nbytes) for value, it in tried.items() if it.nbytes]
    guess = None
    # The allocator's gaps put the true limit a little to either side of the room.
    if low and (tried[low].nbytes or 0) >= room_bytes:
        room_bytes = int((tried[low].nbytes or 0) * (1 + _CLOSE_ENOUGH))
    elif high and (tried[high].nbytes or room_bytes + 1) <= room_bytes:
        room_bytes = int((tried[high].nbytes or 0) * (1 - _CLOSE_ENOUGH))
    if points:
        (near, at_near), *others = sorted(points, key=lambda point: abs(point[1] - room_bytes))
        far, at_far = others[0] if others else (0, 0)
        slope = (at_near - at_far) / (near - far)
        guess = near + (room_bytes - at_near) / slope if slope > 0 else None
    least_step = max(1, int(_CLOSE_ENOUGH * (low or high or 1)))
    if high is None:
        return max(low + least_step, int(min(guess or 4 * low, _LARGEST_LEAP * low)))
    if guess is None or not may_guess or not low - least_step <= guess <= high + least_step:
        return (low + high) // 2
    return max(low + least_step, min(high - least_step, int(guess))) if high - low > least_step + 1 else low + 1
