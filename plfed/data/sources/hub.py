"""Data sets of the Hugging Face Hub, and local files in its formats."""

import io
import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import asdict
from itertools import compress
from pathlib import Path
from typing import Any, get_args

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor
from torch.utils.data import Dataset, StackDataset, Subset, TensorDataset

from plfed.data.inputs import PixelRange, check_pixel_range, is_grey, open_image, range_of_bits, read_image
from plfed.data.io.files import FIRST_RULES, visible_files
from plfed.data.io.tables.files import read_sheets
from plfed.data.io.tables.rows import Wanted
from plfed.data.io.tables.sheet import FileFormat, Sheet, TableFile, arrow_column, column_key, listed
from plfed.data.io.tables.values import Targets, Task, Values, read_owners, read_targets, report_unlabelled
from plfed.data.partitions import Samples, samples_of
from plfed.data.schema import SchemaLike, schema_hint
from plfed.data.splits import positions_of
from plfed.data.transforms import Normalize
from plfed.data.words import Texts, WordDataModule, train_and_test
from plfed.utils.checks import check_choice, check_optional_count, import_extra

MAX_HELD_BYTES = 2 * 2**30
_INPUT_NAMES = ("image", "img", "text", "sentence", "x", "input", "inputs", "features")
_READERS = {".parquet": "from_parquet", ".json": "from_json", ".jsonl": "from_json", ".arrow": "from_file"}
_TABLES = (".csv", ".tsv")
_SPLIT_WORDS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|testing|eval"}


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
        missing_values: What else marks a missing label, beside ``NA``, ``null``, ``?`` and the like.
        exact_columns: Name the label column here to take its classes exactly as written, as in ``Table``.
        file_format: For CSV, TSV and xlsx files, ``Table``'s options such as ``encoding``, ``separator``, ``quoting``,
            ``column_names`` and ``skip_notes``.
        grayscale: Whether images have one channel. By default they do if all of the training split's are grey.
        pixel_range: The values that are black and white in grey images of 16 or 32 bits, such as ``[0, 4095]``.
            For 16 bits, the default is the range of the bits that the training split uses.
        schema: The label's public classes or range, as in ``Table``. Privacy needs it, unless the set has classes.
    """

    _surveyed: int | None = None  # How many images decide the colours and the range. The default is all.
    _found: tuple[str, ...] = ()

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
        missing_values: Sequence[str | float] = (),
        exact_columns: Sequence[str] = (),
        file_format: dict[str, Any] | None = None,
        grayscale: bool | None = None,
        pixel_range: tuple[float, float] | None = None,
        schema: SchemaLike | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.name, self.revision, self.split, self.test_split = path, name, revision, split, test_split
        self.label_column, self.client_column, self.input_column = label_column, client_column, input_column
        self.task = check_choice("task", task, get_args(Task))
        self.image_size = check_optional_count("image_size", image_size)
        self.pair_column, self.grayscale, self._pixel_range = pair_column, grayscale, check_pixel_range(pixel_range)
        self.missing_values, self.exact_columns = listed(missing_values), listed(exact_columns)
        self.schema, self.format = schema, FileFormat().updated(file_format or {})
        self._roles = [name for name in (label_column, client_column, input_column, pair_column) if name is not None]
        if len(set(map(column_key, self._roles))) < len(self._roles):
            raise ValueError("`label_column`, `client_column`, `input_column` and `pair_column` must all differ.")

    def prepare_data(self) -> None:
        """Download a set of the Hub, so that other ranks find it in the library's cache."""
        if not Path(self.path).expanduser().exists() and self._seed_in_use is None:
            self._load()

    def load_samples(self) -> tuple[Samples, Samples | None]:
        file, wanted = TableFile(Path(self.path).expanduser()), Wanted(self._roles, rules=self._rules)
        # The library would read the client id 007 as 7, and take a quotation mark in a TSV file for quoting.
        if files := self._plain_tables(file.path):
            return self._load_tables(files, wanted)
        rows, training = self._load()
        names = {key: rows.column_names[position] for key, position in wanted.select(file, rows.column_names).items()}
        source, table = names[self._input_key(list(names))], rows.with_format("arrow")
        scalars = {key: names[key] for key in map(column_key, self._roles) if names[key] != source}
        columns = {key: arrow_column(file, name, table.select_columns(name)[:][name]) for key, name in scalars.items()}
        sheet, self._input = Sheet.of(file, columns, np.arange(1, len(rows) + 1)), source
        label = None if self.label_column is None else rows.features[scalars[column_key(self.label_column)]]
        targets = self._targets(sheet, getattr(label, "names", None))
        rows = rows.select_columns(source)
        rows = rows if targets.present.all() else rows.select(np.flatnonzero(targets.present), keep_in_memory=True)
        inputs, where = rows.with_format("arrow")[:][source], f"{file.path}: column {source!r}"
        if inputs.null_count:
            row = np.flatnonzero(targets.present)[inputs.is_null().to_numpy().argmax()]
            raise ValueError(f"{sheet.where(row)}: column {source!r} is empty. Fill it in, or delete the row.")
        if pa.types.is_string(inputs.type) or pa.types.is_large_string(inputs.type):
            return self._samples(sheet, targets, training, inputs.to_pylist())
        if self.label_column is None or self.pair_column is not None:
            raise ValueError(f"{where} holds no texts. Give a `label_column`, and no `pair_column`.")
        train, test = self._samples(sheet, targets, training)
        pictured = pa.types.is_struct(inputs.type) and inputs.type.get_field_index("bytes") >= 0
        stored = self._images(inputs, len(train)) if pictured else _arrays(inputs, where)
        for samples in filter(None, (train, test)):
            numbers, values = samples.dataset.tensors
            if isinstance(stored, Tensor):
                samples.dataset = TensorDataset(stored[numbers[0] : numbers[-1] + 1], values)
            else:
                samples.dataset = StackDataset(Subset(stored, numbers.tolist()), values)
        return train, test

    def _load(self) -> tuple[Any, int]:
        """The training rows followed by any test rows, and the number of the former."""
        path, datasets = Path(self.path).expanduser(), import_extra("datasets", "hub", "HuggingFace")
        reader = _READERS.get(path.suffix.lower())
        if not path.exists() and (reader or not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", str(self.path))):
            raise FileNotFoundError(f"{self.path} is no file or folder, nor a Hub id such as owner/name.")
        if path.is_file() and not reader:
            raise ValueError(f"Cannot read {path}. Give a .parquet, .jsonl, .json, .arrow or .csv file, or a folder.")
        try:
            if reader and path.is_file():
                loaded = getattr(datasets.Dataset, reader)(str(path))
            elif (path / "dataset_dict.json").exists() or (path / "state.json").exists():
                loaded = datasets.load_from_disk(str(path))
            else:
                loaded = datasets.load_dataset(path.as_posix(), self.name, revision=self.revision)
        except (datasets.exceptions.DatasetsError, OSError, RuntimeError, ValueError) as error:
            cause = error.__cause__ or error
            raise ValueError(f"Cannot load {path}: {cause}. Check the path, or the id and the connection.") from error
        splits = loaded if isinstance(loaded, dict) else {self.split: loaded}
        chosen = _chosen(path, splits, self.split, self.test_split)
        return datasets.concatenate_datasets(chosen), len(chosen[0])

    def _plain_tables(self, path: Path) -> list[TableFile]:
        """The files to read, if ``path`` is a table, or a folder of tables that are named after their splits."""
        if path.suffix.lower() in (*_TABLES, ".xlsx"):
            return [TableFile(path, format=self.format)]
        if self._rules == FIRST_RULES or not path.is_dir() or visible_files(path, [*_READERS, ".png", ".jpg", ".jpeg"]):
            return []
        splits: dict[str, list[Path]] = {}
        for file in visible_files(path, _TABLES, recursive=False):
            splits.setdefault(_split_named(file.stem), []).append(file)
        if "train" not in splits:
            return []
        chosen = _chosen(path, splits, _split_named(self.split), self.test_split and _split_named(self.test_split))
        roles = zip(("train", "test"), chosen, strict=False)
        return [TableFile(file, split=role, format=self.format) for role, files in roles for file in files]

    def _load_tables(self, files: list[TableFile], wanted: Wanted) -> tuple[Samples, Samples | None]:
        parts = read_sheets(files, wanted, in_folder=False)
        sheet = Sheet.join(parts)
        column = sheet.columns[self._input_key(list(sheet.columns))]
        if self._values(sheet).numbers(column) is not None:
            raise ValueError(f"{sheet.name}: column {column.name!r} holds numbers, not texts. Read it with `Table`.")
        self._input, training = column.name, sum(len(part) for part in parts if part.files[0].split == "train")
        targets = self._targets(sheet)
        return self._samples(sheet, targets, training, compress(column.texts(), targets.present))

    def _describe_reader(self) -> dict[str, Any] | None:
        reader = super()._describe_reader()
        if reader is None or reader["kind"] == "arrays":
            return reader
        pair = None if self.label_column is None else self.pair_column  # Otherwise it is the response to predict.
        columns = {"label_column": self.label_column, "client_column": self.client_column}
        return reader | {"text_columns": [self._input, *filter(None, [pair])], **columns, "format": asdict(self.format)}

    def undeclared(self) -> dict[str, str]:
        found = super().undeclared()
        if self._reads_labels:
            found["its labels"] = schema_hint({str(self.label_column): "category" if self.class_names else "number"})
        if self.transform is not None and (self.image_size is None or "grayscale" in self._found):
            found["the images' shape"] = "set `image_size` and `grayscale`"
        return found | ({"the images' range": "set `pixel_range`"} if "pixel_range" in self._found else {})

    def _input_key(self, keys: list[str]) -> str:
        if self.input_column is not None:
            return column_key(self.input_column)
        others = [key for key in keys if key not in map(column_key, self._roles)]
        if len(likely := [key for key in others if key in _INPUT_NAMES] or others) != 1:
            advice = "To learn from several, save the set as Parquet and read it with `Table`."
            raise ValueError(f"Set `input_column` to one of the columns of {self.path}: {others}. {advice}")
        return likely[0]

    def _values(self, sheet: Sheet) -> Values:
        return Values(sheet, self.missing_values, self.exact_columns, self._rules)

    def _targets(self, sheet: Sheet, classes: Sequence[str] | None = None) -> Targets:
        self._read_schema(self.schema, self.label_column)
        self._reads_labels = False
        if self.label_column is None:
            return Targets(np.zeros(len(sheet)), None, np.ones(len(sheet), dtype=bool))
        column = sheet.column(self.label_column)
        if self._schema and (classes is None or "categories" not in self._schema.label):
            return self._schema.targets(self._values(sheet), column)
        if classes is None or self.task == "regression":
            self._reads_labels = not self._schema
            return read_targets(self._values(sheet), column, *self.known_task(self.task))
        labels = np.array([int(cell or -1) for cell in column.cells.to_pylist()], dtype=np.int64)[column.codes]
        return report_unlabelled(sheet, Targets(labels, tuple(classes), labels >= 0))  # The Hub withholds one as -1.

    def _samples(
        self, sheet: Sheet, targets: Targets, training: int, texts: Iterable[str] | None = None
    ) -> tuple[Samples, Samples | None]:
        """The rows that have a target, as ``texts`` or else as row numbers. Each sample knows its row in its split."""
        self.class_names, sheet = targets.class_names, sheet.take(targets.present)
        owners = None if self.client_column is None else read_owners(sheet, self.client_column, self._values(sheet))
        values, kept = targets.values[targets.present], int(targets.present[:training].sum())
        if texts is None:
            parts = train_and_test(samples_of(np.arange(len(values)), values, owners), kept)
        else:
            others = self.pair_column and Texts(sheet.column(self.pair_column).texts())
            parts = self.from_texts(Texts(texts), None if self.label_column is None else values, owners, kept, others)
        for samples, present in zip(parts, np.split(targets.present, [training]), strict=True):
            if samples is not None:
                samples.positions = positions_of(np.flatnonzero(present), len(present))
        return parts

    def state_dict(self) -> dict[str, Any]:
        """Beside the vocabulary, the colours and the range that images were read with."""
        return super().state_dict() | {"grayscale": self.grayscale, "pixel_range": self._pixel_range}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        super().load_state_dict(state_dict)
        self.grayscale = state_dict.get("grayscale") if self.grayscale is None else self.grayscale
        self._pixel_range = self._pixel_range or check_pixel_range(state_dict.get("pixel_range"))

    def _images(self, cells: Any, training: int) -> "Tensor | _Images":
        rows = range(min(self._surveyed, len(cells)) if self._surveyed else training)
        if self.grayscale is None:
            self.grayscale = all(is_grey(_image_file(cells[row])) for row in rows)
            self._found += ("grayscale",)
        if not (self._pixel_range or self._surveyed or self._pinned):
            self._pixel_range = range_of_bits(_image_file(cells[row]) for row in rows)
            self._found += ("pixel_range",) * bool(self._pixel_range)
        size = open_image(_image_file(cells[0]), self._reading_range).size[::-1]
        shape = (1 if self.grayscale else 3, *(size if self.image_size is None else [self.image_size] * 2))
        self.transform, images = Normalize([0.5], [0.5]), _Images(cells, shape, self._reading_range)
        if len(images) * math.prod(shape) > MAX_HELD_BYTES:
            return images
        held = torch.empty(len(images), *shape, dtype=torch.uint8)
        for row in range(len(images)):
            held[row] = images[row]
        return held


class _Images(Dataset):
    def __init__(self, cells: Any, shape: tuple[int, ...], pixel_range: PixelRange) -> None:
        self.cells, self.shape, self.pixel_range = cells, shape, pixel_range

    def __len__(self) -> int:
        return len(self.cells)

    def __getitem__(self, row: int) -> Tensor:
        try:
            return read_image(_image_file(self.cells[row]), self.shape, pixel_range=self.pixel_range)
        except ValueError as error:
            cause = re.sub(r"<_io\.BytesIO.*?>", "in it", str(error))
            raise ValueError(f"Row {row + 1} of the data set holds no readable image. {cause}") from error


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


def _split_named(name: str) -> str:
    """The split that a name mentions, as the library calls it; or else the name."""
    words = set(re.split(r"[-._ \d]+", name.lower()))
    return next((split for split, known in _SPLIT_WORDS.items() if words & set(known.split("|"))), name)


def _chosen(path: Path, splits: dict[str, Any], split: str, test_split: str | None) -> list[Any]:
    """The split to deal, and the one to test on if the set has it."""
    for own in (split, test_split):
        if own not in splits and (own == split or own not in (None, "test")):
            raise ValueError(f"{path} has no split {own!r}. Choose one of: {', '.join(splits)}.")
    return [splits[own] for own in dict.fromkeys((split, test_split)) if own in splits]
