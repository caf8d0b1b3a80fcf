"""A table's cells are read as they are meant, or refused with the option that settles the doubt."""

from datetime import datetime, timedelta
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from plfed.data import Table
from plfed.data.io.tables import rows
from plfed.data.overview import show_partition
from tests.data.test_table import PROPERTY, column_of, load, stacked


def table(cells, labels=(0, 1), header="site,x,y"):
    return "\n".join([header, *(f"a,{cell},{labels[row % len(labels)]}" for row, cell in enumerate(cells))]) + "\n"


def columns(data):
    data.setup()
    return {column["name"]: column for column in data.preprocessing()["columns"]}


def folder(files, label="y", **options):
    for name, content in files.items():
        Path("sites", name).parent.mkdir(parents=True, exist_ok=True)
        Path("sites", name).write_bytes(content.encode() if isinstance(content, str) else content)
    data = Table("sites", label, **({"test_fraction": 0} | options))
    data.setup()
    return data


def amounts(data, split="train"):
    """Each client's values of the first column."""
    scale = data.preprocessing()["columns"][0]
    return {
        client: [round(float(x[0]) * scale["std"] + scale["mean"], 2) for x, _ in own]
        for client, own in getattr(data.clients, split).items()
    }


def test_a_clean_table_gets_no_warning(caplog):
    load("site,age,ward,seen,y\na,1.5,east,2024-01-31,0\nb,NA,west,2024-02-01,1\nb,3,,2024-02-02,1\n")
    assert not caplog.text


@pytest.mark.parametrize("separator", [", ", "; ", "\t ", " | "])
def test_a_space_after_the_separator_cuts_nothing(separator):
    lines = [("site", "seen at", "blood pressure", "y"), *(("a", f"2024-01-05 10:0{i}", i, i % 2) for i in range(4))]
    found = columns(load("\n".join(separator.join(map(str, line)) for line in lines)))
    assert {name: column["kind"] for name, column in found.items()} == {"seen at": "date", "blood pressure": "number"}


def test_the_separator_and_the_encoding_can_be_given(caplog):
    content = "вес^y\n1^да\n3^нет\n".encode("cp1251")
    data = folder({"a.csv": content}, separator="^", encoding="cp1251")
    assert (list(columns(data)), data.info.class_names, caplog.text) == (["вес"], ("да", "нет"), "")
    folder({"a.csv": "größe,y\n1,früh\n3,spät\n".encode("cp1252")})
    assert "set `encoding`" in caplog.text


@pytest.mark.parametrize("remarks", [['"Better" than before', '"Never closed'], ['"opened', 'closed"']])
def test_a_tab_separated_file_need_not_quote(remarks):
    data = folder({"a.tsv": "remark\ty\n" + "".join(f"{remark}\t{row}\n" for row, remark in enumerate(remarks))})
    assert columns(data)["remark"]["categories"] == sorted(remark.lower() for remark in remarks)


def test_a_tab_separated_file_may_quote():
    content = 'y\tremark\n0\t"two\nlines"\n1\t"a ""b"""\n'
    assert columns(folder({"a.tsv": content}))["remark"]["categories"] == ['a "b"', "two lines"]
    assert columns(folder({"a.tsv": 'y\tr\n0\t"a"\n1\tb\n'}, quoting=False))["r"]["categories"] == ['"a"', "b"]


def test_each_file_has_its_own_decimal_mark():
    files = {"uk.csv": "v,y\n2500.5,0\n1.250,1\n", "de.csv": "v;y\n2.500;0\n1,5;1\n"}
    assert amounts(folder(files)) == {"de": [2500, 1.5], "uk": [2500.5, 1.25]}
    for separator in ";\t":
        with pytest.raises(ValueError, match=r"fr\.csv, row 2.*`formats`"):
            folder({"fr.csv": "v;y\n2.500;0\n".replace(";", separator)})
    assert amounts(folder({}, formats={"fr": {"decimal": ","}}))["fr"] == [2500]
    with pytest.raises(ValueError, match="`formats` has"):
        folder({}, formats={"france": {}})


