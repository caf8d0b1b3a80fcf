"""Which rows are whose, and which are for testing."""

import json
import os
from pathlib import Path

import numpy as np
import pytest
import torch

from plfed.data import IID, Saved, Table
from tests.data.test_table import load, stacked
from tests.data.test_table_guesses import amounts, folder

HEART = Path(os.environ.get("PLFED_TEST_DATA", "absent"), "heart-disease").absolute()


def site(*values):
    return "x,y\n" + "".join(f"{value},{row % 2}\n" for row, value in enumerate(values))


@pytest.mark.parametrize(
    "names",
    [
        ("north.csv", "north_test.csv", "north_val.csv", "south.csv"),
        ("north_train.csv", "north-TEST.csv", "north.dev.tsv", "south.txt"),
        ("train/north.csv", "test/north.csv", "val/north_val.csv", "train/south.csv"),
        ("north/train.csv", "north/test.csv", "north/data_val.csv", "south/data.csv"),
        ("train/north/a.csv", "test/north/a.csv", "val/north/a.csv", "train/south/a.csv"),
    ],
)
def test_files_are_split_by_their_names(names):
    data = folder(dict(zip(names, [site(1, 2), site(7), site(9), site(3, 4)], strict=True)), test_fraction=0.5)
    assert amounts(data) == {"north": [1, 2], "south": [3, 4]}
    assert (amounts(data, "test"), amounts(data, "val")) == ({"north": [7]}, {"north": [9]})
    assert data.preprocessing()["columns"][0]["mean"] == 2.5


def test_a_name_that_may_mean_a_split_is_refused():
    with pytest.raises(ValueError, match=r"blood_test\.csv.*`test_path`.*`splits_by_name`"):
        folder({"blood_test.csv": site(1, 2), "scan.csv": site(3)})
    assert len(folder({"scan_test.csv": site(4)}, splits_by_name=False).clients.train) == 3


@pytest.mark.parametrize(("name", "options"), [("test.csv", {}), ("holdout.csv", {"test_path": "sites/holdout.csv"})])
def test_test_rows_of_no_client_are_dealt(name, options, caplog):
    data = folder({"a.csv": site(1, 2), "b.csv": site(3, 4), name: site(5, 6, 7, 8)}, **options)
    assert amounts(data) == {"a": [1, 2], "b": [3, 4]}
    tested = amounts(data, "test")
    assert (sorted(tested["a"] + tested["b"]), len(tested["a"])) == ([5, 6, 7, 8], 2)
    assert "does not say whose" in caplog.text


def test_a_test_file_may_lack_the_client_column():
    Path("held.csv").write_text(site(5, 6))
    assert amounts(load("site,x,y\na,1,0\nb,2,1\n", test_path="held.csv"), "test") == {"a": [5], "b": [6]}


def test_no_message_advises_training_on_test_rows():
    Path("held.csv").write_text("site,x,y\nc,1,0\n")
    with pytest.raises(ValueError, match="plfed adapt") as error:
        load("site,x,y\na,1,0\nb,2,1\n", test_path="held.csv")
    assert "merge" not in str(error.value)
    with pytest.raises(ValueError, match="all of the training data"):
        load("site,x,y\na,1,0\nb,2,1\n", test_path="t.csv")


@pytest.mark.parametrize("name", ["b.csv.gz", "b.jsonl", "b.txt"])
def test_no_clients_file_is_passed_over(name):
    data = folder({"a.csv": site(1, 2), "a.csv.gz": "", "schema.json": "{}", "README.txt": "Two sites."})
    assert list(data.clients.train) == ["a"]
    with pytest.raises(ValueError, match=rf"{name}.*client's table"):
        folder({name: "x,outcome\n1,0\n"})


def test_a_split_column():
    content = "site,x,part,y\na,9,TEST,0\na,1,train,0\nb,8,dev,1\nb,3,Training,1\nb,7,test,\n"
    data = load(content, split_column="part", test_fraction=0.5)
    assert [amounts(data, split) for split in ("train", "val", "test")] == [
        {"a": [1], "b": [3]},
        {"b": [8]},
        {"a": [9]},
    ]
    assert [(column["name"], column["mean"]) for column in data.preprocessing()["columns"]] == [("x", 2)]
    with pytest.raises(ValueError, match="row 4: column 'part' holds '2', which is no split"):
        load(content.replace("dev", "2"), split_column="part")


def test_files_without_a_header():
    files = {"p.a.data": "1,?,0\n2,5,1\n", "p.b.data": "y;x;z\n1;3;6\n"}
    data = folder(files, column_names=["x", "z", "y"])
    assert amounts(data) == {"p.a": [1, 2], "p.b": [3]}
    for content in ("2,5.5\n", "2,5.5,1\n", "z,x\n5.5,2\n"):
        Path("new.csv").write_text(content)
        assert data.read_inputs("new.csv").dataset.tensors[0].tolist() == [[0, 0, 0]]
    Path("sites/p.b.data").unlink()
    with pytest.raises(ValueError, match="`column_names`"):
        folder({})


