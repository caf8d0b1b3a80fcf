"""Reads CSV, TSV, Parquet and xlsx files into cells, finding the separator and the header."""

import csv
import logging
import re
import zipfile
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date
from decimal import Decimal
from itertools import chain, count, islice
from pathlib import Path
from typing import Any

import numpy as np

from plfed.data.io.files import existing, visible_files
from plfed.data.io.tables.sheet import Column, Sheet, column_key, tidy
from plfed.data.io.text import existing_file, read_text

log = logging.getLogger(__name__)

MAX_CELLS = 100_000_000
SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", ".pq", ".xlsx", ".xlsm", ".xls", ".ods")
_SEPARATORS = ",;\t| "
_TITLE_ROWS = 100
_TOTALS = re.compile(r"(grand )?totals?:?|sum:?|summe:?|gesamt:?", re.IGNORECASE)

Rows = Iterator[tuple[int, Sequence[Any]]]


@dataclass
class Wanted:
    """Which columns to read.

    Attributes:
        required: The columns that must be there. They show which row is the header.
        keep: If given, the only columns to read.
        ignore: The columns not to read.
        sheet: The worksheet of an xlsx file.
    """

    required: Sequence[str]
    keep: Collection[str] | None = None
    ignore: Collection[str] = ()
    sheet: str | None = None
    _met: set[str] = field(default_factory=set)

    def check_ignored(self) -> None:
        """Refuse to ignore a column that no file had: the one that was meant would be learned from."""
        if unknown := [name for name in self.ignore if column_key(name) not in self._met]:
            raise ValueError(f"`ignore_columns` has {unknown}, but the columns are {sorted(self._met)[:40]}.")

    def found_in(self, row: Sequence[Any]) -> int:
        """How many of the required columns ``row`` names."""
        keys = {column_key(cell) for cell in row}
        return sum(column_key(name) in keys for name in self.required)

    def select(self, file: Path, header: Sequence[Any]) -> dict[str, int]:
        """The position of each column to read."""
        if missing := [name for name in self.required if column_key(name) not in set(map(column_key, header))]:
            names = ", ".join(repr(str(cell)[:40]) for cell in header[:40] if cell != "")
            raise ValueError(
                f"{file} has no column {' or '.join(map(repr, missing[:5]))}. Its header seems to be: {names}. "
                "Check the name, and that a row at the top names the columns."
            )
        keep, ignore = set(map(column_key, self.keep or ())), set(map(column_key, self.ignore))
        self._met.update(map(column_key, header))
        positions: dict[str, int] = {}
        for position, key in enumerate(map(column_key, header)):
            # pandas writes its row numbers under no name, and calls that column "Unnamed: 0" when it reads it back.
            nameless = re.fullmatch(r"|unnamed: \d+|index level \d+", key)
            if nameless or key in ignore or (self.keep is not None and key not in keep):
                continue
            if positions.setdefault(key, position) != position:
                raise ValueError(
                    f"{file}: columns {positions[key] + 1} and {position + 1} are both called "
                    f"{header[position]!r}. Rename one."
                )
        return positions


def table_files(path: str | Path) -> list[Path]:
    """The file at ``path``, or the tables in the folder there, without hidden files and editors' lock files."""
    if not (folder := existing(path)).is_dir():
        return [folder]
    if not (files := visible_files(folder, SUFFIXES, recursive=False)):
        raise FileNotFoundError(f"{folder} holds no .csv, .tsv, .parquet or .xlsx file. Give one file a client.")
    return files


def read_sheet(file: Path, wanted: Wanted) -> Sheet:
    """Read one file. Its first bytes tell the format, whatever its name."""
    with existing_file(file).open("rb") as stream:
        start = stream.read(4)
    if start == b"PAR1":
        return _read_parquet(file, wanted)
    if start == b"PK\3\4":
        return _read_workbook(file, wanted)
    if start == b"\xd0\xcf\x11\xe0":
        raise ValueError(f"{file} is an old or password-protected Excel file. Save it as plain xlsx or CSV.")
    text = read_text(file)
    separator = max(_SEPARATORS, key=lambda separator: _header(_first_rows(text, separator), wanted)[0])
    sheet = _collect(file, _text_rows(file, text, separator), wanted)
    sheet.semicolons = separator == ";"
    return sheet


