"""Gathers a file's rows into columns: finds the header, and leaves out the title, the notes and the totals."""

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from plfed.data.io.files import CURRENT_RULES, FIRST_RULES
from plfed.data.io.tables.sheet import Column, Sheet, TableFile, column_key, tidy

log = logging.getLogger("plfed")

TITLE_ROWS = 100
_SPARE_BYTES = 10**8  # No text file of this size can pass the limit of cells.
# pandas writes its row numbers under no name, and calls that column "Unnamed: 0" when it reads it back.
NAMELESS = re.compile(r"|unnamed: \d+|index level \d+")
MAX_CELLS = 100_000_000
_SUMS = frozenset({"total", "totals", "grand total", "grand totals", "sum", "summe", "gesamt"})
TOTALS = _SUMS | {"subtotal", "average", "avg", "mean", "median", "mittelwert", "durchschnitt", "moyenne"}

Row = tuple[int, list[Any]]  # A row's number and its cells.
Rows = Iterator[Row]


class NoSuchTable(ValueError):
    """A file is empty, or lacks a column that is needed."""


class Header(NamedTuple):
    """The columns' names, how many of the required ones are among them, and the position of the first row below."""

    names: Sequence[Any]
    found: int
    end: int


def filled(row: Sequence[Any]) -> int:
    """How many of a row's cells are not empty."""
    return sum(tidy(cell) != "" for cell in row)


@dataclass
class Wanted:
    """Which columns to read, and for what.

    Attributes:
        required: The columns that must be there. They show which row is the header.
        keep: If given, the only columns to use.
        ignore: The columns not to learn from.
        rules: The version of the reading rules.
        to_predict: Whether the rows are new input. Each then counts, however empty it is.
        label: The column that new input without a header may lack.
        optional_in_tests: A required column that a file of test or validation rows may lack.
        met: The name of each column that some file had, by its key.
    """

    required: Sequence[str]
    keep: Collection[str] | None = None
    ignore: Collection[str] = ()
    rules: int = CURRENT_RULES
    to_predict: bool = False
    label: str | None = None
    optional_in_tests: str | None = None
    met: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._kept, self._ignored = set(map(column_key, self.keep or ())), set(map(column_key, self.ignore))

    def ignores(self, key: str) -> bool:
        """Whether a column is not used. It is still read from a file of moderate size, as it may be a group's id."""
        return key in self._ignored or (self.keep is not None and key not in self._kept)

    def find_header(self, rows: Sequence[Sequence[Any]], names: Sequence[str] | None = None) -> Header:
        """The first row with the most required names; or ``names``, unless such a row mostly consists of them."""
        best, header = (-1, False), Header((), 0, 0)
        required = list(map(column_key, self.required))
        for position, row in enumerate(rows):
            keys = set(map(column_key, row))
            if (merit := (sum(key in keys for key in required), filled(row) > 1)) > best:
                best, header = merit, Header(row, merit[0], position + 1)
            if best == (len(required), True):
                break
        if names is None:
            return header
        known = set(map(column_key, names))
        if 2 * sum(column_key(cell) in known for cell in header.names) > filled(header.names):
            return header
        if self.label is not None and max(map(len, rows), default=0) == len(names) - 1:
            names = [name for name in names if column_key(name) != column_key(self.label)]
        return Header(names, sum(key in known for key in required), 0)

    def select(self, file: TableFile, header: Sequence[Any]) -> dict[str, int]:
        """The position of each column to read."""
        keys = list(map(column_key, header))
        required = [name for name in self.required if file.split == "train" or name != self.optional_in_tests]
        if missing := [name for name in required if column_key(name) not in keys]:
            names = ", ".join(repr(str(cell)[:40]) for cell in header[:40] if cell != "")
            raise NoSuchTable(
                f"{file.path} has no column {' or '.join(map(repr, missing[:5]))}. Its header seems to be: {names}. "
                "Check the name. If no row names the columns, set `column_names`; if the names are cut wrongly or "
                "garbled, set `separator` or `encoding`."
            )
        positions: dict[str, int] = {}
        may_spare = self.rules == CURRENT_RULES and not self.to_predict
        for position, key in enumerate(keys):
            self.met.setdefault(key, str(header[position]))
            ignored = self.ignores(key)
            if NAMELESS.fullmatch(key) or (ignored and not (may_spare and file.path.stat().st_size <= _SPARE_BYTES)):
                continue
            if positions.setdefault(key, position) != position and not ignored:
                both = f"columns {positions[key] + 1} and {position + 1}"
                raise ValueError(f"{file.path}: {both} are both called {header[position]!r}. Rename one.")
        return positions


def check_cells(file: TableFile, cells: int) -> None:
    if cells > MAX_CELLS:
        advice = "Use fewer rows, or name the columns to read in `feature_columns`."
        raise ValueError(f"{file.path} has more than {MAX_CELLS:,} cells, which is the limit. {advice}")