@pytest.mark.parametrize("seed", range(3))
def test_a_time_column_holds_out_each_clients_latest_rows(seed):
    days = np.random.RandomState(seed).permutation(np.arange(1, 21))
    lines = [f"{'ab'[day % 2]},{day},{day:02}.01.2024,{day // 2 % 2}" for day in days]
    content = "\n".join(["site,x,seen,y", *lines])
    data = load(content, time_column="seen", test_fraction=0.2, val_fraction=0.25)
    assert [amounts(data, split)["a"] for split in ("train", "val", "test")] == [
        [2, 4, 6, 8, 10, 12],
        [14, 16],
        [18, 20],
    ]
    assert data.info.input_shape == (1,)
    for options, message in [({"stratify": True}, "`stratify`"), ({"folds": 2}, "`folds`")]:
        with pytest.raises(ValueError, match=message):
            load(content, time_column="seen", **options)
    with pytest.raises(ValueError, match=r"row 22.*no place in time"):
        load(content + "\na,1,,0", time_column="seen")


def test_with_client_scaling_no_statistic_leaves_a_client():
    def scaled(others):
        lines = [f"a,{x},{x}.5" for x in range(10)] + [f"{c},{others * x},{x}" for x in range(10) for c in "bc"]
        return load("\n".join(["site,x,y", *lines]), scaling="client", test_fraction=0.2, new_clients=["c"])

    data, other = scaled(100), scaled(-7)
    assert data.state_dict() == other.state_dict() and data.info.target_mean is None
    for held in (data.clients.train["a"], data.clients.train["b"], data.newcomers.train["c"]):
        inputs = stacked({"": held})[0].numpy()
        assert (inputs.mean(), inputs.std()) == pytest.approx((0, 1), abs=1e-6)
    trained = stacked({"": data.clients.train["a"]})[1] - 0.5
    inputs, targets = stacked({"": other.clients.test["a"]})
    torch.testing.assert_close(inputs, (targets - 0.5 - trained.mean()) / trained.std(correction=0))


@pytest.mark.parametrize(
    ("listed", "tested"),
    [
        ({"p": [4, 0, 1], "007": [2]}, {}),
        ({"train": {"p": [4, 0], "007": [2]}, "test": {"p": [3]}}, {"p": [13]}),
        ({"p": {"train": [4, 0], "test": [3]}, "007": {"train": [2]}}, {"p": [13]}),
    ],
)
def test_a_partition_of_row_numbers_counts_the_files_rows(listed, tested):
    Path("p.json").write_text(json.dumps(listed))
    data = load("x,y\n10,0\n11,\n12,1\n13,0\n14,1\n", client_column=None, partition=Saved("p.json"))
    assert (amounts(data), amounts(data, "test")) == ({"007": [12], "p": [10, 14]}, tested)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"a": [1], "b": [2]}', "row 2, and the source has the rows 0 to 1. Count from 0"),
        ('{"a": [-1]}', "row -1"),
        ('{"a": [0], "b": [0]}', r"more than once, under \['a', 'b'\]"),
        ('{"train": {"a": [0]}, "test": {"a": [0]}}', "more than once"),
        ('{"train": {"a": [0]}, "test": {"b": [1]}}', "test rows only"),
        ('{"a": [0], "a": [1]}', "'a' occurs twice"),
        ('{"a": [0.5]}', "not whole numbers"),
        ('{"train": [0], "test": [1]}', "does not list each client's rows"),
        ("[[0], [1]]", "does not list each client's rows"),
    ],
)
def test_a_wrong_partition_is_refused(text, message):
    Path("p.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        load(site(1, 2), client_column=None, partition=Saved("p.json"))


def test_any_partition_deals_a_table_in_order_of_time():
    lines = [f"{day},{day},{day % 2}" for day in range(20, 0, -1)]
    data = load("\n".join(["x,t,y", *lines]), client_column=None, partition=IID(2), time_column="t", test_fraction=0.2)
    assert all(max(amounts(data)[client]) < min(tested) for client, tested in amounts(data, "test").items())


@pytest.mark.skipif(not HEART.exists(), reason="needs the heart-disease data")
def test_the_heart_data_in_each_of_its_layouts():
    column = Table(HEART / "heart.csv", "disease", "hospital", split_column="split")
    assert (
        column.fingerprint
        == Table(HEART / "train.csv", "disease", "hospital", test_path=HEART / "test.csv").fingerprint
    )
    assert [sum(map(len, split.values())) for split in vars(column.clients).values()] == [486, 0, 254]
    raw = Table(HEART / "raw", "n", column_names=list("abcdefghijklmn"), test_fraction=0)
    assert raw.info.num_classes == 5 and list(map(len, raw.clients.train.values())) == [303, 294, 123, 200]