def test_each_file_has_its_own_order_of_day_and_month():
    files = {"uk.csv": "d,y\n13/01/1970,0\n01/02/1970,1\n", "us.csv": "d,y\n01/13/1970,0\n01/02/1970,1\n"}
    assert amounts(folder(files)) == {"uk": [12, 31], "us": [12, 1]}
    assert amounts(folder({"us_test.csv": "d,y\n02/01/1970,0\n"}), "test") == {"us": [31]}
    with pytest.raises(ValueError, match=r"ca\.csv, row 2.*either way"):
        folder({"ca.csv": "d,y\n02/01/1970,0\n"})
    assert amounts(folder({}, formats={"ca.csv": {"date_format": "%d/%m/%Y"}}))["ca"] == [1]


def test_new_rows_are_read_in_the_training_files_formats():
    data = load("site;v;d;y\na;1.000,5;13/01/1970;0\na;3.000,5;15/01/1970;1\n")
    Path("new.csv").write_text("v;d\n3.000;01/02/1970\n")
    assert data.read_inputs("new.csv").dataset[0][0].tolist() == pytest.approx([0.9995, 18])
    adapted = Table("later.csv", "y", "site")
    Path("later.csv").write_text("site;v;d;y\nb;3.000;01/02/1970;1\n")
    adapted.load_state_dict(data.state_dict())
    assert adapted.info and adapted.clients.train["b"][0][0].tolist() == pytest.approx([0.9995, 18])
    Path("new.csv").write_text("v,d\n3.000,01/02/1970\n")
    with pytest.raises(ValueError, match="may be 3 or 3000"):
        data.read_inputs("new.csv")


@pytest.mark.parametrize("code", [-999, -999.0, "-999"])
@pytest.mark.parametrize("task", ["auto", "classification"])
def test_a_gap_is_never_a_class_or_a_category(code, task, caplog):
    content = table(["p", "q", "-999", "-999.0", "p", "q"], [0, 1, 0, 1, "-999", "#VALUE!"])
    data = load(content, missing_values=[code], task=task, categorical_columns=["x"])
    assert (data.info.class_names, columns(data)["x"]["categories"]) == (("0", "1"), [None, "p", "q"])
    assert "Left out 2 rows without a label" in caplog.text


def test_merged_spellings_are_reported_and_can_be_kept_apart(caplog):
    assert columns(load(table(["East", "EAST", "NA"])))["x"]["categories"] == [None, "east"]
    assert "'East' = 'EAST'" in caplog.text and "count as empty: 'NA'" in caplog.text
    content = table(["AA", "Aa", "aa", "NA"], ["Rr", "RR", "x", "x"])
    with pytest.raises(ValueError, match=r"'Rr' = 'RR'.*`exact_columns`"):
        load(content)
    caplog.clear()
    data = load(content, exact_columns=["x", "y"])
    assert (columns(data)["x"]["categories"], data.info.class_names) == (["AA", "Aa", "NA", "aa"], ("RR", "Rr", "x"))
    Path("new.csv").write_text("x\nAa\nNA\n")
    assert (data.read_inputs("new.csv").dataset.tensors[0].argmax(1).tolist(), caplog.text) == ([1, 2], "")


def test_a_dash_beside_a_plus_is_a_result():
    data = load(table(["-", "++", "-"], ["+", "-", "+/-"]))
    assert (data.info.class_names, columns(data)["x"]["categories"]) == (("+", "+/-", "-"), ["++", "-"])


