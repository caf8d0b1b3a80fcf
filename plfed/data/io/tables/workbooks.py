"""Reads a worksheet of an xlsx file."""

import re
import zipfile
from datetime import date
from typing import Any
from xml.etree import ElementTree

from plfed.data.io.files import CURRENT_RULES, FIRST_RULES, check_size
from plfed.data.io.tables.formats import TableFile
from plfed.data.io.tables.header import TITLE_ROWS, Wanted
from plfed.data.io.tables.rows import collect
from plfed.data.io.tables.sheet import Sheet, as_cell, column_key, matches
from plfed.data.io.text import MAX_TEXT_BYTES

_UNCOMPUTED = "=..."
# calamine gives an error, and a formula without a value, as an empty cell. XlsxWriter stores 0 for every formula.
_FORMULA, _VALUE = rb"<[\w:]*f\b[^>]*(?:/>|>[^<]*</[\w:]*f>)", rb"<[\w:]*v(?: ?/>|>(#[^<]*|0|)</[\w:]*v>)"
_BLANKED = re.compile(rb' r="([A-Z]+)(\d+)"([^>]*)>(%b)?(?:%b)?</[\w:]*c>' % (_FORMULA, _VALUE))


def read_workbook(file: TableFile, wanted: Wanted) -> Sheet:
    """Read the sheet that is named, or the one that has the required columns."""
    try:
        from python_calamine import CalamineError, load_workbook
    except ImportError:
        raise ImportError(f'Reading {file.path} needs calamine. Install the extra: pip install ".[excel]"') from None
    try:
        with file.path.open("rb") as stream, zipfile.ZipFile(file.path) as archive:
            check_size(f"{file.path}, unpacked,", sum(item.file_size for item in archive.infolist()), MAX_TEXT_BYTES)
            book = load_workbook(stream)
            page = _choose(list(map(book.get_sheet_by_name, book.sheet_names)), file, wanted)
            rows = [list(map(_cell, row)) for row in page.to_python(skip_empty_area=False)]
            _fill_blanked(rows, archive, page.name, wanted.rules)
    except (CalamineError, zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:
        raise ValueError(f"{file.path} is not a readable xlsx file ({error}). Unpack it, or save it again.") from None
    merged = [] if wanted.rules == FIRST_RULES else [(a, b) for a, b in page.merged_cell_ranges or () if b[0] > a[0]]
    for (top, column), (bottom, _) in merged:
        for row in rows[top + 1 : bottom + 1]:
            if column < len(row) and row.count("") < len(row):
                row[column] = rows[top][column]
    file.layout += [f"sheet {page.name!r}", *["merged cells count in each of their rows"] * bool(merged)]
    sheet = collect(file, enumerate((row if row.count("") < len(row) else [] for row in rows), 1), wanted)
    for own in (own for key, own in sheet.columns.items() if not wanted.ignores(key)):
        if (found := matches(own.cells, f"^{re.escape(_UNCOMPUTED)}$")).any():
            advice = "Open the workbook in a spreadsheet program, and save it there."
            raise ValueError(f"{sheet.quote(own, int(found.argmax()))}, a formula with no stored value. {advice}")
    return sheet


def _cell(value: Any) -> Any:
    if type(value) is date:
        return f"{value} 00:00:00"
    return int(value) if type(value) is float and value.is_integer() else as_cell(value)


def _choose(pages: list[Any], file: TableFile, wanted: Wanted) -> Any:
    name = file.format.sheet
    chosen = [page for page in pages if name is not None and column_key(page.name) == column_key(name)]
    if name is None or (wanted.to_predict and not chosen):
        tops = ([list(map(_cell, row)) for row in page.to_python(False, TITLE_ROWS)] for page in pages)
        found = [wanted.find_header(top, file.format.column_names).found for top in tops]
        chosen = [page for page, names in zip(pages, found, strict=True) if names == max(found)]
        chosen = chosen if max(found) == len(wanted.required) else chosen[:1]
    if len(chosen) != 1:
        raise ValueError(f"{file.path} has the sheets {[page.name for page in pages]}. Set `sheet` to one of them.")
    return chosen[0]


def _fill_blanked(rows: list[list[Any]], archive: zipfile.ZipFile, name: str, rules: int) -> None:
    """Write errors and uncomputed formulas into the ``rows`` of the sheet ``name``."""
    book, links = (ElementTree.fromstring(archive.read(f"xl/{n}")) for n in ("workbook.xml", "_rels/workbook.xml.rels"))
    (entry,) = (sheet.attrib for sheet in book.iterfind("{*}sheets/*") if sheet.get("name") == name)
    (target,) = (own.attrib["Target"] for own in links if own.get("Id") in [entry[k] for k in entry if "}id" in k])
    stale = book.find("{*}calcPr[@fullCalcOnLoad='1']") is not None
    for letters, line, kind, formula, value in _BLANKED.findall(archive.read(f"xl/{target.removeprefix('/xl/')}")):
        column = sum((letter - 64) * 26**place for place, letter in enumerate(reversed(letters))) - 1
        uncomputed = formula and rules == CURRENT_RULES and (stale if value == b"0" else b't="str"' not in kind)
        if (uncomputed or value[:1] == b"#") and int(line) <= len(rows) and column < len(rows[0]):
            rows[int(line) - 1][column] = value.decode() if value[:1] == b"#" else _UNCOMPUTED
