"""Reads a worksheet of an xlsx file."""

import re
import zipfile
from itertools import islice
from typing import IO, Any

from plfed.data.io.files import FIRST_RULES, check_size
from plfed.data.io.tables.formats import TableFile
from plfed.data.io.tables.header import TITLE_ROWS, Wanted
from plfed.data.io.tables.rows import Rows, collect
from plfed.data.io.tables.sheet import Sheet, as_cell, column_key
from plfed.data.io.text import MAX_TEXT_BYTES

_MERGED = re.compile(rb'<(?:\w+:)?mergeCell\s+ref="([A-Z]+)(\d+):[A-Z]+(\d+)"')


def read_workbook(file: TableFile, wanted: Wanted) -> Sheet:
    """Read the sheet that is named, or the one that has the required columns."""
    try:
        from openpyxl import reader
    except ImportError:
        raise ImportError(f'Reading {file.path} needs openpyxl. Install the extra: pip install ".[excel]"') from None
    try:
        with file.path.open("rb") as stream:
            book = reader.excel.ExcelReader(stream, read_only=True, data_only=True)
            check_size(f"{file.path}, unpacked,", sum(m.file_size for m in book.archive.infolist()), MAX_TEXT_BYTES)
            book.read()
            page = _choose(book.wb.worksheets, file, wanted)
            member = next(link.target for entry, link in book.parser.find_sheets() if entry.name == page.title)
            merged = {} if wanted.rules == FIRST_RULES else _merged_down(book.archive.open(member))
            file.layout += [f"sheet {page.title!r}", *["merged cells count in each of their rows"] * bool(merged)]
            return collect(file, _rows(page, merged), wanted, typed=True)
    except (zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:
        raise ValueError(
            f"{file.path} is not a readable xlsx file ({error}). Unpack it, or save it again as xlsx."
        ) from None


def _choose(pages: list[Any], file: TableFile, wanted: Wanted) -> Any:
    name = file.format.sheet
    chosen = [page for page in pages if name is not None and column_key(page.title) == column_key(name)]
    if name is None or (wanted.to_predict and not chosen):
        tops = ([row for _, row in islice(_rows(page, {}), TITLE_ROWS)] for page in pages)
        found = [wanted.find_header(top, file.format.column_names).found for top in tops]
        chosen = [page for page, names in zip(pages, found, strict=True) if names == max(found)]
        chosen = chosen if max(found) == len(wanted.required) else chosen[:1]
    if len(chosen) != 1:
        raise ValueError(f"{file.path} has the sheets {[page.title for page in pages]}. Set `sheet` to one of them.")
    return chosen[0]


def _merged_down(xml: IO[bytes]) -> dict[int, list[tuple[int, int]]]:
    """By row, the column and last row of each cell that is merged with those below. openpyxl's streaming omits them."""
    from openpyxl.utils import column_index_from_string

    ranges, block = set(), b""
    with xml:
        while more := xml.read(2**22):
            ranges.update(_MERGED.findall(block := block[-100:] + more))
    merged: dict[int, list[tuple[int, int]]] = {}
    for letters, top, bottom in ranges:
        if int(bottom) > int(top):
            merged.setdefault(int(top), []).append((column_index_from_string(letters.decode()) - 1, int(bottom)))
    return merged


def _rows(page: Any, merged: dict[int, list[tuple[int, int]]]) -> Rows:
    page.reset_dimensions()  # Some writers state them wrongly.
    width = 0
    carried: dict[int, tuple[Any, int]] = {}
    for line, values in enumerate(page.iter_rows(values_only=True), 1):
        width = max(width, len(values))
        row = [*map(as_cell, values), *[""] * (width - len(values))]
        if all(cell == "" for cell in row):
            yield line, []
            continue
        for column, (value, bottom) in carried.items():
            if line <= bottom:
                row[column] = value
        carried.update({column: (row[column], bottom) for column, bottom in merged.get(line, ()) if column < width})
        yield line, row