@pytest.mark.parametrize(
    ("cells", "expected", "unit"),
    [
        (["72 kg", "80,5kg", "NA", "0"], [72, 80.5, None, 0], "kg"),
        (["1 day", "1 200 days"], [1, 1200], "day"),
        (["-3.5°C", "1°C"], [-3.5, 1], "°C"),
        (["22 kg/m2", "31 kg/m2"], [22, 31], "kg/m2"),
        (["$3", "4 USD", "5"], [3, 4, 5], "$"),
        (["50%", "0"], [0.5, 0], "%"),
    ],
)
def test_amounts_of_one_unit_are_numbers(cells, expected, unit, caplog):
    assert column_of(cells) == pytest.approx(expected, abs=1e-4)
    assert (columns(Table("t.csv", "y", "site"))["x"]["unit"], caplog.text) == (unit, "")


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["$20", "¥3000"], r"row 2: column 'x' holds '\$20', and .*row 3.*'¥3000', in another unit"),
        (["50%", "50"], "another unit"),
        (["72 kg", "160 lb"], "another unit"),
        (["5k", "500"], "another unit"),
        ([f"14:{minute}" for minute in range(10, 30)] * 2, "`date_format`"),
        (["<0.5"] * 20 + list(range(12)), "seem to be amounts"),
        (["train", "TEST", ""], "`split_column`"),
        (["31.01.65", "01.02.70"], "'31.01.65', of either century"),
    ],
)
def test_a_doubtful_column_is_refused_until_it_is_declared(cells, message):
    with pytest.raises(ValueError, match=message):
        load(table(cells))
    assert len(columns(load(table(cells), categorical_columns=["x"]))["x"]["categories"]) == len(set(cells))


@pytest.mark.parametrize("cells", [["1st", "2nd"], ["1 low", "2 mid", "3 high"], ["18-24", "65+"], ["4G", "wifi"]])
def test_a_few_levels_that_begin_with_digits_are_categories(cells, caplog):
    assert (len(columns(load(table(cells)))["x"]["categories"]), caplog.text) == (len(cells), "")


def test_labels_and_new_rows_keep_to_one_unit():
    with pytest.raises(ValueError, match=r"column 'y'.*another unit"):
        load(table([1, 2], ["$2.5", "€3.5"]))
    assert load(table([1, 2], ["01/13/2024 1:00 AM", "01/14/2024 1:00 PM"])).info.target_std == (0.75,)
    state = load(table([1, 2], ["$2.5", "$3.5"])).state_dict()
    Path("new.csv").write_text(table([1], ["¥300"]), encoding="utf-8")
    (adapted := Table("new.csv", "y", "site")).load_state_dict(state)
    with pytest.raises(ValueError, match=r"'¥300', but the training rows had \$"):
        adapted.setup()
    data = load(table(["10 kg", "30 kg"]))
    Path("new.csv").write_text("x\n40\n")
    assert data.read_inputs("new.csv").dataset.tensors[0].tolist() == [[2]]
    Path("new.csv").write_text("x\n40 lb\n")
    with pytest.raises(ValueError, match="'40 lb', but the training rows had kg"):
        data.read_inputs("new.csv")


@pytest.mark.parametrize("other", ["North", "Total"])
def test_a_slip_is_no_client(other):
    content = f"site,x,y\n{other},1,0\nnorth,2,1\n"
    with pytest.raises(ValueError, match=rf"column 'site'.*'{other}'.*`exact_columns`"):
        load(content)
    assert set(load(content, exact_columns=["site"]).clients.train) == {other, "north"}


def test_months_and_times_are_read_by_a_date_format():
    assert column_of(["1970-02", "1970-03"], date_format="%Y-%m") == pytest.approx([31, 59])
    early, late = column_of(["06:00", "18:00"], date_format="%H:%M")
    assert late - early == pytest.approx(0.5)


@pytest.mark.parametrize(
    ("cells", "options", "message"),
    [
        (list("ppqqr"), {"max_categories": 2}, "1 rare categories, in 1 training rows, get no input"),
        (["1", "unknown", "2"], {}, "count as empty: 'unknown'"),
    ],
)
def test_other_changes_are_reported(cells, options, message, caplog):
    load(table(cells), **options)
    assert message in caplog.text


