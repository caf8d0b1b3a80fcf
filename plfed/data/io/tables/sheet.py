"""A table's cells, with enough of their origin to name the file and the row in a message."""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np


def column_key(name: Any) -> str:
    """A column's name without what people vary: letter case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_\-\u200b\ufeff]+", " ", unicodedata.normalize("NFKC", str(name)).casefold()).strip()


def tidy(cell: Any) -> Any:
    """Text without outer spaces and with accents composed; any other value as it is."""
    return unicodedata.normalize("NFC", cell).strip().strip("\u200b\ufeff") if isinstance(cell, str) else cell


@dataclass
class Column:
    """One column. Row ``i`` holds ``cells[codes[i]]``, so that each distinct cell is interpreted once.

    A cell is text, or a number or a ``datetime`` if the file's format has those. An empty cell is ``""``. A column of
    floats from Parquet is kept as an array, with NaN for an empty cell.
    """

    name: str
    cells: Any
    codes: np.ndarray

    @staticmethod
    def join(parts: Sequence["Column"]) -> "Column":
        """The rows of each part in turn."""
        if len(parts) == 1:
            return parts[0]
        starts = np.cumsum([0, *(len(part.cells) for part in parts[:-1])])
        codes = np.concatenate([part.codes + int(start) for part, start in zip(parts, starts, strict=True)])
        if all(isinstance(part.cells, np.ndarray) for part in parts):
            return Column(parts[0].name, np.concatenate([part.cells for part in parts]), codes)
        return Column(parts[0].name, [cell for part in parts for cell in part.cells], codes)


@dataclass
class Sheet:
    """Columns by :func:`column_key`, from one file or several.

    Attributes:
        sources: For each row, the position of its file in ``files``.
        lines: For each row, its number in that file, as an editor or a spreadsheet counts.
        semicolons: Whether cells were separated by semicolons, as they are where the decimal mark is a comma.
    """

    columns: dict[str, Column]
    files: list[Path]
    sources: np.ndarray
    lines: np.ndarray
    semicolons: bool = False

    def __len__(self) -> int:
        return len(self.lines)

    def where(self, row: int) -> str:
        """A row's place, to begin a message with."""
        return f"{self.files[self.sources[row]]}, row {self.lines[row]}"

    def quote(self, column: Column, cell: int) -> str:
        """The first place where one of a column's cells stands, and what it holds."""
        row = int(np.argmax(column.codes == cell))
        return f"{self.where(row)}: column {column.name!r} holds {str(column.cells[cell])[:60]!r}"

    def take(self, rows: np.ndarray) -> "Sheet":
        """The sheet with these rows only."""
        columns = {key: replace(column, codes=column.codes[rows]) for key, column in self.columns.items()}
        return replace(self, columns=columns, sources=self.sources[rows], lines=self.lines[rows])

    @cached_property
    def name(self) -> str:
        """The file, or the folder of the files."""
        return str(self.files[0] if len(self.files) == 1 else self.files[0].parent)

    @staticmethod
    def join(parts: Sequence["Sheet"]) -> "Sheet":
        """The rows of several files, whose columns must be the same, in any order."""
        first = parts[0]
        for part in parts[1:]:
            for has, lacks in ((first, part), (part, first)):
                if names := [column.name for key, column in has.columns.items() if key not in lacks.columns]:
                    raise ValueError(
                        f"{lacks.name} lacks the columns {names}, which {has.name} has. Add them, or list them in "
                        "`ignore_columns`."
                    )
        starts = np.cumsum([0, *(len(part.files) for part in parts[:-1])])
        return Sheet(
            {key: Column.join([part.columns[key] for part in parts]) for key in first.columns},
            [file for part in parts for file in part.files],
            np.concatenate([part.sources + start for part, start in zip(parts, starts, strict=True)]),
            np.concatenate([part.lines for part in parts]),
            any(part.semicolons for part in parts),
        )
