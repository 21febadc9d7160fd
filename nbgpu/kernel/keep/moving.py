"""Puts restored data back on its devices. What belongs together, like a model and its optimiser, moves together."""

from __future__ import annotations

import importlib
import sys
from dataclasses import dataclass, field
from typing import Any, Callable, Hashable, Iterable, Sequence

from nbgpu.frameworks.keeping import homes
from nbgpu.frameworks.keeping.homes import Home, Mover
from nbgpu.frameworks.keeping.references import ReferenceMap
from nbgpu.kernel.keep import variables, wording
from nbgpu.kernel.keep.substitution import MOVERS


@dataclass
class _Party:
    """Variables that share device data, directly or through each other."""

    names: list[str] = field(default_factory=list)
    items: list[tuple[object, Home]] = field(default_factory=list)


class _Clusters:
    """Sorts things into sets, given pairs that belong to the same one."""

    def __init__(self, pairs: Iterable[tuple[Hashable, Hashable]]) -> None:
        self._next: dict[Hashable, Hashable] = {}
        for one, other in pairs:
            self._next[self.set_of(one)] = self.set_of(other)

    def set_of(self, key: Hashable) -> Hashable:
        while self._next.get(key, key) != key:
            self._next[key] = self._next.get(self._next[key], self._next[key])
            key = self._next[key]
        return key


def move_home(shell: Any, say: Callable[[str], None], names: Sequence[str]) -> bool:
    """Moves these variables, or all, and says what happened. False if some stay in RAM."""
    if not homes.any_away():
        return True
    own = variables.of_user(shell)
    references = ReferenceMap(own.values(), closed=(shell, shell.user_ns, sys.stdout, sys.stderr))
    parties = [party for party in _parties(own, references) if not names or set(names).intersection(party.names)]
    moved: list[str] = []
    stayed: list[str] = []
    libraries: set[str] = set()
    problem = None
    # A model has many tensors, and is worth more on the card than one large array is.
    for party in sorted(parties, key=lambda party: -len(party.items)):
        failure = _move(party, references, shell.user_ns)
        (stayed if failure else moved).extend(party.names)
        problem = problem or failure
        for library in {home.library for _, home in party.items}:
            if failure:
                _release(library)
            else:
                libraries.add(library)
    for library in libraries:
        _mover(library).retrace(references.objects.values())
    if moved:
        say(f"Back on the GPU: {wording.some(moved)}.")
    if stayed:
        say(
            f"Still in RAM, because the GPU did not take them ({problem}): {wording.some(stayed)}; "
            f"once it can, run: %gpu_restore --gpu {wording.as_arguments(stayed)}".rstrip()
        )
    return not stayed


def _parties(own: dict[str, object], references: ReferenceMap) -> list[_Party]:
    away, views = [], []
    for item in references.objects.values():
        home = homes.of(item)
        if home is not None:
            mover = MOVERS[home.library](sys.modules.get(home.library))
            if mover.is_on_host(item):
                away.append((item, home))
                views.append((id(item), (home.library, mover.memory_of(item))))
    links = _Clusters([*views, *references.links_above(item for item, _ in away)])
    parties: dict[Hashable, _Party] = {}
    for item, home in away:
        parties.setdefault(links.set_of(id(item)), _Party()).items.append((item, home))
    for name, value in own.items():
        parties.get(links.set_of(id(value)), _Party()).names.append(name)
    return list(parties.values())


def _move(party: _Party, references: ReferenceMap, namespace: dict[str, Any]) -> str | None:
    """Gives the reason if it cannot, and has then changed nothing."""
    try:
        movers = {library: _mover(library) for library in {home.library for _, home in party.items}}
        copies = [movers[home.library].copy(item, home.device) for item, home in party.items]
    except Exception as error:
        return _first_sentence(variables.describe(error))
    replacements: dict[int, object] = {}
    for (item, home), copy in zip(party.items, copies):
        settled = movers[home.library].settle(item, copy)
        if settled is item:
            homes.forget(item)
        else:
            replacements[id(item)] = settled
    references.replace(replacements, namespace)
    return None


def _mover(library: str) -> Mover:
    return MOVERS[library](importlib.import_module(library))


def _release(library: str) -> None:
    if library in sys.modules:
        _mover(library).release()


def _first_sentence(text: str) -> str:
    return text.partition(". ")[0]
