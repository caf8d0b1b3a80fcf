"""What a paper prints: the table of methods by cells, the cost of reaching the target, and the protocol."""

import statistics
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property

from plfed.study.analysis.selection import Entry
from plfed.study.configs import value_of
from plfed.study.reporting.caveats import listed
from plfed.study.reporting.markup import Grid, latex, latex_document, markdown
from plfed.study.reporting.tables import Table
from plfed.study.units import capitalised, printable

_COLUMNS_ON_A_PAGE = 6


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
