"""Compares two algorithms client by client, on the same test samples."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np
import pandas as pd

from plfed.study.analysis.intervals import Estimate, paired_interval, paired_sums, verdicts
from plfed.study.analysis.records import Record, RunRecord
from plfed.study.analysis.terms import COUNTED, SHARES, paired_differences

_SUMS = ["weight", "first", "second"]
_ENDS = ["gain_low", "gain_high"]


class Gains:
    """How much better ``ours`` do than ``theirs``, wherever the two have the same seed and data.

    Attributes:
        seeds: For each seed, a row a client with ``gain``, ``test_samples``, ``gain_low`` and ``gain_high``. The last
            three are NaN where a run did not keep its test samples' terms.
    """

    def __init__(self, ours: Sequence[Record], theirs: Sequence[Record], score: str, sign: int) -> None:
        self._score, self._metric, self._sign = score, score.split("/", 2)[2], sign
        self.seeds: dict[int, pd.DataFrame] = {}
        for run in ours:
            for other in theirs:
                if _data(run) == _data(other):
                    folds = [self._fold(*pair) for pair in zip(run.parts, other.parts, strict=True)]
                    folds = [own.assign(**_widest(own)) for own in folds] if len(folds) > 1 else folds
                    if len(clients := pd.concat(folds)):
                        self.seeds[run.seed] = self._with_ends(_weighted(clients, clients["samples"].fillna(1)))

    def __bool__(self) -> bool:
        return bool(self.seeds)

    @cached_property
    def has_intervals(self) -> bool:
        return bool(self) and all(own["gain_low"].notna().any() for own in self.seeds.values())

    @property
    def mean(self) -> Estimate | None:
        """The clients' mean gain, with its interval over seeds."""
        return Estimate.of([float(own["gain"].mean()) for own in self.seeds.values()]) if self else None

    def interval(self, pooled: bool = False) -> tuple[float, float] | None:
        """The interval over test samples of the clients' mean gain, or of the gain pooled over their samples."""
        if not self.has_intervals:
            return None
        ends = []
        for clients in self.seeds.values():
            everyone = clients.assign(**_widest(clients)).set_axis([0] * len(clients))
            weights = everyone["samples"] if pooled else pd.Series(1.0, everyone.index)
            ends.append(self._with_ends(_weighted(everyone, weights))[_ENDS].to_numpy()[0])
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
        if first is None or second is None:
            return clients.assign(**dict.fromkeys(_SUMS, np.nan))
        ids, terms, counts = _shared(list(run.samples), first, list(other.samples), second)
        sums = paired_sums(
            self._sign * paired_differences(self._metric, terms[0], terms[1], counts), terms[0][:, 1], counts
        )
        return clients.join(pd.DataFrame(sums, ids, _SUMS))

    def _with_ends(self, clients: pd.DataFrame) -> pd.DataFrame:
        gain, units = clients["gain"].to_numpy(), clients["units"].to_numpy()
        ends = paired_interval(gain, clients[_SUMS].to_numpy(), units, self._metric in COUNTED)
        low, high = (ends.clip(-1, 1) if self._metric in SHARES else ends).T
        return clients.assign(gain_low=low, gain_high=high, verdict=verdicts(low, high))


def _data(run: Record) -> tuple[object, ...]:
    return run.seed, run.summary.get("fingerprint")


def _weighted(rows: pd.DataFrame, weights: pd.Series) -> pd.DataFrame:
    """The weighted mean gain of the rows that share an index, with the sums for its interval."""
    share = (weights / weights.groupby(level=0, sort=False).transform("sum")).to_numpy()
    scaled = rows[_SUMS].mul(share**2, axis=0).assign(gain=rows["gain"] * share, **rows[["samples", "units"]])
    groups = scaled.groupby(level=0, sort=False)
    return groups.sum().where(groups.count().eq(groups.size(), axis=0))


def _widest(clients: pd.DataFrame) -> dict[str, pd.Series]:
    """A client, or its fold, with no terms counts as a single sample, whose difference is its gain."""
    return {name: clients[name].fillna(clients["gain"] ** power) for power, name in enumerate(_SUMS)}


def _shared(
    ids: list[str], ours: tuple[np.ndarray, np.ndarray], other_ids: list[str], theirs: tuple[np.ndarray, np.ndarray]
) -> tuple[list[str], list[np.ndarray], np.ndarray]:
    """The clients that have as many terms in both runs, their terms in each, and their numbers."""
    sizes = [dict(zip(names, own[1].tolist(), strict=True)) for names, own in ((ids, ours), (other_ids, theirs))]
    kept = [client for client, count in sizes[0].items() if sizes[1].get(client) == count]
    pairs = ((ids, ours), (other_ids, theirs))
    terms = [own[0][np.repeat(pd.Index(names).isin(kept), own[1])] for names, own in pairs]
    return kept, terms, np.array([sizes[0][client] for client in kept], dtype=int)