def collect(file: TableFile, rows: Rows, wanted: Wanted, counts: tuple[int, int] | None = None) -> Sheet:
    """The wanted columns of ``rows``. For a text file, ``counts`` are those of its lines and its separators."""
    top = list(islice(rows, TITLE_ROWS))
    if not any(filled(row) for _, row in top):
        raise NoSuchTable(f"{file.path} is empty. Give a table with a header and rows.")
    header = wanted.find_header([row for _, row in top], file.format.column_names)
    names = [tidy(cell) for cell in header.names]
    selected = wanted.select(file, names)
    _report_top(file, top, header, wanted)
    if counts:  # A line may be empty or a part of a cell, so the separators have a say.
        check_cells(file, (min(counts[0], counts[1] // max(len(names) - 1, 1)) - TITLE_ROWS) * len(selected))
    pieces: dict[str, list[Any]] = {key: [] for key in selected}
    data, lines, count = _data_rows(file, chain(top[header.end :], rows), header.names, wanted), [], 0
    while chunk := list(islice(data, 250)):
        check_cells(file, (count := count + len(chunk)) * len(selected))
        lines.append(np.array([line for line, _ in chunk], np.int32))
        cells = list(zip(*(row for _, row in chunk), strict=False))
        for key, index in selected.items():
            pieces[key] += [pa.array(cells[index], pa.string())] if counts else cells[index]
    if not lines:
        raise ValueError(f"{file.path} has a header and no rows. Add rows, or remove the file.")
    column_of = Column.of_texts if counts else Column.of_values
    columns = {key: column_of(str(names[index]), pieces.pop(key)) for key, index in selected.items()}
    return Sheet.of(file, columns, np.concatenate(lines))


def _report_top(file: TableFile, top: list[Row], header: Header, wanted: Wanted) -> None:
    """Say what is passed over at the top: rows above the header, and columns that it does not name."""
    file.layout.append(f"header in row {top[header.end - 1][0]}" if header.end else "no header")
    above = [line for line, row in top[: max(header.end - 1, 0)] if filled(row) >= max(filled(header.names), 2)]
    if above:
        log.warning("%s: left out the rows %s, which stand above the header. Move any data below.", file.path, above)
    below = [row for _, row in top[header.end :]]
    for position, name in enumerate(header.names):
        if NAMELESS.fullmatch(column_key(name)) and any(filled(row[position : position + 1]) for row in below):
            file.layout.append(f"column {position + 1} has no name and is left out")
            if position and wanted.keep is None:  # A first column without a name numbers the rows.
                log.warning("%s: left out column %d, which has no name. Name it to use it.", file.path, position + 1)


def _data_rows(file: TableFile, rows: Rows, header: Sequence[Any], wanted: Wanted) -> Rows:
    """The rows that hold data: not empty rows, repeats of the header, notes or closing totals."""
    named = [index for index, cell in enumerate(header) if tidy(cell) != ""]
    skip, first_rules = file.format.skip_notes, wanted.rules == FIRST_RULES
    totals = () if wanted.to_predict or not skip else _SUMS if first_rules else TOTALS
    width, first, last = len(header), 0 if first_rules else named[0], named[-1]
    held: list[tuple[str, Row]] = []
    seen: set[str] = set()
    notes: list[int] = []
    for line, row in rows:
        if len(row) != width or row[0] == header[0] or not last or not str(row[last]).strip():
            if list(row) == list(header) or not (filled(row) or (wanted.to_predict and len(row) > last)):
                continue
            if skip and _is_note(row, named, wanted.to_predict):
                notes.append(line)
                continue
            if len(row) <= last or filled(row[width:]):
                cause = f"{file.path}, row {line}: the header has {last + 1} cells and this row has {len(row)}."
                raise ValueError(f"{cause} Give each column a cell, and quote a cell that contains the separator.")
        if (word := str(row[first]).strip().lower().removesuffix(":")) in totals:
            held.append((word, (line, row)))
            continue
        if held:
            seen.update(word for word, _ in held)
            yield from (item for _, item in held)
            held = []
        yield line, row
    uses = Counter(word for word, _ in held)
    for word, item in held:
        # A word that begins other rows too, such as the rating Average, is a value.
        if item is held[-1][1] if first_rules else word not in seen and uses[word] == 1:
            notes.append(item[0])
        else:
            yield item
    if notes:
        file.layout.append(f"{len(notes):,} rows of notes or totals left out")
        message = "%s: left out %d rows of notes or totals: %s. If they are data, set `skip_notes` to false."
        log.warning(message, file.path, len(notes), sorted(notes)[:10])


def _is_note(row: Sequence[Any], named: list[int], to_predict: bool) -> bool:
    """Whether a row is a comment, or a lone text at the left. In new input, only a short row of words can be."""
    short, start = len(row) <= named[-1], row[0]
    if short and str(start).startswith("#"):
        return True
    lone = len(named) > 2 and isinstance(start, str) and start != "" and filled(row) == 1
    return lone and (not to_predict or (short and any(map(str.isalpha, start))))
