"""A study's tables, as text and as rows of data: a cell's by algorithm and by client, and a paper's of all cells."""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import pandas as pd
from rich.console import Console

from plfed.runs.csv_files import columns_of, csv_text
from plfed.study.criteria import leading, metric_title
from plfed.study.design import describe_setting
from plfed.study.folder import study_lock
from plfed.study.formatting import PERCENT, Grid, byte_size, capitalised, duration, latex_document, markdown, printable
from plfed.study.intervals import Estimate
from plfed.study.records import Entry
from plfed.study.remarks import caption, caveats, paper_caption, protocol, target_caption
from plfed.study.results import Results, read_cells
from plfed.utils.atomic import replace_file

_GAIN_COLUMNS = ["gain", "test_samples", "gain_low", "gain_high", "verdict"]
_MARKS = {"helped": "↑", "harmed": "↓"}
_LISTED_CLIENTS = 50


@dataclass
class Column:
    """A measure of each row. ``key`` names it in the CSV file, and ``sign`` says which value is best, if any.

    ``spans`` are intervals over test samples. Where a row has one, it is shown in place of the margin over seeds.
    """

    key: str
    heading: str
    values: list[Estimate | None]
    show: Callable[[Estimate], str]
    sign: int = 0
    spans: dict[int, str] = field(default_factory=dict)

    def cell(self, row: int) -> tuple[str, bool]:
        """A row's text, and whether it is the best."""
        if (value := self.values[row]) is None:
            return "–", False
        means = {self.sign * own.mean for own in self.values if own is not None}
        text = f"{self.show(Estimate(value.mean))} ({self.spans[row]})" if row in self.spans else self.show(value)
        return text, len(means) > 1 and self.sign * value.mean == max(means)


