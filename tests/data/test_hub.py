import json
import sys
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from plfed.data import IID, HuggingFace
from plfed.data.sources import hub
from plfed.runs.migration import Migration

datasets = pytest.importorskip("datasets")


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "hub-cache")


def pictures(shades, labels):
    features = {
        "image": datasets.Image(),
        "writer": datasets.Value("int64"),
        "label": datasets.ClassLabel(names=[*"zab"]),
    }
    images = [Image.fromarray(np.full((4, 6), shade, np.uint8)) for shade in shades]
    columns = {"image": images, "writer": [shade // 10 for shade in shades], "label": labels}
    return datasets.Dataset.from_dict(columns, datasets.Features(features))


def both_splits():
    return datasets.DatasetDict(train=pictures([10, 11, 20, 21], [0, 1, 2, -1]), test=pictures([22], [1]))


def load(path, **options):
    data = HuggingFace(path, **({"client_column": "writer", "test_fraction": 0} | options))
    data.setup()
    return data


def held(split):
    return {client: [(x.flatten()[0].item(), y.item()) for x, y in rows] for client, rows in split.items()}


@pytest.mark.parametrize("route", ["hub", "parquet", "saved", "lazy"])
def test_images_by_client_with_the_sets_own_classes_and_test_split(route, monkeypatch):
    path = "owner/name"
    if route == "parquet":
        for split, rows in both_splits().items():
            rows.to_parquet(f"{path}/{split}-00000-of-00001.parquet")
    elif route == "saved":
        both_splits().save_to_disk(path)
    else:
        monkeypatch.setattr(datasets, "load_dataset", lambda name, *args, **kwargs: {path: both_splits()}[name])
        monkeypatch.setattr(hub, "MAX_HELD_BYTES", 0 if route == "lazy" else 1000)
    data = load(path)
    assert held(data.clients.train) == {"1": [(10, 0), (11, 1)], "2": [(20, 2)]}
    assert held(data.clients.test) == {"2": [(22, 1)]}
    assert (data.info.input_shape, data.info.class_names) == ((1, 4, 6), ("z", "a", "b"))


def test_a_set_of_the_hub_is_downloaded_in_the_step_that_one_rank_takes(monkeypatch):
    asked = []
    monkeypatch.setattr(datasets, "load_dataset", lambda name, *args, **kwargs: asked.append(name) or both_splits())
    HuggingFace("owner/name", client_column="writer").prepare_data()
    both_splits()["train"].to_parquet("here/train.parquet")
    HuggingFace("here", client_column="writer").prepare_data()
    assert asked == ["owner/name"]


def test_texts_from_json_lines_and_csv():
    rows = [("007", "good day", 4), ("007", "bad day", 0), ("7", "day", 4)]
    Path("a.jsonl").write_text("\n".join(json.dumps({"Writer": w, "text": t, "label": y, "id": 1}) for w, t, y in rows))
    Path("a.csv").write_text("writer;text;label\n" + "\n".join(";".join(map(str, row)) for row in rows))
    for path in ("a.jsonl", "a.csv"):
        data = load(path, tokenizer=str.split)
        assert data.preprocessing()["vocabulary"] == ["<pad>", "<unk>", "day", "bad", "good"]
        assert held(data.clients.train) == {"007": [(4, 1), (3, 0)], "7": [(2, 1)]}


def test_arrays_for_regression_dealt_by_a_partition():
    datasets.Dataset.from_dict({"signal": [[1.0, 2.0], [3.0, 4.0]], "label": [0.5, 1.5]}).to_parquet("a.parquet")
    data = load("a.parquet", client_column=None, partition=IID(2))
    assert sorted(held(data.clients.train).values()) == [[(1, 0.5)], [(3, 1.5)]]
    assert (data.info.input_shape, data.info.num_classes) == ((2,), None)


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"x": [[1], [2]]}, {"label_column": "class"}, "no column 'class'"),
        ({"a": [1, 2], "b": [1, 2]}, {}, "Set `input_column`"),
        ({"x": [[1], [2, 3]]}, {}, "arrays of one shape"),
        ({"text": ["a", None]}, {}, "row 2: column 'text' is empty"),
        ({"x": [[1], [2]]}, {"test_split": "dev"}, "no split 'dev'"),
    ],
)
def test_what_is_unclear_is_refused(columns, options, message):
    datasets.Dataset.from_dict({"writer": ["a", "b"], "label": [0, 1], **columns}).to_parquet("a.parquet")
    with pytest.raises(ValueError, match=message):
        load("a.parquet", **options)


def test_missing_things_are_named(monkeypatch):
    with pytest.raises(FileNotFoundError, match="no file or folder"):
        load("absent.parquet")
    Path("a.parquet").write_text("damaged")
    with pytest.raises(ValueError, match=r"Cannot load a\.parquet"):
        load("a.parquet")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(ImportError, match=r"\[hub\]"):
        load("owner/name")


@pytest.mark.parametrize(("revision", "last"), [(None, [255, 0, 0]), (1, [76])])
def test_one_late_colour_image_keeps_the_colours_of_a_new_run(revision, last):
    images = [Image.new("RGB", (2, 2), colour) for colour in [(9, 9, 9)] * 33 + [(255, 0, 0)]]
    datasets.Dataset.from_dict({"image": images, "writer": [1] * 34, "label": [0, 1] * 17}).to_parquet("set.parquet")
    Migration(revision).attributes(data := HuggingFace("set.parquet", client_column="writer"))
    assert data.load_samples()[0].dataset[33][0][:, 0, 0].tolist() == last


@pytest.mark.parametrize(("revision", "length"), [(None, 36), (1, 25)])
def test_the_longest_training_text_is_read_whole_in_a_new_run(revision, length):
    Path("set").mkdir()
    for split, lengths in {"train": [2] * 1200 + [36, 3], "test": [50]}.items():
        rows = (f"{'so ' * (count - 1)}fine,1,{row % 2}" for row, count in enumerate(lengths))
        Path(f"set/{split}.csv").write_text("\n".join(["text,writer,label", *rows]))
    Migration(revision).attributes(data := HuggingFace("set", client_column="writer", tokenizer=str.split))
    data.setup()
    assert [int(data.clients.train["1"][row][0].count_nonzero()) for row in (0, 1200, 1201)] == [2, length, 3]
    assert data.clients.test["1"][0][0].shape == (length,)
