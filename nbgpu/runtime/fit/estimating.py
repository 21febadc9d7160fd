"""Makes an Estimate out of as many dry runs as it takes."""

from __future__ import annotations

import dataclasses
import importlib
import re
import sys
from typing import Iterator, NamedTuple

from nbgpu.diagnosis.room.held import tidied
from nbgpu.frameworks.dry.engine import ACCUMULATION, Engine
from nbgpu.frameworks.dry.run import Rehearsal, Variation
from nbgpu.frameworks.dry.trace import HighWater
from nbgpu.frameworks.registry import DRY_RUNS, DryRun
from nbgpu.model.estimate import Estimate, Option
from nbgpu.runtime.fit import search
from nbgpu.runtime.fit.runner import Runner
from nbgpu.runtime.fit.stand import Premises, Space, Spaces
from nbgpu.runtime.fit.work import Work
from nbgpu.units import BadInput, format_bytes, quote

_SECONDS_FOR_A_RUN = 120
#: `--vary` leaves this much of the room unused, for what a dry run does not see.
SPARE_SHARE = 0.02
#: Peaks that differ by less count as the same, and a loop that could go on for more turns as one that fits.
_SAME_SHARE, _ENDLESS_TURNS = 0.01, 100_000
_MOST_BRANCHES = 4


class NoDryRun(Exception):
    """The message is one sentence, for the user."""


class Priced(NamedTuple):
    run: Rehearsal
    peak: HighWater
    fits: bool | None


