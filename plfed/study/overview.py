"""All cells of a study together: their rows of data, their notes, a paper's table and protocol, and the files."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console

from plfed.runs.csv_files import csv_text
from plfed.study.configs import value_of
from plfed.study.formatting import Grid, capitalised, latex, latex_document, markdown, print_table, printable
from plfed.study.records import Entry
from plfed.study.remarks import listed
from plfed.study.results import read_cells
from plfed.study.tables import ClientTable, Table, client_scores
from plfed.utils.atomic import replace_file

_COLUMNS_ON_A_PAGE = 6


class Overview:
    """A :class:`Table` for each cell. ``options`` are those of :func:`read_cells`."""

    def __init__(self, folder: Path, **options: Any) -> None:
        self.folder, self.tables = folder, list(map(Table, read_cells(folder, **options)))
        self.paper, self.varies = Paper(self.tables), bool(self.tables[0].results.cell)

    def frame(self, name: str) -> pd.DataFrame:
        """The contents of the CSV file of this name, with a column for each varied key after the algorithm's."""
        frames = []
        for table in self.tables:
            if len(frame := _FRAMES[name](table)):
                for place, (key, value) in enumerate(table.results.cell.items(), 1):
                    frame.insert(place, key, value)
                frames.append(frame)
        return pd.concat(frames, ignore_index=True) if frames else _FRAMES[name](self.tables[0])

    @cached_property
    def notes(self) -> list[str]:
        """The cells' notes. One that does not hold for all of them says for which."""
        cells: dict[str, list[str]] = {}
        for table in self.tables:
            for note in table.notes:
                cells.setdefault(note, []).append(table.results.title)
        return [
            note if len(own) == len(self.tables) else f"With {'; '.join(own)}: {note}" for note, own in cells.items()
        ]

    def markdown(self) -> str:
        return "\n".join(
            f"## {markdown(printable(table.results.title))}\n\n" * self.varies + table.markdown()
            for table in self.tables
        )

    def print(self) -> None:
        console = Console(highlight=False, markup=False, emoji=False)
        for grid in self.paper.grids if self.varies else [self.tables[0].grid]:
            print_table(grid, console)
        console.print(*map(printable, self.notes), sep="\n")

    def write(self) -> None:
        """Write the tables, the curves and the paper's pages."""
        texts = {"table.md": self.markdown(), "paper.md": self.paper.markdown(), "paper.tex": self.paper.latex()}
        texts["table.tex"] = "\n".join(table.grid.latex(table.results.title) for table in self.tables)
        texts["clients.tex"] = "\n".join(ClientTable(own.results, own.unit).latex() for own in self.tables)
        for name in _FRAMES:
            if len(frame := self.frame(name).astype(object)):
                texts[f"{name}.csv"] = csv_text(frame.where(frame.notna(), None).to_dict("records"), list(frame))
        for path in (self.folder / name for name in ("paper.tex", "paper.md")):
            if path.exists() and path.read_bytes()[:10] != texts[path.name].encode()[:10]:
                raise FileExistsError(f"{path} was not written by plfed. Move it, and repeat the command.")
        for name, text in texts.items():
            replace_file(self.folder / name, text)


def _frame(rows: list[dict[str, Any]]) -> pd.DataFrame:
    return pd.DataFrame([{key: float("nan") if v is None else v for key, v in row.items()} for row in rows])


def _curves(table: Table) -> pd.DataFrame:
    frames = []
    for algorithm, run in ((entry.name, run) for entry in table.results.entries for run in entry.runs):
        rounds = pd.DataFrame({name: run.by_round(name) for name in ("round", *run.parts[0].round_columns)})
        frames.append(pd.DataFrame({"algorithm": algorithm, "seed": run.seed, **rounds.astype({"round": int})}))
    return pd.concat(frames, ignore_index=True) if frames else pd.DataFrame(columns=["algorithm", "seed", "round"])


_FRAMES: dict[str, Callable[[Table], pd.DataFrame]] = {
    "table": lambda table: _frame(table.records()),
    "client_scores": lambda table: client_scores(table.results),
    "settings": lambda table: _frame(table.settings()),
    "curves": _curves,
}


