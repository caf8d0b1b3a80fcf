import sys
from pathlib import Path

import h5py
import numpy as np
import pytest

from plfed.data import FEMNIST, FEMNISTLetters, Saved, Shards
from plfed.runs.migration import Migration
from tests.data.samples import columns, ready, write_leaf, write_parquet

PIXELS = np.random.RandomState(0).randint(256, size=(8, 28, 28), dtype=np.uint8)
LABELS = np.array([0, 10, 36, 61, 9, 35, 37, 5])
TRAIN, TEST = {"f0000_14": [0, 1, 2], "f0001_41": [4, 5]}, {"f0001_41": [6, 7], "f0000_14": [3]}


def as_leaf(split, writers):
    users = {w: ((PIXELS[rows] / 255).reshape(-1, 784).tolist(), LABELS[rows].tolist()) for w, rows in writers.items()}
    write_leaf(Path(f"femnist/data/{split}/all_data_0_niid_0_keep_0_{split}_9.json"), users)


def as_hdf5(split, writers):
    Path("femnist").mkdir(exist_ok=True)
    with h5py.File(f"femnist/fed_emnist_{split}.h5", "w") as file:
        for writer, rows in writers.items():
            file[f"examples/{writer}/pixels"] = (PIXELS[rows] / 255).astype(np.float32)
            file[f"examples/{writer}/label"] = LABELS[rows].astype(np.int32)


def as_parquet(split, writers):
    rows, ids = zip(*((row, writer) for writer, held in writers.items() for row in held), strict=True)
    file = Path(f"femnist/data/{split}-00000-of-00001.parquet")
    write_parquet(file, PIXELS[list(rows)], writer_id=ids, hsf_id=[0] * len(rows), character=LABELS[list(rows)])


@pytest.mark.parametrize("write", [as_leaf, as_hdf5, as_parquet])
def test_all_formats_give_the_same_writers(write):
    write("train", TRAIN)
    write("test", TEST)
    for _ in ("decoded", "cached"):
        data = ready(FEMNIST("femnist"))
        for datasets, writers in ((data.clients.train, TRAIN), (data.clients.test, TEST)):
            assert set(datasets) == set(writers)
            for writer, rows in writers.items():
                x, y = columns(datasets[writer])
                np.testing.assert_allclose(data.transform(x)[:, 0], 1 - PIXELS[rows] / 255, atol=1e-6)
                assert y.tolist() == LABELS[rows].tolist()
    assert [data.info.class_names[label] for label in LABELS[:4]] == ["0", "A", "a", "z"]


def test_the_hub_s_single_split_is_split_within_each_writer():
    as_parquet("train", TRAIN)
    assert [len(held) for held in ready(FEMNIST("femnist")).clients.test.values()] == [1, 1]


def test_letters_are_disjoint_and_newcomers_hold_digits():
    labels = np.arange(62 * 30) % 62
    pixels = np.zeros((len(labels), 28, 28), np.uint8)
    pixels[:, 0, 0], pixels[:, 0, 1] = labels, np.arange(len(labels)) // 62
    write_parquet(Path("femnist/train.parquet"), pixels, writer_id=["w"] * len(labels), character=labels)
    data = ready(FEMNISTLetters(root="femnist", partition=Shards(20, 3, distinct=True, size_skew=0.5), new_clients=4))
    assert (len(data.clients.train), len(data.newcomers.train), data.info.num_classes) == (20, 4, 10)
    seen = []
    for group, first_label in ((data.clients, 36), (data.newcomers, 0)):
        for client in group.train:
            x, y = columns(group.train[client] + group.test[client])
            assert (x[:, 0, 0, 0] - first_label).tolist() == y.tolist()
            assert len(y.unique()) == 3
            seen += map(tuple, x[:, 0, 0, :2].tolist())
    assert len(seen) == len(set(seen))
    assert sum(label >= 36 for label, _ in seen) == 300
    data.save_partition("partition.json")
    again = ready(FEMNISTLetters(root="femnist", partition=Saved()), seed=1)
    assert (again.fingerprint, list(again.newcomers.train)) == (data.fingerprint, list(data.newcomers.train))


def test_faults_name_their_fix(monkeypatch):
    with pytest.raises(FileNotFoundError, match="flwrlabs/femnist"):
        ready(FEMNIST())
    with pytest.raises(ValueError, match="Read rescaled data with `LEAF`"):
        ready(FEMNIST(write_leaf(Path("mytrain.json"), {"w": ([[-0.4] * 784], [3.0])})))
    as_hdf5("train", TRAIN)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ImportError, match=r"\[hdf5\]"):
        ready(FEMNIST("femnist"))


def test_inverted_pixels_have_a_ground_of_zero_and_belong_to_their_run():
    as_hdf5("train", {"f0000_14": [0]})
    data = ready(FEMNIST("femnist"))
    x, _ = columns(data.clients.train["f0000_14"])
    np.testing.assert_allclose(data.transform(x)[:, 0], 1 - PIXELS[:1] / 255, atol=1e-6)
    with pytest.raises(ValueError, match="trained with `invert` false"):
        data.read_as_stored({})
    with pytest.raises(ValueError, match="trained with `invert` true"):
        FEMNISTLetters(invert=False).read_as_stored(data.state_dict())
    for stored in ({}, {"invert": False}):
        Migration(1).attributes(data, stored)
        data.read_as_stored(stored)
        np.testing.assert_allclose(data.transform(x)[:, 0], PIXELS[:1] / 255, atol=1e-6)
