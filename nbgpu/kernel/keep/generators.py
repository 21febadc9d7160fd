"""The libraries' global random generators, which are no variables, and which only `--gpu` sets."""

from __future__ import annotations

from typing import Any, Callable

from nbgpu.kernel.keep import variables, wording
from nbgpu.kernel.keep.stash import Loss
from nbgpu.kernel.keep.substitution import Substitution

#: By library: the state that was kept, and the one that this kernel had when the variables came back.
_waiting: dict[str, tuple[str, str | None]] = {}


def wait_for_gpu(shell: Any, kept: dict[str, str]) -> None:
    present = Substitution(shell.user_ns, ()).random_states()
    _waiting.clear()
    _waiting.update({library: (state, present.get(library)) for library, state in kept.items()})


def are_waiting() -> bool:
    return bool(_waiting)


def take_waiting(shell: Any) -> dict[str, str]:
    """Leaves out a generator that has been used or seeded since, which must not be wound back."""
    present = Substitution(shell.user_ns, ()).random_states()
    states = {library: state for library, (state, then) in _waiting.items() if present.get(library) == then}
    _waiting.clear()
    return states


def set_states(shell: Any, states: dict[str, str], say: Callable[[str], None]) -> bool:
    substitution, failed = Substitution(shell.user_ns, ()), []
    for library, state in states.items():
        try:
            substitution.set_random_state(library, state)
        except Exception as error:
            failed.append(Loss(library, variables.describe(error)))
    if failed:
        say(f"These libraries' random generators start afresh: {wording.losses(failed)}.")
    return not failed
