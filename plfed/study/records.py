"""Reads finished runs back, and joins their folds and seeds at the settings that validation data alone chooses."""

import json
import math
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from numbers import Real
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from plfed.runs.csv_files import read_csv
from plfed.runs.migration import migrate_summary
from plfed.scoring.accumulation import spread
from plfed.study.criteria import Scores, plain_name
from plfed.study.design import Trial, describe_setting
from plfed.study.folder import ASSESSMENT, DIVERGED, TERMS, outcome_of, read_json
from plfed.study.intervals import Estimate

_COSTS = ("seconds", "bytes_up", "bytes_down", "bytes")


class Record:
    """The scores of one algorithm with one seed.

    Attributes:
        summary: The scores over everyone and the costs, as in ``summary.json``.
        samples: The number of samples that each client was scored on, where that is known.
        clients: Each client's row, as in ``clients.csv``.
        parts: The runs that it is made of: one, or one for each fold.
        trivial: The scores of the predictor that ignores its input, on the same data.
    """

    folder: Path
    clients: Mapping[str, Mapping[str, Any]]
    parts: Sequence["RunRecord"] = ()
    trivial: "Record | None" = None

    def __init__(self, summary: dict[str, Any], samples: Mapping[str, int]) -> None:
        self.summary, self.samples = summary, samples
        self.seed, self.algorithm = summary["seed"], summary["algorithm"]
        self.data = self.seed, summary.get("fingerprint")  # Runs are comparable if this is equal.
        self._columns: dict[str, dict[str, float]] = {}

    def by_round(self, name: str) -> np.ndarray:
        """A column of ``metrics.csv``, with NaN in the rounds that lack it."""
        return np.empty(0)

    def by_client(self, name: str) -> dict[str, float]:
        """A column of ``clients.csv``, for the clients that have a finite value."""
        if name not in self._columns:
            values = {client: float(row[name]) for client, row in self.clients.items() if name in row}
            self._columns[name] = {client: value for client, value in values.items() if math.isfinite(value)}
        return self._columns[name]

    def add_spread(self, like: Mapping[str, Any]) -> None:
        """Put the clients' mean and worst tenth of each test score in the summary, in the directions of ``like``."""
        scores = Scores([self.summary])
        for metric in scores.known[scores.split]:
            if values := list(self.by_client(name := f"{scores.split}/personal/{metric}").values()):
                self.summary |= spread(name, values, {1: True, -1: False}.get(Scores([like]).direction(metric)))


class RunRecord(Record):
    """The files of one finished run, at the round that its study scored. ``checkpoint`` is ``last`` or ``best``."""

    def __init__(self, folder: Path, assessment: dict[str, Any] | None = None) -> None:
        self.folder, self.parts = folder, [self]
        self.assessment = read_json(folder / ASSESSMENT) if assessment is None else assessment
        summary = final = _summary(folder)
        self.last_round, self._scores = final["round"], folder
        self.checkpoint = self.assessment.get("checkpoint", "last")
        if (scored := self.assessment.get("round", self.last_round)) != self.last_round:
            self._scores = folder / "scores" / f"round-{scored:06d}"
            # The choice of a round looked at all of them, so all have spent privacy.
            summary = _summary(self._scores) | {key: final[key] for key in final.keys() & {"epsilon"}}
        summary["higher_is_better"] = self.assessment.get("higher_is_better", {})
        summary["seconds"] += self.assessment.get("personalization", {}).get("seconds", 0)
        summary["bytes"] = summary.get("bytes_up", math.nan) + summary.get("bytes_down", math.nan)
        super().__init__(summary, self.assessment.get("samples", {}))

    @cached_property
    def clients(self) -> dict[str, dict[str, str]]:  # type: ignore[override]
        return {row.get("client", ""): row for row in read_csv(self._scores / "clients.csv")}

    @cached_property
    def rounds(self) -> list[dict[str, str]]:
        return read_csv(self.folder / "metrics.csv")[: self.last_round]

    def orient(self, metrics: Sequence[str], mode: str | None) -> None:
        """Give the first metric the direction that the user chose, and the worst tenth that follows from it."""
        for split in ("test", "val") if mode else ():
            metric = plain_name(Scores([self.summary], metrics).first[split])
            self.summary["higher_is_better"][metric] = mode == "max"
            if values := list(self.by_client(name := f"{split}/personal/{metric}").values()):
                self.summary |= spread(name, values, mode == "max")

    def by_round(self, name: str) -> np.ndarray:
        return np.array([row.get(name, "nan") for row in self.rounds], dtype=float)

    @cached_property
    def passes(self) -> float:
        """How often a gradient was taken on each training sample, on average. NaN if that was not counted."""
        trained = self.by_round("trained_samples")[: self.summary["round"]].sum()
        trained += self.assessment.get("personalization", {}).get("samples", 0)
        return float(trained / sum(self.by_client("train_samples").values())) or math.nan

    def terms(self, metric: str) -> dict[str, np.ndarray]:
        """The terms of each client's score, for the clients that have some."""
        arrays = safetensors.numpy.load((self.folder / TERMS).read_bytes()) if (self.folder / TERMS).exists() else {}
        if not self.samples or f"{metric}/terms" not in arrays:
            return {}
        terms = np.split(arrays[f"{metric}/terms"], arrays[f"{metric}/counts"].cumsum()[:-1])
        return {client: own for client, own in zip(self.samples, terms, strict=True) if len(own)}

    @cached_property
    def trivial(self) -> Record | None:  # type: ignore[override]
        if (found := self.assessment.get("trivial")) is None:
            return None
        record = Record({"seed": self.seed, "algorithm": "", **found["pooled"]}, self.samples)
        record.clients = found["clients"]
        record.add_spread(self.summary)
        return record


