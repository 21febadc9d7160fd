"""Brings kept variables back. A stash goes only once every variable in it is in its own notebook's kernel."""

from __future__ import annotations

import contextlib
import time
from dataclasses import dataclass, field
from typing import Any, Callable, Iterable, Iterator, Sequence

from nbgpu.frameworks.keeping import homes
from nbgpu.journal import Unreadable
from nbgpu.kernel.keep import generators, moving, surroundings, variables, wording
from nbgpu.kernel.keep import stash as stashes
from nbgpu.kernel.keep.progress import Progress
from nbgpu.kernel.keep.shelf import KEPT_SECONDS, Place, Shelf
from nbgpu.kernel.keep.stash import KeptVariable, Loss, Stash
from nbgpu.kernel.keep.unpacking import Unpacker, with_needs
from nbgpu.report.escape import as_line
from nbgpu.runtime.own_run import OwnRun
from nbgpu.units import BadInput, format_bytes, format_duration, quote


@dataclass
class _Visit:
    """What this kernel has taken from a stash that is still on disk."""

    names: set[str] = field(default_factory=set)
    #: The parts that the remaining variables share with those, so that a later attempt ties them together again.
    loaded: dict[int, list[object]] = field(default_factory=dict)


_visits: dict[str, _Visit] = {}


@dataclass(frozen=True)
class Wishes:
    names: list[str]
    force: bool
    stash_id: str | None
    on_gpu: bool


def restore(shell: Any, run: OwnRun, wishes: Wishes) -> bool:
    """False if something that was kept, or should have been, is not back where it was."""
    shelf = Shelf(shell, run)
    places, own = _places(shelf, wishes.stash_id), shelf.own()
    has_moves = wishes.on_gpu and (homes.any_away() or generators.are_waiting())
    if not places and not has_moves:
        others = " %gpu_restore --list shows other notebooks' variables." if shelf.of_other_notebooks() else ""
        run.voice.say(f"Nothing is kept for this notebook.{others}")
        return True
    opened, refusals = _open(places)
    _check_names([name for name in wishes.names if not (has_moves and name in shell.user_ns)], opened, refusals)
    in_newer_stashes: set[str] = set()
    restorations = []
    try:
        for place, stash in opened:
            if not wishes.names or any(variable.name in wishes.names for variable in stash.variables):
                restoration = _Restoration(shell, run, place, stash, wishes)
                restoration.run(in_newer_stashes, is_newest=place is places[0], is_own=place in own)
                restorations.append(restoration)
            in_newer_stashes |= {variable.name for variable in stash.variables}
        lines: list[str] = []
        is_whole = not wishes.on_gpu or _carry_on(shell, wishes.names, lines.append)
    finally:  # last, so that it does not lie under what the frameworks log as they start
        for restoration in restorations:
            restoration.report()
    for line in lines:
        run.voice.say(line)
    if not (lines or restorations or refusals):
        run.voice.say("Nothing that was restored is waiting to go back to a GPU.")
    if refusals:
        raise BadInput(as_line(" ".join(refusals)))
    return is_whole and all(restoration.is_whole for restoration in restorations)


def _carry_on(shell: Any, names: list[str], say: Callable[[str], None]) -> bool:
    states = {} if names else generators.take_waiting(shell)
    is_whole = moving.move_home(shell, say, names)
    return generators.set_states(shell, states, say) and is_whole


def show(shell: Any, run: OwnRun) -> None:
    shelf = Shelf(shell, run)
    own, others = _places(shelf, None), shelf.of_other_notebooks()
    if not own and not others:
        run.voice.say("Nothing is kept.")
    for place in (*own, *others):
        try:
            stash = Stash(place.folder)
            notebook = "this notebook" if place in own else stash.manifest.notebook or "a kernel with no notebook"
            names = wording.summary(stash.variables)
            run.voice.say(f"{place.id}, kept {_age(place)} ago by {notebook} ({format_bytes(stash.nbytes)}): {names}.")
        except Unreadable as problem:
            run.voice.say(f"{place.id}, kept {_age(place)} ago, cannot be used: {problem}.")


