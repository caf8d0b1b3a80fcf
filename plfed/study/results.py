"""A study or a single run, read back: its algorithms at their chosen settings, and their gains over the baseline."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cache, cached_property
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from plfed.metrics.directions import unknown_direction
from plfed.study.criteria import Scores, check_metrics, leading, listed_metrics, metric_title, named_in, plain_name
from plfed.study.design import Config, Design, class_of, describe_setting, value_of
from plfed.study.folder import MANIFEST, read_study, saved_config
from plfed.study.formatting import Unit
from plfed.study.intervals import COUNTED, SHARES, Estimate, paired_differences, paired_interval, paired_sums, verdicts
from plfed.study.records import Entry, Record, RunRecord, choose, read_candidates

_MOST_METRICS = 4
_SUMS = ["weight", "first", "second"]
_ENDS = ["gain_low", "gain_high"]


class Gains:
    """How much better ``ours`` do than ``theirs``, wherever the two have the same seed and data.

    Attributes:
        seeds: For each seed, a row a client with ``gain``, ``samples``, ``gain_low`` and ``gain_high``. The last
            three are NaN where a run did not keep its test samples' terms.
        mean: The clients' mean gain, with its interval over seeds.
    """

    def __init__(self, ours: Sequence[Record], theirs: Sequence[Record], score: str, sign: int) -> None:
        self._score, self._metric, self._sign = score, score.split("/", 2)[2], sign
        self.seeds: dict[int, pd.DataFrame] = {}
        for run, other in product(ours, theirs):
            if run.data == other.data:
                folds = [self._fold(*pair) for pair in zip(run.parts, other.parts, strict=True)]
                if len(clients := pd.concat(map(_widest, folds) if len(folds) > 1 else folds)):
                    self.seeds[run.seed] = self._weighted(clients, clients["samples"].fillna(1))
        self.mean = Estimate.if_finite([float(own["gain"].mean()) for own in self.seeds.values()])
        self.has_intervals = bool(self) and all(own["gain_low"].notna().any() for own in self.seeds.values())

    def __bool__(self) -> bool:
        return bool(self.seeds)

    def interval(self, pooled: bool = False) -> tuple[float, float] | None:
        """The interval over test samples of the clients' mean gain, or of the gain pooled over their samples."""
        if not self.has_intervals:
            return None
        ends = []
        for clients in self.seeds.values():
            everyone = _widest(clients).set_axis([0] * len(clients))
            weights = everyone["samples"] if pooled else pd.Series(1.0, everyone.index)
            ends.append(self._weighted(everyone, weights)[_ENDS].to_numpy()[0])
        low, high = np.mean(ends, 0).tolist()
        return low, high

    def share(self, verdict: str) -> float:
        """The share of the clients with this verdict, as a mean over seeds."""
        return float(np.mean([(own["verdict"] == verdict).mean() for own in self.seeds.values()]))

    @property
    def share_below(self) -> float:
        """The share of the clients that do worse at all, which is all that can be said without intervals."""
        return float(np.mean([(own["gain"] < 0).mean() for own in self.seeds.values()]))

    @cached_property
    def clients(self) -> pd.DataFrame:
        """Each client's gain and the ends of its interval as means over seeds, with the verdict that these give.

        Seeds may share test samples, so more seeds must not narrow the interval.
        """
        rows = pd.concat(self.seeds.values())[["gain", "samples", *_ENDS]]
        unknown = rows[_ENDS].isna().groupby(level=0, sort=False).any()
        unbounded = np.isinf(rows["gain_low"]).groupby(level=0, sort=False).any()
        means = rows.groupby(level=0, sort=False).mean()
        means.loc[unbounded, _ENDS] = -np.inf, np.inf
        means[_ENDS] = means[_ENDS].mask(unknown)
        return means.assign(verdict=verdicts(*means[_ENDS].to_numpy().T))

    def _fold(self, run: RunRecord, other: RunRecord) -> pd.DataFrame:
        ours, theirs = (pd.Series(own.by_client(self._score), dtype=float) for own in (run, other))
        clients = (self._sign * (ours - theirs.reindex(ours.index))).dropna().to_frame("gain")
        clients["samples"] = pd.Series(run.samples, dtype=float).reindex(clients.index)
        clients["units"] = pd.Series(run.assessment.get("units", run.samples), dtype=float).reindex(clients.index)
        first, second = run.terms(self._metric), other.terms(self._metric)
        if not (ids := [client for client, own in first.items() if len(second.get(client, ())) == len(own)]):
            return clients.assign(**dict.fromkeys(_SUMS, np.nan))
        terms, other_terms = (np.concatenate([own[client] for client in ids]) for own in (first, second))
        counts = np.array([len(first[client]) for client in ids])
        differences = self._sign * paired_differences(self._metric, terms, other_terms, counts)
        return clients.join(pd.DataFrame(paired_sums(differences, terms[:, 1], counts), ids, _SUMS))

    def _weighted(self, rows: pd.DataFrame, weights: pd.Series) -> pd.DataFrame:
        """The weighted mean gain of the rows that share an index, with its interval and its verdict."""
        share = (weights / weights.groupby(level=0, sort=False).transform("sum")).to_numpy()
        scaled = rows[_SUMS].mul(share**2, axis=0).assign(gain=rows["gain"] * share, **rows[["samples", "units"]])
        groups = scaled.groupby(level=0, sort=False)
        clients = groups.sum().where(groups.count().eq(groups.size(), axis=0))
        gain, sums, units = (clients[key].to_numpy() for key in ("gain", _SUMS, "units"))
        ends = paired_interval(gain, sums, units, self._metric in COUNTED)
        low, high = (ends.clip(-1, 1) if self._metric in SHARES else ends).T
        return clients.assign(gain_low=low, gain_high=high, verdict=verdicts(low, high))


