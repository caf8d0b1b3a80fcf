"""The base of sources that hold arrays of inputs and targets, client by client."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch.utils.data import TensorDataset

from plfed.data.io.files import natural_key, tidy_name
from plfed.data.partitioned import MAX_CLASSES, PartitionedDataModule
from plfed.data.partitions import Samples
from plfed.data.samples.labels import check_class_names, class_indices
from plfed.utils.checks import check_choice, check_count


class Block(NamedTuple):
    """Some samples of one client, and the file that they come from."""

    file: Path
    client: str
    x: Any
    y: Any

    def error(self, cause: str) -> ValueError:
        """An error that says where the fault is."""
        return ValueError(f"{self.file}, client {self.client!r}: {cause}")


def as_numbers(block: Block, name: str, dtype: type = np.float32) -> np.ndarray:
    """The field ``name`` of a block as finite numbers, or an error that names the first sample that is not."""
    values = getattr(block, name)
    try:
        with np.errstate(over="ignore"):
            array: np.ndarray = np.asarray(values, dtype=dtype)
        if np.isfinite(array).all():
            return array
    except (ValueError, TypeError, OverflowError):
        pass
    for row, value in enumerate(values):
        try:
            with np.errstate(over="ignore"):
                sample: np.ndarray = np.asarray(value, dtype=dtype)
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

    def _join(self, train: Iterable[Block], test: Iterable[Block]) -> tuple[Samples, Samples | None]:
        """Join blocks, whose ``x`` is an array already, in the order of their clients' ids."""
        splits = [sorted(blocks, key=lambda block: natural_key(block.client)) for blocks in (train, test)]
        if not splits[0]:
            raise ValueError(f"{self.path} holds no training samples.")
        blocks = splits[0] + splits[1]
        inputs, targets = self._inputs(blocks), self._targets(blocks)
        owners = [block.client for block in blocks for _ in range(len(block.x))]

        def part(rows: slice) -> Samples:
            dataset = TensorDataset(torch.from_numpy(inputs[rows]), torch.from_numpy(targets[rows]))
            return Samples(dataset, targets[rows] if targets.dtype == np.int64 else None, owners[rows])

        cut = sum(len(block.x) for block in splits[0])
        return part(slice(cut)), part(slice(cut, None)) if splits[1] else None

    def _inputs(self, blocks: list[Block]) -> np.ndarray:
        inputs = concatenate(blocks, "x", [block.x for block in blocks])
        if not inputs.size:
            raise blocks[0].error("the inputs are empty.")
        if self.input_shape and np.prod(self.input_shape) != inputs[0].size:
            raise ValueError(f"`input_shape` is {self.input_shape}, but an input has {inputs[0].size} numbers.")
        return inputs.reshape(len(inputs), *(self.input_shape or inputs.shape[1:] or [1]))

    def _targets(self, blocks: list[Block]) -> np.ndarray:
        """Class indices ``[N]``, or float32 ``[N, targets]``."""
        if self.task != "regression" and all(_is_name(value) for block in blocks for value in block.y):
            return self._number([tidy_name(value) for block in blocks for value in block.y])
        values = concatenate(blocks, "y", [as_numbers(block, "y", np.float64) for block in blocks])
        values = values.reshape(len(values), -1)
        if not values.size:
            raise blocks[0].error("the targets are empty.")
        whole = values.shape[1] == 1 and not (values % 1).any()
        if self.task == "regression" or (self.task == "auto" and not whole):
            return values.astype(np.float32)
        if not whole or np.abs(values).max() >= MAX_CLASSES:
            raise ValueError(
                f"The targets in {self.path} are not single whole numbers below {MAX_CLASSES:,}, as classes are. Set "
                "`task` to regression."
            )
        labels = values[:, 0].astype(np.int64)
        if labels.min() < 0 or self._trained.get("class_names"):
            return self._number(labels.tolist())
        if self._trained and labels.max() >= self._trained["num_classes"]:
            raise ValueError(f"{self.path} has the label {labels.max()}, which the trained model lacks. Remove it.")
        return labels

    def _number(self, labels: list[Any]) -> np.ndarray:
        self.class_names = tuple(self._trained.get("class_names", map(str, sorted(set(labels)))))
        return class_indices(map(str, labels), self.class_names, self.path)


def _is_name(value: Any) -> bool:
    if not isinstance(value, str) or not value.strip():
        return False
    try:
        float(value.replace(",", "."))
    except ValueError:
        return True
    return False


def concatenate(blocks: list[Block], name: str, arrays: list[np.ndarray]) -> np.ndarray:
    """The blocks' ``arrays`` in a row, if their samples have one shape."""
    for block, array in zip(blocks, arrays, strict=True):
        if array.shape[1:] != arrays[0].shape[1:]:
            raise block.error(
                f"each `{name}` has the shape {array.shape[1:]}, but those of client {blocks[0].client!r} have "
                f"{arrays[0].shape[1:]}. Give all the same shape."
            )
    return np.concatenate(arrays)