def discard(shell: Any, run: OwnRun, words: Sequence[str], stash_id: str | None) -> None:
    places, names = _places(Shelf(shell, run), stash_id), wording.split_names(words)
    if names:
        opened, refusals = _open(places)
        _check_names(names, opened, refusals)
        try:
            for place, stash in opened:
                take_out(place, stash, names)
        except OSError as error:
            raise BadInput(f"{wording.some(names)} could not be discarded ({error.strerror}).") from None
        run.voice.say(f"Discarded {wording.some(names)}.")
        return
    for place in places:
        _remove(place)
        outcome = "could not be removed" if place.folder.exists() else "are discarded"
        run.voice.say(f"The variables kept {_age(place)} ago {outcome}.")
    if not places:
        run.voice.say("Nothing is kept for this notebook.")


def restored_from(place: Place) -> set[str]:
    return _visits.get(place.folder.name, _Visit()).names


def take_out(place: Place, stash: Stash, names: Iterable[str]) -> None:
    """Takes variables out of a stash, and removes it if none is left."""
    taken = {variable.name for variable in stash.variables}.intersection(names)
    if len(taken) == len(stash.variables):
        _remove(place)
    elif taken:
        stash.take_out(taken)


class _Restoration:
    def __init__(self, shell: Any, run: OwnRun, place: Place, stash: Stash, wishes: Wishes) -> None:
        self._shell, self._run, self._place, self._stash, self._wishes = shell, run, place, stash, wishes
        self._namespace = shell.user_ns
        self._is_first = place.folder.name not in _visits
        self._visit = _visits.setdefault(place.folder.name, _Visit())
        self._visit.names &= set(self._namespace)
        self._is_own = True
        self._restored: list[KeptVariable] = []
        self._replaced: list[str] = []
        self._newer: list[str] = []
        self._outdated: list[str] = []
        self._failed: list[Loss] = []

    @property
    def is_whole(self) -> bool:
        return not (self._failed or self._newer or (self._restored and self._stash.manifest.left_behind))

    def run(self, in_newer_stashes: set[str], is_newest: bool, is_own: bool) -> None:
        kept, names, self._is_own = self._stash.manifest.surroundings, self._wishes.names, is_own
        if self._is_first:
            surroundings.bring_back(self._shell, self._run, kept, is_newest)
        try:
            with contextlib.ExitStack() as opened:
                opened.enter_context(surroundings.finding_modules(kept))
                unpacker = self._unpacker(opened)
                for variable in self._wanted():
                    may_replace = self._wishes.force and (not names or variable.name in names)
                    self._take(variable, unpacker, may_replace, has_newer=variable.name in in_newer_stashes)
        finally:
            self._forget_finished_parts()
        if is_newest and self._restored and not names:
            generators.wait_for_gpu(self._shell, self._stash.manifest.random_states)
        if not self._pending() and is_own:
            _remove(self._place)

    def _wanted(self) -> Iterator[KeptVariable]:
        names = self._wishes.names
        for variable in self._pending():
            if variable.name in self._stash.outdated and variable.name not in names:
                self._outdated += [] if names else [variable.name]
            # Named variables come with the imports, definitions and constants, which their methods may use.
            elif not names or variable.name in names or variable.kind != stashes.DATA:
                yield variable

    def _unpacker(self, opened: contextlib.ExitStack) -> Unpacker:
        pickles, blocks = (opened.enter_context(self._stash.open(name)) for name in (stashes.PICKLES, stashes.BLOCKS))
        progress = opened.enter_context(Progress("Restoring", self._stash.nbytes))
        parts = self._stash.manifest.parts
        return Unpacker(self._shell, parts, (pickles, blocks), self._visit.loaded, progress.advance)

    def _pending(self) -> list[KeptVariable]:
        return [variable for variable in self._stash.variables if variable.name not in self._visit.names]

    def _take(self, variable: KeptVariable, unpacker: Unpacker, may_replace: bool, has_newer: bool) -> None:
        name = variable.name
        exists = name in self._namespace and not variables.is_supplied(self._shell, name)
        may_assign = not has_newer and (may_replace or not exists)
        # Running a notebook's first cell again defines imports and constants that are no different.
        may_be_same = exists and variable.kind in (stashes.IMPORT, stashes.CONSTANT)
        if not may_assign and not may_be_same:
            self._newer.append(name)
            return
        try:
            value = unpacker.value_of(variable.part)
        except (Exception, SystemExit) as error:
            self._failed.append(Loss(name, str(error) if isinstance(error, Unreadable) else variables.describe(error)))
            return
        if not (may_be_same and _is_same(value, self._namespace[name])):
            if not may_assign:
                self._newer.append(name)
                return
            self._replaced += [name] if exists else []
            self._namespace[name] = value
        self._visit.names.add(name)
        self._restored.append(variable)

    def _forget_finished_parts(self) -> None:
        needed = with_needs((variable.part for variable in self._pending()), self._stash.manifest.parts)
        for number in set(self._visit.loaded) - needed:
            del self._visit.loaded[number]

    def report(self) -> None:
        say, manifest = self._run.voice.say, self._stash.manifest
        listed = f": {wording.summary(self._restored)}" if self._restored else ""
        if self._restored or not self._outdated:
            say(f"Restored {wording.count(len(self._restored))} kept {_age(self._place)} ago{listed}.")
        if self._replaced:
            say(f"Replaced: {', '.join(self._replaced)}.")
        if self._is_first and self._restored and manifest.left_behind:
            say(f"Left behind when saving: {wording.losses(manifest.left_behind)}.")
        for remark in self._remarks() if self._restored else ():
            say(remark)
        if self._failed:
            say(f"Could not be loaded: {wording.losses(self._failed)}.")
        if self._newer:
            say(
                f"Not restored, because a newer variable has the name: {', '.join(self._newer)}. Restored objects "
                f"refer to the kept ones; %gpu_restore --force --from {self._place.id} replaces the newer ones."
            )
        self._say_what_stays()

    def _remarks(self) -> tuple[str, ...]:
        manifest = self._stash.manifest
        if self._wishes.on_gpu and manifest.version == 1 and manifest.remarks:
            return (*manifest.remarks, "An older nbgpu kept these, and did not note their devices for --gpu.")
        if self._wishes.on_gpu or not manifest.host_remarks:
            return manifest.remarks
        return (*manifest.remarks, *manifest.host_remarks, "%gpu_restore --gpu puts all of it back where it was.")

    def _say_what_stays(self) -> None:
        say, left = self._run.voice.say, format_duration(max(0, self._place.time + KEPT_SECONDS - time.time()))
        pending = [variable.name for variable in self._pending() if variable.name not in self._stash.outdated]
        if self._outdated:
            say(
                f"Not restored, because a later save found them deleted or left them behind: "
                f"{wording.some(self._outdated)}. For {left}, this brings the values kept {_age(self._place)} ago: "
                f"%gpu_restore {wording.as_arguments(self._outdated) or 'VAR'}"
            )
        if not self._is_own:
            say(f"The stash stays for its own notebook; %gpu_restore --discard --from {self._place.id} deletes it.")
        elif pending:
            say(
                f"Still on disk for {left}: {wording.some(pending)}. "
                "%gpu_restore tries again, and %gpu_restore --discard deletes them."
            )


