"""A table as it was read: how each file is written, and its cells, which know their file and row for messages."""

import codecs
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from plfed.data.io.files import CURRENT_RULES
from plfed.utils.checks import check_choice

MIXED = "mixed"

# The separator, and by column the decimal mark and the date format, as {"decimal": {"weight": ","}, ...}.
Shown = dict[str, dict[str, str]]


@dataclass(frozen=True)
class FileFormat:
    """The options of :class:`plfed.data.Table` that concern one file. ``None`` leaves the choice to the file."""

    encoding: str | None = None
    separator: str | None = None
    quoting: bool | None = None
    column_names: Sequence[str] | None = None
    sheet: str | None = None
    decimal: str | None = None
    date_format: str | None = None
    skip_notes: bool = True

    def __post_init__(self) -> None:
        check_choice("decimal", self.decimal, (".", ",", None))
        if self.separator in ("tab", "\\t"):
            object.__setattr__(self, "separator", "\t")
        if self.separator is not None and (len(self.separator) != 1 or self.separator in '"\r\n'):
            raise ValueError(f"`separator` is {self.separator!r}. Give one character such as ';', or the word tab.")
        if isinstance(self.column_names, str):
            raise TypeError(f"`column_names` is {self.column_names!r}. Give a list, as in [age, sex, label].")
        try:
            "".encode(codecs.lookup(self.encoding or "utf-8").name)
        except LookupError:
            raise ValueError(f"`encoding` is {self.encoding!r}. Give a name such as utf-8 or cp1251.") from None

    def updated(self, options: Mapping[str, Any]) -> "FileFormat":
        if unknown := [name for name in options if name not in vars(self)]:
            raise ValueError(f"A file's format has no option {unknown[0]!r}. Choose from: {', '.join(vars(self))}.")
        return replace(self, **options)


@dataclass
class TableFile:
    """One file, and what became known in reading it.

    Attributes:
        split: ``train``, ``val`` or ``test``.
        owner: The client that the file's name stands for, if any.
        layout: How the file was cut into cells, in words.
        shown: What its cells settled.
        expected: What the training files settled, to be used where this file's own cells leave a doubt.
    """

    path: Path
    format: FileFormat = field(default_factory=FileFormat)
    split: str = "train"
    owner: str | None = None
    layout: list[str] = field(default_factory=list)
    shown: Shown = field(default_factory=lambda: {"separator": {}, "decimal": {}, "date_format": {}})
    expected: Shown = field(default_factory=dict)

    def describe(self) -> str:
        """In words, how the file was read."""
        marks = sorted(set(self.shown["decimal"].values()) - {MIXED})
        words = [f"decimal {'point' if mark == '.' else 'comma'}" for mark in marks]
        words += [f"dates as {own}" for own in dict.fromkeys(self.shown["date_format"].values())]
        role = [] if self.split == "train" else ["test rows" if self.split == "test" else "validation rows"]
        return ", ".join([*role, *self.layout, *words])


def refuse(rules: int, message: str) -> None:
    """Refuse what may be misread. A stored run whose ``rules`` let it pass goes on reading as it did."""
    if rules == CURRENT_RULES:
        raise ValueError(message)


def agreed(values: Iterable[str | None]) -> str | None:
    """The one value that is known, ``MIXED`` if there are several, and ``None`` if there is none."""
    known = {value for value in values if value is not None}
    return MIXED if len(known) > 1 else next(iter(known), None)


