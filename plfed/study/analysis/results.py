"""A study or a single run, read back: its algorithms at their chosen settings, and their gains over Local."""

import math
from functools import cached_property
from pathlib import Path

from plfed.study.analysis.gains import Gains
from plfed.study.analysis.records import RunRecord
from plfed.study.analysis.selection import Entry, choose, read_candidates
from plfed.study.configs import value_of
from plfed.study.criteria import (
    check_metrics,
    criterion,
    direction,
    leading,
    listed_metrics,
    plain_name,
    scored_metrics,
)
from plfed.study.folder import MANIFEST, Design, read_study, saved_config

_MOST_METRICS = 4


class Results:
    """A study or a single run.

    Attributes:
        candidates: Every setting of every algorithm.
        entries: Each algorithm at its chosen setting.
        metrics: The metrics of the table. The first is ``metric``, which gains and figures are in.
        score: The full name of that metric's pooled score, such as ``test/personal/accuracy``.
        headline: The score that leads: ``score``, or its client mean where pooling misleads.
        sign: 1 if a higher score is better, and otherwise -1.
        criterion: The validation score that chose the settings.
        baseline: The entry of Local, if there is one.
    """

    def __init__(self, folder: Path, metric: str | list[str] | None = None, baseline: Path | None = None) -> None:
        self.folder, self.is_study = folder, (folder / MANIFEST).exists()
        if self.is_study and baseline is not None:
            raise ValueError("`baseline` is for a single run. To compare a study with Local, add it to `--algorithms`.")
        if self.is_study:
            trials, self.design = read_study(folder)
            self.candidates, self.folds = read_candidates(folder, trials), max(own.fold or 0 for own in trials)
        else:
            runs = [RunRecord(home, {}) for home in (baseline, folder) if home is not None]
            self.candidates, self.design, self.folds = [Entry(run.algorithm, runs=[run]) for run in runs], Design(), 0
            if len(runs) > 1 and runs[0].algorithm == runs[1].algorithm:
                self.candidates[0].name = "Baseline"
            if len({(run.seed, run.summary.get("fingerprint")) for run in runs}) > 1:
                raise ValueError(f"{baseline} has other data or another seed than {folder}. Run it with the same.")
        self._summaries = summaries = [run.summary for entry in self.candidates for run in entry.runs]
        self.split = "test" if scored_metrics(summaries, "test") or not scored_metrics(summaries, "val") else "val"
        known, asked = scored_metrics(summaries, self.split), self.design.metrics
        check_metrics(shown := listed_metrics(metric) or asked, known)
        others = [name for name in known if name != "loss"][:_MOST_METRICS] if len(shown) < 2 else []
        self.metrics = list(dict.fromkeys([*map(plain_name, shown or known[:1] or ["score"]), *others]))
        self.metric = self.metrics[0]
        self.score, self.headline = (f"{self.split}/personal/{name}" for name in (self.metric, leading(self.metric)))
        self.sign = self.direction(self.metric)
        # A report in another metric keeps the settings that the study chose.
        self.criterion = criterion(asked, known)
        chosen_by = plain_name(self.criterion.removeprefix("val/personal/"))
        if self.design.pooled:
            self.criterion = f"val/personal/{chosen_by}"
        self.entries = choose(self.candidates, self.criterion, self.direction(chosen_by))
        local = (entry for entry in self.entries if entry.runs and entry.runs[0].algorithm == "Local")
        least_noisy = max(local, key=lambda entry: entry.runs[0].summary.get("epsilon") or math.inf, default=None)
        self.baseline = self.entries[0] if baseline is not None else least_noisy
        self._gains: dict[Entry, Gains] = {}

    def direction(self, metric: str) -> int:
        return direction(self._summaries, metric)

    @property
    def scored(self) -> list[Entry]:
        return [entry for entry in self.entries if entry.estimate(self.score)]

    @cached_property
    def trivial(self) -> Entry | None:
        """The predictor that gives each client's commonest training class, or its mean target."""
        runs = {run.seed: run for entry in reversed(self.entries) for run in entry.runs}
        known = [run.trivial for run in runs.values() if run.trivial is not None]
        if not known or len(known) < len(runs):
            return None
        classifies = next(iter(runs.values())).parts[0].assessment.get("classes")
        return Entry("Commonest class" if classifies else "Mean target", runs=known)

    def gains(self, entry: Entry) -> Gains:
        """How much better each client does than under the baseline."""
        if entry not in self._gains:
            compared = self.baseline is not None and entry is not self.baseline and entry is not self.trivial
            theirs = self.baseline.runs if compared and self.baseline else []
            self._gains[entry] = Gains(entry.runs, theirs, self.score, self.sign)
        return self._gains[entry]

    @property
    def has_verdicts(self) -> bool:
        """Whether every gain over the baseline has an interval over test samples."""
        compared = [gains for entry in self.entries if (gains := self.gains(entry))]
        return bool(compared) and all(gains.has_intervals for gains in compared)

    @property
    def is_tuned(self) -> bool:
        """Whether any algorithm had several settings to choose from."""
        return len({(entry.name, entry.place) for entry in self.candidates}) < len(self.candidates)

    @cached_property
    def compresses(self) -> bool:
        """Whether any algorithm's uploads are compressed. Downloads never are, and would hide the saving."""
        configs = (saved_config(entry.runs[0].folder) for entry in self.entries if entry.runs)
        return any(value_of(config or {}, "trainer.compression") for config in configs)

    def is_chosen(self, candidate: Entry) -> bool:
        return any(candidate is entry or candidate in entry.chosen for entry in self.entries)