def test_closing_totals_are_left_out_unless_they_are_values(caplog):
    content = table([1, 2]) + "Total,3,1\nAverage,1.5,0\n"
    assert list(load(content).clients.train) == ["a"]
    assert "[4, 5]" in caplog.text and "`skip_notes`" in caplog.text
    assert list(load(content, skip_notes=False).clients.train) == ["Average", "Total", "a"]
    ratings = "rating,site,y\nAverage,a,0\nGood,a,1\nAverage,a,1\n"
    assert len(load(ratings).clients.train["a"]) == 3


def test_a_merged_cell_counts_in_each_of_its_rows():
    book = pytest.importorskip("openpyxl").Workbook()
    for row in [["site", "x", "y"], ["a", 1, 0], [None, None, 1], ["b", 4, 0], ["b", None, 1]]:
        book.active.append(row)
    book.active.merge_cells("A2:A3"), book.active.merge_cells("B2:B3")
    book.save("t.xlsx")
    data = Table("t.xlsx", "y", "site", test_fraction=0)
    assert data.info and amounts(data) == {"a": [1, 1], "b": [4, 2]}


def test_a_long_file_is_refused_before_its_rows_are_read(monkeypatch):
    monkeypatch.setattr(rows, "MAX_CELLS", 900)
    assert len(load(table(range(300)) + "\n" * 2000).clients.train["a"]) == 300
    monkeypatch.delattr(rows, "_data_rows")
    with pytest.raises(ValueError, match="more than 900 cells"):
        load(table(range(500)))


def test_partition_shows_what_every_column_became(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "200")
    lines = [f"a;p{row};{row},5;{['Ab', 'ab'][row % 2]};13.01.2024;x;{row % 2}" for row in range(30)]
    show_partition(load("\n".join(["site;id;kg;gene;seen;note;y", *lines]), ignore_columns=["note"]))
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines() if line.strip()][1:10] == [
        "t.csv ascii, semicolons, header in row 1, decimal comma, dates as %d.%m.%Y",
        "column became",
        "site the client",
        "id left out; it holds another text in nearly every row, as an identifier does",
        "kg a number from 0.5 to 29.5",
        "gene 1 category: ab; different spellings count as one: 'Ab' = 'ab'",
        "seen a date from 2024-01-13 to 2024-01-13",
        "y the label: 2 classes",
        "note not used",
    ]


@settings(PROPERTY, max_examples=40)
@given(st.lists(st.integers(-(10**7), 10**7), min_size=2, max_size=5), st.sampled_from([",.", ".,", " ,", "'."]))
def test_amounts_in_any_countrys_spelling_are_read_back(cents, marks):
    cells = [f"{cent / 100:,.2f}".translate(str.maketrans(",.", marks)) for cent in cents]
    assert column_of(cells) == pytest.approx(np.array(cents) / 100, abs=1e-6 * np.ptp(cents) / 100 + 1e-9)


@pytest.mark.parametrize(
    "written", ["%d/%m/%Y %H:%M", "%m/%d/%Y %I:%M:%S %p", "%d %b %Y %H:%M:%S", "%B %d, %Y %H:%M", "%Y-%m-%dT%H:%M%z"]
)
@pytest.mark.parametrize("stated", [False, True])
def test_moments_in_any_spelling_are_read_back(written, stated):
    minutes = np.random.RandomState(0).randint(0, 10**6, 30).tolist()
    cells = [(datetime(1970, 1, 1) + timedelta(minutes=own)).strftime(written) for own in minutes]
    found = column_of(cells, date_format=written if stated else None)
    assert found == pytest.approx([own / 1440 for own in minutes], abs=1e-4)


def test_new_rows_each_count_however_empty():
    data = load("site,u,v,w,y\na,1,1,p,0\na,3,3,q,1\n")
    Path("new.csv").write_text("u,v,w\n3,,\n,,\n\n# a comment\n,1,\n")
    found = data.read_inputs("new.csv")
    assert (found.names, stacked({"": found.dataset})[0][:, :2].tolist()) == (
        ["2", "3", "6"],
        [[1, 0], [0, 0], [0, -1]],
    )
