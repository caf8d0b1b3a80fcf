"""Reads tables that are text, settling each file's encoding, separator and quoting."""

import csv
import logging
from collections.abc import Iterable, Iterator
from functools import partial
from io import BytesIO
from itertools import chain, islice
from typing import IO

from plfed.data.io.files import FIRST_RULES
from plfed.data.io.tables import rows as limits
from plfed.data.io.tables.formats import TableFile
from plfed.data.io.tables.header import TITLE_ROWS, Wanted, filled
from plfed.data.io.tables.rows import Rows, check_cells, collect
from plfed.data.io.tables.sheet import Sheet
from plfed.data.io.text import opened_text, without_zero_bytes

log = logging.getLogger(__name__)

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_BLOCK = 2**22


def read_delimited(file: TableFile, wanted: Wanted) -> Sheet:
    """Read a CSV or TSV file, a row at a time."""
    if file.path.stat().st_size > limits.MAX_CELLS:
        _check_length(file, wanted)
    with opened_text(file.path, file.format.encoding) as stream:
        separator = _separator(list(islice(_lines(file, stream), TITLE_ROWS)), file, wanted)
        quoting = file.format.quoting
        if quoting is None:
            quoting = separator != "\t" or wanted.rules == FIRST_RULES or not _unquoted(file, stream, wanted)
        encoding = stream.encoding.lower()
        if not encoding.startswith(("utf-16", "utf-32")) and all(map(str.isascii, _lines(file, stream))):
            encoding = "ascii"
        file.shown["separator"][""] = separator
        file.layout += [encoding, _SEPARATORS.get(separator, repr(separator)), *["no quoting"] * (not quoting)]
        sheet = collect(file, _rows(file, _lines(file, stream), separator, quoting), wanted)
    if file.format.encoding is None and not encoding.startswith(("utf", "ascii")):
        log.warning(
            "%s is not Unicode, and was read as %s. If its letters are wrong, set `encoding`.", file.path, encoding
        )
    return sheet


def _lines(file: TableFile, stream: IO[str]) -> Iterator[str]:
    """The lines from the start, without a byte-order mark."""
    stream.seek(0)
    return without_zero_bytes(chain([stream.readline().lstrip("\ufeff")], stream), file.path)


def _cells(line: str, separator: str, strict: bool = False) -> list[str]:
    """The cells of one line by itself; none if it cannot be cut."""
    try:
        return next(csv.reader([line], delimiter=separator, skipinitialspace=True, strict=strict))
    except csv.Error:
        return []


def _separator(lines: list[str], file: TableFile, wanted: Wanted) -> str:
    """The separator that finds the required names, and gives the rows as many cells as the header. A space is last."""

    def merit(separator: str) -> tuple[int, ...]:
        rows = [_cells(line, separator) for line in lines]
        header = wanted.find_header(rows, file.format.column_names)
        names = filled(header.names)
        if wanted.rules == FIRST_RULES:
            return header.found, names > 1, names
        below = [len(row) for row in rows[header.end :] if row]
        fits = 2 * below.count(len(header.names)) > len(below)
        several = names > 1 and max(below, default=2) > 1
        return header.found, several and separator != " ", fits, several, names

    given = file.format.separator
    if given is not None and not wanted.to_predict:
        return given
    return max([*filter(None, [given]), *_SEPARATORS], key=merit)


def _unquoted(file: TableFile, stream: IO[str], wanted: Wanted) -> bool:
    """Whether each line of a tab-separated file is a whole row, and some quotation mark cannot be quoting."""
    top = [line.rstrip("\n").split("\t") for line in islice(_lines(file, stream), TITLE_ROWS)]
    header, stray = wanted.find_header(top, file.format.column_names), False
    for line in islice(_lines(file, stream), header.end, None):
        if line.count("\t") < len(header.names) - 1 and line.strip():
            return False
        stray = stray or ('"' in line and not _cells(line, "\t", strict=True))
    return stray


def _rows(file: TableFile, lines: Iterable[str], separator: str, quoting: bool) -> Rows:
    marks = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    reader, line = csv.reader(lines, delimiter=separator, quoting=marks, skipinitialspace=True, strict=True), 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{file.path}, row {line}: a quoted cell does not end properly ({error}). Close the quote, and double any "
            "quote inside the cell; or, if quotation marks are part of the cells, set `quoting` to false."
        ) from None


def _check_length(file: TableFile, wanted: Wanted) -> None:
    """Refuse a file with too many cells by counting its bytes, which is many times faster than reading its rows."""
    with file.path.open("rb") as binary:
        with opened_text(file.path, file.format.encoding, BytesIO(binary.read(_BLOCK))) as start:
            lines = list(islice(_lines(file, start), TITLE_ROWS))
        separator = _separator(lines, file, wanted)
        names = wanted.find_header([_cells(line, separator) for line in lines], file.format.column_names).names
        columns, ends, separators = len(wanted.select(file, names)), 0, 0
        binary.seek(0)
        for block in iter(partial(binary.read, _BLOCK), b""):
            ends += block.count(b"\n") or block.count(b"\r")
            separators += block.count(separator.encode())
            # A line may be empty or a part of a cell, so the separators have a say.
            rows = min(ends, separators // (len(names) - 1)) if len(names) > 1 else ends
            check_cells(file, (rows - TITLE_ROWS) * columns)
