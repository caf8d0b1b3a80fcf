"""Data sets of the Hugging Face Hub, and local files in its formats."""

import io
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.utils.data import Dataset, StackDataset, Subset, TensorDataset

from plfed.checks import check_choice, check_count
from plfed.data.inputs import open_image, read_image
from plfed.data.io.tables.files import Wanted, arrow_column, read_sheet
from plfed.data.io.tables.sheet import Sheet, column_key
from plfed.data.io.tables.targets import Targets, Task, read_owners, read_targets
from plfed.data.io.tables.values import Values, as_text
from plfed.data.partitions import Samples
from plfed.data.transforms import Normalize
from plfed.data.words import Texts, WordDataModule

MAX_HELD_BYTES = 2 * 2**30
_READERS = {".parquet": "from_parquet", ".json": "from_json", ".jsonl": "from_json", ".arrow": "from_file"}
_INPUT_NAMES = ("image", "img", "text", "sentence", "x", "input", "inputs", "features")


class HuggingFace(WordDataModule):
    """Images, texts or arrays with a label and, if the set has one, a client column.

    Args:
        path: A Hub id such as ``flwrlabs/femnist``, a local copy of a set, or a Parquet, JSON Lines or CSV file.
        label_column: The column to predict. With ``None``, the texts are for a language model.
        client_column: The column that says whose each row is. Without it, give a ``partition``.
        input_column: The column to predict from. The default is one with a usual name, or the only other one.
        name: The set's configuration, if it has several.
        revision: The Hub's branch, tag or commit.
        split: The split to deal to the clients.
        test_split: The split to test on, if the set has it. With ``None``, ``test_fraction`` is held out instead.
        task: Whether labels are classes or amounts.
        image_size: The side to which images are scaled and cropped. The default is the first image's size.
        pair_column: A second text in each row: the other sentence of a pair or, without labels, the response that a
            language model learns to write after the prompt in ``input_column``.
    """

    def __init__(
        self,
        path: str | Path,
        label_column: str | None = "label",
        client_column: str | None = None,
        input_column: str | None = None,
        name: str | None = None,
        revision: str | None = None,
        split: str = "train",
        test_split: str | None = "test",
        task: Task = "auto",
        image_size: int | None = None,
        pair_column: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.name, self.revision, self.split, self.test_split = path, name, revision, split, test_split
        self.label_column, self.client_column, self.input_column = label_column, client_column, input_column
        self.task = check_choice("task", task, get_args(Task))
        self.image_size = None if image_size is None else check_count("image_size", image_size)
        self.pair_column = pair_column
        self._roles = [name for name in (label_column, client_column, input_column, pair_column) if name is not None]
        if len(set(map(column_key, self._roles))) < len(self._roles):
            raise ValueError("`label_column`, `client_column`, `input_column` and `pair_column` must all differ.")

    def load_samples(self) -> tuple[Samples, Samples | None]:
        file, wanted = Path(self.path).expanduser(), Wanted(self._roles)
        if file.suffix.lower() in (".csv", ".tsv", ".xlsx"):  # The library would read the client id 007 as 7.
            sheet = read_sheet(file, wanted)
            column = sheet.columns[self._input_key(list(sheet.columns))]
            if self._values(sheet).numbers(column) is not None:
                raise ValueError(
                    f"{file}: column {column.name!r} holds numbers, not texts. Read the file with `Table`."
                )
            targets, owners, training = self._targets_and_owners(sheet, len(sheet))
            return self._texts(_as_texts(column, targets), sheet, targets, owners, training)

        rows, training = self._load(file)
        names = {key: rows.column_names[position] for key, position in wanted.select(file, rows.column_names).items()}
        source, table = names[self._input_key(list(names))], rows.with_format("arrow")
        scalars = {key: names[key] for key in map(column_key, self._roles) if names[key] != source}
        columns = {
            key: arrow_column(str(file), name, table.select_columns(name)[:][name]) for key, name in scalars.items()
        }
        sheet = Sheet(columns, [file], np.zeros(len(rows), np.int32), np.arange(1, len(rows) + 1))
        label = None if self.label_column is None else rows.features[scalars[column_key(self.label_column)]]
        classes = getattr(label, "names", None)
        targets, owners, training = self._targets_and_owners(sheet, training, classes)
        rows = rows.select_columns(source)
        rows = rows if targets.present.all() else rows.select(np.flatnonzero(targets.present), keep_in_memory=True)
        inputs = rows.with_format("arrow")[:][source]
        if inputs.null_count:
            row = np.flatnonzero(targets.present)[inputs.is_null().to_numpy().argmax()]
            raise ValueError(f"{sheet.where(row)}: column {source!r} is empty. Fill it in, or delete the row.")
        if pa.types.is_string(inputs.type) or pa.types.is_large_string(inputs.type):
            return self._texts(inputs.to_pylist(), sheet, targets, owners, training)
        if self.label_column is None or self.pair_column is not None:
            raise ValueError(f"{file}: column {source!r} holds no texts. Give a `label_column`, and no `pair_column`.")
        train, test = self.numbered(targets.values[targets.present], owners, training)
        pictured = pa.types.is_struct(inputs.type) and inputs.type.get_field_index("bytes") >= 0
        stored = self._images(inputs) if pictured else _arrays(inputs, f"{file}: column {source!r}")
        for samples in filter(None, (train, test)):
            numbers, values = samples.dataset.tensors
            if isinstance(stored, Tensor):
                samples.dataset = TensorDataset(stored[numbers[0] : numbers[-1] + 1], values)
            else:
                samples.dataset = StackDataset(Subset(stored, numbers.tolist()), values)
        return train, test

    def _load(self, local: Path) -> tuple[Any, int]:
        """The training rows followed by any test rows, and the number of the former."""
        try:
            import datasets
        except ImportError:
            raise ImportError(
                'HuggingFace needs the datasets library. Install the extra: pip install ".[hub]"'
            ) from None
        if not local.exists() and (
            local.suffix.lower() in _READERS or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(self.path))
        ):
            raise FileNotFoundError(f"{self.path} is no file or folder, nor a Hub id such as owner/name.")
        if local.is_file() and local.suffix.lower() not in _READERS:
            raise ValueError(f"Cannot read {local}. Give a .parquet, .jsonl, .json, .arrow or .csv file, or a folder.")
        try:
            if local.is_file():
                loaded = getattr(datasets.Dataset, _READERS[local.suffix.lower()])(str(local))
            elif (local / "dataset_dict.json").exists() or (local / "state.json").exists():
                loaded = datasets.load_from_disk(str(local))
            else:
                loaded = datasets.load_dataset(
                    str(local if local.exists() else self.path), self.name, revision=self.revision
                )
        except (
            datasets.exceptions.DatasetsError,
            datasets.exceptions.DatasetBuildError,
            OSError,
            RuntimeError,
            ValueError,
        ) as error:
            raise ValueError(
                f"Cannot load {self.path}: {error.__cause__ or error}. Check the path, or the id and the connection."
            ) from error
        splits = loaded if isinstance(loaded, dict) else {self.split: loaded}
        for split in (self.split, self.test_split):
            if split not in splits and (split == self.split or split not in (None, "test")):
                raise ValueError(f"{self.path} has no split {split!r}. Choose one of: {', '.join(splits)}.")
        chosen = [splits[split] for split in dict.fromkeys((self.split, self.test_split)) if split in splits]
        return datasets.concatenate_datasets(chosen), len(chosen[0])

    def _input_key(self, keys: list[str]) -> str:
        if self.input_column is not None:
            return column_key(self.input_column)
        others = [key for key in keys if key not in map(column_key, self._roles)]
        if len(likely := [key for key in others if key in _INPUT_NAMES] or others) != 1:
            raise ValueError(
                f"Set `input_column` to one of the columns of {self.path}: {others}. To learn from several, save the "
                "set as Parquet and read it with `Table`."
            )
        return likely[0]

    @staticmethod
    def _values(sheet: Sheet) -> Values:
        return Values(sheet, None, None, ())

    def _targets_and_owners(
        self, sheet: Sheet, training: int, classes: Sequence[str] | None = None
    ) -> tuple[Targets, list[str] | None, int]:
        """The targets; and of the rows that have one, the owners and how many are for training."""
        column = None if self.label_column is None else sheet.columns[column_key(self.label_column)]
        if column is None:
            targets = Targets(np.zeros(len(sheet)), None, np.ones(len(sheet), dtype=bool))
        elif classes is None or self.task == "regression":
            targets = read_targets(self._values(sheet), column, *self.known_task(self.task))
        else:  # The Hub marks a withheld label with -1.
            labels = np.array([-1 if cell == "" else cell for cell in column.cells], dtype=np.int64)[column.codes]
            targets = Targets(labels, tuple(classes), labels >= 0)
        self.class_names, sheet = targets.class_names, sheet.take(targets.present)
        owners = (
            None if self.client_column is None else read_owners(sheet, sheet.columns[column_key(self.client_column)])
        )
        return targets, owners, int(targets.present[:training].sum())

    def _texts(
        self, texts: list[str], sheet: Sheet, targets: Targets, owners: list[str] | None, training: int
    ) -> tuple[Samples, Samples | None]:
        others = self.pair_column and Texts(_as_texts(sheet.columns[column_key(self.pair_column)], targets))
        values = None if self.label_column is None else targets.values[targets.present]
        return self.from_texts(Texts(texts), values, owners, training, others)

    def _images(self, cells: Any) -> "Tensor | _Images":
        first = [open_image(_image_file(cell)) for cell in cells[:32]]
        channels = 1 if all((np.ptp(np.asarray(image), axis=2) == 0).all() for image in first) else 3
        shape = (channels, *(first[0].size[::-1] if self.image_size is None else [self.image_size] * 2))
        self.transform, images = Normalize([0.5], [0.5]), _Images(cells, shape)
        if len(images) * math.prod(shape) > MAX_HELD_BYTES:
            return images
        held = torch.empty(len(images), *shape, dtype=torch.uint8)
        for row in range(len(images)):
            held[row] = images[row]
        return held


class _Images(Dataset):
    def __init__(self, cells: Any, shape: tuple[int, ...]) -> None:
        self.cells, self.shape = cells, shape

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, row: int) -> Tensor:
        try:
            return read_image(_image_file(self.cells[row]), self.shape)
        except ValueError as error:
            raise ValueError(f"Row {row + 1} of the data set holds no readable image. Replace or delete it.") from error


def _as_texts(column: Any, targets: Targets) -> list[str]:
    return [as_text(column.cells[cell]) for cell in column.codes[targets.present]]


def _image_file(cell: Any) -> Any:
    stored = cell.as_py()
    return io.BytesIO(stored["bytes"]) if stored["bytes"] else Path(stored["path"])


def _arrays(cells: Any, where: str) -> Tensor:
    try:
        values = np.array(cells.to_pylist(), dtype=np.float32)
    except (ValueError, TypeError):
        raise ValueError(f"{where} holds {cells.type}. Give images, texts, or arrays of one shape.") from None
    values = values[:, None] if values.ndim == 1 else values
    if not (finite := np.isfinite(values).reshape(len(values), -1).all(1)).all():
        raise ValueError(f"{where} has a missing or infinite value in row {finite.argmin() + 1}. Fill it in.")
    return torch.from_numpy(values)
