"""Chooses each algorithm's setting, on validation data alone."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from plfed.study.analysis.intervals import Estimate
from plfed.study.analysis.records import FoldedRecord, Record, RunRecord
from plfed.study.folder import Trial, describe_setting, error_of, is_finished


@dataclass(eq=False)
class Entry:
    """An algorithm over its seeds: at one setting, or at the one that was chosen for each seed and fold.

    Attributes:
        place: The seed and the fold, for a setting that competes within these alone.
        space: The range or the choices of each option that was searched.
        chosen: The settings that it is made of, where each seed and fold chose its own.
    """

    name: str
    setting: dict[str, Any] = field(default_factory=dict)
    runs: list[Record] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)
    unfinished: int = 0
    place: tuple[int, int | None] | None = None
    space: dict[str, Any] = field(default_factory=dict)
    chosen: list["Entry"] = field(default_factory=list)

    @property
    def status(self) -> str:
        """How many seeds count, and what became of the others."""
        gaps = [f"{n} {word}" for n, word in ((len(self.failures), "failed"), (self.unfinished, "unfinished")) if n]
        return ", ".join([str(len(self.runs))] * bool(self.runs) + gaps)

    def estimate(self, name: str) -> Estimate | None:
        """A value of the summaries. It is absent unless every run has it, as a mean without the bad runs flatters."""
        values = [run.summary.get(name, math.nan) for run in self.runs]
        return Estimate.of(values) if values and all(map(math.isfinite, values)) else None

    def __str__(self) -> str:
        return f"{self.name} ({describe_setting(self.setting)})" if self.setting else self.name


def read_candidates(folder: Path, trials: Iterable[Trial]) -> list[Entry]:
    """Every setting of every algorithm.

    One fold's validation samples are another's test samples, so a setting competes within its fold alone. So do the
    trials of a search within their seed.
    """
    entries: dict[Any, Entry] = {}
    for trial in trials:
        place = (trial.seed, trial.fold) if trial.fold or trial.number else None
        key = trial.algorithm, repr(trial.setting), place, trial.number
        entry = entries.setdefault(key, Entry(trial.algorithm, trial.setting, place=place, space=trial.space))
        if is_finished(home := folder / trial.folder):
            entry.runs.append(RunRecord(home))
        elif (error := error_of(home)) is not None:
            entry.failures[trial.seed] = error
        else:
            entry.unfinished += 1
    return list(entries.values())


def choose(candidates: Sequence[Entry], criterion: str, sign: int) -> list[Entry]:
    """Each algorithm at the best of its settings that have the most finished seeds."""

    def merit(entry: Entry) -> tuple[int, float]:
        validation = entry.estimate(criterion)
        return len(entry.runs), -math.inf if validation is None else sign * validation.mean

    rivals: dict[str, dict[Any, list[Entry]]] = {}
    for entry in candidates:
        rivals.setdefault(entry.name, {}).setdefault(entry.place, []).append(entry)
    entries = []
    for name, places in rivals.items():
        if None in places:
            entries.append(max(places[None], key=merit))
        else:  # A search that has not used its whole budget has not chosen yet.
            best = {p: None if any(e.unfinished for e in own) else max(own, key=merit) for p, own in places.items()}
            entries.append(_over_places(name, best))
    return entries


def _over_places(name: str, best: Mapping[tuple[int, int | None], Entry | None]) -> Entry:
    """A seed counts only if all its folds do."""
    entry = Entry(name)
    for seed in dict.fromkeys(seed for seed, _ in best):
        folds = [own for place, own in best.items() if place[0] == seed]
        ended = [own for own in folds if own is not None]
        if errors := [own.failures[seed] for own in ended if own.failures]:
            entry.failures[seed] = errors[0]
        elif len(ended) < len(folds):
            entry.unfinished += 1
        else:
            runs = [own.runs[0] for own in ended]
            entry.runs.append(FoldedRecord(runs) if len(runs) > 1 else runs[0])
            entry.chosen += ended
    options = entry.chosen[0].setting if entry.chosen else ()
    entry.setting = {option: _in_short([own.setting[option] for own in entry.chosen]) for option in options}
    return entry


def _in_short(values: Sequence[Any]) -> Any:
    """The value that all have, or else their range."""
    if all(value == values[0] for value in values):
        return values[0]
    if all(isinstance(value, Real) and not isinstance(value, bool) for value in values):
        return f"{min(values)} to {max(values)}"
    return " or ".join(dict.fromkeys(map(str, values)))
