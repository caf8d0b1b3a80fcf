"""Finds a folder's tables, whose names say their client and split, and reads each into cells, whatever its format."""

import csv
import json
import logging
import re
import zipfile
from collections.abc import Iterator
from datetime import date
from itertools import islice
from pathlib import Path
from typing import Any, Literal
from xml.etree import ElementTree

import numpy as np
import pyarrow as pa

from plfed.data.io.files import CURRENT_RULES, FIRST_RULES, check_size, existing, is_stray, subfolder, visible_files
from plfed.data.io.tables.rows import MAX_CELLS, TITLE_ROWS, NoSuchTable, Rows, Wanted, check_cells, collect, filled
from plfed.data.io.tables.sheet import Column, Sheet, TableFile, arrow_column, as_cell, column_key, refuse, tidy
from plfed.data.io.text import MAX_TEXT_BYTES, existing_file, read_text, text_and_encoding
from plfed.utils.checks import import_extra

log = logging.getLogger("plfed")

SUFFIXES = (".csv", ".tsv", ".tab", ".parquet", ".pq", ".xlsx", ".xlsm", ".xls", ".ods")
# Tables go by these too, and so do other texts.
LOOSE_SUFFIXES = (".txt", ".data", ".dat")
SPLIT_ORDER = ("train", "test", "val")
SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
SPLITS |= dict.fromkeys(("val", "valid", "validation", "dev"), "val")
_UNREAD_SUFFIXES = (".gz", ".zip", ".json", ".jsonl", ".sav", ".dta", ".sas7bdat", ".feather", ".xlsb", ".numbers")
_ABOUT = re.compile(r"read ?me|licen[cs]e|copying|citation|schema|partition", re.IGNORECASE)
_WORD = "|".join(SPLITS)
_NAMED_SPLIT = re.compile(rf"(?:(.+)[ ._-])?({_WORD})|({_WORD})[ ._-](.+)", re.IGNORECASE)

_ID_TYPES = r"u?int|(large_)?string|dictionary<values=string"
_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars", " ": "spaces"}
_UNCOMPUTED = "=..."
# calamine gives an error, and a formula without a value, as an empty cell. XlsxWriter stores 0 for every formula.
_FORMULA, _VALUE = rb"<[\w:]*f\b[^>]*(?:/>|>[^<]*</[\w:]*f>)", rb"<[\w:]*v(?: ?/>|>(#[^<]*|0|)</[\w:]*v>)"
_BLANKED = re.compile(rb' r="([A-Z]+)(\d+)"([^>]*)>(%b)?(?:%b)?</[\w:]*c>' % (_FORMULA, _VALUE))


def table_files(path: str | Path, rules: int = CURRENT_RULES, split: str = "train") -> list[TableFile]:
    """The file at ``path``, or the tables in the folder there, each owned by the client of its name or subfolder."""
    if not (folder := existing(path)).is_dir():
        return [TableFile(folder, split=split, owner=tidy(folder.stem))]
    found = [TableFile(file, split=split, owner=tidy(file.stem)) for file in _tables(folder, rules)]
    for site in [] if found else sorted(own for own in folder.iterdir() if own.is_dir() and not is_stray(own.name)):
        found += [TableFile(file, split=split, owner=tidy(site.name)) for file in _tables(site, rules)]
    if not found:
        raise FileNotFoundError(f"{folder} holds no .csv, .tsv, .parquet or .xlsx file. Give each client one.")
    return found


def _tables(folder: Path, rules: int) -> list[Path]:
    found = visible_files(folder, SUFFIXES + LOOSE_SUFFIXES * (rules != FIRST_RULES), recursive=False)
    found = [file for file in found if not (file.suffix.lower() in LOOSE_SUFFIXES and _ABOUT.search(file.stem))]
    for file in visible_files(folder, _UNREAD_SUFFIXES, recursive=False):
        if not _ABOUT.search(file.stem) and not any(file.stem in (own.stem, own.name) for own in found):
            refuse(rules, f"Cannot read {file}. If it is a client's table, save it as CSV; otherwise move it away.")
    return found