def _lines(text: str) -> Iterator[str]:
    return (match.group() for match in re.finditer(r"[^\n]*\n|[^\n]+", text))


def _first_rows(text: str, separator: str) -> Iterator[list[str]]:
    for line in islice(_lines(text), _TITLE_ROWS):
        try:
            yield next(csv.reader([line], delimiter=separator, skipinitialspace=True))
        except csv.Error:
            yield []


def _header(rows: Iterable[Sequence[Any]], wanted: Wanted) -> tuple[tuple[int, bool, int], int]:
    """The likeliest header's merit and position: the first row with the most required names, or else the widest."""
    best, position = (-1, False, 0), 0
    for index, row in enumerate(rows):
        filled = sum(tidy(cell) != "" for cell in row)
        merit = (wanted.found_in(row), filled > 1, filled)
        if merit[:2] > best[:2]:
            best, position = merit, index
    return best, position


def _text_rows(file: Path, text: str, separator: str) -> Rows:
    reader, line = csv.reader(_lines(text), delimiter=separator, skipinitialspace=True, strict=True), 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{file}, row {line}: a quoted cell does not end properly ({error}). Close the quote, and double any "
            "quote inside the cell."
        ) from None


def _collect(file: Path, rows: Rows, wanted: Wanted) -> Sheet:
    top = list(islice(rows, _TITLE_ROWS))
    if not any(tidy(cell) != "" for _, row in top for cell in row):
        raise ValueError(f"{file} is empty. Give a table with a header and rows.")
    position = _header((row for _, row in top), wanted)[1]
    header = [tidy(cell) for cell in top[position][1]]
    selected = wanted.select(file, header)
    # Looking a new cell up gives it the next code.
    books: dict[str, dict[Any, int]] = {key: defaultdict(count().__next__) for key in selected}
    codes: dict[str, list[np.ndarray]] = {key: [] for key in selected}
    lines: list[int] = []
    body = _data_rows(file, chain(top[position + 1 :], rows), top[position][1])
    while chunk := list(islice(body, 20_000)):
        lines += [line for line, _ in chunk]
        _check_size(file, len(lines) * len(selected))
        cells = list(zip(*(row for _, row in chunk), strict=False))
        for key, index in selected.items():
            codes[key].append(np.fromiter(map(books[key].__getitem__, cells[index]), np.int32, len(chunk)))
    if not lines:
        raise ValueError(f"{file} has a header and no rows. Add rows, or remove the file.")
    columns = {
        key: Column(str(header[index]), list(map(tidy, books[key])), np.concatenate(codes[key]))
        for key, index in selected.items()
    }
    return Sheet(columns, [file], np.zeros(len(lines), np.int32), np.array(lines))


def _data_rows(file: Path, rows: Rows, header: Sequence[Any]) -> Rows:
    """The rows that hold data: not empty rows, repeats of the header, notes or a closing total."""
    named = [index for index, cell in enumerate(header) if tidy(cell) != ""]
    held: tuple[int, Sequence[Any]] | None = None
    notes: list[int] = []
    for line, row in rows:
        filled = [cell for cell in row if cell != "" and not (isinstance(cell, str) and cell.isspace())]
        if not filled or (row[0:1] == header[0:1] and list(row) == list(header)):
            continue
        comment = len(row) <= named[-1] and str(row[0]).startswith("#")
        if comment or (len(filled) == 1 and len(named) > 2 and isinstance(filled[0], str) and row[0] != ""):
            notes.append(line)
            continue
        if len(row) <= named[-1] or any(tidy(cell) != "" for cell in row[len(header) :]):
            raise ValueError(
                f"{file}, row {line}: the header has {named[-1] + 1} cells and this row has {len(row)}. Give each row "
                "a cell for each column, and put quotes around a cell that contains the separator."
            )
        if held is not None:
            yield held
        held = line, row
    if held is not None and _TOTALS.fullmatch(str(tidy(held[1][0]))):
        notes.append(held[0])
    elif held is not None:
        yield held
    if notes:
        log.warning("%s: left out %d rows of notes or totals: %s", file, len(notes), sorted(notes)[:10])


