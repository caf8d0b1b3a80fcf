"""NumPy's ``.npz`` archives, as MedMNIST and Keras ship them."""

import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from plfed.data.arrays import ArrayDataModule, Block, as_numbers, concatenate
from plfed.data.io.files import check_size, existing, tidy_name, visible_files
from plfed.data.io.tables.folders import SPLITS
from plfed.data.partitions import Samples
from plfed.data.transforms import Normalize

_USUAL_NAMES = {
    "input_key": ("images", "image", "x", "inputs", "features", "data"),
    "label_key": ("labels", "label", "y", "targets", "target"),
    "client_key": ("clients", "client", "client_ids", "client_id"),
}


class NPZ(ArrayDataModule):
    """Arrays such as ``train_images`` and ``train_labels``, ``x_test`` and ``y_test``, or just ``x`` and ``y``.

    Arrays of bytes with two or more dimensions a sample are images or volumes, and are scaled to [-1, 1]. A folder
    holds an archive a client. For one archive without client ids, give a ``partition``.

    Args:
        input_key: The name of the inputs, without the split's. The default is a usual one.
        label_key: Likewise, the name of the labels.
        client_key: Likewise, the name of an array of client ids, if there is one.
    """

    def __init__(
        self,
        path: str | Path,
        input_key: str | None = None,
        label_key: str | None = None,
        client_key: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(path, **kwargs)
        self.keys = {"input_key": input_key, "label_key": label_key, "client_key": client_key}

    def load_samples(self) -> tuple[Samples, Samples | None]:
        top = existing(self.path)
        if not (files := visible_files(top, [".npz"], recursive=False) if top.is_dir() else [top]):
            raise FileNotFoundError(f"{top} holds no .npz file. Give one, or a folder with one a client.")
        found = [part for file in files for part in self._read(file, tidy_name(file.stem) if top.is_dir() else None)]
        found.sort(key=lambda part: ("train", "test", "val").index(part[0]))
        blocks = [block for _, block, _ in found]
        inputs, targets = torch.from_numpy(self._arranged(blocks)), self._targets(blocks)
        parts: dict[str, Samples] = {}
        start = 0
        for split in dict.fromkeys(split for split, _, _ in found):
            own = [(len(block.x), owners) for name, block, owners in found if name == split]
            rows = slice(start, start := start + sum(size for size, _ in own))
            ids = [client for _, owners in own for client in owners or ()]
            dataset = TensorDataset(inputs[rows], torch.from_numpy(targets[rows]))
            labels = targets[rows] if targets.dtype == np.int64 else None
            parts[split] = Samples(dataset, labels, ids if len(ids) == len(dataset) else None)
        self._val = parts.get("val")
        return parts["train"], parts.get("test")

    def _read(self, file: Path, client: str | None) -> list[tuple[str, Block, list[str] | None]]:
        """Each split of an archive, with its samples and their owners."""
        try:
            with zipfile.ZipFile(file) as archive:
                check_size(file, sum(member.file_size for member in archive.infolist()))
            with np.load(file, allow_pickle=False) as stored:
                names = self._names(file, stored.files)
                arrays = {
                    split: {role: _array(stored, n, file) for role, n in own.items()} for split, own in names.items()
                }
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
            raise ValueError(f"Cannot read {file}: {error}. Write it with `numpy.savez`, or fetch it again.") from None
        parts = []
        for split, own in arrays.items():
            if len(sizes := {len(array) for array in own.values()}) > 1:
                raise ValueError(f"{file}: {list(names[split].values())} differ in length. Give each a row a sample.")
            owners = [client] * max(sizes) if client else None
            if "client_key" in own:
                owners = [tidy_name(owner) for owner in own["client_key"].ravel().tolist()]
            if max(sizes):
                parts.append((split, Block(file, client or split, own["input_key"], own["label_key"]), owners))
        if "train" not in [split for split, _, _ in parts]:
            raise ValueError(f"{file} has no training samples. Name them as in `train_images` and `train_labels`.")
        return parts

    def _names(self, file: Path, members: list[str]) -> dict[str, dict[str, str]]:
        """By split, the member that plays each role. A name that mentions no split is of training samples."""
        splits: dict[str, dict[str, str]] = {}
        for member in members:
            words = member.lower().split("_")
            split = next((word for word in (words[0], words[-1]) if word in SPLITS), None)
            splits.setdefault(SPLITS[split or "train"], {})["_".join(w for w in words if w != split)] = member
        chosen: dict[str, dict[str, str]] = {}
        for split, own in splits.items():
            for role, given in self.keys.items():
                matching = [own[name] for name in ([given.lower()] if given else _USUAL_NAMES[role]) if name in own]
                optional = role == "client_key" and (given is None or split != "train")
                if len(matching) > 1 or not (matching or optional):
                    raise ValueError(f"{file} has the arrays {members[:20]}. Set `{role}` to one, without its split.")
                chosen.setdefault(split, {}).update(dict.fromkeys([role] * len(matching), *matching))
        return chosen

    def _arranged(self, blocks: list[Block]) -> np.ndarray:
        """Images as bytes with their channels first, and anything else as float32."""
        if not all(block.x.dtype == np.uint8 and len(self.input_shape or block.x.shape[1:]) > 1 for block in blocks):
            self.transform = None
            return self._inputs([block._replace(x=as_numbers(block, "x")) for block in blocks])
        self.transform = Normalize([0.5], [0.5])
        if self.input_shape:
            return self._inputs(blocks)
        images = concatenate(blocks, "x", [block.x for block in blocks])
        if images.ndim == 4 and images.shape[3] in (1, 3):
            return np.ascontiguousarray(images.transpose(0, 3, 1, 2))
        return images if images.ndim > 3 and images.shape[1] in (1, 3) else images[:, None]


def _array(stored: Any, name: str, file: Path) -> np.ndarray:
    try:
        array = stored[name]
    except ValueError as error:
        raise ValueError(
            f"{file}: `{name}` is no plain array ({error}). Save it without objects; PFLlib's files go to `PFLlib`."
        ) from None
    if not isinstance(array, np.ndarray) or not array.ndim:
        raise ValueError(f"{file}: `{name}` has no rows. Give an array with a row a sample.")
    if array.dtype.kind == "S":
        array = np.char.decode(array, errors="replace")
    return array[:, 0] if array.dtype.kind == "U" and array.shape[1:] == (1,) else array
