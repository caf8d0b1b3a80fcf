"""CSV files in which a spreadsheet finds nothing to run."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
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
    return list(dict.fromkeys(name for row in rows for name in row))


def csv_text(rows: Iterable[Mapping[str, Any]], columns: Sequence[str], header: bool = True) -> str:
    """Rows as CSV, with an empty cell for what a row lacks."""
    writer = csv.writer(text := io.StringIO())
    if header:
        writer.writerow(map(escape_cell, columns))
    writer.writerows([escape_cell(row.get(column, "")) for column in columns] for row in rows)
    return text.getvalue()


def read_csv(path: Path) -> list[dict[str, str]]:
    """The rows of a file from :func:`csv_text`, without their empty cells."""
    with path.open(newline="", encoding="utf-8") as file:
        return [{unescape_cell(k): unescape_cell(v) for k, v in row.items() if v} for row in csv.DictReader(file)]
