"""Gathers a file's rows into columns, without its title, its notes and its totals."""

import logging
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np
import pyarrow as pa

from plfed.data.io.files import FIRST_RULES
from plfed.data.io.tables.formats import TableFile
from plfed.data.io.tables.header import NAMELESS, TITLE_ROWS, Header, NoSuchTable, Wanted, filled
from plfed.data.io.tables.sheet import Column, Sheet, column_key, tidy

log = logging.getLogger(__name__)

MAX_CELLS = 100_000_000
_SUMS = frozenset({"total", "totals", "grand total", "grand totals", "sum", "summe", "gesamt"})
TOTALS = _SUMS | {"subtotal", "average", "avg", "mean", "median", "mittelwert", "durchschnitt", "moyenne"}

Row = tuple[int, list[Any]]  # A row's number and its cells.
Rows = Iterator[Row]


def check_cells(file: TableFile, cells: int) -> None:
    if cells > MAX_CELLS:
        raise ValueError(
            f"{file.path} has more than {MAX_CELLS:,} cells, which is the limit. Use fewer rows, or name the columns "
            "to read in `feature_columns`."
        )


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
            pieces[key].append(pa.array(cells[index], pa.string()) if counts else cells[index])
    if not lines:
        raise ValueError(f"{file.path} has a header and no rows. Add rows, or remove the file.")
    columns = {
        key: Column.of_texts(str(names[index]), pa.chunked_array(pieces.pop(key)))
        if counts
        else Column.of_values(str(names[index]), list(chain(*pieces.pop(key))))
        for key, index in selected.items()
    }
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
                raise ValueError(
                    f"{file.path}, row {line}: the header has {last + 1} cells and this row has {len(row)}. Give each "
                    "row a cell for each column, and put quotes around a cell that contains the separator."
                )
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