def _widest(clients: pd.DataFrame) -> pd.DataFrame:
    """A client, or its fold, with no terms counts as a single sample, whose difference is its gain."""
    return clients.assign(**{name: clients[name].fillna(clients["gain"] ** power) for power, name in enumerate(_SUMS)})


def read_cells(
    folder: Path,
    metric: str | list[str] | None = None,
    baseline: str | Path | None = None,
    target: float | None = None,
    mode: str | None = None,
) -> list["Results"]:
    """Each cell of a study, or a single run. The options replace the study's; for a run, ``baseline`` is a folder."""
    if (folder / MANIFEST).exists():
        trials, design = read_study(folder)
        design = replace(design, baseline=design.baseline if baseline is None else str(baseline))
        design.check_baseline(trials)
        found = []
        for values in product(*design.vary.values()):  # A study that varies nothing has one cell.
            cell = dict(zip(design.vary, values, strict=True))
            own = [trial for trial in trials if trial.cell.items() <= cell.items()]
            found.append((cell, read_candidates(folder, own, design.per_seed)))
    else:
        runs = [RunRecord(Path(home), {}) for home in (baseline, folder) if home is not None]
        if len({run.data for run in runs}) > 1:
            raise ValueError(f"{baseline} has other data or another seed than {folder}. Run it with the same.")
        entries = [Entry(run.algorithm, runs=[run]) for run in runs]
        if len(runs) > 1 and runs[0].algorithm == runs[1].algorithm:
            entries[0].name = "Baseline"
        design, found = Design(baseline=entries[0].name if baseline else None), [({}, entries)]
    shown = listed_metrics(metric)
    design = replace(design, mode=design.mode if shown else mode or design.mode)
    design = replace(design, target=design.target if target is None and not shown else target)
    for run in (part for _, entries in found for entry in entries for part in entry.parts):
        run.orient(design.metrics, design.mode)
        run.orient(shown, mode if shown else None)
    return [Results(folder, design, cell, entries, shown or design.metrics) for cell, entries in found]