class Paper:
    """The summary of a study's ``tables``, of which each is one column."""

    def __init__(self, tables: Sequence[Table]) -> None:
        self.tables, self.design = tables, tables[0].results.design
        self._runs = [run for table in tables for run in table.results.runs]

    @cached_property
    def grids(self) -> list[Grid]:
        """The scores and, with a target, the rounds and bytes to reach it."""
        measures = list(dict.fromkeys(table.measure for table in self.tables))
        caption = (
            f"{capitalised(listed(measures))}: the mean ± the standard deviation over seeds. Bold marks the best of a "
            "column, and each method that the seeds or the test samples cannot tell from it (paired, at 95%)."
        )
        grids = [self._grid(_score, caption, len(measures) > 1)]
        if self.design.target is not None:
            caption = " ".join(dict.fromkeys(table.target_caption for table in self.tables))
            grids.append(self._grid(lambda table, entry: (table.cost_of_target(entry), False), caption, False))
        return grids

    def _grid(self, cell: Callable[[Table, Entry], tuple[str, bool]], caption: str, with_measures: bool) -> Grid:
        headings = [
            ", ".join(filter(None, [table.results.title, table.measure * with_measures])) for table in self.tables
        ]
        rows = [
            [(entries[0].name, False), *map(cell, self.tables, entries)]
            for entries in zip(*(table.results.entries for table in self.tables), strict=True)
        ]
        return Grid(["Method", *(own or "Mean" for own in headings)], rows, 1, caption)

    def markdown(self) -> str:
        return "\n".join([*(grid.markdown() for grid in self.grids), markdown(self.protocol) + "\n"])

    def latex(self) -> str:
        parts = [part for grid in self.grids for part in grid.split(_COLUMNS_ON_A_PAGE)]
        return latex_document(
            [*(part.latex_float() for part in parts), rf"\paragraph{{Protocol.}} {latex(self.protocol)}"]
        )

    @cached_property
    def protocol(self) -> str:
        """What was done, from the runs' own files."""
        return printable(" ".join([*self._data(), *self._tuning(), *self._gaps(), *self._versions()]))

    def _data(self) -> Iterator[str]:
        if not (runs := self._runs):
            return
        results, seeds = self.tables[0].results, sorted({run.seed for run in runs})
        sizes = [[size for size in run.by_client("train_samples").values() if size] for run in runs]
        sources = list(dict.fromkeys(filter(None, (table.results.data_name for table in self.tables))))
        yield (
            f"Each method trained for {_range(part.last_round for run in runs for part in run.parts)} rounds on "
            f"{_range(map(len, sizes))} clients{f' of {listed(sources)}' if sources else ''}, with "
            f"seed{'s' * (len(seeds) > 1)} {listed(list(map(str, seeds)))}."
        )
        if all(table.results.has_same_data for table in self.tables):
            yield "For each seed, all methods had the same clients and splits."
        partitions = (value_of(config, "data.partition") for own in self.tables for config in own.results.configs)
        if rules := {own["class_path"].rpartition(".")[2] for own in partitions if isinstance(own, dict)}:
            yield f"The partition was {listed(sorted(rules), 'or')}."
        for key, values in self.design.vary.items():
            kept = {own.name for table in self.tables for own in table.results.candidates if key not in own.cell}
            yield f"{key} was {listed(list(map(str, values)), 'or')}" + (
                f", which does not apply to {listed(sorted(kept))}." if kept else "."
            )
        text = f"The clients trained on {_range(map(sum, sizes))} samples"
        if all(validated := [run.parts[0].assessment.get("val_samples") for run in runs]):
            text += f", kept {_range(filter(None, validated))} more for validation"
        if all(run.samples for run in runs):
            text += f", and were scored on {_range(sum(run.samples.values()) for run in runs)} "
            text += f"{results.split_name} samples"
        yield text + f", by {results.folds}-fold cross-validation within each client" * bool(results.folds) + "."

    def _tuning(self) -> Iterator[str]:
        results = self.tables[0].results
        by = listed(list(dict.fromkeys(table.criterion for table in self.tables)))
        tried: dict[str, list[str]] = {}
        for entry in results.entries:
            for option, space in results.tried(entry).items():
                values = ", ".join(map(str, space)) if isinstance(space, list) else f"{space['low']} to {space['high']}"
                tried.setdefault(f"{option.removeprefix('algorithm.')} ({values})", []).append(entry.name)
        if results.is_tuned:
            spaces = [
                own if len(names) == len(results.entries) else f"{own} for {listed(names)}"
                for own, names in tried.items()
            ]
            places = ["seed"] * self.design.per_seed + ["fold"] * bool(results.folds) + ["column"] * bool(results.cell)
            how = "A search" if any(own.space for own in results.candidates) else "A grid"
            tuned = [count for count in results.tries.values() if count > 1]
            yield (
                f"{how} over {'; '.join(spaces)} gave each {'tuned ' * (len(tuned) < len(results.tries))}method "
                f"{_range(tuned)} settings. The one with the best {by} was chosen"
                f"{f' anew for each {listed(places)}' if places else ''}."
            )
        else:
            yield "No setting was tuned."
        yield (
            "The last round was scored."
            if self.design.select == "last"
            else f"The round with the best {by} was scored."
        )

    def _gaps(self) -> Iterator[str]:
        candidates = [own for table in self.tables for own in table.results.candidates]
        if failed := sum(len(own.failures) for own in candidates):
            yield f"{failed:,} of the runs diverged or failed; a cell that lacks a seed says so."

    def _versions(self) -> Iterator[str]:
        summaries = [run.summary for run in self._runs]
        versions = [
            f"{name} {listed(sorted(found))}"
            for name in ("plfed", "torch", "Lightning", "Python")
            if (found := {str(own[key]) for own in summaries if (key := f"{name.lower()}_version") in own})
        ]
        if versions:
            yield f"The runs used {listed(versions)}."


def _score(table: Table, entry: Entry) -> tuple[str, bool]:
    """Only a method with all its seeds can be marked, as a mean without the bad runs flatters."""
    results, gaps = table.results, ", ".join(entry.gaps)
    if (value := entry.estimate(results.headline)) is None:
        return gaps or "no score", False
    values, text = [run.summary[results.headline] for run in entry.runs], table.unit.number(value.mean)
    text += f" ± {table.unit.number(statistics.stdev(values))}" if len(values) > 1 else ""
    return (f"{text} ({gaps})", False) if gaps else (text, entry in results.leaders)


def _range(values: Iterable[float]) -> str:
    low, *_, high = sorted(list(values) * 2)
    return f"{low:,.0f}" if low == high else f"{low:,.0f} to {high:,.0f}"
