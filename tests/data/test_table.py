import json
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from plfed.data import IID, Table
from plfed.data.io.tables import rows as table_rows

PROPERTY = settings(derandomize=True, deadline=None, max_examples=150, suppress_health_check=list(HealthCheck))


def load(content, **options):
    Path("t.csv").write_text(content, encoding="utf-8")
    data = Table("t.csv", **({"client_column": "site", "label_column": "y", "test_fraction": 0} | options))
    data.setup()
    return data


def stacked(datasets):
    samples = [dataset[row] for dataset in datasets.values() for row in range(len(dataset))]
    return tuple(torch.stack(column) for column in zip(*samples, strict=True))


def column_of(cells, separator=";", **options):
    """The numbers that were read from ``cells``, recovered from the standardised inputs."""
    lines = [separator.join(["a", f'"{cell}"', str(row % 2)]) for row, cell in enumerate(cells)]
    data = load("\n".join([separator.join(["site", "x", "y"]), *lines]), **options)
    (rule,) = data.preprocessing()["columns"]
    inputs = stacked(data.clients.train)[0].double()
    return [None if row[1:].any() else float(row[0] * rule["std"] + rule["mean"]) for row in inputs]


def test_numbers_categories_and_gaps_by_hand():
    data = load("site,age,ward,y\n007,10,East,no\n007,30,west,yes\n7,,EAST ,Yes\n7,20,,no\nNA,NA,west.,yes\n")
    inputs, labels = stacked(data.clients.train)
    z = 10 / (200 / 3) ** 0.5
    expected = [[-z, 0, 0, 1, 0], [z, 0, 0, 0, 1], [0, 1, 0, 1, 0], [0, 0, 1, 0, 0], [0, 1, 0, 0, 1]]
    assert list(data.clients.train) == ["007", "7", "NA"]
    torch.testing.assert_close(inputs, torch.tensor(expected))
    assert (labels.tolist(), data.info.class_names) == ([0, 1, 1, 0, 1], ("no", "yes"))


@pytest.mark.parametrize("groups", [1, 2])
def test_statistics_ignore_validation_rows_test_rows_and_newcomers(groups):
    rows = [f"s{row % 4},{row},{row**2},kind{row // 2},{row % 3}" for row in range(40)]
    options = {"test_fraction": 0.2, "val_fraction": 0.25, "new_clients": ["s3"], "label_groups": groups}
    data = load("\n".join(["site,row,square,kind,y", *rows]), **options)
    row, square, kind = data.preprocessing()["columns"]
    trained = (stacked(data.clients.train)[0][:, 0] * row["std"] + row["mean"]).round().long().numpy()
    assert len(trained) == 18
    assert (square["mean"], square["std"]) == pytest.approx((np.mean(trained**2), np.std(trained**2)))
    assert set(kind["categories"]) == {f"kind{number // 2}" for number in trained}
    splits = [*vars(data.clients).values(), data.newcomers.train, data.newcomers.test]
    everyone = torch.cat([stacked(split)[0][:, 0] for split in splits]) * row["std"] + row["mean"]
    assert sorted(everyone.round().tolist()) == list(range(40))


def test_regression_targets_stay_in_their_units():
    data = load("site,x,y\na,1,100.5\na,2,300.5\na,3,\n")
    assert stacked(data.clients.train)[1].tolist() == [[100.5], [300.5]]
    assert (data.info.num_classes, data.info.target_mean, data.info.target_std) == (None, (200.5,), (100.0,))


def test_numeric_classes_are_in_numeric_order_however_written():
    data = load("site,x,y\na,1,10\na,2,2.0\na,3,2\n")
    assert (data.info.class_names, stacked(data.clients.train)[1].tolist()) == (("2", "10"), [1, 0, 0])