class Results:
    """One cell of a study, or a single run.

    Attributes:
        cell: The value of each varied key.
        candidates: Every setting of every algorithm.
        tries: The number of settings that each algorithm had to choose from.
        entries: Each algorithm at its chosen setting. ``runs`` are their runs, and ``scored`` those with a score.
        metrics: The metrics of the table. The first is ``metric``, which gains and figures are in.
        score: The full name of that metric's pooled score, such as ``test/personal/accuracy``.
        headline: The score that leads: ``score``, or its client mean where pooling misleads.
        sign: 1 if a higher score is better, and otherwise -1.
        criterion: The validation score that chose the settings.
        baseline: The entry that gains are measured against. The default is Local.
    """

    def __init__(
        self, folder: Path, design: Design, cell: Mapping[str, Any], candidates: list[Entry], shown: list[str]
    ) -> None:
        self.folder, self.design, self.cell, self.candidates = folder, design, cell, candidates
        self.is_study, self.title = (folder / MANIFEST).exists(), describe_setting(cell)
        self.folds = max((entry.place[1] or 0 for entry in candidates if entry.place), default=0)
        self.tries = {name: count for (name, _), count in Counter((own.name, own.place) for own in candidates).items()}
        self.is_tuned = max(self.tries.values()) > 1
        self._summaries = [run.summary for entry in candidates for run in entry.runs]
        scores = Scores(self._summaries, shown)
        self.split, self.direction = scores.split, scores.direction
        self.split_name = "test" if self.split == "test" else "validation"
        check_metrics(shown, known := scores.known[self.split])
        others = [name for name in known if name != "loss"][:_MOST_METRICS] if len(shown) < 2 else []
        shown = [scores.first[self.split], *(named_in(known, name) or name for name in shown[1:])]
        self.metrics = list(dict.fromkeys([*map(plain_name, shown), *others]))
        self.metric, self.sign = self.metrics[0], self.direction(self.metrics[0])
        self.score, self.headline = (f"{self.split}/personal/{name}" for name in (self.metric, leading(self.metric)))
        criterion = Scores(self._summaries, design.metrics).criterion  # Showing another metric changes no choice.
        self.criterion = plain_name(criterion) if design.pooled else criterion
        for name in (self.metric, *[self.criterion] * self.is_tuned) if known else ():
            if not self.direction(name):
                raise ValueError(unknown_direction(name))
        self.entries = choose(self.candidates, self.criterion, self.direction(self.criterion))
        self.runs = [run for entry in self.entries for run in entry.runs]
        self.scored = [entry for entry in self.entries if entry.estimate(self.score)]
        self.unit, self.metric_title = self.unit_of(self.metric), metric_title(self.metric)
        self.criterion_title = f"validation {metric_title(self.criterion.removeprefix('val/personal/'))}"
        local = (entry for entry in self.entries if entry.runs and entry.runs[0].algorithm == "Local")
        least_noisy = max(local, key=lambda entry: entry.runs[0].summary.get("epsilon") or math.inf, default=None)
        self.baseline = next((entry for entry in self.entries if entry.name == design.baseline), least_noisy)
        self.gains = cache(self._gains)

    def unit_of(self, metric: str) -> Unit:
        values = (entry.estimate(f"{self.split}/personal/{metric}") for entry in self.entries)
        return Unit.of(metric, min((abs(value.mean) for value in values if value), default=1.0))

    @cached_property
    def trivial(self) -> Entry | None:
        """The predictor that gives each client's commonest training class, or its mean target."""
        runs = {run.seed: run for entry in reversed(self.entries) for run in entry.runs}
        known = [run.trivial for run in runs.values() if run.trivial is not None]
        if not known or len(known) < len(runs):
            return None
        classifies = next(iter(runs.values())).parts[0].assessment.get("classes")
        return Entry("Commonest class" if classifies else "Mean target", runs=known)

    def _gains(self, entry: Entry) -> Gains:
        """How much better each client does than under the baseline."""
        theirs = self.baseline.runs if self.baseline and entry not in (self.baseline, self.trivial) else []
        return Gains(entry.runs, theirs, self.score, self.sign)

    @property
    def has_verdicts(self) -> bool:
        """Whether every gain over the baseline has an interval over test samples."""
        compared = [gains for entry in self.entries if (gains := self.gains(entry))]
        return bool(compared) and all(gains.has_intervals for gains in compared)

    @property
    def has_same_data(self) -> bool:
        """Whether the runs of each seed saw the same training data."""
        return len({run.data for run in self.runs}) == len({run.seed for run in self.runs})

    def lead(self, best: Entry, other: Entry, name: str) -> tuple[Estimate | None, tuple[float, float] | None]:
        """How far ``best`` is ahead in the score ``name``: over their shared seeds, and over the test samples."""
        theirs = {run.seed: run.summary[name] for run in other.runs}
        leads = [self.sign * (run.summary[name] - theirs[run.seed]) for run in best.runs if run.seed in theirs]
        gains = Gains(best.runs, other.runs, self.score, self.sign)
        samples = gains.interval(pooled=name == self.score) if name == self.headline else None
        return Estimate.of(leads) if leads else None, samples

    @cached_property
    def leaders(self) -> list[Entry]:
        """The best of the entries that have all their seeds, and those behind it by no more than chance."""
        means = {e: self.sign * own.mean for e in self.entries if not e.gaps and (own := e.estimate(self.headline))}
        best = max(means, key=means.__getitem__) if len(means) > 1 else None
        return [own for own in means if best is not None and may_be_chance(*self.lead(best, own, self.headline))]

    @cached_property
    def curve(self) -> str | None:
        """The column of ``metrics.csv`` to draw: a score if the runs were scored as they went, or else their loss."""
        validated = leading(Scores(self._summaries, [self.metric]).first["val"])
        names = f"val/personal/{validated}", f"test/personal/{leading(self.metric)}", "train/loss"
        return next((name for name in names if any(_is_curve(name, run.by_round(name)) for run in self.runs)), None)

    def costs_of_target(self, entry: Entry) -> tuple[list[float], list[float]]:
        """For each seed, the first round whose score reaches the target, and the bytes sent until then.

        They are NaN where no round does. There are none unless every seed has a score by round.
        """
        if self.design.target is None or self.curve in (None, "train/loss"):
            return [], []
        rounds, sent = [], []
        for run in entry.runs:
            if not _is_curve(self.curve, scores := run.by_round(self.curve)):
                return [], []
            reached = np.flatnonzero(self.sign * (scores - self.design.target) >= -1e-9)
            traffic = (run.by_round("bytes_up") + run.by_round("bytes_down")).cumsum()
            rounds.append(float(run.by_round("round")[reached[0]]) if reached.size else math.nan)
            sent.append(float(traffic[reached[0]]) if reached.size else math.nan)
        return rounds, sent

    def tried(self, entry: Entry) -> dict[str, Any]:
        """The range, or the list of values, of each option that was tuned."""
        rivals = [own for own in self.candidates if own.name == entry.name]
        values = {key: [own.setting.get(key) for own in rivals] for key in rivals[0].setting}
        return rivals[0].space or {key: list({repr(v): v for v in own}.values()) for key, own in values.items()}

    @cached_property
    def configs(self) -> dict[Entry, Config]:
        """The config of each entry's first run."""
        return {entry: saved_config(entry.runs[0].folder) for entry in self.entries if entry.runs}

    @cached_property
    def data_name(self) -> str | None:
        """The file or the class that the data came from."""
        config = next(iter(self.configs.values()), {})
        if not isinstance(config.get("data"), dict) or "class_path" not in config["data"]:
            return None
        name = Path(path).name if (path := value_of(config, "data.path")) else class_of(config, "data")
        return None if name == "FederatedDataModule" else name

    @property
    def compresses(self) -> bool:
        """Whether any algorithm's uploads are compressed. Downloads never are, and would hide the saving."""
        return any(value_of(config, "trainer.compression") for config in self.configs.values())

    def is_chosen(self, candidate: Entry) -> bool:
        return any(candidate is entry or candidate in entry.chosen for entry in self.entries)


def _is_curve(name: str, values: np.ndarray) -> bool:
    """The test scores of the last rounds alone are no learning curve."""
    return bool(np.isfinite(values).any() and (np.isfinite(values).all() or not name.startswith("test/")))


def may_be_chance(seeds: Estimate | None, samples: tuple[float, float] | None) -> bool:
    """Whether the seeds or the test samples can explain a lead."""
    return seeds is None or seeds.mean <= (seeds.margin or 1e-12) or (samples is not None and samples[0] <= 0)
