"""Saves variables: tries each, checks the disk, writes, and only then makes the stash visible."""

from __future__ import annotations

import contextlib
import gc
import shutil
import time
from pathlib import Path
from typing import Any, Sequence

from nbgpu.journal import Unreadable
from nbgpu.kernel.keep import restoring, stash, surroundings, variables, wording
from nbgpu.kernel.keep.packing import Packer
from nbgpu.kernel.keep.progress import Progress
from nbgpu.kernel.keep.python_objects import globals_read_by
from nbgpu.kernel.keep.shelf import FOLDER_VARIABLE, Place, Shelf
from nbgpu.kernel.keep.stash import Appender, DiskFault, KeptVariable, Loss, Manifest, Stash
from nbgpu.report.escape import as_line
from nbgpu.runtime.own_run import OwnRun
from nbgpu.units import MIB, BadInput, format_bytes, format_duration, quote

_SPARE_DISK_BYTES = 4 * MIB
_ELSEWHERE = f"keep fewer variables, or name another folder first, like %env {FOLDER_VARIABLE}=/scratch/me"


class NeedsForce(BadInput):
    """Work would be lost."""

    def __init__(self, losses: str) -> None:
        super().__init__(
            f"Nothing was kept, because this would be lost: {losses}. "
            "Save it yourself, or add --force to go on without it."
        )
        self.losses = losses


def save(shell: Any, run: OwnRun, names: Sequence[str], force: bool) -> None:
    """Keeps `names`, or every variable. If it returns, a restart loses only what it has listed."""
    try:
        _save(shell, run, names, force)
    except (BadInput, KeyboardInterrupt) as error:
        # IPython holds on to an error, and its frames would hold every tensor that they were looking at.
        error.__context__ = None
        stop = error.with_traceback(None)
    else:
        return
    gc.collect()
    raise stop


def _save(shell: Any, run: OwnRun, names: Sequence[str], force: bool) -> None:
    began, shelf = time.monotonic(), Shelf(shell, run)
    selection = _Selection(shell, wording.split_names(names), force)
    if selection.kept:
        shelf.prune()
        manifest, nbytes = _write(shell, run, shelf, selection)
        kept = manifest.variables
        _supersede(run, shelf.own()[1:], {variable.name for variable in kept}, selection)
        took = format_duration(time.monotonic() - began)
        run.voice.say(f"Kept {wording.count(len(kept))} ({format_bytes(nbytes)}, {took}): {wording.summary(kept)}.")
    else:
        _supersede(run, shelf.own(), set(), selection)
        run.voice.say("There are no variables to keep.")
    if selection.unasked:
        run.voice.say(f"Not asked for, so not kept: {wording.some(selection.unasked)}.")
    if selection.lost:
        run.voice.say(f"Left behind: {wording.losses(selection.lost)}.")


