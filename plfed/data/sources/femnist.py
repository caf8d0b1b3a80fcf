"""FEMNIST: handwritten characters by writer."""

import string
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset, TensorDataset

from plfed.data.arrays import Block, as_numbers
from plfed.data.io.cache import Arrays, cached
from plfed.data.io.files import check_size, existing, natural_key, visible_files
from plfed.data.io.images import pack_ids, read_parquet, unpack_ids
from plfed.data.partitions import Natural, Partition, Samples, Shards
from plfed.data.partitions.allocation import Rows
from plfed.data.partitions.saved import Saved
from plfed.data.partitions.splits import HoldOut
from plfed.data.sources.images import ImageSet
from plfed.data.sources.leaf import leaf_blocks, leaf_files
from plfed.data.transforms import CropAndFlip, Normalize
from plfed.utils.checks import check_count, import_extra
from plfed.utils.seeding import derive_seed, numpy_generator

_SHAPE = (1, 28, 28)
_NEWCOMER = "digits-"


class FEMNIST(ImageSet):
    """Handwritten digits and letters of 28×28 pixels in 62 classes, scaled to [0, 1].

    Args:
        root: A folder with LEAF's JSON files, the Hugging Face Hub's Parquet (``flwrlabs/femnist``) or TensorFlow
            Federated's ``fed_emnist_train.h5`` and ``fed_emnist_test.h5``; or one such file. Nothing is downloaded.
        partition: Who holds which samples. By default, each writer is a client.
        invert: Give the model 1 − pixel, so that the ground is 0 and the ink 1. The files are dark on white.
    """

    _names = tuple(string.digits + string.ascii_uppercase + string.ascii_lowercase)
    _normalize = Normalize()
    _augmentation = CropAndFlip(padding=2, flip=False, fill=255)

    def __init__(
        self, root: str | Path = "data/femnist", partition: Partition = Natural(), invert: bool = True, **kwargs: Any
    ) -> None:
        super().__init__(partition=partition, **kwargs)
        self.root, self.invert = Path(root), invert

    @property
    def invert(self) -> bool:
        return self._invert

    @invert.setter
    def invert(self, invert: bool) -> None:
        self._invert = invert
        self.transform = Normalize([1.0], [-1.0]) if invert else self._normalize  # New images take the same way.

    def state_dict(self) -> dict[str, Any]:
        """The polarity, which the trained weights depend on and the samples do not show."""
        return {"invert": self.invert}

    def read_as_stored(self, state_dict: dict[str, Any]) -> None:
        super().read_as_stored(state_dict)
        self.load_state_dict(state_dict)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Refuse the other polarity than that of an earlier run."""
        if (stored := state_dict.get("invert", False)) != self.invert:
            raise ValueError(f"The run was trained with `invert` {str(stored).lower()}. Set that, or start a new run.")

    def load_samples(self) -> tuple[Samples, Samples | None]:
        train, test = self._find()
        return self._read(train), self._read(test) if test else None

    def _find(self) -> tuple[list[Path], list[Path]]:
        try:
            root = existing(self.root)
            for suffixes in ([".parquet"], [".h5", ".hdf5"]) if root.is_dir() else ():
                if files := visible_files(root, suffixes, recursive=False) or visible_files(root / "data", suffixes):
                    # TensorFlow Federated keeps its digits-only version, a subset, in the same folder.
                    files = [file for file in files if "digitsonly" not in file.name] or files
                    train, test = ([file for file in files if ("test" in file.name) == is_test] for is_test in (0, 1))
                    return (train, test) if train else (test, [])
            return leaf_files(root)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"{self.root.absolute()} holds no FEMNIST, and it is not downloaded. Set `root` to a folder with "
                "LEAF's JSON files, the Parquet files of flwrlabs/femnist, or fed_emnist_{train,test}.h5."
            ) from error

    def _read(self, files: list[Path]) -> Samples:
        arrays = cached("FEMNIST", files, partial(_decode, files))
        return self._samples(arrays["images"], arrays["labels"], unpack_ids(arrays["owners"]))


class FEMNISTLetters(FEMNIST):
    """The FedRep paper's FEMNIST: the letters a to j dealt to artificial clients, and newcomers that hold digits.

    No image goes to two clients, unlike in the authors' sampler. A newcomer's class i is the digit i.

    Args:
        partition: How the letters are dealt, and likewise the digits.
        test_fraction: The share of each client's samples to test on.
        new_clients: The number of digit clients, which are held out of training.
    """

    def __init__(
        self,
        partition: Partition = Shards(num_clients=150, classes_per_client=3, distinct=True, size_skew=0.5),
        test_fraction: float = 0.1,
        new_clients: int = 50,
        **kwargs: Any,
    ) -> None:
        super().__init__(
            partition=partition, test_fraction=test_fraction, merge_splits=False, classes=None, new_clients=0, **kwargs
        )
        self._digit_clients = check_count("new_clients", new_clients, minimum=0)
        self.classes = [*range(36, 46), *range(10)]
        self.class_names = tuple("abcdefghij")

    def load_samples(self) -> tuple[Samples, None]:
        train, test = super().load_samples()
        whole = train if test is None else train + test
        images, labels = whole.dataset.tensors
        self._is_digit = (labels >= 10).numpy()
        if self._is_digit.all():
            raise ValueError(f"{self.root} has none of the letters a to j (labels 36 to 45). Read it with `LEAF`.")
        labels = torch.remainder(labels, 10)
        return Samples(TensorDataset(images, labels), labels.numpy(), whole.owners), None

    def _split(self, train: Samples, test: Samples | None, hold_out: HoldOut) -> tuple[Rows, Rows]:
        if isinstance(self.partition, Saved):
            return super()._split(train, test, hold_out)
        kept, aside = self._deal(train, ~self._is_digit, hold_out, self.seed)
        if self._digit_clients:
            digits = self._deal(train, self._is_digit, hold_out, derive_seed(self.seed, "digits"))
            ids = sorted(digits[0], key=natural_key)
            if self._digit_clients > len(ids):
                raise ValueError(f"`new_clients` is {self._digit_clients}. Give at most {len(ids)}.")
            for position in numpy_generator(self.seed, "newcomers").permutation(len(ids))[: self._digit_clients]:
                kept[_NEWCOMER + ids[position]], aside[_NEWCOMER + ids[position]] = (s[ids[position]] for s in digits)
        return kept, aside

    def _deal(self, samples: Samples, among: np.ndarray, hold_out: HoldOut, seed: int) -> tuple[Rows, Rows]:
        rows = np.flatnonzero(among)
        labels, owners = (np.asarray(column)[rows] for column in (samples.labels, samples.owners))
        part = Samples(Subset(samples.dataset, rows.tolist()), labels, owners)
        splits = self.partition.split(part, None, hold_out, seed)
        kept, aside = ({client: rows[held] for client, held in split.items()} for split in splits)
        return kept, aside

    def choose_newcomers(self, ids: list[str]) -> list[str]:
        return [client for client in ids if client.startswith(_NEWCOMER)]


def _decode(files: list[Path]) -> Arrays:
    suffix = files[0].suffix.lower()
    if suffix == ".parquet":
        return read_parquet(files, _SHAPE, label="character", owner="writer_id")
    images, labels, owners = [], [], []
    for block in _hdf5_blocks(files) if suffix in (".h5", ".hdf5") else leaf_blocks(files):
        pixels, targets = as_numbers(block, "x"), as_numbers(block, "y")
        if pixels.size != 784 * len(pixels) or pixels.min() < 0 or pixels.max() > 1:
            raise block.error("an image is not 784 numbers from 0 to 1. Read rescaled data with `LEAF`.")
        if targets.shape != (len(pixels),) or (targets % 1).any():
            raise block.error("there is not one whole-number label for each image.")
        images.append(np.rint(pixels * 255).astype(np.uint8).reshape(-1, *_SHAPE))
        labels.append(targets.astype(np.int64))
        owners += [block.client] * len(pixels)
    if not images:
        raise ValueError(f"{files[0]} holds no samples.")
    return {"images": np.concatenate(images), "labels": np.concatenate(labels), "owners": pack_ids(owners)}


def _hdf5_blocks(files: list[Path]) -> Iterator[Block]:
    h5py = import_extra("h5py", "hdf5", "An HDF5 file")
    for file in files:
        try:
            with h5py.File(file, "r") as content:
                for writer, group in content["examples"].items():
                    check_size(f"{file}, client {writer!r},", group["pixels"].nbytes + group["label"].nbytes)
                    if len(group["pixels"]):
                        yield Block(file, writer, group["pixels"][()], group["label"][()])
        except (OSError, KeyError, AttributeError, TypeError) as error:
            raise ValueError(f"{file} is not HDF5 with examples/<writer>/pixels and label: {error}") from error
