"""Turns a table's rows, for training or to predict on, into inputs: standardised numbers and one-hot categories."""

import logging
from collections.abc import Mapping, Sequence
from copy import copy
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow.compute as pc
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from plfed.data.clients import Clients, outside_sites
from plfed.data.encoded import Rule, standardisation
from plfed.data.inputs import NewInput, Request
from plfed.data.io.files import CURRENT_RULES, check_size
from plfed.data.io.tables.files import SPLITS, read_sheets, table_files
from plfed.data.io.tables.rows import Wanted
from plfed.data.io.tables.sheet import Column, FileFormat, Sheet, column_key, expectation, matches, refuse
from plfed.data.io.tables.values import Values, examples, read_owners
from plfed.data.schema import Schema
from plfed.data.sources.table_groups import row_numbers
from plfed.data.splits import group_rows

log = logging.getLogger("plfed")

_FEWEST_IDENTIFIERS, _FAR_IN_DEVIATIONS = 20, 6
_MEASURED = r"^[<>≤≥~]?=?\s*[+-]?[$€£]?[.,]?\d[\d.,:/\s-]*\D*$"
FORMULA = (
    "Each column in turn. A number gives (value - mean) / std, or 0 if missing, and then, with flag_missing, 1 if "
    "missing and 0 if not; a date is the number of days since 1970. A category gives one value for each of "
    "`categories`, in which null stands for an empty cell: 1 for the one that it matches and 0 for the others."
)
CLIPPING = "With clip, a number is first limited to the range from min to max."

Statistics = dict[str, float]
# Under `scaling: client`: each client's rows, with its statistics by column.
OwnScales = list[tuple[np.ndarray, dict[str, Statistics]]] | None


@dataclass(eq=False)
class TableEncoder:
    """Encodes the columns ``features`` of a sheet.

    Attributes:
        kinds: For the columns that the user has spoken of, ``category`` or ``number``.
        max_categories: The most categories of a column that get an input of their own.
        scaling: ``pooled``, or ``client`` to keep the statistics of numbers out of the rule.
        schema: What is public about the columns. With it, nothing is learned from the rows.
        holders: The clients and any newcomers, with datasets of row numbers.
        statistics: Under ``client`` scaling, each client's own by column, after :meth:`encode`.
    """

    values: Values
    features: Sequence[str]
    kinds: Mapping[str, str]
    max_categories: int
    scaling: str
    schema: Schema | None
    holders: Sequence[Clients] = ()
    statistics: dict[str, dict[str, Statistics]] = field(default_factory=dict)

    def learn(self, rows: np.ndarray) -> Rule:
        if self.schema is not None:
            return {"formula": f"{FORMULA} {CLIPPING}", "columns": self.schema.columns(self.values, self.features)}
        columns = []
        for key in self.features:
            column, kind = self.values.sheet.columns[key], self.kinds.get(key)
            read = self.values.required_numbers if kind == "number" else self.values.numbers
            numbers = None if kind == "category" else read(column)
            described = self._categories(column, rows) if numbers is None else self._numbers(column, numbers[rows])
            if isinstance(described, str):
                self.values.remark(column, f"it {described}")
                advice = " To use it, list it in `categorical_columns`." * (numbers is None)
                log.warning("Left out the column %r, which %s.%s", column.name, described, advice)
            else:
                columns.append({"name": column.name, **described})
        if not columns:
            raise ValueError(f"{self.values.sheet.name} has no column to learn from, beside the client and the label.")
        return {"formula": FORMULA, "columns": columns} | ({"scaling": "client"} if self.scaling == "client" else {})

    def _numbers(self, column: Column, numbers: np.ndarray) -> dict[str, Any] | str:
        values = self.values
        values.report_gaps(column, values.number_gaps(column), numeric=True)
        if (found := _statistics(numbers)) is None:
            return "is empty in the training rows"
        dated, shared = values.holds_dates(column), found if self.scaling == "pooled" else {}
        unit = {} if dated or values.rules != CURRENT_RULES else {"unit": values.unit(column)}
        return {"kind": "date" if dated else "number", **shared, **unit, "flag_missing": bool(np.isnan(numbers).any())}

    def _categories(self, column: Column, rows: np.ndarray) -> dict[str, Any] | str:
        values, guessed = self.values, column.key not in self.kinds
        distinct = pc.count_distinct(pc.utf8_lower(column.cells.filter(column.uses(rows) > 0))).as_py()
        if guessed and distinct >= max(_FEWEST_IDENTIFIERS, 0.95 * len(rows)):
            return "holds another text in nearly every row, as an identifier does"
        gaps = values.category_gaps(column)
        values.report_gaps(column, gaps, numeric=False)
        counts = {key: own.total() for key, own in values.spellings(column, gaps, column.uses(rows)).items()}
        kept = sorted(counts, key=lambda key: (-counts[key], key))[: self.max_categories]
        if len(kept) < len(counts):
            lost = len(rows) - sum(counts[key] for key in kept)
            remark = f"{len(counts) - len(kept):,} rare categories, in {lost:,} training rows, get no input"
            values.remark(column, remark, f"Raise `max_categories` from {self.max_categories} to give them one.")
        if guessed:
            self._refuse_doubts(column, gaps, list(counts))
        exact = {"exact": True} if values.is_exact(column) else {}
        return {"kind": "category", "categories": [key or None for key in sorted(kept)], **exact}

    def _refuse_doubts(self, column: Column, gaps: np.ndarray, keys: list[str]) -> None:
        """Refuse categories that seem to be meant as something else."""
        used = (column.uses() > 0) & ~gaps
        measured = matches(column.cells, _MEASURED) & used
        amounts, texts = (len(pc.unique(column.cells.filter(cells))) for cells in (measured, used))
        if amounts > max(10, texts / 2):
            advice = "amounts. Write them as numbers of one unit, or list the other texts in `missing_values`"
            advice += ". For months or times, set `date_format`"
        elif None not in (splits := {SPLITS.get(key) for key in keys if key}) and len(splits) > 1:
            advice = "the rows' splits. Give it as `split_column`, or test rows are trained on"
        else:
            return
        doubt = f"{self.values.sheet.name}: column {column.name!r} holds {examples(column, used)}, which seem to be"
        refuse(self.values.rules, f"{doubt} {advice}. If they are categories, list it in `categorical_columns`.")

    def encode(self, rule: Rule, rows: np.ndarray) -> Tensor:
        if rule.get("scaling") != "client":
            return _encode_rows(self.values, rule["columns"])
        names = [item["name"] for item in rule["columns"] if item["kind"] != "category"]
        columns, own = {name: self.values.required_numbers(self.values.sheet.column(name)) for name in names}, []
        for group in self.holders:
            for client, dataset in group.train.items():
                trained = np.sort(row_numbers(dataset))
                self.statistics[client] = {n: found for n in names if (found := _statistics(columns[n][trained]))}
                held = [row_numbers(split[client]) for split in vars(group).values() if client in split]
                own.append((np.concatenate(held), self.statistics[client]))
        return _encode_rows(self.values, rule["columns"], own)

    def details(self, rule: Rule) -> dict[str, Any]:
        return {}

    def describe(self, rule: Rule) -> dict[str, str]:
        """In words, what each of the features became."""
        described = {column_key(item["name"]): _in_words(item) for item in rule["columns"]}
        return {key: described.get(key, "left out") for key in self.features}


