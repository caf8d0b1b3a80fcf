import gzip
import os
import pickle
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
import torchvision
from sklearn.datasets import load_digits

from plfed.data import CIFAR10, CIFAR100, IID, MNIST, Digits, FashionMNIST
from plfed.data.sources import images
from tests.data.samples import Exploit, columns, ready, write_parquet

RNG = np.random.RandomState(0)
GREY, COLOUR = RNG.randint(256, size=(30, 28, 28), dtype=np.uint8), RNG.randint(256, size=(30, 32, 32, 3), dtype="u1")
LABELS = np.arange(30) % 10
SPLITS = {"train": slice(20), "test": slice(20, 30)}


@pytest.fixture(autouse=True)
def downloads(monkeypatch):
    """Stands in for torchvision's downloads, and lists those that were asked for."""
    asked = []

    def fetch_mnist(root, download):
        asked.append(root)
        write_idx(Path(root, "MNIST", "raw"), "")

    def offline(root, download):
        raise RuntimeError("no route")

    monkeypatch.setattr(torchvision.datasets, "MNIST", fetch_mnist)
    for name in ("FashionMNIST", "CIFAR10", "CIFAR100"):
        monkeypatch.setattr(torchvision.datasets, name, offline)
    return asked


def write_idx(folder, suffix=".gz", pixels=GREY):
    folder.mkdir(parents=True, exist_ok=True)
    pack = gzip.compress if suffix else bytes
    for prefix, rows in zip(("train", "t10k"), SPLITS.values(), strict=True):
        count = len(LABELS[rows])
        content = struct.pack(">4I", 2051, count, 28, 28) + pixels[rows].tobytes()
        (folder / f"{prefix}-images-idx3-ubyte{suffix}").write_bytes(pack(content))
        content = struct.pack(">2I", 2049, count) + bytes(LABELS[rows].tolist())
        (folder / f"{prefix}-labels-idx1-ubyte{suffix}").write_bytes(pack(content))


def write_batches(folder, batches, key):
    folder.mkdir(parents=True)
    for name, rows in batches.items():
        flat = COLOUR[rows].transpose(0, 3, 1, 2).reshape(-1, 3072)
        (folder / name).write_bytes(pickle.dumps({"data": flat, key: LABELS[rows].tolist()}, protocol=2))


def assert_holds(data, pixels):
    for rows, split in zip(SPLITS.values(), (data.clients.train, data.clients.test), strict=True):
        x, y = columns(split["0"])
        assert x.dtype == torch.uint8
        assert np.array_equal(x.permute(0, 2, 3, 1).squeeze(3), pixels[rows])
        assert y.tolist() == LABELS[rows].tolist()


def test_digits_are_label_skewed_and_all_there():
    data = ready(Digits())
    assert (data.info.input_shape, data.info.num_classes, len(data.clients.train)) == ((1, 8, 8), 10, 20)
    assert max(len(columns(held)[1].unique()) for held in data.clients.train.values()) == 3
    total = sum(columns(held)[0].sum() for held in [*data.clients.train.values(), *data.clients.test.values()])
    assert total == load_digits().data.sum()


@pytest.mark.parametrize(("folder", "suffix"), [("", ".gz"), ("MNIST/raw", ""), ("MNIST/raw", ".gz"), ("mnist", "")])
def test_idx_files_are_read_where_they_lie_and_root_is_not_written(folder, suffix, downloads):
    write_idx(Path("root", folder), suffix)
    before = sorted(Path("root").rglob("*"))
    assert_holds(ready(MNIST(root="root", partition=IID(1))), GREY)
    assert (sorted(Path("root").rglob("*")), downloads) == (before, [])


def test_an_empty_root_is_downloaded_once_and_another_set_s_files_are_not_mistaken_for_it(downloads):
    write_idx(Path("data/FashionMNIST/raw"), pixels=255 - GREY)
    for _ in range(2):
        assert_holds(ready(MNIST(partition=IID(1))), GREY)
    assert downloads == ["data"]
    assert_holds(ready(FashionMNIST(partition=IID(1))), 255 - GREY)


def test_a_failed_download_says_what_to_put_in_root():
    with pytest.raises(FileNotFoundError, match=r"cifar-10-batches-py.*no route"):
        ready(CIFAR10())


