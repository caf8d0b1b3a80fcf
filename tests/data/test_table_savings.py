"""One table, saved in the ways that people save tables, always gives the same data."""

import csv
import io
import sys
import zipfile
from datetime import date
from pathlib import Path

import pyarrow as pa
import pytest
from pyarrow import parquet

from plfed.data import Table
from plfed.data.io.tables.files import read_sheet
from plfed.data.io.tables.rows import Wanted
from plfed.data.io.tables.sheet import TableFile

HEADER = ["site", "body weight", "ward", "seen", "outcome"]
ROWS = [
    ["Zürich", 70.5, "east, old", date(2024, 1, 31), "well"],
    ["Zürich", 1250.25, "west", date(2024, 2, 1), "ill"],
    ["007", None, "west", date(2024, 3, 2), "well"],
    ["007", 61.0, None, date(2023, 12, 25), "ill"],
]


def text(header=HEADER, rows=ROWS, cell=lambda value: value, **dialect):
    stream = io.StringIO()
    csv.writer(stream, lineterminator="\n", **dialect).writerows([header, *(map(cell, row) for row in rows)])
    return stream.getvalue()


def german(value):
    if isinstance(value, float):
        return f"{value:,.2f}".translate(str.maketrans(",.", ".,"))
    return value.strftime("%d.%m.%Y") if isinstance(value, date) else value


def workbook(*pages):
    book, stream = pytest.importorskip("openpyxl").Workbook(), io.BytesIO()
    for rows in pages:
        page = book.create_sheet()
        for row in rows:
            page.append(row)
    book.create_chartsheet().add_chart(sys.modules["openpyxl.chart"].BarChart())
    book.save(stream)
    return stream.getvalue()


def parquet_file():
    table, stream = pa.table(dict(zip(HEADER, zip(*ROWS, strict=True), strict=True))), io.BytesIO()
    parquet.write_table(table.set_column(2, "ward", table["ward"].dictionary_encode()), stream)
    return stream.getvalue()


SAVINGS = {
    "tabs": lambda: text(delimiter="\t"),
    "pipes": lambda: text(delimiter="|"),
    "spaces": lambda: text(cell=lambda value: "NA" if value is None else value, delimiter=" "),
    "german excel": lambda: text(cell=german, delimiter=";").replace("\n", "\r\n").encode("cp1252"),
    "decimal commas in quotes": lambda: text(cell=german),
    "all quoted": lambda: text(quoting=csv.QUOTE_ALL),
    "bom": lambda: text().encode("utf-8-sig"),
    "utf-16": lambda: text(delimiter="\t").encode("utf-16"),
    "decomposed accents": lambda: text().replace("ü", "u\u0308", 1),
    "separator hint": lambda: "sep=;\n" + text(delimiter=";"),
    "title": lambda: "Outcome by site, 2024\nExported,today,,,\n\n" + text(),
    "empty rows": lambda: text().replace("\n", "\n\n,,,,\n"),
    "header spelling": lambda: text([" Site", "Body_Weight ", "WARD", "Seen", "OUTCOME"]),
    "padded cells": lambda: text(cell=lambda value: f" {value} " if value else value),
    "trailing separators": lambda: text().replace("\n", ",\n"),
    "row numbers": lambda: text(["", *HEADER], [[number, *row] for number, row in enumerate(ROWS)]),
    "repeated header": lambda: text(rows=[*ROWS[:2], HEADER, *ROWS[2:]]),
    "total and note": lambda: text() + "Total,1381.75,,,4\n\nSource: the registry\n",
    "parquet": parquet_file,
    "xlsx": lambda: workbook([["Read me"]], [["Visits"], [], *([None, *row] for row in [HEADER, *ROWS])]),
}


def read(content, **options):
    Path("visits").write_bytes(content.encode() if isinstance(content, str) else content)
    data = Table("visits", "outcome", "site", test_fraction=0, **options)
    data.setup()
    samples = {
        client: [[value.tolist() for value in row] for row in rows] for client, rows in data.clients.train.items()
    }
    return samples, data.info


@pytest.mark.parametrize("saving", SAVINGS)
def test_a_saving_changes_nothing(saving):
    clean = read(text())
    assert (list(clean[0]), clean[1].input_shape) == (["007", "Zürich"], (6,))
    assert read(SAVINGS[saving]()) == clean


def test_two_fitting_sheets_need_a_choice():
    content = workbook([HEADER, *ROWS[:2]], [HEADER, *ROWS[2:]])
    with pytest.raises(ValueError, match="Set `sheet`"):
        read(content)
    assert list(read(content, sheet="sheet2")[0]) == ["007"]


@pytest.mark.parametrize(
    ("start", "message"),
    [(b"PAR1", "Parquet"), (b"PK\3\4", "xlsx"), (b"\xd0\xcf\x11\xe0", "old"), (b"\x1f\x8b\0", "text")],
)
def test_damaged_and_foreign_files_are_refused(start, message):
    with pytest.raises(ValueError, match=message):
        read(start + b"and nothing more")


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(ImportError, match=r"\[excel\]"):
        read(b"PK\3\4")


def test_a_cell_may_be_long_and_span_lines():
    remark = "a, b\n" * 40_000 + "c"
    Path("t.csv").write_text(f'x,y\n"{remark}",0\nd,1\n')
    sheet = read_sheet(TableFile(Path("t.csv")), Wanted(["y"]))
    assert (sheet.columns["x"].texts(), sheet.lines.tolist()) == ([remark, "d"], [2, 40_003])


def test_a_file_in_two_encodings_is_refused_until_one_is_named():
    with pytest.raises(ValueError, match=r"partly UTF-8.*`encoding`"):
        read(text().encode() + text().encode("cp1252"))
    alike = text().replace("west", "„groß“")  # In Windows-1252, its last two bytes are a letter of UTF-8.
    assert read(alike.encode("cp1252"), encoding="cp1252") == read(alike)


@pytest.mark.parametrize(
    ("cell", "weight"),
    [
        ("><f>1+2</f><v>3</v>", 3),
        (' t="str"><f>""</f><v></v>', None),
        (' t="e"><f>1/0</f><v>#DIV/0!</v>', None),
        ("><v>0</v>", 0),
        ("><f>1+2</f><v/>", "refused"),
        ('><f t="shared" si="0"/>', "refused"),
        ("><f>1+2</f><v>0</v>", "refused"),  # As XlsxWriter saves it, in a workbook that is marked as not computed.
    ],
)
def test_a_formula_counts_as_its_stored_value_or_is_refused(cell, weight):
    def rows(weight):
        return [[ROWS[0][0], weight, *ROWS[0][2:]], *ROWS[1:]]

    old, stream = zipfile.ZipFile(io.BytesIO(workbook([["=1+1"]], [HEADER, *rows(70.5)]))), io.BytesIO()
    with zipfile.ZipFile(stream, "w") as new:
        for name in old.namelist():
            new.writestr(name, old.read(name).replace(b' t="n"><v>70.5</v>', cell.encode()))
    if weight == "refused":
        with pytest.raises(ValueError, match=r"row 2: column 'body weight'.*formula with no stored value"):
            read(stream.getvalue())
        assert read(stream.getvalue(), ignore_columns=["body weight"])[1].input_shape == (4,)
    else:
        assert read(stream.getvalue()) == read(text(rows=rows(weight)))
