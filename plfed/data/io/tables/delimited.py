"""Reads tables that are text, settling each file's encoding, separator and quoting."""

import csv
import logging
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from io import BytesIO, StringIO
from itertools import chain, islice
from typing import IO, Literal

import pyarrow as pa
from pyarrow import csv as arrow_csv

from plfed.data.io.files import FIRST_RULES
from plfed.data.io.tables import rows as limits
from plfed.data.io.tables.formats import TableFile
from plfed.data.io.tables.header import TITLE_ROWS, NoSuchTable, Wanted, filled
from plfed.data.io.tables.rows import Rows, check_cells, collect
from plfed.data.io.tables.sheet import Sheet, matches
from plfed.data.io.text import opened_text, without_zero_bytes

log = logging.getLogger(__name__)

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_BLOCK = 2**22


def read_delimited(file: TableFile, wanted: Wanted) -> Sheet:
    """Read a CSV or TSV file."""
    if file.path.stat().st_size > limits.MAX_CELLS:
        with suppress(NoSuchTable):  # The start of a file may not show its encoding, so the whole has the last word.
            _check_length(file, wanted)
    with opened_text(file.path, file.format.encoding) as stream:
        separator = _separator(list(islice(_lines(file, stream), TITLE_ROWS)), file, wanted)
        quoting = file.format.quoting
        if quoting is None:
            quoting = separator != "\t" or wanted.rules == FIRST_RULES or not _unquoted(file, stream, wanted)
        encoding = stream.encoding.lower()
        stream.seek(0)
        if not encoding.startswith(("utf-16", "utf-32")) and all(
            map(str.isascii, iter(partial(stream.read, _BLOCK), ""))
        ):
            encoding = "ascii"
        file.shown["separator"][""] = separator
        file.layout += [encoding, _SEPARATORS.get(separator, repr(separator)), *["no quoting"] * (not quoting)]
        sheet = collect(file, _rows(file, stream, separator, quoting), wanted)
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
    if not any('"' in block for block in chain(*top, iter(partial(stream.read, _BLOCK), ""))):
        return False
    for line in islice(_lines(file, stream), header.end, None):
        if line.count("\t") < len(header.names) - 1 and line.strip():
            return False
        stray = stray or ('"' in line and not _cells(line, "\t", strict=True))
    return stray


def _rows(file: TableFile, stream: IO[str], separator: str, quoting: bool) -> Rows:
    """The rows with their numbers. Below the title, a block of regular lines comes as one Arrow table."""
    marks: Literal[0, 3] = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    block = "".join(islice(_lines(file, stream), TITLE_ROWS))
    line, rows = 1, 0
    while block:
        length = block.count("\n") + (not block.endswith("\n"))
        if rows >= TITLE_ROWS and (table := _regular_block(block, separator, quoting)) is not None:
            yield line, table
            line += length
        else:  # A quoted cell may run on past the block's end.
            lines, first = without_zero_bytes(chain(StringIO(block), stream), file.path, line), line
            reader = csv.reader(lines, delimiter=separator, quoting=marks, skipinitialspace=True, strict=True)
            while reader.line_num < length:
                yield line, _next_row(reader, file, line)
                line, rows = first + reader.line_num, rows + 1
        block = stream.read(_BLOCK) + stream.readline()


def _next_row(reader: Iterator[list[str]], file: TableFile, line: int) -> list[str]:
    try:
        return next(reader)
    except csv.Error as error:
        raise ValueError(
            f"{file.path}, row {line}: a quoted cell does not end properly ({error}). Close the quote, and double any "
            "quote inside the cell; or, if quotation marks are part of the cells, set `quoting` to false."
        ) from None


def _regular_block(block: str, separator: str, quoting: bool) -> pa.Table | None:
    """The cells, if each line is a row of the same width with plain quoting. Arrow then reads as ``csv`` would."""
    if separator == " " or not separator.isascii() or block[0] in "\n\ufeff" or "\n\n" in block or "\0" in block:
        return None
    if quoting and '"' in block:
        mark = rf"\x{ord(separator):02x}"
        cell = rf'("([^"\n]|"")*"|[^"\n{mark}]*)'
        if not matches(pa.array([block]), rf"^({cell}[{mark}\n])*{cell}$")[0]:
            return None
    texts = {f"f{column}": pa.string() for column in range(block.partition("\n")[0].count(separator) + 1)}
    try:
        return arrow_csv.read_csv(
            pa.BufferReader(block.encode()),
            arrow_csv.ReadOptions(use_threads=False, block_size=2**30, autogenerate_column_names=True),
            arrow_csv.ParseOptions(delimiter=separator, quote_char='"' if quoting else False),
            arrow_csv.ConvertOptions(column_types=texts),
        )
    except pa.ArrowInvalid:
        return None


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
