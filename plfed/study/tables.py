"""The table of a study: in the terminal, and as CSV, Markdown and LaTeX."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table as RichTable
from rich.text import Text

from plfed.atomic import replace_file
from plfed.runs.csv_files import columns_of, csv_text
from plfed.study.folder import describe_setting
from plfed.study.results import Entry, Estimate, Results
from plfed.study.units import PERCENT, Unit, byte_size, capitalised, duration, metric_title, printable

_LATEX = {
    **{char: f"\\{char}" for char in "&%$#_{}"},
    **{"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"},
    **{"<": r"\textless{}", ">": r"\textgreater{}", "±": r"$\pm$", "–": "--", "[": "{[}", "]": "{]}"},
}


@dataclass
class Column:
    """A measure of each entry. ``key`` names it in the CSV file, and ``sign`` says which value is best, if any."""

    key: str
    heading: str
    values: list[Estimate | None]
    show: Callable[[Estimate], str]
    sign: int = 0

    def is_best(self, row: int) -> bool:
        means = [self.sign * value.mean for value in self.values if value is not None]
        own = self.values[row]
        return bool(self.sign) and len(means) > 1 and own is not None and self.sign * own.mean == max(means)


class Table:
    """A row for each algorithm, at its chosen setting."""

    def __init__(self, results: Results) -> None:
        self.results, self.entries = results, results.entries
        typical = [abs(value.mean) for entry in self.entries if (value := entry.estimate(results.score))]
        self.unit = Unit.of(results.metric, min(typical, default=1.0))
        self.columns = [column for column in self._columns() if any(column.values)]
        self._has_settings = any(entry.setting for entry in self.entries)

    def _columns(self) -> Iterator[Column]:
        results, unit, score = self.results, self.unit, self.results.score
        scores = {
            score: unit.label(capitalised(metric_title(results.metric))),
            f"test_last/personal/{results.metric}": "Last rounds",
            f"{score}_mean": "Client mean",
            f"{score}_worst10": "Worst tenth",
            score.replace("/personal/", "/global/"): "Global model",
        }
        for key, heading in scores.items():
            yield Column(key, heading, [entry.estimate(key) for entry in self.entries], unit.estimate, results.sign)
        if results.baseline is not None:
            gains, harms = map(list, zip(*map(results.gain_and_harm, self.entries), strict=True))
            yield Column("gain", f"Gain over {results.baseline.name}", gains, lambda v: unit.estimate(v, True), 1)
            yield Column("harmed", "Harmed (%)", harms, PERCENT.estimate, -1)
        yield Column("bytes", "Traffic", list(map(_traffic, self.entries)), lambda value: byte_size(value.mean))
        yield Column("seconds", "Time", [e.estimate("seconds") for e in self.entries], lambda v: duration(v.mean))

    @property
    def caption(self) -> str:
        results = self.results
        split = "Test" if results.split == "test" else "Validation"
        text = f"{split} {metric_title(results.metric)} of each client's own model after the last round"
        if any(len(entry.runs) > 1 for entry in self.entries):
            text += ": the mean over seeds ± its 95% interval"
        return f"{text}.{' Settings were chosen on validation data.' * (len(results.candidates) > len(self.entries))}"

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
        cells = [(printable(name), False) for name in names]
        for column in self.columns:
            missing = "failed" if column is self.columns[0] and entry.failures and not entry.runs else "–"
            cells.append(
                (missing if (value := column.values[row]) is None else column.show(value), column.is_best(row))
            )
        return [*cells, (entry.status, False)]

    def _rows(self, escape: Callable[[str], str], bold: str) -> list[list[str]]:
        rows = map(self.cells, range(len(self.entries)))
        return [[bold % escape(text) if best else escape(text) for text, best in cells] for cells in rows]

    def csv(self) -> str:
        """Unrounded means, each followed by half the width of its interval."""
        rows = [_identity(entry) for entry in self.entries]
        keys = list(rows[0])
        for column in self.columns:
            keys += [column.key, f"{column.key}_ci95"]
            for row, value in zip(rows, column.values, strict=True):
                row.update(zip(keys[-2:], value or (), strict=False))
        return csv_text(rows, keys)

    def markdown(self) -> str:
        rule = ["---"] * self.text_columns + ["---:"] * (len(self.headings) - self.text_columns)
        rows = [list(map(_markdown, self.headings)), rule, *self._rows(_markdown, "**%s**")]
        notes = [self.caption, *map(printable, self.results.notes)]
        return "".join(f"| {' | '.join(row)} |\n" for row in rows) + "".join(f"\n{_markdown(n)}\n" for n in notes)

    def latex(self) -> str:
        def line(cells: Sequence[str]) -> str:
            return " & ".join(cells) + r" \\"

        align = "l" * self.text_columns + "r" * (len(self.headings) - self.text_columns)
        top = [rf"\begin{{tabular}}{{{align}}}", r"\toprule", line(list(map(_latex, self.headings))), r"\midrule"]
        body = map(line, self._rows(_latex, r"\textbf{%s}"))
        comment = f"% {printable(self.caption)} Needs the booktabs package."
        return "\n".join([comment, *top, *body, r"\bottomrule", r"\end{tabular}", ""])

    def print(self) -> None:
        table = RichTable(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
        for position, heading in enumerate(self.headings):
            table.add_column(Text(heading), justify="left" if position < self.text_columns else "right", no_wrap=True)
        for row in range(len(self.entries)):
            table.add_row(*(Text(text, "bold" if best else "") for text, best in self.cells(row)))
        console = Console(highlight=False, markup=False, emoji=False, width=1000)
        console.print(table)
        for note in (self.caption, *self.results.notes):
            console.print(printable(note), soft_wrap=True)

    def write(self, folder: Path) -> None:
        """Write the table in three formats, each client's scores and, for a grid, every setting's validation score."""
        for suffix, text in (("csv", self.csv()), ("md", self.markdown()), ("tex", self.latex())):
            replace_file(folder / f"table.{suffix}", text)
        for name, rows in (("client_scores.csv", self._client_rows()), ("settings.csv", self._setting_rows())):
            if rows:
                replace_file(folder / name, csv_text(rows, columns_of(rows)))

    def _client_rows(self) -> list[dict[str, Any]]:
        rows, score = [], self.results.score
        for entry in self.entries:
            gains = self.results.gains(entry)
            for run in entry.runs:
                own = gains.get(run.seed, {})
                rows += [
                    {"algorithm": entry.name, "seed": run.seed, "client": client, score: value, "gain": own.get(client)}
                    for client, value in run.by_client(score).items()
                ]
        return rows

    def _setting_rows(self) -> list[dict[str, Any]]:
        name, rows = self.results.criterion, []
        for entry in self.results.candidates if self._has_settings else ():
            mean, margin = entry.estimate(name) or (None, None)
            chosen = int(any(entry is own for own in self.entries))
            rows.append(_identity(entry) | {name: mean, f"{name}_ci95": margin, "chosen": chosen})
        return rows


def _identity(entry: Entry) -> dict[str, Any]:
    counts = {"seeds": len(entry.runs), "failed": len(entry.failures), "unfinished": entry.unfinished}
    status = "failed" if entry.failures else "unfinished" if entry.unfinished else "finished"
    return {"algorithm": entry.name, "setting": describe_setting(entry.setting), "status": status, **counts}


def _traffic(entry: Entry) -> Estimate | None:
    totals = [run.summary["bytes_up"] + run.summary["bytes_down"] for run in entry.runs]
    return Estimate.of(totals) if totals else None


def _markdown(text: str) -> str:
    return re.sub(r"[\\`*\[\]|~$]|(?<!\w)_", r"\\\g<0>", text.replace("&", "&amp;").replace("<", "&lt;"))


def _latex(text: str) -> str:
    return re.sub(r"^-(?=\d)", "$-$", "".join(_LATEX.get(char, char) for char in text))