class Table:
    """A row for each algorithm at its chosen setting, and one for the trivial predictor."""

    def __init__(self, results: Results) -> None:
        self.results, self.entries = results, [*results.entries, *filter(None, [results.trivial])]
        self._runs = [(run, entry) for entry in results.entries for run in entry.runs]
        columns = (*self._score_columns(), *self._gain_columns(), *self._cost_columns())
        self.columns = [column for column in columns if any(column.values)]
        self.notes = caveats(results)

    def _score_columns(self) -> Iterator[Column]:
        for metric in self.results.metrics:
            unit, score = self.results.unit_of(metric), f"{self.results.split}/personal/{metric}"
            title, pooled = unit.label(capitalised(metric_title(metric))), leading(metric) == metric
            headings = {score: title} if pooled else {f"{score}_mean": f"{title}, client mean"}
            if metric == self.results.metric:
                headings |= {f"{score}_mean": "Client mean"} if pooled else {score: "All samples"}
                headings |= {f"{score}_worst10": "Worst tenth", f"test_last/personal/{leading(metric)}": "Last rounds"}
                headings[f"{self.results.split}/global/{leading(metric)}"] = "Global model"
            for key, heading in headings.items():
                yield Column(key, heading, self._estimates(key), unit.estimate, self.results.direction(metric))

    def _gain_columns(self) -> Iterator[Column]:
        if (baseline := self.results.baseline) is None:
            return
        gains, unit = list(map(self.results.gains, self.entries)), self.results.unit
        spans = {row: unit.span(*ends) for row, own in enumerate(gains) if (ends := own.interval())}
        means = [own.mean for own in gains]
        yield Column("gain", f"Gain over {baseline.name}", means, lambda value: unit.estimate(value, True), 1, spans)
        if self.results.has_verdicts:
            for verdict in ("helped", "harmed"):
                shares = [Estimate(own.share(verdict)) if own else None for own in gains]
                yield Column(verdict, f"{capitalised(verdict)} (%)", shares, PERCENT.estimate)
        else:
            shares = [Estimate(own.share_below) if own else None for own in gains]
            yield Column("harmed", "Worse at all (%)", shares, PERCENT.estimate)

    def _cost_columns(self) -> Iterator[Column]:
        """The mean cost of the target is given only if every seed reached it."""
        costs = list(map(self.results.costs_of_target, self.entries))
        reached = [Estimate(sum(map(math.isfinite, own))) if own else None for own, _ in costs]
        rounds, sent = ([Estimate.if_finite(pair[place]) for pair in costs] for place in (0, 1))
        epsilons = [None if entry.epsilon is None else Estimate(entry.epsilon) for entry in self.entries]
        passes = [Estimate.if_finite([entry.passes]) for entry in self.entries]
        yield Column("reached_target", "Seeds at target", reached, lambda value: f"{value.mean:.0f}")
        yield Column("rounds_to_target", "Rounds to target", rounds, lambda value: f"{value.mean:,.1f}", -1)
        yield Column("bytes_to_target", "Bytes to target", sent, lambda value: byte_size(value.mean), -1)
        yield Column("epsilon", "ε", epsilons, lambda value: f"{math.ceil(value.mean * 100 - 1e-9) / 100:,.2f}")
        yield Column("passes", "Passes", passes, lambda value: f"{value.mean:,.{int(value.mean < 10)}f}")
        if self.results.compresses:
            yield Column("bytes_up", "Uploaded", self._estimates("bytes_up"), lambda value: byte_size(value.mean))
        yield Column("bytes", "Traffic", self._estimates("bytes"), lambda value: byte_size(value.mean))
        yield Column("seconds", "Time", self._estimates("seconds"), lambda value: duration(value.mean))

    def _estimates(self, name: str) -> list[Estimate | None]:
        return [entry.estimate(name) for entry in self.entries]

    @cached_property
    def grid(self) -> Grid:
        rows, has_settings = [], any(entry.setting for entry in self.entries)
        for row, entry in enumerate(self.entries):
            names = [entry.name, *[describe_setting(entry.setting)] * has_settings]
            cells = [(text, best and not entry.gaps) for text, best in (own.cell(row) for own in self.columns)]
            if cells and entry.failures and not entry.runs:
                cells[0] = entry.gaps[0].partition(" ")[2], False
            rows.append([*((printable(name), False) for name in names), *cells, (entry.status, False)])
        headings = ["Algorithm", *["Setting"] * has_settings, *(column.heading for column in self.columns), "Seeds"]
        return Grid(headings, rows, 1 + has_settings, " ".join(caption(self.results)))

    def records(self) -> pd.DataFrame:
        """A row an algorithm, with unrounded means, each followed by half the width of its interval over seeds."""
        rows, results = [], self.results
        for position, entry in enumerate(results.entries):
            row = _record(entry, {column.key: column.values[position] for column in self.columns})
            if results.has_verdicts:
                row["gain_low"], row["gain_high"] = results.gains(entry).interval() or (math.nan, math.nan)
            if results.trivial is not None and (trivial := results.trivial.estimate(results.headline)):
                row["trivial"] = trivial.mean
            rows.append(row)
        return pd.DataFrame(rows)

    def settings(self) -> pd.DataFrame:
        """A row for each setting that was tried, with its validation score alone."""
        name, rows = self.results.criterion, []
        for entry in self.results.candidates if any(own.setting for own in self.results.candidates) else ():
            row = _record(entry, {name: entry.estimate(name)}) | {"chosen": int(self.results.is_chosen(entry))}
            rows.append(row | {"seed": entry.place[0], "fold": entry.place[1] or math.nan} if entry.place else row)
        return pd.DataFrame(rows)

    def clients(self) -> pd.DataFrame:
        """A row for each algorithm, seed and client."""
        results, frames = self.results, []
        others = [f"{results.split}/personal/{metric}" for metric in results.metrics[1:]]
        columns = ["algorithm", "seed", "client", results.score, *_GAIN_COLUMNS, *others, "trivial"]
        for run, entry in self._runs:
            scores = {name: pd.Series(run.by_client(name), dtype=float) for name in (results.score, *others)}
            rows = pd.DataFrame(scores).reindex([c for c in run.clients if any(c in own for own in scores.values())])
            if (gains := results.gains(entry).seeds.get(run.seed)) is not None:
                rows = rows.join(gains[["gain", "gain_low", "gain_high"]])
                rows["verdict"] = gains["verdict"].where(gains["gain_low"].notna())
            rows["test_samples"] = pd.Series(run.samples, dtype="Int64")
            rows["trivial"] = pd.Series(run.trivial.by_client(results.score) if run.trivial else {}, dtype=float)
            frames.append(rows.assign(algorithm=entry.name, seed=run.seed, client=rows.index).reindex(columns=columns))
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=columns)

    def curves(self) -> pd.DataFrame:
        """A row for each algorithm, seed and round."""
        frames = []
        for run, entry in self._runs:
            rounds = pd.DataFrame({name: run.by_round(name) for name in ("round", *columns_of(run.parts[0].rounds))})
            frames.append(pd.DataFrame({"algorithm": entry.name, "seed": run.seed, **rounds.astype({"round": int})}))
        return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=["algorithm", "seed", "round"])