def _read_workbook(file: Path, wanted: Wanted) -> Sheet:
    try:
        import openpyxl
    except ImportError:
        raise ImportError(f'Reading {file} needs openpyxl. Install the extra: pip install ".[excel]"') from None

    def rows(page: Any) -> Rows:
        page.reset_dimensions()  # Some writers state them wrongly.
        width = 0
        for line, row in enumerate(page.iter_rows(values_only=True), 1):
            width = max(width, len(row))
            yield line, [*map(_typed, row), *[""] * (width - len(row))]

    try:
        with file.open("rb") as stream:
            pages = openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets
            if wanted.sheet is not None:
                chosen = [page for page in pages if column_key(page.title) == column_key(wanted.sheet)]
            else:
                found = [_header((row for _, row in islice(rows(page), _TITLE_ROWS)), wanted)[0][0] for page in pages]
                chosen = [page for page, names in zip(pages, found, strict=True) if names == max(found)]
                chosen = chosen if max(found) == len(wanted.required) else chosen[:1]
            if len(chosen) != 1:
                raise ValueError(f"{file} has the sheets {[page.title for page in pages]}. Set `sheet` to one of them.")
            return _collect(file, rows(chosen[0]), wanted)
    except (zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:
        raise ValueError(
            f"{file} is not a readable xlsx file ({error}). Unpack it, or save it again as xlsx."
        ) from None


def _read_parquet(file: Path, wanted: Wanted) -> Sheet:
    import pyarrow as pa
    import pyarrow.parquet as pq

    try:
        stored = pq.ParquetFile(file)
        names, length = stored.schema_arrow.names, stored.metadata.num_rows
        selected = wanted.select(file, names)
        _check_size(file, length * len(selected))
        table = stored.read([names[index] for index in selected.values()])
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{file} is not a readable Parquet file ({error}). Copy or save it again.") from None
    if not length:
        raise ValueError(f"{file} has no rows. Add rows, or remove the file.")
    columns = {key: arrow_column(str(file), names[index], table[names[index]]) for key, index in selected.items()}
    return Sheet(columns, [file], np.zeros(length, np.int32), np.arange(1, length + 1))


def arrow_column(source: str, name: str, values: Any) -> Column:
    """The cells of a chunked Arrow array."""
    import pyarrow as pa

    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    if pa.types.is_nested(values.type) or pa.types.is_binary(values.type):
        raise ValueError(f"{source}: column {name!r} holds {values.type}, not single values. Leave it out.")
    if pa.types.is_floating(values.type):
        return Column(name, values.to_numpy(), np.arange(len(values), dtype=np.int32))
    encoded = values.combine_chunks().dictionary_encode(null_encoding="encode")
    return Column(name, [tidy(_typed(cell)) for cell in encoded.dictionary.to_pylist()], encoded.indices.to_numpy())


def _typed(cell: Any) -> Any:
    if cell is None:
        return ""
    if isinstance(cell, Decimal):
        return float(cell)
    return cell if isinstance(cell, int | float | date) and not isinstance(cell, bool) else str(cell)


def _check_size(file: Path, cells: int) -> None:
    if cells > MAX_CELLS:
        raise ValueError(f"{file} has more than {MAX_CELLS:,} cells, which is the limit. Use fewer rows or columns.")
