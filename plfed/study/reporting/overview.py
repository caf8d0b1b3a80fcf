"""All cells of a study together: their rows of data, their notes, and the files that hold them."""

from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
from rich.console import Console

from plfed.runs.csv_files import csv_text
from plfed.study.analysis.results import read_cells
from plfed.study.reporting.client_tables import ClientTable, client_scores
from plfed.study.reporting.markup import markdown, print_table
from plfed.study.reporting.paper import Paper
from plfed.study.reporting.tables import Table
from plfed.study.units import printable
from plfed.utils.atomic import replace_file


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
