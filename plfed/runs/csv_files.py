"""CSV files in which a spreadsheet finds nothing to run."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

_FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")
_NUMBER = re.compile(r"-\d+(\.\d+)?")


def escape_cell(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value


def unescape_cell(text: str) -> str:
    """Undo :func:`escape_cell`."""
    return text[1:] if text.startswith("'") and _FORMULA.match(text) else text


def columns_of(rows: Iterable[Mapping[str, Any]]) -> list[str]:
    return list(dict.fromkeys(chain.from_iterable(rows)))


def csv_text(rows: Iterable[Mapping[str, Any]], columns: Sequence[str], header: bool = True) -> str:
    """Rows as CSV, with an empty cell for what a row lacks."""
    writer = csv.writer(text := io.StringIO())
    if header:
        writer.writerow(map(escape_cell, columns))
    cells = (map(row.get, columns) for row in rows)  # The writer leaves None empty.
    writer.writerows([escape_cell(cell) if isinstance(cell, str) else cell for cell in row] for row in cells)
    return text.getvalue()


def read_csv(path: Path) -> list[dict[str, str]]:
    """The rows of a file from :func:`csv_text`, without their empty cells."""
    with path.open(newline="", encoding="utf-8") as file:
        rows = filter(None, csv.reader(file))
        names = [unescape_cell(name) for name in next(rows, ())]
        return [
            {
                name: unescape_cell(cell) if cell[0] == "'" else cell
                for name, cell in zip(names, row, strict=False)
                if cell
            }
            for row in rows
        ]