def _is_same(kept: object, present: object) -> bool:
    return kept is present or variables.is_same_constant(present, kept)


def _places(shelf: Shelf, stash_id: str | None) -> list[Place]:
    shelf.prune()
    if stash_id is None:
        return shelf.own()
    matching = [place for place in (*shelf.own(), *shelf.of_other_notebooks()) if place.id == stash_id]
    if not matching:
        raise BadInput(f"Nothing is kept as {quote(stash_id)}; %gpu_restore --list shows what is.")
    return matching


def _open(places: list[Place]) -> tuple[list[tuple[Place, Stash]], list[str]]:
    opened, refusals = [], []
    for place in places:
        try:
            opened.append((place, Stash(place.folder)))
        except Unreadable as problem:
            refusals.append(f"The stash {place.folder} was not loaded, because {problem}.")
    return opened, refusals


def _check_names(names: list[str], opened: list[tuple[Place, Stash]], refusals: list[str]) -> None:
    kept = {variable.name for _, stash in opened for variable in stash.variables}
    for name in names:
        if name not in kept:
            raise BadInput(" ".join([f"{quote(name)} is not kept; %gpu_restore --list shows what is.", *refusals]))


def _remove(place: Place) -> None:
    place.remove()
    _visits.pop(place.folder.name, None)


def _age(place: Place) -> str:
    return format_duration(max(0, time.time() - place.time))