def find_splits(path: str | Path, test_path: str | Path | None, by_name: bool, rules: int) -> list[TableFile]:
    """The training files, then the test files, then the validation files.

    With ``by_name``, ``north_test.csv`` beside ``north.csv`` holds north's test rows, and so does ``test/north.csv``
    beside ``train/north.csv``, or ``north/test.csv``. A lone test file that is named after no client has no owner.
    """
    top = existing(path)
    given = [] if test_path is None else table_files(test_path, rules, "test")
    if rules == FIRST_RULES:
        return table_files(top, rules) + given
    if by_name and top.is_dir() and not visible_files(top, SUFFIXES, recursive=False) and subfolder(top, "train"):
        folders = [(folder, split) for name, split in SPLITS.items() if (folder := subfolder(top, name))]
        files = [file for folder, split in folders for file in table_files(folder, rules, split)]
    else:
        files = table_files(top, rules)
    held = {file.path.resolve() for file in given}
    if not (files := [file for file in files if file.path.resolve() not in held]):
        raise ValueError(f"`test_path` is {test_path}, which is all of the training data too. Give other rows.")
    if by_name and all(file.split == "train" for file in files):
        _split_by_name(files, rules)
    files += given
    _pair(files)
    return sorted(files, key=lambda file: SPLIT_ORDER.index(file.split))


def _parts(name: str | None) -> tuple[str, str | None]:
    """A file's name without the word that names a split, and that split."""
    if not (match := _NAMED_SPLIT.fullmatch(name or "")):
        return name or "", None
    return match[1] or match[4] or "", SPLITS[(match[2] or match[3]).lower()]


def _split_by_name(files: list[TableFile], rules: int) -> None:
    """Set test and validation files apart, if one of them has a partner or is called just that. blood_test has none."""
    parts = [_parts(file.owner if _parts(file.owner)[1] else tidy(file.path.stem)) for file in files]
    trained = {base for base, split in parts if split in (None, "train")}
    others = [(file, base, split) for file, (base, split) in zip(files, parts, strict=True) if split in ("val", "test")]
    if trained and any(base in trained or not base for _, base, _ in others):
        for file, _, split in others:
            file.split = split or "test"
        message = "%s: %s are held out, as their names say. If they are clients, set `splits_by_name` to false."
        log.info(message, files[0].path.parent, ", ".join(file.path.name for file, _, _ in others[:5]))
    elif others and len(files) > 1:
        advice = "If so, give it as `test_path`; if it is a client, set `splits_by_name` to false."
        refuse(rules, f"{others[0][0].path} is named as if it held test rows. {advice}")


def _pair(files: list[TableFile]) -> None:
    """Give each test and validation file the client of the training file that it is named after."""
    trained = [file for file in files if file.split == "train"]
    names = {file.owner for file in trained}
    by_base = {_parts(file.owner)[0]: file for file in trained if _parts(file.owner)[0]}
    for split in ("test", "val"):
        own = [file for file in files if file.split == split]
        for file in own:
            base = _parts(file.owner)[0]
            if file.owner not in names and base in by_base:
                file.owner = by_base[base].owner = base
            elif file.owner not in names and len(own) == 1:
                file.owner = None


def read_sheets(files: list[TableFile], wanted: Wanted, in_folder: bool) -> list[Sheet]:
    """Read each file. In a folder, a ``.txt`` or ``.data`` file may be no table at all."""
    sheets = []
    for file in files:
        try:
            sheets.append(read_sheet(file, wanted))
        except NoSuchTable as error:
            if not (in_folder and file.path.suffix.lower() in LOOSE_SUFFIXES):
                raise
            refuse(wanted.rules, f"{error} If it is no client's table, move it out of the folder.")
    seen: dict[Path, TableFile] = {}
    for file in (sheet.files[0] for sheet in sheets):
        if (twin := seen.setdefault(file.path.with_name(tidy(file.path.stem)), file)) is not file:
            both = f"{twin.path.name} and {file.path.name}"
            raise ValueError(f"{file.path.parent} holds {both}, which seem to be one table twice. Remove one.")
    return sheets


