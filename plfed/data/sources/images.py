"""The public image sets: scikit-learn's digits, MNIST, Fashion-MNIST, CIFAR and FEMNIST."""

import json
import string
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from torch.utils.data import Subset

from plfed.data.io.files import check_size, existing, natural_key, visible_files
from plfed.data.io.images import Arrays, as_arrays, cached, locked, read_cifar_batches, read_idx_pair, read_parquet
from plfed.data.partitioned import PartitionedDataModule
from plfed.data.partitions import Natural, Partition, Samples, Saved, Shards, samples_of
from plfed.data.sources.arrays import Block, as_numbers, leaf_blocks, leaf_files
from plfed.data.splits import HoldOut, Rows, positions_of
from plfed.data.transforms import CropAndFlip, Normalize
from plfed.utils.checks import check_count, import_extra
from plfed.utils.seeding import derive_seed, numpy_generator

Source = tuple[list[Path], Callable[[list[Path]], Arrays]]

DIGITS = tuple("0123456789")
_IDX_KINDS = ("images-idx3-ubyte", "labels-idx1-ubyte")
_IDX_FILES = {"train": [f"train-{kind}" for kind in _IDX_KINDS], "test": [f"t10k-{kind}" for kind in _IDX_KINDS]}
_SHAPE = (1, 28, 28)
_NEWCOMER = "digits-"


class ImageSet(PartitionedDataModule):
    """Images held as one uint8 tensor a split, and normalised batch by batch.

    Args:
        augment: Pad training images, crop them at random and, unless they are handwriting, mirror half of them.
        classes: Keep these classes only, by index or name. They are numbered from 0 in the order given.
    """

    _names: ClassVar[tuple[str, ...]]
    _normalize: ClassVar[Normalize]
    _augmentation: ClassVar[CropAndFlip] = CropAndFlip()

    def __init__(self, augment: bool = False, classes: list[int | str] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.augment = self._augmentation if augment else None
        self.transform = self._normalize
        self.classes = list(range(len(self._names))) if classes is None else [self._index(name) for name in classes]
        if len(set(self.classes)) != len(self.classes) or len(self.classes) < 2:
            raise ValueError(f"`classes` is {classes}. Give at least two classes, each once.")
        self.class_names = tuple(self._names[index] for index in self.classes)

    def _index(self, name: int | str) -> int:
        if isinstance(name, str) and name in self._names:
            return self._names.index(name)
        if str(name).isdecimal() and int(name) < len(self._names):
            return int(name)
        raise ValueError(f"`classes` has {name!r}. Give indices or names from: {', '.join(self._names)}.")

    def _samples(self, images: np.ndarray, labels: np.ndarray, owners: list[str] | None = None) -> Samples:
        """The images of the chosen classes, with those classes numbered from 0."""
        if labels.size and not 0 <= labels.min() <= labels.max() < len(self._names):
            found, known = f"{labels.min()} to {labels.max()}", f"{type(self).__name__} has {len(self._names)} classes"
            raise ValueError(f"The labels run from {found}, but {known}. Check that `root` holds this data set.")
        labels, positions = positions_of(np.array(self.classes), len(self._names))[labels], None
        if len(kept := np.flatnonzero(labels >= 0)) < len(labels):
            positions = positions_of(kept, len(labels))
            images, labels, owners = images[kept], labels[kept], owners and [owners[row] for row in kept]
        return samples_of(images, labels, owners, positions)


class Digits(ImageSet):
    """scikit-learn's 1,797 digits of 8×8 pixels. Needs no download.

    Args:
        partition: Who holds which samples.
        batch_size: The samples in a training batch; ``None`` takes all of a client's.
    """

    _names = DIGITS
    _normalize = Normalize([0.3], [0.4], scale=16)
    _augmentation = CropAndFlip(padding=1, flip=False)

    def __init__(
        self,
        partition: Partition = Shards(num_clients=20, classes_per_client=3),
        batch_size: int | None = 10,
        **kwargs: Any,
    ) -> None:
        super().__init__(partition=partition, batch_size=batch_size, **kwargs)

    def load_samples(self) -> tuple[Samples, None]:
        from sklearn.datasets import load_digits

        digits = load_digits()
        return self._samples(digits.images[:, None].astype(np.uint8), digits.target), None


class TorchvisionSet(ImageSet):
    """A set with an official test split, which torchvision can download.

    Args:
        root: A folder with the set in torchvision's layout, as bare files, or as the Hugging Face Hub's Parquet.
            If it has none of these, the set is downloaded into it.
        partition: Who holds which samples.
    """

    _torchvision: ClassVar[str]
    _folder: ClassVar[str]
    _shape: ClassVar[tuple[int, int, int]]
    _label_column: ClassVar[str] = "label"
    _files: ClassVar[dict[str, list[str]]]

    def __init__(self, root: str | Path = "data", partition: Partition = Shards(), **kwargs: Any) -> None:
        super().__init__(partition=partition, **kwargs)
        self.root = Path(root).expanduser()

    def prepare_data(self) -> None:
        """Download the set, unless ``root`` has it."""
        if self._find():
            return
        import torchvision

        with locked(f"download-{self._torchvision}"):  # torchvision skips what another process has just fetched.
            try:
                getattr(torchvision.datasets, self._torchvision)(str(self.root), download=True)
            except (OSError, RuntimeError) as error:
                raise FileNotFoundError(f"{self._missing()} The download failed: {error}") from error

    def load_samples(self) -> tuple[Samples, Samples]:
        if (sources := self._find()) is None:
            raise FileNotFoundError(f"{self._missing()} `prepare_data()` downloads it.")
        train, test = (cached(self._torchvision, files, partial(read, files)) for files, read in sources)
        return self._samples(train["images"], train["labels"]), self._samples(test["images"], test["labels"])

    def _missing(self) -> str:
        forms = f"{self._folder}, files such as {self._files['train'][0]}, or train*.parquet and test*.parquet"
        return f"{self.root.absolute()} holds no {self._torchvision}. Set `root` to a folder with {forms}."

    def _find(self) -> list[Source] | None:
        """The training and test files. MNIST's and Fashion-MNIST's have the same names, so no other folder is tried."""
        name = self._torchvision.lower()
        own = [self._torchvision, name, name.replace("nm", "n-m"), name.replace("nm", "n_m")]
        tops = [self.root / folder for folder in own] + [self.root]
        for folder in [top / inner for top in tops for inner in (self._folder, "", "raw", "plain_text", "data")]:
            train, test = (self._find_split(folder, split) for split in ("train", "test"))
            if train and test:
                return [train, test]
            if (train or test) and folder != self.root / self._folder:  # There, it is a download that broke off.
                raise FileNotFoundError(f"{folder} lacks the {'test' if train else 'training'} files. Add them.")
        return None

    def _find_split(self, folder: Path, split: str) -> Source | None:
        files = []
        for name in self._files[split]:
            spellings = [name, f"{name}.gz", name.replace("-idx", ".idx")]
            files += [folder / spelling for spelling in spellings if (folder / spelling).is_file()][:1]
        if len(files) == len(self._files[split]):
            return files, read_idx_pair if self._shape[0] == 1 else read_cifar_batches
        files = [file for file in visible_files(folder, [".parquet"], recursive=False) if file.name.startswith(split)]
        return (files, partial(read_parquet, shape=self._shape, label=self._label_column)) if files else None


class MNIST(TorchvisionSet):
    """70,000 handwritten digits of 28×28 pixels."""

    _torchvision, _folder, _shape, _files = "MNIST", "MNIST/raw", _SHAPE, _IDX_FILES
    _names = DIGITS
    _normalize = Normalize([0.1307], [0.3081])
    _augmentation = CropAndFlip(flip=False)


class FashionMNIST(TorchvisionSet):
    """70,000 pictures of clothes, of 28×28 pixels, mapped to [−1, 1]."""

    _torchvision, _folder, _shape, _files = "FashionMNIST", "FashionMNIST/raw", _SHAPE, _IDX_FILES
    _names = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
    _normalize = Normalize([0.5], [0.5])


class _CIFAR(TorchvisionSet):
    _shape = (3, 32, 32)

    def __init__(self, augment: bool = True, **kwargs: Any) -> None:
        """Colour images of 32×32 pixels.

        Args:
            augment: Pad training images by 4, crop them at random and mirror half of them.
        """
        super().__init__(augment=augment, **kwargs)


class CIFAR10(_CIFAR):
    """60,000 colour images of 32×32 pixels in 10 classes."""

    _torchvision, _folder = "CIFAR10", "cifar-10-batches-py"
    _files: ClassVar = {"train": [f"data_batch_{number}" for number in range(1, 6)], "test": ["test_batch"]}
    _names = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
    _normalize = Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])


