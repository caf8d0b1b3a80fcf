"""Clients' rows in CSV, TSV, Parquet or xlsx files."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from plfed.checks import check_choice, check_count
from plfed.data.encoded import EncodedDataModule
from plfed.data.io.tables.files import Wanted, read_sheet, table_files
from plfed.data.io.tables.sheet import Sheet, column_key, tidy
from plfed.data.io.tables.targets import Task, read_owners, read_targets
from plfed.data.io.tables.values import Values
from plfed.data.partitions import Natural, Samples
from plfed.data.sources.table_encoder import TableEncoder


class Table(EncodedDataModule):
    """A table with a row a sample: one file with a client column, or a folder with a file a client.

    Numbers are standardised and categories one-hot encoded, by the statistics of the training rows alone. Column names
    match whatever their letter case and spaces.

    Args:
        path: A CSV, TSV, Parquet or xlsx file, or a folder of them.
        label_column: The column to predict.
        client_column: The column that says whose each row is. In a folder, the default is the file's name.
        task: Whether labels are classes or amounts. ``auto`` takes text, and up to 20 whole numbers, for classes.
        feature_columns: The columns to learn from. The default is all others.
        ignore_columns: Columns not to learn from, such as a row's id.
        categorical_columns: Columns whose numbers are codes rather than amounts.
        missing_values: What else marks an empty cell, beside ``NA``, ``null``, ``?`` and the like.
        decimal: The decimal mark, where the cells do not show it.
        date_format: How dates are written, such as ``%d/%m/%Y``, where the cells do not show it.
        sheet: The worksheet of an xlsx file, where several have the columns.
        max_categories: How many of a column's most frequent categories get an input of their own.
        test_path: A file or folder of test rows. Without it, ``test_fraction`` of each client's rows is held out.
    """

    def __init__(
        self,
        path: str | Path,
        label_column: str = "label",
        client_column: str | None = None,
        task: Task = "auto",
        feature_columns: Sequence[str] | None = None,
        ignore_columns: Sequence[str] = (),
        categorical_columns: Sequence[str] = (),
        missing_values: Sequence[str | float] = (),
        decimal: Literal[".", ","] | None = None,
        date_format: str | None = None,
        sheet: str | None = None,
        max_categories: int = 100,
        test_path: str | Path | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.test_path, self.sheet = path, test_path, sheet
        self.label_column, self.client_column = label_column, client_column
        self.task = check_choice("task", task, get_args(Task))
        self.feature_columns = None if feature_columns is None else _listed(feature_columns)
        self.ignore_columns, self.categorical_columns = _listed(ignore_columns), _listed(categorical_columns)
        self.missing_values = _listed(missing_values)
        self.decimal = check_choice("decimal", decimal, (".", ",", None))
        self.date_format = date_format
        self.max_categories = check_count("max_categories", max_categories)
        self._roles = [label_column] if client_column is None else [label_column, client_column]
        keys = list(map(column_key, self._roles))
        if len(set(keys)) < len(keys) or set(keys) & set(map(column_key, self.ignore_columns)):
            raise ValueError("`label_column`, `client_column` and `ignore_columns` must name different columns.")
        if keys[0] in map(column_key, self.feature_columns or ()):
            raise ValueError(f"`feature_columns` includes the label {label_column!r}. Take it out.")

    def load_samples(self) -> tuple[Samples, Samples | None]:
        named = [*self._roles, *(self.feature_columns or ()), *self.categorical_columns]
        wanted = Wanted(named, None if self.feature_columns is None else named, self.ignore_columns, self.sheet)
        parts = [self._read(path, wanted) for path in (self.path, self.test_path) if path is not None]
        wanted.check_ignored()
        sheet = Sheet.join(parts)
        values = self._values(sheet)
        targets = read_targets(values, sheet.columns[column_key(self.label_column)], *self.known_task(self.task))
        self.class_names = targets.class_names
        training = int(targets.present[: len(parts[0])].sum())
        values.sheet = sheet = sheet.take(targets.present)

        others = [key for key in sheet.columns if key not in map(column_key, self._roles)]
        features = others if self.feature_columns is None else list(map(column_key, self.feature_columns))
        self.encoder = TableEncoder(values, features, self.categorical_columns, self.max_categories, self.reopen)
        return self.numbered(targets.values[targets.present], self._owners(sheet), training)

    def _read(self, path: str | Path, wanted: Wanted) -> Sheet:
        files = table_files(path)
        stems = [tidy(file.stem) for file in files]
        if len(set(stems)) < len(stems):
            twins = [file.name for file, stem in zip(files, stems, strict=True) if stems.count(stem) > 1]
            raise ValueError(f"{path} holds {' and '.join(twins[:2])}, which seem to be one table twice. Remove one.")
        return Sheet.join([read_sheet(file, wanted) for file in files])

    def _values(self, sheet: Sheet) -> Values:
        return Values(sheet, self.decimal, self.date_format, self.missing_values)

    def reopen(self, path: str | Path, columns: list[str]) -> Values:
        return self._values(self._read(path, Wanted(columns, columns)))

    def _owners(self, sheet: Sheet) -> list[str] | None:
        if self.client_column is not None:
            return read_owners(sheet, sheet.columns[column_key(self.client_column)])
        if Path(self.path).expanduser().is_dir():
            return np.array([tidy(file.stem) for file in sheet.files], dtype=object)[sheet.sources].tolist()
        if isinstance(self.partition, Natural):
            raise ValueError(
                f"Nothing says whose the rows of {self.path} are. Set `client_column`, give a folder with a file a "
                "client, or deal the rows with a `partition` such as IID or Dirichlet."
            )
        return None


def _listed(names: Any) -> list[str]:
    return [names] if isinstance(names, str) else [str(name) for name in names]