def _record(entry: Entry, values: Mapping[str, Estimate | None]) -> dict[str, Any]:
    status = "failed" if entry.failures else "unfinished" if entry.unfinished else "finished"
    row: dict[str, Any] = {"algorithm": entry.name, "setting": describe_setting(entry.setting), "status": status}
    row |= {"seeds": len(entry.runs), "failed": len(entry.failures), "unfinished": entry.unfinished}
    for key, value in values.items():
        mean, margin = value or Estimate(math.nan)
        row |= {key: mean, f"{key}_ci95": math.nan if margin is None else margin}
    return row


class Cell(NamedTuple):
    """One client under one algorithm, as text. What does not apply is empty."""

    score: str = "–"
    gain: str = ""
    interval: str = ""
    verdict: str = ""


class ClientTable:
    """Each client's scores and gains under each algorithm and the trivial predictor, as means over seeds."""

    def __init__(self, results: Results) -> None:
        trivial = [results.trivial] if results.trivial and results.trivial.estimate(results.score) else []
        self.results, self.entries = results, [*results.scored, *trivial]
        self.scores = {e: _means(run.by_client(results.score) for run in e.runs) for e in self.entries}
        first = results.scored[0].runs if results.scored else []
        self.samples = _means(run.samples for run in first)
        self.training_samples = _means(run.by_client("train_samples") for run in first)
        scored = {client for own in (self.samples, *self.scores.values()) for client in own}
        self.clients = [client for client in self.training_samples if client in scored]
        self._gains = {e: gains.clients.to_dict("index") for e in self.entries if (gains := results.gains(e))}

    def cell(self, client: str, entry: Entry) -> Cell:
        if client not in self.scores[entry]:
            return Cell()
        unit, found = self.results.unit, self._gains.get(entry, {}).get(client)
        cell = Cell(unit.number(self.scores[entry][client]), unit.number(found["gain"], signed=True) if found else "")
        if found is None or math.isnan(found["gain_low"]):
            return cell
        return cell._replace(interval=unit.span(found["gain_low"], found["gain_high"]), verdict=found["verdict"])

    @cached_property
    def best(self) -> Entry:
        """The algorithm with the best client mean. The baseline and Pooled come last."""
        others = [entry for entry in self.results.scored if entry is not self.results.baseline]
        others = [entry for entry in others if entry.runs[0].algorithm != "Pooled"] or others or self.results.scored
        return max(others, key=lambda entry: self.results.sign * statistics.fmean(self.scores[entry].values() or [0]))

    @cached_property
    def listed(self) -> list[str]:
        """All clients or, of many, those that the best algorithm serves worst: first the harmed, and then by gain."""
        gains, scores = self._gains.get(self.best, {}), self.scores[self.best]

        def merit(client: str) -> tuple[bool, float]:
            found = gains.get(client, {})
            return found.get("verdict") != "harmed", found.get("gain", self.results.sign * scores[client])

        return self.clients if len(self.clients) <= _LISTED_CLIENTS else sorted(scores, key=merit)[:_LISTED_CLIENTS]

    def latex(self) -> str:
        results, sizes, rows = self.results, self.samples or self.training_samples, []
        for client in self.clients:
            cells = (self.cell(client, entry) for entry in self.entries)
            scores = [cell.score + _MARKS.get(cell.verdict, "") for cell in cells]
            rows.append([(text, False) for text in (client, f"{sizes.get(client, 0):,.0f}", *scores)])
        text = f"{results.unit.label(capitalised(results.metric_title))} of each client."
        if results.has_verdicts and results.baseline is not None:
            text += f" An arrow marks a gain over {results.baseline.name} whose paired 95% interval leaves out zero."
        size = "Test samples" if self.samples else "Training samples"
        return Grid(["Client", size, *(entry.name for entry in self.entries)], rows, 1, text).latex(results.title)


def _means(seeds: Iterable[Mapping[str, float]]) -> dict[str, float]:
    return pd.DataFrame([*seeds]).mean().to_dict()


_CSV = {"table": Table.records, "client_scores": Table.clients, "settings": Table.settings, "curves": Table.curves}


