"""Arrays of inputs and targets by client: NumPy's archives, LEAF's JSON files and PFLlib's folders."""

import re
import tokenize
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.lib import format as npy
from numpy.typing import DTypeLike
from torch import Tensor

from plfed.data.io.files import check_size, existing, natural_key, subfolder, tidy_name, unpickle_arrays, visible_files
from plfed.data.io.tables.files import SPLITS
from plfed.data.io.text import read_json
from plfed.data.partitioned import MAX_CLASSES, PartitionedDataModule
from plfed.data.partitions import Samples, samples_of
from plfed.data.samples.labels import check_class_names, class_indices
from plfed.data.transforms import Normalize
from plfed.utils.checks import check_choice, check_count

_SPLIT_WORDS = (r"(?<![a-z])(my)?train", r"(?<![a-z])(my)?test")  # In the names of LEAF's files.
_USUAL_NAMES = {
    "input_key": ("images", "image", "x", "inputs", "features", "data"),
    "label_key": ("labels", "label", "y", "targets", "target"),
    "client_key": ("clients", "client", "client_ids", "client_id"),
}


class Block(NamedTuple):
    """Some samples of one client, or of these ``owners`` (empty: unknown), and the file that they come from."""

    file: Path
    client: str
    x: Any
    y: Any
    owners: list[str] | None = None

    def error(self, cause: str) -> ValueError:
        return ValueError(f"{self.file}, client {self.client!r}: {cause}")

    def size(self) -> int:
        if len(self.x) != len(self.y):
            raise self.error(f"`x` has {len(self.x)} samples and `y` has {len(self.y)}. Give a `y` for each.")
        return len(self.x)


@np.errstate(over="ignore")
def as_numbers(block: Block, name: str, dtype: DTypeLike = np.float32) -> np.ndarray:
    """The field ``name`` of a block as finite numbers, or an error that names the first sample that is not."""
    values = getattr(block, name)
    with suppress(ValueError, TypeError, OverflowError):
        if np.isfinite(array := np.asarray(values, dtype)).all():
            return array
    for row, value in enumerate(values):
        try:
            sample = np.asarray(value, dtype)
        except (ValueError, TypeError, OverflowError) as error:
            raise block.error(f"`{name}` of sample {row} is not an array of numbers ({error}). Correct it.") from None
        if not np.isfinite(sample).all():
            raise block.error(f"`{name}` of sample {row} has a missing or infinite value. Fill it in or remove it.")
        if sample.shape != np.shape(values[0]):
            raise block.error(f"`{name}` of sample {row} has the shape {sample.shape}, not {np.shape(values[0])}.")
    raise block.error(f"`{name}` is not an array of numbers.")


