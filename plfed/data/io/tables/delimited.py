"""Reads tables that are text. The separator is the one that shows the columns that are asked for."""

import csv
import logging
import re
from collections.abc import Iterator
from itertools import islice
from typing import Literal

from plfed.data.io.files import FIRST_RULES
from plfed.data.io.tables.formats import TableFile, refuse
from plfed.data.io.tables.header import TITLE_ROWS, Wanted, filled
from plfed.data.io.tables.rows import Rows, collect
from plfed.data.io.tables.sheet import Sheet
from plfed.data.io.text import text_and_encoding

log = logging.getLogger(__name__)

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}


def read_delimited(file: TableFile, wanted: Wanted) -> Sheet:
    """Read a CSV or TSV file."""
    text, encoding = text_and_encoding(file.path, file.format.encoding)
    encoding = "ascii" if text.isascii() and not encoding.startswith(("utf-16", "utf-32")) else encoding
    if file.format.encoding is None and not encoding.startswith(("utf", "ascii")):
        if not file.path.read_bytes().decode("utf-8", "ignore").isascii():
            advice = "If it was joined from several, save each as UTF-8 and join them again. Otherwise set `encoding`."
            refuse(wanted.rules, f"{file.path} seems to be partly UTF-8 and partly in another encoding. {advice}")
        log.warning("%s was read as %s. If its letters are wrong, set `encoding`.", file.path, encoding)
    separator, quoting = _separator(list(islice(_lines(text), TITLE_ROWS)), file, wanted), file.format.quoting
    if quoting is None:
        quoting = separator != "\t" or wanted.rules == FIRST_RULES or not _unquoted(file, text, wanted)
    file.shown["separator"][""] = separator
    file.layout += [encoding, _SEPARATORS.get(separator, repr(separator)), *["no quoting"] * (not quoting)]
    longest = csv.field_size_limit(2**31 - 1)
    try:
        return collect(file, _rows(file, text, separator, quoting), wanted, (text.count("\n"), text.count(separator)))
    finally:
        csv.field_size_limit(longest)


def _lines(text: str) -> Iterator[str]:
    return map(re.Match.group, re.finditer(r".+\n?|\n", text))


def _rows(file: TableFile, text: str, separator: str, quoting: bool) -> Rows:
    marks: Literal[0, 3] = csv.QUOTE_MINIMAL if quoting else csv.QUOTE_NONE
    reader, line = csv.reader(_lines(text), delimiter=separator, quoting=marks, skipinitialspace=True, strict=True), 1
    try:
        for row in reader:
            yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise ValueError(
            f"{file.path}, row {line}: a quoted cell does not end properly ({error}). Close the quote, and double any "
            "quote inside the cell; or, if quotation marks are part of the cells, set `quoting` to false."
        ) from None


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
    return given if given and not wanted.to_predict else max([*filter(None, [given]), *_SEPARATORS], key=merit)


def _unquoted(file: TableFile, text: str, wanted: Wanted) -> bool:
    """Whether each line of a tab-separated file is a whole row, and some quotation mark cannot be quoting."""
    lines = text.split("\n") if '"' in text else []
    header = wanted.find_header([line.split("\t") for line in lines[:TITLE_ROWS]], file.format.column_names)
    whole = all(line.count("\t") >= len(header.names) - 1 for line in lines[header.end :] if line.strip())
    return whole and any('"' in line and not _cells(line, "\t", strict=True) for line in lines[header.end :])
