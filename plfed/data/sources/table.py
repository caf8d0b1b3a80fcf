"""Clients' rows in CSV, TSV, Parquet or xlsx files."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any, Literal, get_args

import numpy as np

from plfed.data.encoded import EncodedDataModule
from plfed.data.inputs import Inputs, Request
from plfed.data.io.files import CURRENT_RULES
from plfed.data.io.tables.files import SPLIT_ORDER, find_splits, read_sheets
from plfed.data.io.tables.rows import Wanted
from plfed.data.io.tables.sheet import Column, FileFormat, Sheet, TableFile, column_key, expectation, listed, summarize
from plfed.data.io.tables.values import Task, Values, read_owners, read_splits, read_targets, read_times
from plfed.data.partitions import Natural, Samples, samples_of
from plfed.data.schema import SchemaLike, schema_hint
from plfed.data.sources.table_encoder import OwnColumnsEncoder, TableEncoder, read_table_input, with_all_columns
from plfed.data.sources.table_groups import Groups, cell_ids, copies, ignored_groups, named_groups, refuse_ids
from plfed.data.splits import positions_of
from plfed.utils.checks import check_choice, check_count

log = logging.getLogger("plfed")


class Table(EncodedDataModule):
    """A table with a row a sample: one file with a client column, or a folder with a file a client.

    Numbers are standardised and categories one-hot encoded, by the statistics of the training rows alone. Column names
    match whatever their letter case and spaces. ``plfed partition`` shows what each column became.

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
        encoding: The encoding of text files that are neither Unicode nor Windows-1252, such as ``cp1251``.
        separator: The character between cells, or ``tab``. The default is found for each file.
        split_column: A column that says ``train``, ``val`` or ``test`` for each row.
        time_column: A column of dates or numbers. Each client's latest rows are then the ones that are held out.
        scaling: Whether numbers are standardised by the statistics of all clients, or each client's by its own.
        column_names: The names of all columns in order, for files without a header.
        numeric_columns: Columns that must hold numbers or dates. Any other cell in them is an error.
        exact_columns: Columns whose cells are categories exactly as written, so that ``Aa`` is not ``aa`` and ``NA``
            is no gap. The label may be one.
        quoting: Whether quotation marks enclose cells. By default they do, unless a tab-separated file shows otherwise.
        skip_notes: Leave out comments, rows of one text at the left, and closing rows such as Total and Average.
        splits_by_name: In a folder, take files such as ``north_test.csv`` and ``val.csv`` for what their names say.
        formats: Options for single files, by name, as in ``{lyon: {decimal: ",", date_format: "%d/%m/%Y"}}``.
        schema: A JSON file or dict with each column's public ``low`` and ``high``, or ``categories``. Numbers are
            clipped and scaled by it, other categories are unknown, and other columns are not read. Privacy needs it.
        group_column: An id, such as a patient's, whose rows stay in one split and one fold.
        columns: Whether all clients have ``common`` columns, or each its ``own``, with its own scales and categories.
    """

    encoder: TableEncoder
    _groups: Groups | None = None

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
        encoding: str | None = None,
        separator: str | None = None,
        split_column: str | None = None,
        time_column: str | None = None,
        scaling: Literal["pooled", "client"] = "pooled",
        column_names: Sequence[str] | None = None,
        numeric_columns: Sequence[str] = (),
        exact_columns: Sequence[str] = (),
        quoting: bool | None = None,
        skip_notes: bool = True,
        splits_by_name: bool = True,
        formats: dict[str, dict[str, Any]] | None = None,
        schema: SchemaLike | None = None,
        group_column: str | None = None,
        columns: Literal["common", "own"] = "common",
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.path, self.test_path, self.splits_by_name = path, test_path, splits_by_name
        self.label_column, self.client_column = label_column, client_column
        self.split_column, self.time_column, self.group_column = split_column, time_column, group_column
        self.task = check_choice("task", task, get_args(Task))
        self.feature_columns = None if feature_columns is None else listed(feature_columns)
        self.ignore_columns, self.categorical_columns = listed(ignore_columns), listed(categorical_columns)
        self.numeric_columns, self.exact_columns = listed(numeric_columns), listed(exact_columns)
        self.missing_values = listed(missing_values)
        self.sheet, self.decimal, self.date_format = sheet, decimal, date_format
        self.format = FileFormat(encoding, separator, quoting, column_names, sheet, decimal, date_format, skip_notes)
        self.formats = {str(name): options for name, options in (formats or {}).items()}
        self.max_categories = check_count("max_categories", max_categories)
        self.scaling = check_choice("scaling", scaling, ("pooled", "client"))
        self.window_gap = None if time_column is None else 0
        self._roles = [label_column, *filter(None, (client_column, split_column, time_column, group_column))]
        self.schema, self._own_columns = schema, check_choice("columns", columns, ("common", "own")) == "own"
        self._check_options()

    def _check_options(self) -> None:
        keys = list(map(column_key, self._roles))
        if len(set(keys)) < len(keys) or set(keys) & set(map(column_key, self.ignore_columns)):
            roles = "`label_column`, `client_column`, `split_column`, `time_column`, `group_column`"
            raise ValueError(f"{roles} and `ignore_columns` must name different columns.")
        if keys[0] in map(column_key, self.feature_columns or ()):
            raise ValueError(f"`feature_columns` includes the label {self.label_column!r}. Take it out.")
        coded = set(map(column_key, self.categorical_columns + self.exact_columns))
        if both := [name for name in self.numeric_columns if column_key(name) in coded]:
            raise ValueError(f"{both[0]!r} is in `numeric_columns` and is said to hold categories too. Choose one.")
        if self.split_column is not None and self.test_path is not None:
            raise ValueError("`split_column` and `test_path` both say which rows are for testing. Give one of them.")
        if self.schema is not None and self.scaling == "client":
            raise ValueError("A `schema` scales all clients' numbers by its ranges. Leave `scaling` out.")
        if self._own_columns and (self.schema is not None or self.scaling == "client"):
            raise ValueError("With `columns: own` each client has its own scales. Leave `schema` and `scaling` out.")
        for options in self.formats.values():
            self.format.updated(options)

    def load_samples(self) -> tuple[Samples, Samples | None]:
        self._read_schema(self.schema, self.label_column)
        sheet, ignored = self._read()
        values = Values(sheet, self.missing_values, self.exact_columns, self._rules)
        label, schema = sheet.column(self.label_column), self._schema
        targets = schema.targets(values, label) if schema else read_targets(values, label, *self.known_task(self.task))
        self.class_names = targets.class_names
        self._unit = None if self.class_names else values.unit(label, (self._pinned or {}).get("label_unit"))
        by_file = np.array([SPLIT_ORDER.index(file.split) for file in sheet.files], np.int8)[sheet.sources]
        splits = by_file.copy() if self.split_column is None else read_splits(sheet, sheet.column(self.split_column))
        if self.merge_splits and (self.split_column or self.time_column):  # The rows keep their one order.
            splits[splits == SPLIT_ORDER.index("test")] = 0
        rows = np.flatnonzero(targets.present)
        if self.time_column is not None:
            rows = rows[np.argsort(read_times(values.take(rows), self.time_column), kind="stable")]
        rows = rows[np.argsort(splits[rows], kind="stable")]
        values, labels = values.take(rows), targets.values[rows]

        others = [key for key in values.sheet.columns if key not in map(column_key, self._roles)]
        features = others if (chosen := self._features()) is None else list(map(column_key, chosen))
        kinds = dict.fromkeys(map(column_key, self.categorical_columns + self.exact_columns), "category")
        kinds |= dict.fromkeys(map(column_key, self.numeric_columns), "number")
        encoder = OwnColumnsEncoder if self._own_columns else TableEncoder
        self.encoder = encoder(values, features, kinds, self.max_categories, self.scaling, schema)
        ignored = [replace(column, codes=column.codes[rows]) for column in ignored]
        self._groups = groups = self._find_groups(values, ignored, labels)
        self._groups_of = groups and groups.of

        def samples(split: int) -> Samples | None:
            if not len(own := np.flatnonzero(splits[rows] == split)):
                return None
            part, same_files = slice(own[0], own[-1] + 1), np.isin(by_file, by_file[rows[own]])
            positions = positions_of(rows[own], len(splits))[same_files]
            found = samples_of(own, labels[part], self._owners(values.sheet, part), positions)
            return replace(found, groups=groups and groups.numbers[part])

        train, test, self._val = map(samples, range(len(SPLIT_ORDER)))
        if train is None:
            raise ValueError(f"{self.path} has no training row with a label. Check `split_column` and `label_column`.")
        return train, test

    def _find_groups(self, values: Values, ignored: list[Column], labels: np.ndarray) -> Groups | None:
        """The rows that stay together. Under a schema, no cell but a group's id has a say in the split."""
        sheet, encoder = values.sheet, self.encoder
        groups = named_groups(sheet, sheet.column(self.group_column)) if self.group_column else None
        if self._rules != CURRENT_RULES or self._schema is not None:
            return groups
        by_file = np.unique([str(file.owner) for file in sheet.files], return_inverse=True)[1][sheet.sources]
        clients = cell_ids(sheet.column(self.client_column)) if self.client_column else by_file
        if groups is None and self.time_column is None:
            used = [sheet.columns[key] for key in (*encoder.features, column_key(self.label_column))]
            groups = ignored_groups(ignored, labels, clients) or copies(used)
        if self.feature_columns is None and self._pinned is None:
            guessed = [sheet.columns[key] for key in encoder.features if key not in encoder.kinds]
            refuse_ids(values, guessed, labels, clients, groups)
        return groups

    def _features(self) -> list[str] | None:
        """The columns to learn from, if they are named."""
        if self.feature_columns is not None or self._schema is None:
            return self.feature_columns
        unused = set(map(column_key, self._roles + self.ignore_columns))
        return [name for name in self._schema.declared if column_key(name) not in unused]

    def undeclared(self) -> dict[str, str]:
        kinds = {item["name"]: item["kind"] for item in self._rule["columns"]}
        hint = schema_hint(kinds | {self.label_column: "category" if self.class_names else "number"})
        return super().undeclared() | ({} if "schema" in self._rule else {"its scales and categories": hint})

    def _files(self) -> list[TableFile]:
        files = find_splits(self.path, self.test_path, self.splits_by_name and self.split_column is None, self._rules)
        trained = self._pinned.get("formats", {}) if self._pinned and not self._reopened else {}
        unknown = set(self.formats)
        for file in files:
            names = (file.owner, file.path.stem, file.path.name)  # From the most general to the most exact.
            options = {key: value for name in names for key, value in self.formats.get(name or "", {}).items()}
            file.format, file.expected = self.format.updated(options), expectation(trained, file.owner)
            unknown.difference_update(names)
        if unknown:
            known = [file.path.name for file in files[:20]]
            raise ValueError(f"`formats` has {sorted(unknown)}, but the files are {known}.")
        return files

    def _read(self) -> tuple[Sheet, list[Column]]:
        """All files as one sheet, and its unused columns. A test file without the client column gets an empty one."""
        named = [*self._roles, *((features := self._features()) or ())]
        named += [*self.categorical_columns, *self.numeric_columns, *self.exact_columns]
        required = self._roles if self._own_columns else named
        wanted = Wanted(required, None if features is None else named, self.ignore_columns, self._rules)
        wanted.optional_in_tests = self.client_column
        parts = read_sheets(self._files(), wanted, Path(self.path).expanduser().is_dir())
        # The column that a misspelt name was meant for would be learned from.
        if unknown := [name for name in self.ignore_columns if column_key(name) not in wanted.met]:
            raise ValueError(f"`ignore_columns` has {unknown}, but the columns are {sorted(wanted.met)[:40]}.")
        if unknown := [name for name in named if column_key(name) not in wanted.met and name not in required]:
            raise ValueError(f"No file has the column {unknown[0]!r}. The columns are {sorted(wanted.met)[:40]}.")
        ignored = [[part.columns.pop(key, None) for part in parts] for key in filter(wanted.ignores, wanted.met)]
        read = {key for part in parts for key in part.columns}
        self._unread = [name for key, name in wanted.met.items() if key and key not in read]
        self._ownerless = set()
        for position, part in enumerate(parts):
            if self.client_column is not None and (key := column_key(self.client_column)) not in part.columns:
                part.columns[key] = Column.of_values(self.client_column, [""] * len(part))
                self._ownerless.add(position)
        parts = with_all_columns(parts) if self._own_columns else parts
        return Sheet.join(parts), [Column.join(list(filter(None, own))) for own in ignored if all(own)]

    def _owners(self, sheet: Sheet, rows: slice) -> list[str] | None:
        """Whose the rows of one split are. Test rows without an owner are dealt, as an official test set is."""
        sources = sheet.sources[rows]
        files = {source: sheet.files[source] for source in np.unique(sources).tolist()}
        if self.client_column is not None and not files.keys() <= self._ownerless:
            return read_owners(sheet.take(rows), self.client_column, self.encoder.values)
        if self.client_column is None and not Path(self.path).expanduser().is_dir():
            if isinstance(self.partition, Natural) and self.site is None:
                ways = "give a folder with a file a client, or deal the rows with a `partition` such as IID"
                raise ValueError(f"Nothing says whose the rows of {self.path} are. Set `client_column`, {ways}.")
            return None if self.site is None else [self.site] * len(sources)
        if self.client_column is None and all(file.owner is not None for file in files.values()):
            return np.array([file.owner for file in sheet.files], dtype=object)[sources].tolist()
        if isinstance(self.partition, Natural):
            message = "%s does not say whose its rows are, so each client is dealt some, in its own class proportions."
            log.warning(message, next(iter(files.values())).path)
        return None

    def fit_preprocessing(self) -> None:
        self._scales_targets = self.scaling == "pooled"
        self.encoder.holders = self._all_clients
        if self._groups is not None:
            self._groups.check(self.encoder.values.sheet, [split.values() for split in vars(self.clients).values()])
            scored = ((split, *own) for split in ("val", "test") for own in getattr(self.clients, split).items())
            self._scored_groups = {(split, client): self._groups.of(own) for split, client, own in scored if len(own)}
        super().fit_preprocessing()
        if isinstance(self.encoder, OwnColumnsEncoder):
            self._rule = self.encoder.encode_each(self._rule)

    def preprocessing(self) -> dict[str, Any]:
        described = super().preprocessing()
        return described | ({"clients": self.encoder.statistics} if described.get("scaling") == "client" else {})

    def state_dict(self) -> dict[str, Any]:
        """What was learned from the training rows, and how their files were written, in JSON's types."""
        state = super().state_dict() | ({"label_unit": self._unit} if self._rules == CURRENT_RULES else {})
        return state | {"formats": summarize(self._training_files(), (self._pinned or {}).get("formats"))}

    def _training_files(self) -> list[TableFile]:
        return [file for file in self.encoder.values.sheet.files if file.split == "train"]

    def _describe_reader(self) -> dict[str, Any]:
        files = self._training_files()
        usual = files[0].format if len(files) == 1 else self.format
        own = {str(file.owner): asdict(file.format) for file in files if file.format != usual}
        return {
            "kind": "table",
            "label_column": self.label_column,
            "client_column": self.client_column,
            "missing_values": self.missing_values,
            "format": asdict(usual),
            "own_formats": own,
            "shown": summarize([]) if "schema" in self._rule else self.state_dict()["formats"],
        }

    def read_inputs(self, path: str | Path) -> Inputs:
        """Read new raw rows, and encode them as the training data was."""
        self.setup()
        return Inputs(*read_table_input(self.preprocessing(), self._describe_reader(), Request(path))[:2])

    def describe_columns(self) -> tuple[Mapping[str, str], Mapping[str, str]]:
        """In words, how each file was read and what each column became."""
        self.setup()
        values, classes = self.encoder.values, self.info.class_names
        roles = {
            self.label_column: f"the label: {len(classes):,} classes" if classes else "the label: an amount",
            self.client_column: "the client",
            self.split_column: "the split",
            self.time_column: "the order of time",
            self.group_column: "the group",
        }
        became = {column_key(name): [role] for name, role in roles.items() if name is not None}
        for key, outcome in self.encoder.describe(self._rule).items():
            became.setdefault(key, []).append(outcome)
        notes = {key: [*became.get(key, ["not used"]), *values.remarks.get(key, ())] for key in values.sheet.columns}
        columns = {column.name: "; ".join(notes[key]) for key, column in values.sheet.columns.items()}
        files = {str(file.path): file.describe() for file in values.sheet.files}
        return files, columns | dict.fromkeys(self._unread, "not used")