def summarize(files: Sequence[TableFile], earlier: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """What the files have in ``common``, over an ``earlier`` summary; and if they differ, the ``files`` by name."""
    common: Shown = {}
    for aspect in ("separator", "decimal", "date_format"):
        keys = dict.fromkeys(key for file in files for key in file.shown[aspect])
        own = {key: agreed(file.shown[aspect].get(key) for file in files) or MIXED for key in keys}
        common[aspect] = expectation(earlier or {}, None).get(aspect, {}) | own
    differ = any(MIXED in values.values() for values in common.values())
    return {"common": common, "files": {file.owner or file.path.stem: file.shown for file in files if differ}}


def expectation(summary: Mapping[str, Any], name: str | None) -> Shown:
    """What to expect of a new file from the client ``name``, given the training files' :func:`summarize`."""
    own = summary.get("files", {}).get(name, {})
    return {aspect: values | own.get(aspect, {}) for aspect, values in summary.get("common", {}).items()}


def column_key(name: Any) -> str:
    """A column's name without what people vary: letter case, spaces, underscores and hyphens."""
    return re.sub(r"[\s_\-\u200b\ufeff]+", " ", unicodedata.normalize("NFKC", str(name)).casefold()).strip()


def listed(names: Any) -> list[str]:
    """One name or several, as a list of texts."""
    return [names] if isinstance(names, str) else [str(name) for name in names]


def tidy(cell: Any) -> Any:
    """Text without outer spaces and with accents composed; any other value as it is."""
    return unicodedata.normalize("NFC", cell).strip().strip("\u200b\ufeff") if isinstance(cell, str) else cell


def as_cell(value: Any) -> Any:
    """A stored value as a number or as text."""
    return "" if value is None else value if type(value) in (int, float) else str(value)


def as_text(cell: Any) -> str:
    """A cell as it would stand in a CSV file."""
    if isinstance(cell, float):
        return "" if math.isnan(cell) else str(int(cell)) if cell.is_integer() else str(cell)
    return str(cell)


def matches(cells: pa.Array, pattern: str) -> np.ndarray:
    """Which of the texts contain the regular expression."""
    return pc.match_substring_regex(cells, pattern).to_numpy(zero_copy_only=False)


def change(cells: pa.Array, chosen: np.ndarray, function: Callable[[str], str]) -> pa.Array:
    """The texts, with ``function`` applied to the chosen ones."""
    if not chosen.any():
        return cells
    return pc.replace_with_mask(cells, chosen, pa.array(map(function, cells.filter(chosen).to_pylist()), cells.type))


@dataclass
class Column:
    """One column. Row ``i`` holds ``cells[codes[i]]``, so that a file's distinct cells are each interpreted once.

    Attributes:
        cells: Text. An empty cell is ``""``.
        numbers: The value of each cell that a Parquet or xlsx file stores as a number, and NaN for the others.
        ends: Where each file's cells end, if there are several files.
    """

    name: str
    cells: pa.Array
    codes: np.ndarray
    numbers: np.ndarray | None = None
    ends: np.ndarray | None = None

    @property
    def key(self) -> str:
        return column_key(self.name)

    @staticmethod
    def of_texts(name: str, texts: pa.ChunkedArray | list[pa.Array]) -> "Column":
        encoded = pa.chunked_array(texts).cast(pa.large_string()).combine_chunks().dictionary_encode()
        cells = pc.ascii_trim_whitespace(encoded.dictionary)
        unusual = ~pc.string_is_ascii(cells).to_numpy(zero_copy_only=False)
        pa.default_memory_pool().release_unused()
        return Column(name, change(cells, unusual, tidy), encoded.indices.to_numpy())

    @staticmethod
    def of_values(name: str, values: Sequence[str | float]) -> "Column":
        positions = {value: position for position, value in enumerate(dict.fromkeys(values))}
        cells = pa.array([tidy(as_text(value)) for value in positions], pa.large_string())
        numbers = np.array([value if isinstance(value, int | float) else math.nan for value in positions], float)
        return Column(name, cells, np.array([positions[value] for value in values], np.int32), numbers)

    @staticmethod
    def join(parts: Sequence["Column"]) -> "Column":
        """The rows of each part in turn."""
        if len(parts) == 1:
            return parts[0]
        ends = np.cumsum([len(part.cells) for part in parts])
        codes = np.concatenate([part.codes + int(end) - len(part.cells) for part, end in zip(parts, ends, strict=True)])
        numbers = None
        if any(part.numbers is not None for part in parts):
            numbers = np.concatenate([np.full(len(p.cells), np.nan) if p.numbers is None else p.numbers for p in parts])
        return Column(parts[0].name, pa.concat_arrays([part.cells for part in parts]), codes, numbers, ends)

    def uses(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """How many of the rows hold each cell."""
        return np.bincount(self.codes[rows], minlength=len(self.cells))

    def texts(self) -> list[str]:
        return np.array(self.cells.to_pylist(), dtype=object)[self.codes].tolist()


def arrow_column(file: TableFile, name: str, values: pa.ChunkedArray) -> Column:
    if pa.types.is_dictionary(values.type):
        values = values.cast(values.type.value_type)
    kind = values.type
    if pa.types.is_nested(kind) or pa.types.is_binary(kind) or pa.types.is_large_binary(kind):
        raise ValueError(f"{file.path}: column {name!r} holds {kind}, not single values. Leave it out.")
    if pa.types.is_string(kind) or pa.types.is_large_string(kind):
        return Column.of_texts(name, values.fill_null(""))
    if pa.types.is_float16(kind):
        values = values.cast(pa.float32())
    encoded = values.combine_chunks().dictionary_encode(null_encoding="encode")
    distinct, codes = encoded.dictionary, encoded.indices.to_numpy()
    if pa.types.is_floating(kind) or pa.types.is_integer(kind):
        numbers = distinct.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
        cells = pc.if_else(np.isnan(numbers), "", distinct.cast(pa.large_string()))
        return Column(name, change(cells, matches(cells, "e"), lambda text: as_text(float(text))), codes, numbers)
    if pa.types.is_timestamp(kind) and kind.tz is None:
        cells = pc.replace_substring_regex(distinct.cast(pa.large_string()), r"\.0+$", "")
        return Column(name, cells.fill_null(""), codes)
    convert = float if pa.types.is_decimal(kind) else str
    column = Column.of_values(name, ["" if cell is None else convert(cell) for cell in distinct.to_pylist()])
    return replace(column, codes=column.codes[codes])


@dataclass
class Sheet:
    """Columns by :func:`column_key`, from one file or several.

    Attributes:
        sources: For each row, the position of its file in ``files``.
        lines: For each row, its number in that file, as an editor or a spreadsheet counts.
    """

    columns: dict[str, Column]
    files: list[TableFile]
    sources: np.ndarray
    lines: np.ndarray

    @staticmethod
    def of(file: TableFile, columns: dict[str, Column], lines: np.ndarray) -> "Sheet":
        return Sheet(columns, [file], np.zeros(len(lines), np.int32), lines)

    def __len__(self) -> int:
        return len(self.lines)

    def column(self, name: str) -> Column:
        if column_key(name) not in self.columns:  # Reading has made sure of all others than a stored rule's.
            raise ValueError(f"{self.name} lacks the column {name!r}, which the model was trained on. Add it.")
        return self.columns[column_key(name)]

    def where(self, row: int) -> str:
        """A row's place, to begin a message with."""
        return f"{self.files[self.sources[row]].path}, row {self.lines[row]}"

    def quote(self, column: Column, cell: int, row: int | None = None) -> str:
        """A place where one of a column's cells stands, by default the first, and what it holds."""
        where = self.where(int(np.argmax(column.codes == cell)) if row is None else row)
        return f"{where}: column {column.name!r} holds {column.cells[cell].as_py()[:60]!r}"

    def take(self, rows: np.ndarray | slice) -> "Sheet":
        columns = {key: replace(column, codes=column.codes[rows]) for key, column in self.columns.items()}
        return replace(self, columns=columns, sources=self.sources[rows], lines=self.lines[rows])

    @cached_property
    def name(self) -> str:
        """The file, or the folder of the files."""
        first = self.files[0].path
        return str(first.parent if sum(file.split == "train" for file in self.files) > 1 else first)

    @staticmethod
    def join(parts: Sequence["Sheet"]) -> "Sheet":
        """The rows of several single files, whose columns must be the same, in any order."""
        first = parts[0]
        for has, lacks in (pair for part in parts[1:] for pair in ((first, part), (part, first))):
            if names := [column.name for key, column in has.columns.items() if key not in lacks.columns]:
                cause = f"{lacks.name} lacks the columns {names}, which {has.name} has."
                advice = "A Table with `columns: own` lets each client keep its own."
                raise ValueError(f"{cause} Add them, or list them in `ignore_columns`. {advice}")
        columns = {key: Column.join([part.columns[key] for part in parts]) for key in first.columns}
        sources = np.repeat(np.arange(len(parts), dtype=np.int32), [len(part) for part in parts])
        return Sheet(columns, [part.files[0] for part in parts], sources, np.concatenate([p.lines for p in parts]))