class Estimator:
    def __init__(self, here: Premises, work: Work, card_bytes: int | None, seconds: float) -> None:
        kind = _kind_for(work)
        self.framework, self._work = kind.framework, work
        self.cards = Spaces(here, kind.framework, card_bytes)
        self.engine: Engine = getattr(importlib.import_module(kind.module), kind.engine)(self.cards.stand)
        self.runner = Runner(self.engine, work, seconds)
        self.has_resized_a_loader = False

    def as_written(self) -> Rehearsal:
        run = self.runner.run(Variation())
        if run.trace.card is None and run.problem is None and self.framework == "PyTorch":
            run = self.runner.run(run.variation._replace(all_on_card=True))
            if run.trace.card is not None:
                run.note("The work asks for no card, so this is for its models and their inputs moved to one.")
        return run

    def space_of(self, run: Rehearsal) -> Space:
        return self.cards.space_on(run.trace.card or 0)

    def outcome(self, run: Rehearsal, spare_share: float = 0) -> Priced:
        room = self.space_of(run).nbytes
        room = room and int(room * (1 - spare_share))
        peak = self.engine.peak(run, room)
        return Priced(run, peak, None if room is None else peak.nbytes <= room)

    def with_value(self, base: Rehearsal, value: int, option: str | None = None) -> Rehearsal:
        is_batch = self._work.knob_is_a_batch or base.written_value is None
        batches = (_value_in(base) or 0, value) if is_batch else None
        run = self.runner.run(base.variation._replace(value=value, batches=batches, option=option))
        self.has_resized_a_loader = self.has_resized_a_loader or "resized loader" in run.traits
        return run

    def depends_on_data(self, base: Priced) -> str | None:
        """Runs it again with other answers for the values that it read, to see whether they matter."""
        run, variation = base.run, base.run.variation
        if run.whole_numbers:
            other = self.runner.run_once(variation._replace(whole_number=2))
            pairs = zip(run.trace.taken, other.trace.taken)
            differs = next((count for count, (a, b) in enumerate(pairs) if a.nbytes != b.nbytes), None)
            if differs is None and other.problem is None and other.trace.peak_bytes != run.trace.peak_bytes:
                differs = min(len(run.trace.taken), len(other.trace.taken))
            if differs is not None:
                return [it for it in run.whole_numbers if it.blocks_taken <= differs or it is run.whole_numbers[0]][
                    -1
                ].where
        doubts = {it.site: it for it in run.branches if it.is_users and it.site not in variation.flipped}
        sites = list(doubts)
        for some in filter(None, [*([it] for it in sites[:_MOST_BRANCHES]), sites[_MOST_BRANCHES:]]):
            other = self.runner.run_once(variation._replace(flipped=variation.flipped.union(some)))
            contrary = self.outcome(other)
            is_heavier = contrary.peak.in_use_bytes > (1 + _SAME_SHARE) * base.peak.in_use_bytes
            is_whole = other.problem is None and other.trace.steps >= min(2, run.trace.steps)
            if is_heavier or (is_whole and contrary.fits != base.fits) or (other.problem and not other.is_error):
                return doubts[some[0]].where
        return None

    def options(self, base: Priced) -> Iterator[Option]:
        for key, (label, changes_results) in self.engine.options(base.run).items():
            if key == ACCUMULATION:
                batch = _value_in(base.run) or 1
                parts = next((count for count in (4, *range(2, batch + 1)) if batch % count == 0), None)
                if parts is None:
                    continue
                label += f": a batch of {batch // parts}, and a step after every {parts}"
                run = self.with_value(base.run, batch // parts, key)
            else:
                run = self.runner.run(base.run.variation._replace(option=key))
            found = self.outcome(run)
            if run.problem is None and found.peak.in_use_bytes < (1 - _SAME_SHARE) * base.peak.in_use_bytes:
                yield Option(label, found.peak.nbytes, changes_results, found.fits)

    def largest(self, base: Rehearsal, start: int, room_bytes: int, spare_share: float) -> search.Largest:
        def attempt(value: int) -> search.Tried:
            run = base if value == start else self.with_value(base, value)
            if run.problem is not None:
                return search.Tried(False, None)
            found = self.outcome(run, spare_share)
            return search.Tried(bool(found.fits), found.peak.in_use_bytes)

        return search.largest(attempt, start, int(room_bytes * (1 - 3 * spare_share)))


def estimate(here: Premises, work: Work, card_bytes: int | None = None, varies: bool = False) -> Estimate:
    try:
        estimator = Estimator(here, work, card_bytes, _SECONDS_FOR_A_RUN)
    except NoDryRun as refusal:
        return Estimate(problem=str(refusal))
    run = estimator.as_written()
    space, base = estimator.space_of(run), estimator.outcome(run)
    unanswered = Estimate(room_bytes=space.nbytes, framework=estimator.framework, card=space.label)
    if run.problem is not None:
        return dataclasses.replace(unanswered, problem=run.problem)
    where = estimator.depends_on_data(base)
    if where is not None:
        problem = f"The memory depends on a value that is read at {where}, and a dry run has no values."
        return dataclasses.replace(unanswered, problem=problem)
    found = _with_verdict(unanswered, base)
    if varies:
        return _with_largest(found, estimator, run, work.knob or "")
    return dataclasses.replace(found, options=tuple(estimator.options(base)))


def _with_verdict(found: Estimate, base: Priced) -> Estimate:
    run, peak, fits = base
    notes, problem, room = list(run.notes), None, found.room_bytes
    if room is None:
        problem = "There is no card here to compare it with; %%gpu_fit --on 24GB answers for one of that size."
    elif not fits:
        problem = f"That is {format_bytes(peak.nbytes - room)} too much."
    elif run.lost_from is not None:
        fits, problem = (
            None,
            f"It fits as far as it was counted. With its loops cut short, it stopped at {run.lost_from}.",
        )
    if run.growth is not None:
        where, each, turns = run.growth
        growing = f"Memory is growing by {format_bytes(each)} with each turn of {where}"
        if turns is not None:
            growing += f", and the peak is that of all {turns}."
        elif fits and room is not None and room - peak.in_use_bytes < _ENDLESS_TURNS * each:
            growing += f", which fills the card in about {(room - peak.in_use_bytes) // each} more."
            fits = None
        else:
            growing += ", which does not say how many it will take."
        if fits is True or room is None:
            notes.insert(0, growing)
        else:
            problem = " ".join(filter(None, [problem, growing]))
    return dataclasses.replace(
        found,
        fits=fits,
        peak_bytes=peak.nbytes,
        held=tidied(peak.held),
        problem=problem,
        is_rough=run.is_rough,
        growth_bytes=run.growth.bytes_a_turn if run.growth else 0,
        notes=tuple(notes),
    )


def _with_largest(found: Estimate, estimator: Estimator, run: Rehearsal, name: str) -> Estimate:
    start = run.written_value or (run.loader_batch if name == "batch_size" else None)
    if start is None or start < 1:
        raise BadInput(f"{quote(name)} is not a whole number above 0, in this cell or before it.")
    if found.room_bytes is None or run.lost_from is not None:
        return found
    value, is_level = estimator.largest(run, start, found.room_bytes, SPARE_SHARE * (5 if run.is_rough else 1))
    if is_level and value == start:
        note = f"A larger `{name}` takes no more memory. Does the cell use something that was made with it before?"
    elif is_level:
        note = f"Beyond that, a larger `{name}` takes no more memory."
    else:
        note = "" if value else f"It does not fit even with `{name} = 1`."
    largest = {name: value} if value and not (is_level and value == start) else None
    if largest and estimator.has_resized_a_loader:
        note = f"{note} A loader keeps the size that it was made with, so make it anew.".strip()
    return dataclasses.replace(found, largest=largest, notes=(*filter(None, [note]), *found.notes))


def _value_in(run: Rehearsal) -> int | None:
    return run.written_value or run.loader_batch


def _kind_for(work: Work) -> DryRun:
    named = work.libraries()
    if "cupy" in named:
        raise NoDryRun("CuPy cannot be dry-run.")
    loaded = [kind for kind in DRY_RUNS if kind.libraries[0] in sys.modules]
    kinds = [kind for kind in loaded if named.intersection(kind.libraries)]
    if "tensorflow" in named and not kinds:
        kinds = [kind for kind in DRY_RUNS if kind.framework == "TensorFlow"]
    if not kinds and len(loaded) != 1:
        raise NoDryRun("The work uses none of PyTorch, Keras and JAX, which are what can be dry-run.")
    kind = (kinds or loaded)[0]
    library, version = kind.libraries[0], getattr(sys.modules.get(kind.libraries[0]), "__version__", "0")
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < kind.oldest:
        raise NoDryRun(f"A dry run needs {library} {'.'.join(map(str, kind.oldest))} or later.")
    return kind
