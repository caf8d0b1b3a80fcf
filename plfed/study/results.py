"""Reads runs back, chooses each algorithm's setting on validation data, and compares clients with Local."""

import json
import math
import re
import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from scipy.special import stdtrit

from plfed.engine.evaluation.accumulation import higher_is_better
from plfed.runs.csv_files import read_csv
from plfed.study.folder import MANIFEST, Trial, describe_setting, error_of, is_finished, read_study


class Estimate(NamedTuple):
    """A mean over seeds, and half the width of its 95% interval by Student's t. One seed gives no interval."""

    mean: float
    margin: float | None

    @classmethod
    def of(cls, values: Sequence[float]) -> "Estimate":
        if (count := len(values)) == 1:
            return cls(values[0], None)
        return cls(statistics.fmean(values), float(stdtrit(count - 1, 0.975) * np.std(values, ddof=1) / count**0.5))


class RunRecord:
    """The files of one finished run."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        try:
            self.summary: dict[str, Any] = json.loads((folder / "summary.json").read_bytes())
            self.seed, self.algorithm = self.summary["seed"], self.summary["algorithm"]
        except FileNotFoundError:
            raise FileNotFoundError(
                f"{folder} holds no finished run and no study. Give the folder of `plfed fit` or `plfed compare`; an "
                "interrupted run continues with `--ckpt_path last`."
            ) from None
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{folder / 'summary.json'} is damaged. Resume the run to write it again.") from error

    @cached_property
    def clients(self) -> dict[str, dict[str, str]]:
        return {row.get("client", ""): row for row in read_csv(self.folder / "clients.csv")}

    @cached_property
    def _rounds(self) -> list[dict[str, str]]:
        return read_csv(self.folder / "metrics.csv")[: self.summary["round"]]

    def by_round(self, name: str) -> np.ndarray:
        """A column of ``metrics.csv``, with NaN in the rounds that lack it."""
        return np.array([row.get(name, "nan") for row in self._rounds], dtype=float)

    def by_client(self, name: str) -> dict[str, float]:
        """A column of ``clients.csv``, for the clients that have a finite value."""
        values = {client: float(row[name]) for client, row in self.clients.items() if name in row}
        return {client: value for client, value in values.items() if math.isfinite(value)}


@dataclass
class Entry:
    """An algorithm at one setting, over its seeds."""

    name: str
    setting: dict[str, Any] = field(default_factory=dict)
    runs: list[RunRecord] = field(default_factory=list)
    failures: dict[int, str] = field(default_factory=dict)
    unfinished: int = 0

    @property
    def planned(self) -> int:
        return len(self.runs) + len(self.failures) + self.unfinished

    @property
    def status(self) -> str:
        """How many seeds count, and what became of the others."""
        gaps = [f"{n} {word}" for n, word in ((len(self.failures), "failed"), (self.unfinished, "unfinished")) if n]
        return ", ".join([str(len(self.runs))] * bool(self.runs) + gaps)

    def estimate(self, name: str) -> Estimate | None:
        """A value of the summaries. It is absent unless every run has it, as a mean without the bad runs flatters."""
        values = [run.summary.get(name, math.nan) for run in self.runs]
        return Estimate.of(values) if values and all(map(math.isfinite, values)) else None


class Results:
    """A study or a single run.

    Attributes:
        candidates: Every setting of every algorithm.
        entries: Each algorithm at its chosen setting.
        score: The full name of the score that is reported, such as ``test/personal/accuracy``.
        sign: 1 if a higher score is better, and otherwise -1.
        baseline: The entry of Local, if there is one.
    """

    def __init__(self, folder: Path, metric: str | None = None, baseline: Path | None = None) -> None:
        self.folder, self.is_study = folder, (folder / MANIFEST).exists()
        if self.is_study and baseline is not None:
            raise ValueError("`baseline` is for a single run. To compare a study with Local, add it to `--algorithms`.")
        if self.is_study:
            trials, asked = read_study(folder)
            self.candidates = _group(folder, trials)
        else:
            runs = [RunRecord(home) for home in (baseline, folder) if home is not None]
            self.candidates, asked = [Entry(run.algorithm, runs=[run]) for run in runs], None
            if len(runs) > 1 and runs[0].algorithm == runs[1].algorithm:
                self.candidates[0].name = "Baseline"
            if len({(run.seed, run.summary.get("fingerprint")) for run in runs}) > 1:
                raise ValueError(f"{baseline} has other data or another seed than {folder}. Run it with the same.")
        summaries = [run.summary for entry in self.candidates for run in entry.runs]
        self.split = "test" if any(_metrics(summaries, "test")) or not _metrics(summaries, "val") else "val"
        self.metric = _checked_metric(metric or asked, _metrics(summaries, self.split))
        self.score = f"{self.split}/personal/{self.metric}"
        self.sign = _direction(summaries, self.score)
        # A report in another metric keeps the settings that the study chose.
        chosen_by = _checked_metric(asked, _metrics(summaries, self.split))
        self.criterion = f"val/personal/{chosen_by}"
        self.entries = self._choose(_direction(summaries, f"{self.split}/personal/{chosen_by}"))
        local = (entry for entry in self.entries if entry.runs and entry.runs[0].algorithm == "Local")
        self.baseline = self.entries[0] if baseline is not None else next(local, None)

    def _choose(self, sign: int) -> list[Entry]:
        def merit(entry: Entry) -> tuple[int, float]:
            validation = entry.estimate(self.criterion)
            return len(entry.runs), -math.inf if validation is None else sign * validation.mean

        names = dict.fromkeys(entry.name for entry in self.candidates)
        return [max((entry for entry in self.candidates if entry.name == name), key=merit) for name in names]

    @property
    def scored(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.estimate(self.score)]

    def gains(self, entry: Entry) -> dict[int, dict[str, float]]:
        """By seed, how much better each client does than under the baseline with the same data."""
        gains = {}
        for run in entry.runs if self.baseline is not None and entry is not self.baseline else ():
            for other in self.baseline.runs:  # type: ignore[union-attr]
                if (other.seed, other.summary.get("fingerprint")) == (run.seed, run.summary.get("fingerprint")):
                    ours, theirs = run.by_client(self.score), other.by_client(self.score)
                    if paired := {c: self.sign * (value - theirs[c]) for c, value in ours.items() if c in theirs}:
                        gains[run.seed] = paired
        return gains

    def gain_and_harm(self, entry: Entry) -> tuple[Estimate, Estimate] | tuple[None, None]:
        """The clients' mean gain over the baseline, and the share of them that do worse than under it."""
        if not (seeds := [np.array(list(own.values())) for own in self.gains(entry).values()]):
            return None, None
        return Estimate.of([float(own.mean()) for own in seeds]), Estimate.of(
            [float((own < 0).mean()) for own in seeds]
        )

    @cached_property
    def notes(self) -> list[str]:
        """What a reader must know before trusting the table."""
        notes = []
        for entry in self.candidates:
            name = f"{entry.name} ({describe_setting(entry.setting)})" if entry.setting else entry.name
            for error in dict.fromkeys(entry.failures.values()):
                seeds = [str(seed) for seed, own in entry.failures.items() if own == error]
                notes.append(f"{name} failed with seed{'s' * (len(seeds) > 1)} {', '.join(seeds)}. {error}")
        if waiting := sum(entry.unfinished for entry in self.candidates):
            notes.append(f"{waiting} of the runs have not finished. Repeating the command continues them.")
        partitions = {(run.seed, run.summary.get("fingerprint")) for entry in self.entries for run in entry.runs}
        if len(partitions) > len({seed for seed, _ in partitions}):
            notes.append("Runs with the same seed saw different data, so their scores are not comparable.")
        return notes


