"""The folders that PFLlib's generators write."""

import tokenize
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib import format as npy
from torch import Tensor

from plfed.data.arrays import ArrayDataModule, Block, as_numbers
from plfed.data.info import DataInfo
from plfed.data.io.files import check_size, existing, subfolder, unpickle_arrays, visible_files
from plfed.data.partitions import Samples


class PFLlib(ArrayDataModule):
    """A folder with ``train/<client>.npz`` and ``test/<client>.npz``. Inputs are used as they were scaled there.

    The archives hold pickles, which are read by an unpickler that admits NumPy arrays only. Inputs that are rows of
    integers are taken for token ids.
    """

    _vocab_size: int | None = None

    def load_samples(self) -> tuple[Samples, Samples | None]:
        path = existing(self.path)
        if not path.is_dir() or subfolder(path, "train") is None:
            raise FileNotFoundError(f"{path} has no folder `train`. Give the data set's folder, such as dataset/MNIST.")
        self._padded = False
        samples = self._join(self._blocks(subfolder(path, "train")), self._blocks(subfolder(path, "test")))
        inputs = [part.dataset.tensors[0] for part in samples if part is not None]
        if not inputs[0].is_floating_point():
            self.transform = None if self._padded else add_one
            needed = max(int(ids.max()) for ids in inputs) + (1 if self._padded else 2)
            self._vocab_size = self._trained.get("vocab_size") or needed
            if needed > self._vocab_size:
                raise ValueError(f"{path} has token ids that the trained model lacks. Encode it as the training data.")
        return samples

    @cached_property
    def info(self) -> DataInfo:
        """The shape of the task, with the number of token ids if the inputs are text."""
        return replace(super().info, vocab_size=self._vocab_size)

    def undeclared(self) -> dict[str, str]:
        hint = "load the token ids with `from_clients`, and give the model a public `vocab_size`"
        return super().undeclared() | ({"the number of token ids": hint} if self._vocab_size else {})

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"vocab_size": self._vocab_size}

    def _blocks(self, folder: Path | None) -> Iterator[Block]:
        for file in [] if folder is None else visible_files(folder, [".npz"], recursive=False):
            content = _read_archive(file)
            if not isinstance(content, dict) or not all(_is_sequence(content.get(key)) for key in "xy"):
                raise ValueError(f"{file} does not hold a dict with the arrays `x` and `y`, as PFLlib's files do.")
            block = Block(file, file.stem, content["x"], content["y"])
            if len(block.x) != len(block.y):
                raise block.error(f"`x` has {len(block.x)} samples and `y` has {len(block.y)}. Write it again.")
            if len(block.x):
                yield self._with_array(block)

    def _with_array(self, block: Block) -> Block:
        first = block.x[0]
        if _is_sequence(first) and len(first) == 2 and _is_sequence(first[0]) and not _is_sequence(first[1]):
            self._padded = True  # The news sets: pairs of token ids, padded with 0, and their length.
            block = block._replace(x=[pair[0] for pair in block.x])
        numbers = as_numbers(block, "x")
        tokens = numbers.ndim == 2 and np.asarray(block.x[0]).dtype.kind == "i" and numbers.min(initial=0) >= 0
        return block._replace(x=as_numbers(block, "x", np.int64) if tokens else numbers)


def add_one(ids: Tensor) -> Tensor:
    """Free the id 0, which models take for padding."""
    return ids + 1


def _is_sequence(value: Any) -> bool:
    return isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and value.ndim > 0)


def _read_archive(file: Path) -> Any:
    try:
        with zipfile.ZipFile(file) as archive:
            check_size(file, sum(member.file_size for member in archive.infolist()))
            if "data.npy" not in archive.namelist():
                raise zipfile.BadZipFile(f"it has the members {archive.namelist()[:5]}, without data.npy")
            with archive.open("data.npy") as stream:
                try:
                    old = npy.read_magic(stream) == (1, 0)
                    (npy.read_array_header_1_0 if old else npy.read_array_header_2_0)(stream)
                except (ValueError, SyntaxError, tokenize.TokenError) as error:
                    raise zipfile.BadZipFile("its data.npy is not a NumPy file") from error
                content = unpickle_arrays(stream, file)
                stream.read()  # The checksum is compared at the end.
    except (zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, UnicodeError) as error:
        raise ValueError(f"Cannot read {file}: {error}. Write it again with PFLlib's generator.") from error
    return content.item() if isinstance(content, np.ndarray) and content.size == 1 else content