@pytest.mark.parametrize(
    ("cells", "options", "expected"),
    [
        (["1,5", "1.234", "2.000,25"], {}, [1.5, 1234, 2000.25]),
        (["1.5", "1,234", "12,34,567"], {}, [1.5, 1234, 1234567]),
        (["1,234", "2,000"], {"decimal": ","}, [1.234, 2]),
        (["1.234", "2.000"], {"separator": ","}, [1.234, 2]),
        (["0,125", "1,250"], {}, [0.125, 1.25]),
        (["1 234", "1'000", "−5", "(7)", "€3", "4 €", "1E3"], {}, [1234, 1000, -5, -7, 3, 4, 1000]),
        (["1", "n/a", "?", "None", "-999.0", "2"], {"missing_values": [-999]}, [1, None, None, None, None, 2]),
        (["１２．５", "3"], {}, [12.5, 3]),
        (["1970-01-02", "1970-01-03T12:00:00Z"], {}, [1, 2.5]),
        (["1970-01-02T06:00+06:00", "1970-01-03 00:00", "04.01.70"], {}, [1, 2, 3]),
        (["01/02/1970", "13/01/1970"], {}, [31, 12]),
        (["01/02/1970", "01/13/1970 06:00"], {}, [1, 12.25]),
        (["01/02/1970", "02/01/1970"], {"date_format": "%d/%m/%Y"}, [31, 1]),
    ],
)
def test_spellings_of_numbers_and_dates(cells, options, expected):
    assert column_of(cells, **options) == pytest.approx(expected, abs=0.05 if max(map(len, cells)) == 9 else 1e-3)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        (["5", "1,234"], r"t\.csv, row 3: column 'x' holds '1,234'.*`decimal`"),
        (["5", "1.234"], "row 3.*`decimal`"),
        (["1", "2", "<5"], "row 4.*'<5', which is not a number"),
        (["13/01/2024", "14/01/2024", "today"], "row 4.*not a date"),
        (["1", "inf"], "row 3.*too large"),
        (["01/01/2024", "01/02/2024"], "row 3.*`date_format`"),
        (["2024-01-01", "2024-01-02", "soon"], "row 4.*not a date"),
    ],
)
def test_doubtful_cells_are_refused_by_row(cells, message):
    with pytest.raises(ValueError, match=message):
        column_of(cells)


@pytest.mark.parametrize(
    ("content", "options", "message"),
    [
        ("", {}, "is empty"),
        ("site,x,y\n", {}, "no rows"),
        ("site;x;result\na;1;0\n", {}, "no column 'y'.*'site', 'x', 'result'"),
        ("site,x,X,y\na,1,1,0\n", {}, "columns 2 and 3"),
        ("site,x,y\na,1,0\n\na,1,5,1\n", {}, "row 4: the header has 3 cells and this row has 4"),
        ("site,x,y\na,1,0\na,1\n", {}, "row 3: the header has 3"),
        ('site,x,y\na,"1,0\na,2,1\n', {}, "row 2: a quoted cell"),
        ("site,x,y\na,1,0\n,2,1\n", {}, "row 3.*no client id"),
        ("site,x,y\na,1,0\na,2,0\n", {}, "every label"),
        ("site,x,y\na,1,\n", {}, "label column 'y' is empty"),
        ("site,y\na,0\na,1\n", {}, "no column to learn from"),
        ("site,x,y\n" + "".join(f"a,1,{n}\n" for n in range(30)), {}, "`task`"),
        ("site,x,y\na,1,0\na,2,1\n", {"ignore_columns": ["id"]}, "`ignore_columns` has"),
        ("site,x,y\na,1,0\na,2,1\n", {"client_column": None}, "Set `client_column`"),
        ("site,x,y\na,1,0\na,2,1\n", {"feature_columns": ["x", "Y"]}, "includes the label"),
    ],
)
def test_broken_tables_name_the_cause(content, options, message):
    with pytest.raises(ValueError, match=message):
        load(content, **options)


def test_a_table_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr(table_rows, "MAX_CELLS", 5)
    with pytest.raises(ValueError, match="more than 5 cells"):
        load("site,x,y\na,1,0\na,2,1\n")


def test_more_classes_than_the_limit_are_refused(monkeypatch):
    monkeypatch.setattr("plfed.data.partitioned.MAX_CLASSES", 2)
    with pytest.raises(ValueError, match="3 classes, and the limit is 2"):
        load("site,x,y\na,1,p\na,2,q\na,3,r\n", task="classification")