def _in_words(item: dict[str, Any]) -> str:
    if item["kind"] == "category":
        names = ["(empty)" if name is None else name[:20] for name in item["categories"]]
        count = f"{len(names):,} categories" if len(names) > 1 else "1 category"
        return f"{count}: {', '.join(names[:6])}{', ...' * (len(names) > 6)}"
    span = " from {} to {}".format(*(_show(item, item[end]) for end in ("min", "max"))) if "min" in item else ""
    scaled = "" if "mean" in item else ", scaled by each client"
    return f"a {item['kind']}{span}{scaled}{', with a flag for gaps' * item['flag_missing']}"


def _show(item: dict[str, Any], value: float) -> str:
    """A value of a column of numbers or dates, as a person reads it."""
    return str(np.datetime64(int(value // 1), "D")) if item["kind"] == "date" else f"{value:g}"


def _statistics(numbers: np.ndarray) -> Statistics | None:
    if not len(present := numbers[~np.isnan(numbers)]):
        return None
    mean, std = standardisation(present)
    return {"mean": float(mean), "std": float(std), "min": float(present.min()), "max": float(present.max())}


def _scales_of(item: dict[str, Any], own: OwnScales) -> list[tuple[Any, Statistics]]:
    """Some rows of a column of numbers, with the statistics that scale them. Rows without any count as the mean."""
    if own is None:
        return [(slice(None), item)]
    return [(rows, statistics[item["name"]]) for rows, statistics in own if item["name"] in statistics]


def _encode_rows(values: Values, items: list[dict[str, Any]], own: OwnScales = None) -> Tensor:
    """The model's inputs for all rows of ``values``, by a rule's columns."""
    sheet = values.sheet
    widths = [len(item["categories"]) if "categories" in item else 1 + item["flag_missing"] for item in items]
    check_size(f"{sheet.name}, as {sum(widths):,} inputs a row,", 4 * len(sheet) * sum(widths))
    inputs = np.zeros((len(sheet), sum(widths)), np.float32)
    for item, block in zip(items, np.split(inputs, np.cumsum(widths)[:-1], axis=1), strict=True):
        column = sheet.column(item["name"])
        if item["kind"] == "category":
            chosen = values.positions(column, item["categories"], item.get("exact", False))[column.codes]
            block[chosen >= 0, chosen[chosen >= 0]] = 1
            continue
        numbers = values.required_numbers(column)
        if values.holds_dates(column) != (item["kind"] == "date") and not np.isnan(numbers).all():
            held = f"column {column.name!r} held {item['kind']}s in training"
            raise ValueError(f"{sheet.name}: {held}, and does not here. Write it the same way.")
        if "unit" in item:
            values.unit(column, item["unit"])
        numbers = numbers.clip(item["min"], item["max"]) if item.get("clip") else numbers
        for rows, scale in _scales_of(item, own):
            block[rows, 0] = np.nan_to_num((numbers[rows] - scale["mean"]) / scale["std"])
        block[:, 1:] = np.isnan(numbers)[:, None]
    return torch.from_numpy(inputs)


def with_all_columns(parts: list[Sheet]) -> list[Sheet]:
    """Give each file's sheet, as empty columns, those that only other clients have."""
    names = {key: column.name for part in parts for key, column in part.columns.items()}
    trained = {part.files[0].owner: part for part in parts if part.files[0].split == "train"}
    for part in parts:
        own = trained.get(part.files[0].owner, part)
        if lost := [column.name for key, column in own.columns.items() if key not in part.columns]:
            raise ValueError(f"{part.name} lacks the columns {lost}, which {own.name} has. Add them.")
    for part in parts:
        part.columns |= {k: Column.of_values(n, [""] * len(part)) for k, n in names.items() if k not in part.columns}
    return parts


def inputs_of(rule: Rule, client: str) -> tuple[str, ...]:
    """What each of a client's inputs stands for."""
    items = rule["own_columns"][client]
    ends = [own.get("categories") or [own["kind"], "gap"][: 1 + own["flag_missing"]] for own in items]
    return tuple(f"{column_key(item['name'])}: {end}" for item, own in zip(items, ends, strict=True) for end in own)


class OwnColumnsEncoder(TableEncoder):
    """Its rule has no common ``columns``, and rows stay numbers until :meth:`encode_each`."""

    def learn(self, rows: np.ndarray) -> Rule:
        return {"formula": FORMULA, "columns": [], "own_columns": {}}

    def encode(self, rule: Rule, rows: np.ndarray) -> Tensor:
        return torch.arange(len(self.values.sheet))

    def encode_each(self, rule: Rule) -> Rule:
        """Replace every dataset. Returns ``rule`` with the columns of the clients that it lacked."""
        known = dict(rule["own_columns"])
        for group in self.holders:
            if outside := outside_sites(group):
                raise ValueError(f"Client {outside[0]!r} has no training rows to learn its own columns from. Add some.")
            for client, trained in group.train.items():
                splits = [split for split in vars(group).values() if client in split]
                rows, targets = zip(*(split[client][list(range(len(split[client])))] for split in splits), strict=True)
                own, first = copy(self), np.arange(len(trained))
                own.values = values = self.values.take(torch.cat(rows).numpy())
                columns = [values.sheet.columns[key] for key in self.features]
                own.features = [c.key for c in columns if c.uses(first)[~values.category_gaps(c)].any()]
                known[client] = known.get(client) or TableEncoder.learn(own, first)["columns"]
                inputs = _encode_rows(values, known[client]).split(list(map(len, rows)))
                for split, *tensors in zip(splits, inputs, targets, strict=True):
                    split[client] = TensorDataset(*tensors)
        return rule | {"own_columns": known}

    def describe(self, rule: Rule) -> dict[str, str]:
        used = [column_key(item["name"]) for own in rule["own_columns"].values() for item in own]
        return {key: f"used by {used.count(key)} of {len(rule['own_columns'])} clients" for key in self.features}


def read_table_input(rule: Rule, reader: Mapping[str, Any], request: Request) -> NewInput:
    """Read and encode the rows of ``request`` by the training data's ``rule``."""
    items = rule["columns"]
    if "own_columns" in rule:
        client = request.client or (request.known[0] if len(request.known) == 1 else None)
        if (items := rule["own_columns"].get(client)) is None:
            raise ValueError(f"Each client has its own columns. Give `--client`, such as {list(request.known[:5])}.")
    missing = request.options.get("missing_values", reader.get("missing_values", ()))
    exact = [item["name"] for item in items if item.get("exact")]
    found, inputs = read_new_rows([item["name"] for item in items], reader, request), []
    for sheet, clients in found.dataset:
        values = Values(sheet, missing if isinstance(missing, list | tuple) else [missing], exact)
        own = _own_scales(rule["clients"], sheet, clients) if rule.get("scaling") == "client" else None
        inputs.append(_encode_rows(values, items, own))
        for item in items:
            _warn_of_novelties(values, item, own)
    return found._replace(dataset=TensorDataset(torch.cat(inputs)))


def read_new_rows(columns: list[str], reader: Mapping[str, Any], request: Request) -> NewInput:
    """Read ``columns`` as the training files were read. The dataset has each file's sheet, with any rows' clients."""
    client, known, options = request.client, request.known, dict(request.options)
    owner_column = options.pop("client_column", reader.get("client_column"))
    options.pop("missing_values", None)
    files, named = table_files(request.path), [*columns, *request.keep]
    for file in files:
        file.owner = client or (file.owner if file.owner in known else known[0] if len(known) == 1 else None)
        stored = reader.get("own_formats", {}).get(file.owner, reader.get("format", {}))
        file.format = FileFormat().updated(stored).updated(options)
        file.expected = expectation(reader.get("shown", {}), file.owner)
    owner_key, parts, names = column_key(owner_column if owner_column and client is None else ""), [], []
    wanted = Wanted(named, [*named, owner_key], to_predict=True, label=reader.get("label_column"))
    for sheet in read_sheets(files, wanted, Path(request.path).expanduser().is_dir()):
        (file,) = sheet.files
        names += np.char.add(f"{file.path.name}:" * (len(files) > 1), sheet.lines.astype(str)).tolist()
        by_name = [] if file.owner is None else [file.owner] * len(sheet)
        parts.append((sheet, read_owners(sheet, owner_column) if owner_key in sheet.columns else by_name))
    clients = [client for _, own in parts for client in own]
    kept = {name: [cell for sheet, _ in parts for cell in sheet.column(name).texts()] for name in request.keep}
    return NewInput(parts, names, clients if len(clients) == len(names) else None, kept)


def _own_scales(statistics: Mapping[str, Any], sheet: Sheet, clients: list[str]) -> OwnScales:
    begin, groups = f"The ids begin {list(statistics)[:5]}.", group_rows(clients)
    if not clients:
        cause = f"Each client scales its own numbers, and {sheet.name} does not say whose its rows are."
        raise ValueError(f"{cause} Add the client column, or give `--client`. {begin}")
    if unknown := [client for client in groups if client not in statistics]:
        raise KeyError(f"There is no client {unknown[0]!r}. {begin} A new client needs `adapt`.")
    return [(rows, statistics[client]) for client, rows in groups.items()]


def _warn_of_novelties(values: Values, item: dict[str, Any], own: OwnScales) -> None:
    """Warn of a column's unseen categories, or of its gaps and its numbers far outside the training range."""
    column = values.sheet.column(item["name"])

    def warn(rows: np.ndarray, what: str, advice: str) -> None:
        first, others = int(rows.argmax()), int(rows.sum()) - 1
        more = f" So do {others:,} more rows." if others > 1 else " So does one more row." * others
        log.warning("%s, %s.%s %s", values.sheet.quote(column, column.codes[first], first), what, more, advice)

    if item["kind"] == "category":
        if (unseen := values.positions(column, item["categories"], item.get("exact", False)) < 0).any():
            effect = f"The unseen categories {examples(column, unseen)} count as none of the known ones."
            warn(unseen[column.codes], "a category that the model does not know", effect)
        return
    numbers = values.required_numbers(column)
    low, high = np.full((2, len(numbers)), np.nan)
    for rows, scale in _scales_of(item, own):
        spread = _FAR_IN_DEVIATIONS / 2 * scale["std"]  # An export of format 1 does not hold the range.
        low[rows], high[rows] = scale.get("min", scale["mean"] - spread), scale.get("max", scale["mean"] + spread)
    if (far := np.maximum(low - numbers, numbers - high) > (high - low) / 2).any():
        about = "about " * (own is None and "min" not in item)
        span = " to ".join(_show(item, end[far.argmax()]) for end in (low, high))
        warn(far, f"far outside the training range of {about}{span}", "Check the unit.")
    if not item["flag_missing"] and (gaps := np.isnan(numbers)).any():
        warn(gaps, "a gap, which no training row had", "It counts as the mean.")