def read_sheet(file: TableFile, wanted: Wanted) -> Sheet:
    """Read one file. Its first bytes tell the format, whatever its name."""
    with existing_file(file.path).open("rb") as stream:
        start = stream.read(4)
    if start == b"\xd0\xcf\x11\xe0":
        raise ValueError(f"{file.path} is an old or password-protected Excel file. Save it as plain xlsx or CSV.")
    if file.path.suffix.lower() == ".jsonl":
        return _read_json_lines(file, wanted)
    return {b"PAR1": _read_parquet, b"PK\3\4": _read_workbook}.get(start, _read_delimited)(file, wanted)


def _read_json_lines(file: TableFile, wanted: Wanted) -> Sheet:
    records = {}
    for number, line in enumerate(read_text(file.path).split("\n"), 1):
        try:
            records.update({number: {**json.loads(line)}} if line.strip() else {})
        except (ValueError, TypeError, RecursionError):
            raise ValueError(f"{file.path}, row {number} is no JSON object. Give one on each line.") from None
    names = list(dict.fromkeys(name for record in records.values() for name in record))
    chosen, rows = {key: names[at] for key, at in wanted.select(file, names).items()}, records.values()
    columns = {key: Column.of_values(name, [as_cell(row.get(name)) for row in rows]) for key, name in chosen.items()}
    file.layout.append("JSON Lines")
    return Sheet.of(file, columns, np.array(list(records)))


def _read_parquet(file: TableFile, wanted: Wanted) -> Sheet:
    import pyarrow.parquet as pq

    try:
        stored = pq.ParquetFile(file.path)
        names, length = stored.schema_arrow.names, stored.metadata.num_rows
        kinds, selected = stored.schema_arrow.types, wanted.select(file, names)
        ids = [re.match(_ID_TYPES, str(kind)) and length * len(names) <= MAX_CELLS for kind in kinds]
        selected = {key: at for key, at in selected.items() if ids[at] or not wanted.ignores(key)}
        check_cells(file, length * len(selected))
        if not length:
            raise ValueError(f"{file.path} has no rows. Add rows, or remove the file.")
        columns = {key: arrow_column(file, names[at], stored.read([names[at]])[0]) for key, at in selected.items()}
    except (pa.ArrowException, OSError) as error:
        raise ValueError(f"{file.path} is not a readable Parquet file ({error}). Copy or save it again.") from None
    file.layout.append("Parquet")
    return Sheet.of(file, columns, np.arange(1, length + 1))


def _read_delimited(file: TableFile, wanted: Wanted) -> Sheet:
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


def _read_workbook(file: TableFile, wanted: Wanted) -> Sheet:
    """Read the sheet that is named, or the one that has the required columns."""
    calamine = import_extra("python_calamine", "excel", f"Reading {file.path}")
    try:
        with file.path.open("rb") as stream, zipfile.ZipFile(file.path) as archive:
            check_size(f"{file.path}, unpacked,", sum(item.file_size for item in archive.infolist()), MAX_TEXT_BYTES)
            book = calamine.load_workbook(stream)
            page = _choose(list(map(book.get_sheet_by_name, book.sheet_names)), file, wanted)
            rows = [list(map(_cell, row)) for row in page.to_python(skip_empty_area=False)]
            _fill_blanked(rows, archive, page.name, wanted.rules)
    except (calamine.CalamineError, zipfile.BadZipFile, KeyError, SyntaxError, OSError) as error:
        raise ValueError(f"{file.path} is not a readable xlsx file ({error}). Unpack it, or save it again.") from None
    merged = [] if wanted.rules == FIRST_RULES else [(a, b) for a, b in page.merged_cell_ranges or () if b[0] > a[0]]
    for (top, column), (bottom, _) in merged:
        for row in rows[top + 1 : bottom + 1]:
            if column < len(row) and row.count("") < len(row):
                row[column] = rows[top][column]
    file.layout += [f"sheet {page.name!r}", *["merged cells count in each of their rows"] * bool(merged)]
    sheet = collect(file, enumerate((row if row.count("") < len(row) else [] for row in rows), 1), wanted)
    for own in (own for key, own in sheet.columns.items() if not wanted.ignores(key)):
        if (cell := own.cells.index(_UNCOMPUTED).as_py()) >= 0:
            advice = "Open the workbook in a spreadsheet program, and save it there."
            raise ValueError(f"{sheet.quote(own, cell)}, a formula with no stored value. {advice}")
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
