"""The tables of one cell of a study, by algorithm and by client, as text and as rows of data."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from plfed.study.criteria import leading
from plfed.study.folder import describe_setting
from plfed.study.formatting import (
    PERCENT,
    Grid,
    Unit,
    byte_size,
    capitalised,
    duration,
    latex,
    latex_table,
    markdown,
    metric_title,
    printable,
)
from plfed.study.intervals import Estimate
from plfed.study.records import Entry
from plfed.study.remarks import caveats, passes_of
from plfed.study.results import Results

_GAIN_COLUMNS = ["gain", "test_samples", "gain_low", "gain_high", "verdict"]
_MARKS = {"helped": r"$^{\uparrow}$", "harmed": r"$^{\downarrow}$"}


@dataclass
class Column:
    """A measure of each row. ``key`` names it in the CSV file, and ``sign`` says which value is best, if any.

    ``intervals`` are over test samples. Where a row has one, it is shown in place of the margin over seeds.
    """

    key: str
    heading: str
    values: list[Estimate | None]
    show: Callable[[Estimate], str]
    sign: int = 0
    intervals: dict[int, str] = field(default_factory=dict)

    def text(self, row: int) -> str:
        if (value := self.values[row]) is None:
            return "–"
        if row in self.intervals:
            return f"{self.show(Estimate(value.mean, None))} ({self.intervals[row]})"
        return self.show(value)

    def is_best(self, row: int) -> bool:
        means = {self.sign * value.mean for value in self.values if value is not None}
        own = self.values[row]
        return len(means) > 1 and own is not None and self.sign * own.mean == max(means)


class Table:
    """A row for each algorithm at its chosen setting, and one for the trivial predictor."""

    def __init__(self, results: Results) -> None:
        self.results, self.entries = results, [*results.entries, *filter(None, [results.trivial])]
        self.unit = self._unit(results.metric)
        columns = (*self._score_columns(), *self._gain_columns(), *self._target_columns(), *self._cost_columns())
        self.columns = [column for column in columns if any(column.values)]
        self.criterion = f"validation {metric_title(results.criterion.removeprefix('val/personal/'))}"
        self._has_settings = any(entry.setting for entry in self.entries)

    def _unit(self, metric: str) -> Unit:
        values = (entry.estimate(f"{self.results.split}/personal/{metric}") for entry in self.results.entries)
        return Unit.of(metric, min((abs(value.mean) for value in values if value), default=1.0))

    def _score_columns(self) -> Iterator[Column]:
        for metric in self.results.metrics:
            unit, score = self._unit(metric), f"{self.results.split}/personal/{metric}"
            title, pooled = unit.label(capitalised(metric_title(metric))), leading(metric) == metric
            headings = {score: title} if pooled else {f"{score}_mean": f"{title}, client mean"}
            if metric == self.results.metric:
                headings |= {f"{score}_mean": "Client mean"} if pooled else {score: "All samples"}
                headings |= {f"{score}_worst10": "Worst tenth", f"test_last/personal/{leading(metric)}": "Last rounds"}
                headings[f"{self.results.split}/global/{leading(metric)}"] = "Global model"
            for key, heading in headings.items():
                values = [entry.estimate(key) for entry in self.entries]
                yield Column(key, heading, values, unit.estimate, self.results.direction(metric))

    def _gain_columns(self) -> Iterator[Column]:
        if (baseline := self.results.baseline) is None:
            return
        gains, unit = list(map(self.results.gains, self.entries)), self.unit
        spans = {row: unit.span(*ends) for row, own in enumerate(gains) if (ends := own.interval())}
        means = [own.mean for own in gains]
        yield Column("gain", f"Gain over {baseline.name}", means, lambda value: unit.estimate(value, True), 1, spans)
        if self.results.has_verdicts:
            for verdict in ("helped", "harmed"):
                shares = [Estimate(own.share(verdict), None) if own else None for own in gains]
                yield Column(verdict, f"{capitalised(verdict)} (%)", shares, PERCENT.estimate)
        else:
            shares = [Estimate(own.share_below, None) if own else None for own in gains]
            yield Column("harmed", "Worse at all (%)", shares, PERCENT.estimate)

    def _target_columns(self) -> Iterator[Column]:
        """A mean is given only if every seed reached the target."""
        costs = [self._costs(entry) for entry in self.entries]
        reached = [Estimate(sum(math.isfinite(r) for r, _ in own), None) if own else None for own in costs]
        yield Column("reached_target", "Seeds at target", reached, lambda value: f"{value.mean:.0f}")
        rounds, sent = (
            [Estimate.of([pair[place] for pair in own]) if own and np.isfinite(own).all() else None for own in costs]
            for place in (0, 1)
        )
        yield Column("rounds_to_target", "Rounds to target", rounds, lambda value: f"{value.mean:,.1f}", -1)
        yield Column("bytes_to_target", "Bytes to target", sent, lambda value: byte_size(value.mean), -1)

    def _costs(self, entry: Entry) -> list[tuple[float, float]]:
        costs = [cost for run in entry.runs if (cost := self.results.to_target(run))]
        return costs if len(costs) == len(entry.runs) else []

    def cost_of_target(self, entry: Entry) -> str:
        if not (costs := self._costs(entry)):
            return ", ".join(entry.gaps) or "–"
        reached, (rounds, sent) = sum(math.isfinite(own) for own, _ in costs), np.mean(costs, 0)
        text = f"{rounds:,.1f} ({byte_size(sent)})" if reached == len(costs) else f"{reached} of {len(costs)} seeds"
        return ", ".join([text if reached else "never", *entry.gaps])

    @property
    def measure(self) -> str:
        """The leading score in words, such as ``test accuracy (%)``."""
        results, mean = self.results, "client mean " * (self.results.headline != self.results.score)
        return self.unit.label(f"{mean}{results.split_name} {metric_title(results.metric)}")

    @property
    def target_caption(self) -> str:
        results, split = self.results, "test" if (self.results.curve or "").startswith("test/") else "validation"
        return (
            f"The rounds, and the bytes sent up and down, until the {split} {metric_title(results.metric)} first "
            f"reaches {self.unit.number(results.design.target or 0)}{self.unit.symbol}: the mean, if all seeds do."
        )

    def _cost_columns(self) -> Iterator[Column]:
        passes = [Estimate(count, None) if math.isfinite(count) else None for count in map(passes_of, self.entries)]
        yield Column("epsilon", "ε", list(map(_epsilon, self.entries)), lambda value: _rounded_up(value.mean))
        yield Column("passes", "Passes", passes, lambda value: f"{value.mean:,.{int(value.mean < 10)}f}")
        if self.results.compresses:
            uploads = [entry.estimate("bytes_up") for entry in self.entries]
            yield Column("bytes_up", "Uploaded", uploads, lambda value: byte_size(value.mean))
        yield Column("bytes", "Traffic", list(map(_traffic, self.entries)), lambda value: byte_size(value.mean))
        yield Column("seconds", "Time", [e.estimate("seconds") for e in self.entries], lambda v: duration(v.mean))

    @cached_property
    def notes(self) -> list[str]:
        """What a reader must know before trusting the table."""
        return caveats(self.results)

    @property
    def caption(self) -> str:
        results, seeds = self.results, any(len(entry.runs) > 1 for entry in self.entries)
        split = capitalised(results.split_name)
        when = "after the last round" if results.design.select == "last" else "at its best validation round"
        folds = f", by {results.folds}-fold cross-validation" * bool(results.folds)
        sentences = [f"{split} {metric_title(results.metric)} of each client's own model {when}{folds}."]
        if results.is_tuned:
            sentences.append(f"Settings were chosen by {self.criterion}{', within each fold' * bool(results.folds)}.")
        if seeds:
            sentences.append("A score is the mean over seeds with its 95% interval, which covers the seeds alone.")
        if results.has_verdicts:
            sentences.append(
                "A gain is the mean over clients, with a paired 95% interval that covers the draw of the test samples. "
                "A client is helped or harmed if its own interval leaves out zero."
            )
        return " ".join(sentences + [self.target_caption] * (results.design.target is not None))

    @property
    def headings(self) -> list[str]:
        return ["Algorithm", *["Setting"] * self._has_settings, *(column.heading for column in self.columns), "Seeds"]

    @property
    def text_columns(self) -> int:
        return 1 + self._has_settings

    def cells(self, row: int) -> list[tuple[str, bool]]:
        """The text of each cell of a row, and whether it is the best of its column."""
        entry = self.entries[row]
        names = [entry.name, *[describe_setting(entry.setting)] * self._has_settings]
        cells = [(column.text(row), column.is_best(row) and not entry.gaps) for column in self.columns]
        if cells and entry.failures and not entry.runs:
            cells[0] = entry.gaps[0].partition(" ")[2], False
        return [*((printable(name), False) for name in names), *cells, (entry.status, False)]

    @property
    def grid(self) -> Grid:
        return Grid(self.headings, list(map(self.cells, range(len(self.entries)))), self.text_columns, self.caption)

    def records(self) -> list[dict[str, Any]]:
        """A row an algorithm, with unrounded means, each followed by half the width of its interval over seeds."""
        rows, results = [], self.results
        for position, entry in enumerate(results.entries):
            row = _identity(entry)
            for column in self.columns:
                mean, margin = column.values[position] or (None, None)
                row |= {column.key: mean, f"{column.key}_ci95": margin}
            if results.has_verdicts:
                row["gain_low"], row["gain_high"] = results.gains(entry).interval() or (None, None)
            if results.trivial is not None and (trivial := results.trivial.estimate(results.headline)):
                row["trivial"] = trivial.mean
            rows.append(row)
        return rows

    def markdown(self) -> str:
        return self.grid.markdown() + "".join(f"\n{markdown(printable(note))}\n" for note in self.notes)

    def settings(self) -> list[dict[str, Any]]:
        """A row for each setting that was tried, with its validation score alone."""
        name, rows = self.results.criterion, []
        for entry in self.results.candidates if any(own.setting for own in self.results.candidates) else ():
            mean, margin = entry.estimate(name) or (None, None)
            row = _identity(entry) | {name: mean, f"{name}_ci95": margin, "chosen": int(self.results.is_chosen(entry))}
            rows.append(row | dict(zip(("seed", "fold"), entry.place or (), strict=False)))
        return rows


def _identity(entry: Entry) -> dict[str, Any]:
    counts = {"seeds": len(entry.runs), "failed": len(entry.failures), "unfinished": entry.unfinished}
    status = "failed" if entry.failures else "unfinished" if entry.unfinished else "finished"
    return {"algorithm": entry.name, "setting": describe_setting(entry.setting), "status": status, **counts}


def _traffic(entry: Entry) -> Estimate | None:
    totals = [run.summary["bytes_up"] + run.summary["bytes_down"] for run in entry.runs if "bytes_up" in run.summary]
    return Estimate.of(totals) if totals else None


def _epsilon(entry: Entry) -> Estimate | None:
    """The largest of the seeds, as a bound must hold for each."""
    return Estimate(max(run.summary["epsilon"] for run in entry.runs), None) if entry.estimate("epsilon") else None


def _rounded_up(epsilon: float) -> str:
    return f"{math.ceil(epsilon * 100 - 1e-9) / 100:,.2f}"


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