class Overview:
    """The results of each cell, and its :class:`Table`. ``options`` are those of :func:`read_cells`."""

    def __init__(self, folder: Path, **options: Any) -> None:
        self.folder, self.cells = folder, read_cells(folder, **options)
        self.tables, self.varies = list(map(Table, self.cells)), bool(self.cells[0].cell)

    def frame(self, name: str) -> pd.DataFrame:
        """The contents of the CSV file of this name, with a column for each varied key after the algorithm's."""
        frames = list(map(_CSV[name], self.tables))
        for frame, results in zip(frames, self.cells, strict=True):
            for place, (key, value) in enumerate(results.cell.items() if len(frame) else (), 1):
                frame.insert(place, key, value)
        return pd.concat(list(filter(len, frames)) or frames[:1], ignore_index=True)

    @cached_property
    def notes(self) -> list[str]:
        """The cells' notes. One that does not hold for all of them says for which."""
        cells: dict[str, list[str]] = {}
        for table in self.tables:
            for note in table.notes:
                cells.setdefault(note, []).append(table.results.title)
        return [f"With {'; '.join(own)}: " * (len(own) < len(self.cells)) + note for note, own in cells.items()]

    @cached_property
    def grids(self) -> list[Grid]:
        """A paper's tables, with a column a cell: the scores and, with a target, the rounds and bytes to reach it."""
        titles, measures = [cell.title for cell in self.cells], list(map(_measure, self.cells))
        headings = [", ".join(filter(None, pair)) for pair in zip(titles, measures, strict=True)]
        grids = [self._grid(_score, headings if len(set(measures)) > 1 else titles, paper_caption(measures))]
        if self.cells[0].design.target is not None:
            grids.append(self._grid(_cost, titles, " ".join(dict.fromkeys(map(target_caption, self.cells)))))
        return grids

    def _grid(self, cell: Callable[[Results, Entry], tuple[str, bool]], headings: Sequence[str], text: str) -> Grid:
        methods = zip(*(results.entries for results in self.cells), strict=True)
        rows = [[(entries[0].name, False), *map(cell, self.cells, entries)] for entries in methods]
        return Grid(["Method", *(heading or "Mean" for heading in headings)], rows, 1, text)

    def markdown(self) -> str:
        parts = []
        for table in self.tables:
            parts += [f"## {markdown(table.results.title)}\n"] * self.varies
            parts += [table.grid.markdown(), *(f"{markdown(note)}\n" for note in table.notes)]
        return "\n".join(parts)

    def paper_markdown(self) -> str:
        return "\n".join([*(grid.markdown() for grid in self.grids), markdown(protocol(self.cells)) + "\n"])

    def print(self) -> None:
        console = Console(highlight=False, markup=False, emoji=False)
        for grid in self.grids if self.varies else [self.tables[0].grid]:
            grid.print(console)
        console.print(*map(printable, self.notes), sep="\n")

    def write(self) -> None:
        """Write the tables, the curves and the paper's pages."""
        texts = {"table.md": self.markdown(), "paper.md": self.paper_markdown()}
        texts["paper.tex"] = latex_document(self.grids, protocol(self.cells))
        texts["table.tex"] = "\n".join(table.grid.latex(table.results.title) for table in self.tables)
        texts["clients.tex"] = "\n".join(ClientTable(results).latex() for results in self.cells)
        for name in _CSV:
            if len(frame := self.frame(name).astype(object)):
                texts[f"{name}.csv"] = csv_text(frame.where(frame.notna(), None).to_dict("records"), list(frame))
        for path in (self.folder / name for name in ("paper.tex", "paper.md")):
            if path.exists() and path.read_bytes()[:10] != texts[path.name].encode()[:10]:
                raise FileExistsError(f"{path} was not written by plfed. Move it, and repeat the command.")
        for name, text in texts.items():
            replace_file(self.folder / name, text)


def tabulate(folder: Path) -> Overview:
    """Write the study's tables from the runs that have finished."""
    with study_lock(folder):
        (overview := Overview(folder)).write()
    return overview


def _measure(results: Results) -> str:
    """The leading score in words, such as ``test accuracy (%)``."""
    mean = "client mean " * (results.headline != results.score)
    return results.unit.label(f"{mean}{results.split_name} {results.metric_title}")


def _score(results: Results, entry: Entry) -> tuple[str, bool]:
    """Only a method with all its seeds can be marked, as a mean without the bad runs flatters."""
    gaps = ", ".join(entry.gaps)
    if (value := entry.estimate(results.headline)) is None:
        return gaps or "no score", False
    values, text = [run.summary[results.headline] for run in entry.runs], results.unit.number(value.mean)
    text += f" ± {results.unit.number(statistics.stdev(values))}" if len(values) > 1 else ""
    return (f"{text} ({gaps})", False) if gaps else (text, entry in results.leaders)


def _cost(results: Results, entry: Entry) -> tuple[str, bool]:
    rounds, sent = results.costs_of_target(entry)
    if not rounds:
        return ", ".join(entry.gaps) or "–", False
    if (reached := sum(map(math.isfinite, rounds))) == len(rounds):
        text = f"{statistics.fmean(rounds):,.1f} ({byte_size(statistics.fmean(sent))})"
    else:
        text = f"{reached} of {len(rounds)} seeds" if reached else "never"
    return ", ".join([text, *entry.gaps]), False
