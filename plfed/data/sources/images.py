"""The public image sets: scikit-learn's digits, MNIST, Fashion-MNIST and CIFAR."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils.data import TensorDataset

from plfed.data.io.cache import Arrays, cached, locked
from plfed.data.io.files import visible_files
from plfed.data.io.images import read_cifar_batches, read_idx_pair, read_parquet
from plfed.data.partitioned import PartitionedDataModule
from plfed.data.partitions import Partition, Samples, Shards
from plfed.data.partitions.allocation import positions_of
from plfed.data.transforms import CropAndFlip, Normalize

Source = tuple[list[Path], Callable[[list[Path]], Arrays]]

DIGITS = tuple("0123456789")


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
            raise ValueError(
                f"The labels run from {labels.min()} to {labels.max()}, but {type(self).__name__} has "
                f"{len(self._names)} classes. Check that `root` holds this data set."
            )
        numbers = np.full(len(self._names), -1)
        numbers[self.classes] = np.arange(len(self.classes))
        labels = numbers[labels]
        positions = None
        if len(kept := np.flatnonzero(labels >= 0)) < len(labels):
            positions = positions_of(kept, len(labels))
            images, labels, owners = images[kept], labels[kept], owners and [owners[row] for row in kept]
        return Samples(TensorDataset(torch.from_numpy(images), torch.from_numpy(labels)), labels, owners, positions)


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
        if self._find() is not None:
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
        return (
            f"{self.root.absolute()} holds no {self._torchvision}. Set `root` to a folder with {self._folder}, with "
            f"files such as {self._files['train'][0]}, or with train*.parquet and test*.parquet."
        )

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


_IDX_FILES = {
    split: [f"{prefix}-images-idx3-ubyte", f"{prefix}-labels-idx1-ubyte"]
    for split, prefix in (("train", "train"), ("test", "t10k"))
}


class MNIST(TorchvisionSet):
    """70,000 handwritten digits of 28×28 pixels."""

    _torchvision, _folder, _shape, _files = "MNIST", "MNIST/raw", (1, 28, 28), _IDX_FILES
    _names = DIGITS
    _normalize = Normalize([0.1307], [0.3081])
    _augmentation = CropAndFlip(flip=False)


class FashionMNIST(TorchvisionSet):
    """70,000 pictures of clothes, of 28×28 pixels, mapped to [−1, 1]."""

    _torchvision, _folder, _shape, _files = "FashionMNIST", "FashionMNIST/raw", (1, 28, 28), _IDX_FILES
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