class _Selection:
    """The variables that can be kept, and those that cannot. Raises `NeedsForce` if they are work."""

    def __init__(self, shell: Any, names: list[str], force: bool) -> None:
        self._force, self._is_whole = force, not names
        self._everything = variables.of_user(shell)
        for name in names:
            if name not in shell.user_ns:
                raise BadInput(f"There is no variable {quote(name)}, so nothing was kept; %who lists them.")
            self._everything[name] = shell.user_ns[name]
        self.kept: dict[str, str] = {}
        self.lost: list[Loss] = []
        self._queue = list(names or self._everything)
        self._queued = set(self._queue)
        self._members = surroundings.library_members(shell)
        self.packer = Packer(shell, [self._everything[name] for name in self._queue], self._members)
        for name in self._queue:
            self._try(name, with_its_globals=bool(names))
        self.unasked = [
            name for name in self._everything if name not in self._queued and self._kind(name) != stash.IMPORT
        ]
        self._stop_for([loss for loss in self.lost if loss.name in names or self._is_work(loss)])

    def outdates(self, names: set[str]) -> set[str]:
        """Those of an earlier stash's names that now mean something that cannot be kept, or nothing."""
        deleted = names.difference(self._everything) if self._is_whole else set()
        return deleted | names.intersection(loss.name for loss in self.lost)

    def failed_late(self, name: str, error: Exception) -> None:
        """It passed its trial, so it is its data that cannot be read, as from a GPU whose context is lost."""
        self.lost.append(Loss(name, variables.describe(error)))
        self._stop_for(self.lost[-1:])

    def _try(self, name: str, with_its_globals: bool) -> None:
        value = self._everything[name]
        try:
            kind = self._kind(name)
            codes = self.packer.add(name, value)
        except Exception as error:
            self.lost.append(Loss(name, variables.why_not_kept(value, error, self.packer)))
            return
        self.kept[name] = kind
        used = {used for code in codes for used in globals_read_by(code)} if with_its_globals else set()
        for other in sorted((self._everything.keys() & used) - self._queued):
            if self._kind(other) != stash.DATA:
                self._queue.append(other)
                self._queued.add(other)

    def _kind(self, name: str) -> str:
        value = self._everything[name]
        kind = variables.kind_of(value)
        return stash.IMPORT if kind == stash.DATA and id(value) in self._members else kind

    def _is_work(self, loss: Loss) -> bool:
        return loss.reason == variables.TOO_DEEP or variables.holds_work(self._everything[loss.name], self.packer)

    def _stop_for(self, lost: list[Loss]) -> None:
        if lost and not self._force:
            raise NeedsForce(as_line(wording.losses(lost)))


def _write(shell: Any, run: OwnRun, shelf: Shelf, selection: _Selection) -> tuple[Manifest, int]:
    try:
        with shelf.new_stash() as folder:
            _check_space(folder, selection.packer.nbytes)
            with contextlib.ExitStack() as opened:
                progress = opened.enter_context(Progress("Saving", selection.packer.nbytes))
                pickles = opened.enter_context(contextlib.closing(Appender(folder / stash.PICKLES, progress.advance)))
                blocks = opened.enter_context(contextlib.closing(Appender(folder / stash.BLOCKS, progress.advance)))
                written = selection.packer.write(pickles, blocks, selection.failed_late)
            kept = [KeptVariable(name, selection.kept[name], part) for name, part in written.part_of.items()]
            manifest = Manifest(
                run.journal.run_id,
                shelf.notebook,
                surroundings.capture(shell),
                tuple(written.parts),
                # An object's __setstate__ or __hash__ may use the notebook's imports and functions.
                tuple(sorted(kept, key=lambda variable: stash.KINDS.index(variable.kind))),
                tuple(selection.lost),
                selection.packer.substitution.remarks(),
                selection.packer.substitution.host_remarks(),
                selection.packer.substitution.random_states(),
            )
            stash.write_manifest(folder, manifest)
            Stash(folder)  # some network and Windows drives give files away, and it would be refused after the restart
    except (OSError, DiskFault, Unreadable) as error:
        reason = as_line(str(getattr(error, "strerror", None) or error))
        raise BadInput(f"Nothing was kept, because {shelf.writable_root()} failed ({reason}); {_ELSEWHERE}.") from None
    return manifest, progress.done


def _check_space(folder: Path, needed: int) -> None:
    free = shutil.disk_usage(folder).free
    if needed + _SPARE_DISK_BYTES > free:
        raise BadInput(
            f"Nothing was kept, because it takes {format_bytes(needed)} and {folder.parent} has "
            f"{format_bytes(free)} free; {_ELSEWHERE}."
        )


def _supersede(run: OwnRun, places: list[Place], kept: set[str], selection: _Selection) -> None:
    """A new save counts against an earlier stash's value only if this kernel had it: it saved it, or it restored it."""
    for place in places:
        with contextlib.suppress(Unreadable, OSError):
            earlier = Stash(place.folder)
            had = {variable.name for variable in earlier.variables}
            if earlier.manifest.run_id != run.journal.run_id:
                had &= restoring.restored_from(place)
            outdated = selection.outdates(had - kept)
            if outdated:
                earlier.mark_outdated(outdated)
            restoring.take_out(place, earlier, had & kept)