class ArrayDataModule(PartitionedDataModule):
    """Arrays of numbers by client. A subclass turns its files into blocks for :meth:`_join`.

    Args:
        path: The folder or file to read.
        task: With ``auto``, targets that are all whole numbers or names are classes, and others are regressed.
        input_shape: Reshape each input to this, such as ``[1, 28, 28]`` for 784 numbers.
        class_names: The classes, where labels are names. Privacy then needs them.
    """

    def __init__(
        self,
        path: str | Path,
        task: Literal["auto", "classification", "regression"] = "auto",
        input_shape: list[int] | None = None,
        class_names: list[str] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path = Path(path)
        self.task = check_choice("task", task, ("auto", "classification", "regression"))
        self.input_shape = input_shape and [check_count("input_shape", size) for size in input_shape]
        names = check_class_names(class_names)
        self._trained: dict[str, Any] = {"class_names": names, "num_classes": len(names)} if names else {}

    def undeclared(self) -> dict[str, str]:
        found = self.class_names and not self._trained.get("class_names")
        return super().undeclared() | ({"its classes": "list `class_names`"} if found else {})

    def state_dict(self) -> dict[str, Any]:
        """What the classes are, which other files given to the trained model must agree with."""
        return {"num_classes": self.info.num_classes, "class_names": list(self.class_names or ())}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Number the classes as an earlier run did."""
        self._forget_setup()
        self._trained = state_dict
        self.num_classes, self.class_names = state_dict["num_classes"], None
        self.task = "classification" if self.num_classes else "regression"

    def _join(self, train: list[Block], test: list[Block], val: Sequence[Block] = ()) -> tuple[Samples, Samples | None]:
        if not train:
            raise ValueError(f"{self.path} holds no training samples.")
        blocks = [*train, *test, *val]
        inputs, targets = self._inputs(blocks), self._targets(blocks)

        def part(split: Sequence[Block], start: int) -> Samples:
            rows = slice(start, start + sum(len(block.x) for block in split))
            owners = [own for b in split for own in ([b.client] * len(b.x) if b.owners is None else b.owners)]
            return samples_of(inputs[rows], targets[rows], owners if len(owners) == rows.stop - start else None)

        trained = part(train, 0)
        tested = part(test, len(trained))
        self._val = part(val, len(trained) + len(tested)) or None
        return trained, tested or None

    def _inputs(self, blocks: list[Block]) -> np.ndarray:
        inputs = _concatenate(blocks, "x", [block.x for block in blocks])
        if not inputs.size:
            raise blocks[0].error("the inputs are empty.")
        if self.input_shape and np.prod(self.input_shape) != inputs[0].size:
            raise ValueError(f"`input_shape` is {self.input_shape}, but an input has {inputs[0].size} numbers.")
        return inputs.reshape(len(inputs), *(self.input_shape or inputs.shape[1:] or [1]))

    def _targets(self, blocks: list[Block]) -> np.ndarray:
        """Class indices ``[N]``, or float32 ``[N, targets]``."""
        if self.task != "regression" and all(_is_name(value) for block in blocks for value in block.y):
            return self._number([tidy_name(value) for block in blocks for value in block.y])
        values = _concatenate(blocks, "y", [as_numbers(block, "y", np.float64) for block in blocks])
        values = values.reshape(len(values), -1)
        if not values.size:
            raise blocks[0].error("the targets are empty.")
        whole = values.shape[1] == 1 and not (values % 1).any()
        if self.task == "regression" or (self.task == "auto" and not whole):
            return values.astype(np.float32)
        if not whole or np.abs(values).max() >= MAX_CLASSES:
            cause = f"The targets in {self.path} are not single whole numbers below {MAX_CLASSES:,}, as classes are."
            raise ValueError(f"{cause} Set `task` to regression.")
        labels = values[:, 0].astype(np.int64)
        if labels.min() < 0 or self._trained.get("class_names"):
            return self._number(labels.tolist())
        if self._trained and labels.max() >= self._trained["num_classes"]:
            raise ValueError(f"{self.path} has the label {labels.max()}, which the trained model lacks. Remove it.")
        return labels

    def _number(self, labels: list[Any]) -> np.ndarray:
        self.class_names = tuple(self._trained.get("class_names", map(str, sorted(set(labels)))))
        return class_indices(map(str, labels), self.class_names, self.path)


def _by_client(blocks: Iterable[Block]) -> list[Block]:
    return sorted(blocks, key=lambda block: natural_key(block.client))


def _is_name(value: Any) -> bool:
    if not isinstance(value, str):
        return False
    with suppress(ValueError):
        float(value.replace(",", "."))
        return False
    return bool(value.strip())
    try:
        float(value.replace(",", "."))
    except ValueError:
        return True
    return False


def _concatenate(blocks: list[Block], name: str, arrays: list[np.ndarray]) -> np.ndarray:
    """The blocks' ``arrays`` in a row, if their samples have one shape."""
    for block, array in zip(blocks, arrays, strict=True):
        if array.shape[1:] != arrays[0].shape[1:]:
            others = f"those of client {blocks[0].client!r} have {arrays[0].shape[1:]}"
            raise block.error(f"each `{name}` has the shape {array.shape[1:]}, but {others}. Give all the same shape.")
    return np.concatenate(arrays)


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
        found = [self._read(file, tidy_name(file.stem) if top.is_dir() else None) for file in files]
        return self._join(*([own[split] for own in found if split in own] for split in ("train", "test", "val")))

    def _read(self, file: Path, client: str | None) -> dict[str, Block]:
        try:
            with zipfile.ZipFile(file) as archive, np.load(file, allow_pickle=False) as stored:
                check_size(file, sum(member.file_size for member in archive.infolist()))
                names = self._names(file, stored.files)
                arrays = {name: _array(stored, name, file) for own in names.values() for name in own}
        except (zipfile.BadZipFile, zlib.error, EOFError, OSError) as error:
            raise ValueError(f"Cannot read {file}: {error}. Write it with `numpy.savez`, or fetch it again.") from None
        blocks = {}
        for split, own in names.items():
            inputs, labels, *ids = (arrays[name] for name in own)
            if any(len(array) != len(inputs) for array in (labels, *ids)):
                raise ValueError(f"{file}: {own} differ in length. Give each a row a sample.")
            owners = [tidy_name(owner) for array in ids for owner in array.ravel().tolist()]
            if len(inputs):
                blocks[split] = Block(file, client or split, inputs, labels, None if client and not ids else owners)
        if "train" not in blocks:
            raise ValueError(f"{file} has no training samples. Name them as in `train_images` and `train_labels`.")
        return blocks

    def _names(self, file: Path, members: list[str]) -> dict[str, list[str]]:
        """By split, the members with the inputs, the labels and any ids. A name without a split is for training."""
        splits: dict[str, dict[str, str]] = {}
        for member in members:
            words = member.lower().split("_")
            split = next((word for word in (words[0], words[-1]) if word in SPLITS), None)
            splits.setdefault(SPLITS[split or "train"], {})["_".join(w for w in words if w != split)] = member
        chosen: dict[str, list[str]] = {}
        for split, own in splits.items():
            for role, given in self.keys.items():
                matching = [own[name] for name in ([given.lower()] if given else _USUAL_NAMES[role]) if name in own]
                optional = role == "client_key" and (given is None or split != "train")
                if len(matching) > 1 or not (matching or optional):
                    raise ValueError(f"{file} has the arrays {members[:20]}. Set `{role}` to one, without its split.")
                chosen.setdefault(split, []).extend(matching)
        return chosen

    def _inputs(self, blocks: list[Block]) -> np.ndarray:
        """Images as bytes with their channels first, and anything else as float32."""
        if not all(block.x.dtype == np.uint8 and len(self.input_shape or block.x.shape[1:]) > 1 for block in blocks):
            self.transform = None
            return super()._inputs([block._replace(x=as_numbers(block, "x")) for block in blocks])
        self.transform = Normalize([0.5], [0.5])
        images = super()._inputs(blocks)
        if self.input_shape:
            return images
        if images.ndim == 4 and images.shape[3] in (1, 3):
            return np.ascontiguousarray(images.transpose(0, 3, 1, 2))
        return images if images.ndim > 3 and images.shape[1] in (1, 3) else images[:, None]


def _array(stored: Any, name: str, file: Path) -> np.ndarray:
    try:
        array = stored[name]
    except ValueError as error:
        advice = "Save it without objects; PFLlib's files go to `PFLlib`."
        raise ValueError(f"{file}: `{name}` is no plain array ({error}). {advice}") from None
    if not isinstance(array, np.ndarray) or not array.ndim:
        raise ValueError(f"{file}: `{name}` has no rows. Give an array with a row a sample.")
    if array.dtype.kind == "S":
        array = np.char.decode(array, errors="replace")
    return array[:, 0] if array.dtype.kind == "U" and array.shape[1:] == (1,) else array


class LEAF(ArrayDataModule):
    """Numeric data in LEAF's format: one JSON file, a folder of them, or a folder with ``train`` and ``test``."""

    def load_samples(self) -> tuple[Samples, Samples | None]:
        return self._join(*(_by_client(map(_numeric, leaf_blocks(files))) for files in leaf_files(self.path)))


def leaf_files(path: str | Path) -> tuple[list[Path], list[Path]]:
    """The training files and the test files, if there are any, at a path that is or holds LEAF data."""
    path = existing(path)
    if path.is_file():
        return [path], []
    for folder in filter(None, (path, subfolder(path, "data"))):
        train, test = (_files_in(subfolder(folder, split)) for split in ("train", "test"))
        if train:
            return train, test
        files = _files_in(folder) or _files_in(subfolder(folder, "all_data"))
        train, test = ([file for file in files if re.search(word, file.stem.lower())] for word in _SPLIT_WORDS)
        if train and test and (unsure := [file for file in files if (file in train) == (file in test)]):
            raise ValueError(f"Is {unsure[0]} training or test data? Move the files into folders `train` and `test`.")
        if files:
            return (train, test) if train and test else (files, [])
    raise FileNotFoundError(f"{path} holds no LEAF data. Give a .json file, or a folder with `train` and `test`.")


def leaf_blocks(files: Iterable[Path]) -> Iterator[Block]:
    """Each user's ``x`` and ``y`` as lists of one length, a file at a time. ``num_samples`` is not trusted."""
    for file in files:
        content = _fields(read_json(file))
        if not isinstance(users := content.get("user_data"), dict):
            raise ValueError(f"{file} is not LEAF data: it has no object `user_data`. Move it, or give another path.")
        listed = content.get("users")
        if isinstance(listed, list) and (absent := set(map(tidy_name, listed)) - set(map(tidy_name, users))):
            raise ValueError(f"{file} lists the user {min(absent)!r} in `users`, but not in `user_data`. Correct it.")
        for user, samples in users.items():
            fields = _fields(samples)
            block = Block(file, tidy_name(user), fields.get("x"), fields.get("y"))
            if not isinstance(block.x, list) or not isinstance(block.y, list):
                raise block.error("`x` and `y` must both be lists, with an item for each sample.")
            if block.size():
                yield block


def _numeric(block: Block) -> Block:
    first = block.x[0]
    try:
        return block._replace(x=as_numbers(block, "x"))
    except ValueError:
        if isinstance(first, str) or (isinstance(first, list) and first and all(isinstance(v, str) for v in first)):
            raise block.error("`x` is text. Read LEAF's text sets with `Shakespeare` or `Sent140`.") from None
        raise


def _files_in(folder: Path | None, suffix: str = ".json") -> list[Path]:
    return [] if folder is None else visible_files(folder, [suffix], recursive=False)


def _fields(value: Any) -> dict[str, Any]:
    return {key.strip().lower(): item for key, item in value.items()} if isinstance(value, dict) else {}


class PFLlib(ArrayDataModule):
    """A folder with ``train/<client>.npz`` and ``test/<client>.npz``. Inputs are used as they were scaled there.

    The archives hold pickles, which are read by an unpickler that admits NumPy arrays only. Inputs that are rows of
    integers are taken for token ids.
    """

    def load_samples(self) -> tuple[Samples, Samples | None]:
        path = existing(self.path)
        if not path.is_dir() or subfolder(path, "train") is None:
            raise FileNotFoundError(f"{path} has no folder `train`. Give the data set's folder, such as dataset/MNIST.")
        self._padded = False
        splits = (_files_in(subfolder(path, split), ".npz") for split in ("train", "test"))
        samples = self._join(*(_by_client(filter(None, map(self._block, files))) for files in splits))
        inputs = [part.dataset.tensors[0] for part in samples if part is not None]
        if not inputs[0].is_floating_point():
            self.transform = None if self._padded else add_one
            needed = max(int(ids.max()) for ids in inputs) + (1 if self._padded else 2)
            self._details = {"vocab_size": self._trained.get("vocab_size") or needed}
            if needed > self._details["vocab_size"]:
                raise ValueError(f"{path} has token ids that the trained model lacks. Encode it as the training data.")
        return samples

    def undeclared(self) -> dict[str, str]:
        hint = "load the token ids with `from_clients`, and give the model a public `vocab_size`"
        return super().undeclared() | ({"the number of token ids": hint} if self._details else {})

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"vocab_size": self.info.vocab_size}

    def _block(self, file: Path) -> Block | None:
        content = _read_archive(file)
        if not isinstance(content, dict) or not all(_is_sequence(content.get(key)) for key in "xy"):
            raise ValueError(f"{file} does not hold a dict with the arrays `x` and `y`, as PFLlib's files do.")
        if not (block := Block(file, file.stem, content["x"], content["y"])).size():
            return None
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
