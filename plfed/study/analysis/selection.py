"""Chooses each algorithm's setting, on validation data alone."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Real
from pathlib import Path
from typing import Any

from plfed.study.analysis.intervals import Estimate
from plfed.study.analysis.records import FoldedRecord, Record, RunRecord
from plfed.study.folder import DIVERGED, Trial, describe_setting, error_of, is_finished


@dataclass(eq=False)
class Entry:
    """An algorithm over its seeds: at one setting, or at the one that was chosen for each seed and fold.

    Attributes:
        place: The seed and the fold, for a setting that competes within these alone.
        space: The range or the choices of each option that was searched.
        cell: The varied keys that apply to it, with their values.
        chosen: The settings that it is made of, where each seed and fold chose its own.
    """

    name: str
    setting: dict[str, Any] = field(default_factory=dict)
    runs: list[Record] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)
    unfinished: int = 0
    place: tuple[int, int | None] | None = None
    space: dict[str, Any] = field(default_factory=dict)
    cell: dict[str, Any] = field(default_factory=dict)
    chosen: list["Entry"] = field(default_factory=list)

    @property
    def parts(self) -> list[RunRecord]:
        """Its runs fold by fold."""
        return [part for run in self.runs for part in run.parts]

    @property
    def gaps(self) -> list[str]:
        """What became of the seeds that do not count, such as ``1 diverged``."""
        words = ["diverged" if error.startswith(DIVERGED) else "failed" for error in self.failures.values()]
        return [f"{count} {word}" for word, count in Counter(words + ["unfinished"] * self.unfinished).items()]

    @property
    def status(self) -> str:
        return ", ".join([str(len(self.runs))] * bool(self.runs) + self.gaps)

    def estimate(self, name: str) -> Estimate | None:
        """A value of the summaries. It is absent unless every run has it, as a mean without the bad runs flatters."""
        values = [run.summary.get(name, math.nan) for run in self.runs]
        return Estimate.of(values) if values and all(map(math.isfinite, values)) else None

    def __str__(self) -> str:
        return f"{self.name} ({describe_setting(self.setting)})" if self.setting else self.name


def read_candidates(folder: Path, trials: Iterable[Trial], per_seed: bool) -> list[Entry]:
    """Every setting of every algorithm.

    One seed's or fold's validation samples are another's test samples, so a setting competes within these alone.
    """
    entries: dict[Any, Entry] = {}
    for trial in trials:
        place = (trial.seed, trial.fold) if trial.fold or trial.number or (per_seed and trial.setting) else None
        key = trial.algorithm, repr(trial.setting), place, trial.number
        entry = entries.setdefault(
            key, Entry(trial.algorithm, trial.setting, place=place, space=trial.space, cell=trial.cell)
        )
        if is_finished(home := folder / trial.folder):
            entry.runs.append(RunRecord(home))
        elif (error := error_of(home)) is not None:
            entry.failures[trial.seed] = error
        else:
            entry.unfinished += 1
    return list(entries.values())


def choose(candidates: Sequence[Entry], criterion: str, sign: int) -> list[Entry]:
    """Each algorithm at the best of its settings that finished."""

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
            for place, own in places.items():
                if (first := best[place]) and first.runs and len(own) > 1 and first.estimate(criterion) is None:
                    best[place] = Entry(name, failures={place[0]: f"No setting has a {criterion} to be chosen by."})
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