def test_choosing_columns(caplog):
    content = "site,id,zip,x,y\n" + "".join(f"a,p{row},{row % 2},{row},{row % 2}\n" for row in range(30))

    def kinds(**options):
        return {column["name"]: column["kind"] for column in load(content, **options).preprocessing()["columns"]}

    assert kinds(categorical_columns=["ZIP"]) == {"zip": "category", "x": "number"}
    assert "Left out the column 'id'" in caplog.text
    assert kinds(ignore_columns=["zip"]) == kinds(feature_columns=["x"]) == {"x": "number"}
    assert len(load(content, client_column=None, partition=IID(3)).clients.train) == 3


def test_a_file_a_client_and_an_official_test_set(tmp_path):
    for folder, name, content in [
        ("train", "02.csv", "x,y\n1,0\n3,1\n"),
        ("train", "b.TSV", "Y\tX\n1\t2\n"),
        ("train", ".DS_Store", "\0"),
        ("train", "~$b.xlsx", "\0"),
        ("train", "README.txt", "notes"),
        ("test", "b.csv", "x,y\n100,0\n"),
    ]:
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / name).write_text(content)
    data = Table("train", "y", test_path="test")
    data.setup()
    assert {client: len(rows) for client, rows in data.clients.train.items()} == {"02": 2, "b": 1}
    assert data.clients.test["b"][0][0].item() == pytest.approx(98 / (2 / 3) ** 0.5)
    (tmp_path / "train" / "c.csv").write_text("z,y\n1,0\n")
    with pytest.raises(ValueError, match=r"c\.csv lacks the columns \['x'\]"):
        Table("train", "y").setup()


def test_new_rows_become_the_inputs_that_scoring_used():
    data = load("site,age,ward,y\na,10,east,0\na,30,west,1\n")
    Path("new.csv").write_text("Ward;note;AGE\nWEST;x;30\n\nnorth;x;\n")
    inputs = data.read_inputs("new.csv")
    assert inputs.dataset.tensors[0].tolist() == [data.clients.train["a"][1][0].tolist(), [0, 0, 0]]
    assert inputs.names == ["2", "4"]
    Path("new.csv").write_text("age,ward\n2024-01-31,west\n")
    with pytest.raises(ValueError, match="held numbers in training"):
        data.read_inputs("new.csv")


def test_a_loaded_state_encodes_new_clients_as_the_old_ones():
    state = json.loads(json.dumps(load("site,age,ward,y\na,10,east,no\na,30,west,yes\n").state_dict()))
    Path("new.csv").write_text("site,ward,age,y\nb,west,40,YES\n")
    data = Table("new.csv", "y", "site")
    data.load_state_dict(state)
    assert data.info.class_names == ("no", "yes")
    assert [value.tolist() for value in data.clients.train["b"][0]] == [[2, 0, 1], 1]


@PROPERTY
@given(st.lists(st.sampled_from(["a", "b", "007", "é"]), min_size=2, max_size=30), st.floats(0, 0.9), st.floats(0, 0.9))
def test_every_row_lands_once_and_with_its_client(sites, test, val):
    lines = [f"{site},{row},{row}.5" for row, site in enumerate(sites)]
    data = load("\n".join(["site,x,y", *lines]), test_fraction=test, val_fraction=val)
    found = [
        (int(dataset[row][1]), client)
        for split in vars(data.clients).values()
        for client, dataset in split.items()
        for row in range(len(dataset))
    ]
    assert sorted(found) == list(enumerate(sites))


CELLS = [
    "",
    "1",
    "0",
    "2.5",
    "1,234",
    "a",
    "NA",
    '"',
    '"a,b"',
    "1e999",
    "01/02/03",
    "2024-02-30",
    "Total",
    "#",
    " ",
    "٣",
]


@PROPERTY
@given(st.lists(st.lists(st.sampled_from(CELLS) | st.text(max_size=3), min_size=3, max_size=3), max_size=5))
def test_any_cells_give_finite_inputs_or_a_clear_error(rows):
    try:
        data = load("\n".join(["site,x,y", "a,1,0", "a,2,1", *map(",".join, rows)]))
    except ValueError as error:
        assert type(error) is ValueError
        assert "t.csv" in str(error)
    else:
        assert all(column.isfinite().all() for column in stacked(data.clients.train))