def _group(folder: Path, trials: Iterable[Trial]) -> list[Entry]:
    entries: dict[tuple[str, str], Entry] = {}
    for trial in trials:
        entry = entries.setdefault((trial.algorithm, repr(trial.setting)), Entry(trial.algorithm, trial.setting))
        if is_finished(home := folder / trial.folder):
            entry.runs.append(RunRecord(home))
        elif (error := error_of(home)) is not None:
            entry.failures[trial.seed] = error
        else:
            entry.unfinished += 1
    return list(entries.values())


def _metrics(summaries: Sequence[dict[str, Any]], split: str) -> list[str]:
    prefix = f"{split}/personal/"
    names = [name.removeprefix(prefix) for summary in summaries for name in summary if name.startswith(prefix)]
    return [name for name in dict.fromkeys(names) if not name.endswith(("_mean", "_std", "_worst10"))]


def _checked_metric(metric: str | None, known: Sequence[str]) -> str:
    metric = metric and re.sub("^(val|test)/personal/", "", metric)
    if metric is not None and known and metric not in known:
        raise ValueError(f"`metric` is {metric!r}. Choose one of: {', '.join(known)}.")
    return metric or next(iter(known), "score")


def _direction(summaries: Iterable[dict[str, Any]], score: str) -> int:
    """A score's direction shows in which side of the mean the worst tenth lies on."""
    for summary in summaries:
        mean, worst = summary.get(f"{score}_mean"), summary.get(f"{score}_worst10")
        if mean is not None and worst is not None and not math.isclose(mean, worst):
            return 1 if worst < mean else -1
    return 1 if higher_is_better(score.rpartition("/")[2], {}) else -1