class FoldedRecord(Record):
    """A cross-validation. A score is the mean over the folds that have it, weighted by their test samples."""

    def __init__(self, folds: Sequence[Record]) -> None:
        self.parts = [part for fold in folds for part in fold.parts]
        self.folder = self.parts[0].folder if self.parts else Path()
        ids = dict.fromkeys(client for fold in folds for client in fold.clients)
        self.clients = {c: _joined((fold.clients.get(c, {}), fold.samples.get(c, 1)) for fold in folds) for c in ids}
        summary = _joined((fold.summary, sum(fold.samples.values()) or 1) for fold in folds)
        summary |= {key: statistics.fmean(fold.summary[key] for fold in folds) for key in _COSTS if key in summary}
        summary |= {key: max(fold.summary[key] for fold in folds) for key in ("epsilon", "round") if key in summary}
        summary["fingerprint"] = tuple(fold.summary.get("fingerprint") for fold in folds)
        super().__init__(summary, {c: count for c in ids if (count := sum(fold.samples.get(c, 0) for fold in folds))})
        self.add_spread(summary)
        trivial = [fold.trivial for fold in folds if fold.trivial is not None]
        self.trivial = FoldedRecord(trivial) if len(trivial) == len(folds) else None

    def by_round(self, name: str) -> np.ndarray:
        return stacked([part.by_round(name) for part in self.parts]).mean(0) if self.parts else np.empty(0)


def stacked(series: Sequence[np.ndarray]) -> np.ndarray:
    """The rounds that every run reached, a row a run."""
    length = min(map(len, series))
    return np.stack([own[:length] for own in series])


def _joined(weighted: Iterable[tuple[Mapping[str, Any], int]]) -> dict[str, Any]:
    """The weighted mean of each score, and the first row's value of anything else."""
    joined: dict[str, Any] = {}
    totals: dict[str, int] = {}
    for row, weight in weighted:
        for name, value in row.items():
            if "/" in name:
                joined[name] = joined.get(name, 0) + weight * float(value)
                totals[name] = totals.get(name, 0) + weight
            else:
                joined.setdefault(name, value)
    return joined | {name: joined[name] / total for name, total in totals.items()}


def _summary(folder: Path) -> dict[str, Any]:
    try:
        summary = json.loads((folder / "summary.json").read_bytes())
        return migrate_summary(summary | {key: summary[key] for key in ("seed", "algorithm", "round", "seconds")})
    except FileNotFoundError:
        raise FileNotFoundError(
            f"{folder} holds no finished run and no study. Give the folder of `plfed fit` or `plfed compare`; an "
            "interrupted run continues with `--ckpt_path last`."
        ) from None
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / 'summary.json'} is damaged. Resume the run to write it again.") from error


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
    place: tuple[int, int | None] | None = None
    space: dict[str, Any] = field(default_factory=dict)
    cell: dict[str, Any] = field(default_factory=dict)
    runs: list[Record] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)
    unfinished: int = 0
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
        return Estimate.if_finite([run.summary.get(name, math.nan) for run in self.runs])

    @property
    def passes(self) -> float:
        """The mean number of passes over the training data, or NaN."""
        return statistics.fmean([part.passes for part in self.parts] or [math.nan])

    @property
    def epsilon(self) -> float | None:
        """The largest of the seeds, as a bound must hold for each."""
        return max(run.summary["epsilon"] for run in self.runs) if self.estimate("epsilon") else None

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
        entry = entries.setdefault(key, Entry(trial.algorithm, trial.setting, place, trial.space, trial.cell))
        finished, error = outcome_of(home := folder / trial.folder)
        if finished:
            entry.runs.append(RunRecord(home))
        elif error is not None:
            entry.failures[trial.seed] = error
        else:
            entry.unfinished += 1
    return list(entries.values())


def choose(candidates: Sequence[Entry], criterion: str, sign: int) -> list[Entry]:
    """Each algorithm at the best of its settings that finished."""

    def merit(entry: Entry) -> tuple[int, float]:
        validation = entry.estimate(criterion)
        return len(entry.runs), -math.inf if validation is None else sign * validation.mean

    def best(rivals: list[Entry]) -> Entry:
        first = max(rivals, key=merit)
        if first.place is None:
            return first
        if any(entry.unfinished for entry in rivals):  # A search has not chosen until it has used its whole budget.
            return Entry(first.name, unfinished=1)
        if first.runs and len(rivals) > 1 and first.estimate(criterion) is None:
            return Entry(first.name, failures={first.place[0]: f"No setting has a {criterion} to be chosen by."})
        return first

    rivals: dict[str, dict[Any, list[Entry]]] = {}
    for entry in candidates:
        rivals.setdefault(entry.name, {}).setdefault(entry.place, []).append(entry)
    winners = {name: {place: best(own) for place, own in places.items()} for name, places in rivals.items()}
    return [places.get(None) or _over_places(name, places) for name, places in winners.items()]


def _over_places(name: str, best: Mapping[tuple[int, int | None], Entry]) -> Entry:
    """A seed counts only if all its folds do."""
    entry = Entry(name)
    for seed in dict.fromkeys(seed for seed, _ in best):
        folds = [own for place, own in best.items() if place[0] == seed]
        if errors := [own.failures[seed] for own in folds if own.failures]:
            entry.failures[seed] = errors[0]
        elif any(own.unfinished for own in folds):
            entry.unfinished += 1
        else:
            runs = [own.runs[0] for own in folds]
            entry.runs.append(FoldedRecord(runs) if len(runs) > 1 else runs[0])
            entry.chosen += folds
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