def test_cifar_batches():
    batches = {f"data_batch_{index + 1}": slice(4 * index, 4 * index + 4) for index in range(5)}
    write_batches(Path("data/cifar-10-batches-py"), batches | {"test_batch": SPLITS["test"]}, "labels")
    write_batches(Path("data/cifar-100-python"), SPLITS, b"fine_labels")
    assert_holds(ready(CIFAR10(partition=IID(1))), COLOUR)
    assert_holds(hundred := ready(CIFAR100(partition=IID(1))), COLOUR)
    assert hundred.info.num_classes == 100
    assert hundred.augment is not None
    assert CIFAR100(augment=False).augment is None


def test_a_cifar_batch_cannot_run_code():
    write_batches(Path("data"), SPLITS, "fine_labels")
    Path("data/train").write_bytes(pickle.dumps(Exploit()))
    with pytest.raises(ValueError, match="only NumPy arrays"):
        ready(CIFAR100())
    assert not Path("exploited").exists()


@pytest.mark.parametrize(
    ("source", "folder", "pixels", "image", "label"),
    [
        (CIFAR10, "plain_text", COLOUR, "img", "label"),
        (CIFAR100, "cifar100", COLOUR, "img", "fine_label"),
        (FashionMNIST, "fashion_mnist", GREY, "image", "label"),
    ],
)
def test_the_hub_s_parquet(source, folder, pixels, image, label):
    shards = {"train-00000-of-00002": slice(7), "train-00001-of-00002": slice(7, 20), "test": SPLITS["test"]}
    for name, rows in shards.items():
        write_parquet(Path("data", folder, f"{name}.parquet"), pixels[rows], image, **{label: LABELS[rows]})
    assert_holds(ready(source(partition=IID(1))), pixels)
    Path("data", folder, "train-00001-of-00002.parquet").unlink()
    with pytest.raises(FileNotFoundError, match="one of 2 files"):
        ready(source())


def test_the_cache_is_used_until_it_or_the_source_changes(monkeypatch):
    decoded, decode = [], images.read_idx_pair
    monkeypatch.setattr(images, "read_idx_pair", lambda files: decoded.append(files) or decode(files))
    write_idx(Path("data"))
    for _ in range(2):
        assert_holds(ready(MNIST(partition=IID(1))), GREY)
    assert len(decoded) == 2
    for file in Path(os.environ["PLFED_CACHE"]).glob("*.safetensors"):
        file.write_bytes(file.read_bytes()[:-9])
    assert_holds(ready(MNIST(partition=IID(1))), GREY)
    write_idx(Path("data"), pixels=GREY // 2)
    assert_holds(ready(MNIST(partition=IID(1))), GREY // 2)
    assert len(decoded) == 6


def test_a_cache_that_cannot_be_written_is_done_without(monkeypatch, caplog):
    write_idx(Path("data"))
    Path("a-file").touch()
    monkeypatch.setenv("PLFED_CACHE", "a-file/cache")
    assert_holds(ready(MNIST(partition=IID(1))), GREY)
    assert "Set PLFED_CACHE" in caplog.text


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda content: content[:-30], "Fetch it again"),
        (lambda content: b"<html>moved</html>", "does not begin as an idx file"),
        (lambda content: struct.pack(">4I", 2051, 2**31, 28, 28), "the limit is 16 GiB"),
    ],
)
def test_a_broken_idx_file_is_named(damage, message):
    write_idx(Path("data"))
    file = Path("data/t10k-images-idx3-ubyte.gz")
    file.write_bytes(damage(file.read_bytes()))
    with pytest.raises(ValueError, match=f"t10k-images.*{message}"):
        ready(MNIST())


def test_classes_keeps_and_renumbers():
    write_idx(Path("data"))
    data = ready(FashionMNIST(partition=IID(1), classes=["Bag", 1]))
    x, y = columns(data.clients.train["0"])
    assert (data.info.class_names, y.tolist()) == (("Bag", "Trouser"), [1, 0, 1, 0])
    assert np.array_equal(x[:, 0], GREY[[1, 8, 11, 18]])
    with pytest.raises(ValueError, match="Trouser"):
        FashionMNIST(classes=["Hat", 1])


@pytest.mark.skipif("PLFED_FASHION_MNIST" not in os.environ, reason="PLFED_FASHION_MNIST is not set")
def test_real_fashion_mnist():
    train, test = ready(FashionMNIST(root=os.environ["PLFED_FASHION_MNIST"])).samples
    assert (np.bincount(train.labels).tolist(), np.bincount(test.labels).tolist()) == ([6000] * 10, [1000] * 10)
    assert train.dataset.tensors[0].numpy().mean() / 255 == pytest.approx(0.286, abs=1e-3)
