"""CSV files in which a spreadsheet finds nothing to run."""

import csv
import io
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

_FORMULA = re.compile(r"'*\s*[=+\-@\t\r]")
_NUMBER = re.compile(r"-\d+(\.\d+)?")


def escape_cell(value: Any) -> Any:
    """Put an apostrophe before text that a spreadsheet would take for a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value) else value


def unescape_cell(text: str) -> str:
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
    return list(parse_csv(path.read_bytes())[1])


def parse_csv(contents: bytes) -> tuple[list[str], Iterator[dict[str, str]]]:
    """The columns, and the rows of :func:`read_csv` one at a time."""
    lines = filter(None, csv.reader(io.TextIOWrapper(io.BytesIO(contents), "utf-8", newline="")))
    names = [unescape_cell(name) for name in next(lines, ())]
    cells = (zip(names, line, strict=False) for line in lines)
    return names, ({name: unescape_cell(c) if c[0] == "'" else c for name, c in row if c} for row in cells)
