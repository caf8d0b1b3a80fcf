"""The results client by client: as rows of data, as cells to show, and as a LaTeX table."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import pandas as pd

from plfed.study.analysis.results import Results
from plfed.study.analysis.selection import Entry
from plfed.study.reporting.markup import latex, latex_table
from plfed.study.units import Unit, capitalised, metric_title, printable

_GAIN_COLUMNS = ["gain", "test_samples", "gain_low", "gain_high", "verdict"]
_MARKS = {"helped": r"$^{\uparrow}$", "harmed": r"$^{\downarrow}$"}


class Cell(NamedTuple):
    """One client under one algorithm, as text. What does not apply is empty."""

    score: str = "–"
    gain: str = ""
    interval: str = ""
    verdict: str = ""


def client_scores(results: Results) -> pd.DataFrame:
    """A row for each algorithm, seed and client: the contents of ``client_scores.csv``."""
    others = [f"{results.split}/personal/{metric}" for metric in results.metrics[1:]]
    columns = ["algorithm", "seed", "client", results.score, *_GAIN_COLUMNS, *others, "trivial"]
    frames = []
    for entry in results.entries:
        for run in entry.runs:
            scores = {name: pd.Series(run.by_client(name), dtype=float) for name in (results.score, *others)}
            rows = pd.DataFrame(scores).reindex([c for c in run.clients if any(c in own for own in scores.values())])
            if (gains := results.gains(entry).seeds.get(run.seed)) is not None:
                rows = rows.join(gains[["gain", "gain_low", "gain_high"]])
                rows["verdict"] = gains["verdict"].where(gains["gain_low"].notna())
            rows["test_samples"] = pd.Series(run.samples, dtype="Int64")
            rows["trivial"] = pd.Series(run.trivial.by_client(results.score) if run.trivial else {}, dtype=float)
            frames.append(rows.assign(algorithm=entry.name, seed=run.seed, client=rows.index).reindex(columns=columns))
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=columns)


class ClientTable:
    """Each client's scores and gains under each algorithm and the trivial predictor, as means over seeds."""

    def __init__(self, results: Results, unit: Unit) -> None:
        self.results, self.unit = results, unit
        trivial = [results.trivial] if results.trivial and results.trivial.estimate(results.score) else []
        self.entries = [*results.scored, *trivial]
        self.scores = {e: _means(run.by_client(results.score) for run in e.runs) for e in self.entries}
        first = results.scored[0].runs if results.scored else []
        self.samples = _means(run.samples for run in first)
        self.training_samples = _means(run.by_client("train_samples") for run in first)
        scored = {client for own in self.scores.values() for client in own}
        self.clients = [client for client in self.training_samples if client in scored or client in self.samples]
        self._gains = {e: gains.clients.to_dict("index") for e in self.entries if (gains := results.gains(e))}

    def cell(self, client: str, entry: Entry) -> Cell:
        if client not in self.scores[entry]:
            return Cell()
        cell = Cell(self.unit.number(self.scores[entry][client]))
        if (found := self._gains.get(entry, {}).get(client)) is not None:
            cell = cell._replace(gain=self.unit.number(found["gain"], signed=True))
            if not math.isnan(found["gain_low"]):
                interval = self.unit.span(found["gain_low"], found["gain_high"])
                cell = cell._replace(interval=interval, verdict=found["verdict"])
        return cell

    def from_the_worst(self, entry: Entry) -> list[str]:
        """The clients that an algorithm scored: those it harmed first, and then by their gain or else their score."""
        gains, scores = self._gains.get(entry, {}), self.scores[entry]

        def merit(client: str) -> tuple[bool, float]:
            found = gains.get(client, {})
            return found.get("verdict") != "harmed", found.get("gain", self.results.sign * scores[client])

        return sorted(scores, key=merit)

    def latex(self) -> str:
        results, sizes = self.results, self.samples or self.training_samples
        rows = []
        for client in self.clients:
            cells = (self.cell(client, entry) for entry in self.entries)
            scores = [latex(cell.score) + _MARKS.get(cell.verdict, "") for cell in cells]
            rows.append([latex(printable(client)), f"{sizes.get(client, 0):,.0f}", *scores])
        caption = f"{results.title}: " * bool(results.cell)
        caption += f"{self.unit.label(capitalised(metric_title(results.metric)))} of each client."
        if results.has_verdicts and results.baseline is not None:
            caption += f" An arrow marks a gain over {results.baseline.name} whose paired 95% interval leaves out zero."
        size = "Test samples" if self.samples else "Training samples"
        return latex_table(["Client", size, *(printable(entry.name) for entry in self.entries)], rows, 1, caption)


def _means(seeds: Iterable[Any]) -> dict[str, float]:
    values: dict[str, list[float]] = {}
    for own in seeds:
        for client, value in own.items():
            values.setdefault(client, []).append(value)
    return {client: sum(own) / len(own) for client, own in values.items()}