class CIFAR100(_CIFAR):
    """60,000 colour images of 32×32 pixels in 100 classes, which go by their indices."""

    _torchvision, _folder, _label_column = "CIFAR100", "cifar-100-python", "fine_label"
    _files: ClassVar = {"train": ["train"], "test": ["test"]}
    _names = tuple(map(str, range(100)))
    _normalize = Normalize([0.507, 0.487, 0.441], [0.267, 0.256, 0.276])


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
        splits = [cached("FEMNIST", files, partial(_decode, files)) for files in self._find() if files]
        train, *test = (self._samples(a["images"], a["labels"], json.loads(a["owners"].tobytes())) for a in splits)
        return train, test[0] if test else None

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
        super().__init__(partition=partition, test_fraction=test_fraction, merge_splits=False, classes=None, **kwargs)
        self._digit_clients = check_count("new_clients", new_clients, minimum=0)
        self.classes = [*range(36, 46), *range(10)]
        self.class_names = tuple("abcdefghij")

    def load_samples(self) -> tuple[Samples, None]:
        train, test = super().load_samples()
        whole = train if test is None else train + test
        images, labels = (tensor.numpy() for tensor in whole.dataset.tensors)
        self._is_digit = labels >= 10
        if self._is_digit.all():
            raise ValueError(f"{self.root} has none of the letters a to j (labels 36 to 45). Read it with `LEAF`.")
        return samples_of(images, labels % 10, whole.owners), None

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
    return as_arrays(images, labels, owners)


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
