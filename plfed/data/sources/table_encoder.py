"""Turns a table's columns into a model's inputs: standardised numbers and one-hot categories."""

import logging
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from plfed.data.encoded import Rule, standardisation
from plfed.data.inputs import Inputs
from plfed.data.io.files import check_size
from plfed.data.io.tables.sheet import Column, column_key
from plfed.data.io.tables.values import Values, category_key

log = logging.getLogger(__name__)

_FEWEST_IDENTIFIERS = 20
FORMULA = (
    "Each column in turn. A number gives (value - mean) / std, or 0 if missing, and then, with flag_missing, 1 if "
    "missing and 0 if not; a date is the number of days since 1970. A category gives one value for each of "
    "`categories`, in which null stands for an empty cell: 1 for the one that it matches and 0 for the others."
)


class TableEncoder:
    """Encodes the columns ``features`` of a sheet.

    Args:
        categorical: The columns that are categories even if they hold numbers.
        max_categories: The most categories of a column that get an input of their own.
        reopen: Reads the named columns of another file in the way that this sheet was read.
    """

    def __init__(
        self,
        values: Values,
        features: Sequence[str],
        categorical: Collection[str],
        max_categories: int,
        reopen: Callable[[str | Path, list[str]], Values],
    ) -> None:
        self.values, self.features, self.max_categories, self.reopen = values, features, max_categories, reopen
        self.categorical = set(map(column_key, categorical))

    def learn(self, rows: np.ndarray) -> Rule:
        columns = []
        for key in self.features:
            column = self.values.sheet.columns[key]
            numbers = None if key in self.categorical else self.values.numbers(column)
            described = self._categories(column, rows) if numbers is None else _scale(numbers[rows])
            if isinstance(described, str):
                log.warning("Left out the column %r, which %s.", column.name, described)
            else:
                kind = "category" if numbers is None else "date" if self.values.holds_dates(column) else "number"
                columns.append({"name": column.name, "kind": kind, **described})
        if not columns:
            raise ValueError(f"{self.values.sheet.name} has no column to learn from, beside the client and the label.")
        return {"formula": FORMULA, "columns": columns}

    def _categories(self, column: Column, rows: np.ndarray) -> dict[str, Any] | str:
        counts: Counter[str] = Counter()
        texts, uses = self.values.categories(column), np.bincount(column.codes[rows])
        for cell in np.flatnonzero(uses):
            counts[category_key(texts[cell] or "")] += int(uses[cell])
        if (
            len(counts) >= max(_FEWEST_IDENTIFIERS, 0.95 * len(rows))
            and column_key(column.name) not in self.categorical
        ):
            return "holds another text in nearly every row, as an identifier does"
        kept = sorted(counts, key=lambda key: (-counts[key], key))[: self.max_categories]
        return {"categories": [key or None for key in sorted(kept)]}

    def encode(self, rule: Rule, rows: np.ndarray) -> Tensor:
        return _encode(self.values, rule)

    def read_inputs(self, rule: Rule, path: str | Path) -> Inputs:
        values = self.reopen(path, [column["name"] for column in rule["columns"]])
        sheet = values.sheet
        files = [f"{file.name}:" if len(sheet.files) > 1 else "" for file in sheet.files]
        names = [f"{files[source]}{line}" for source, line in zip(sheet.sources, sheet.lines, strict=True)]
        return Inputs(TensorDataset(_encode(values, rule)), names)

    def details(self, rule: Rule) -> dict[str, Any]:
        return {}


def _scale(numbers: np.ndarray) -> dict[str, Any] | str:
    if not len(present := numbers[~np.isnan(numbers)]):
        return "is empty in the training rows"
    mean, std = standardisation(present)
    return {"mean": float(mean), "std": float(std), "flag_missing": len(present) < len(numbers)}


def _encode(values: Values, rule: Rule) -> Tensor:
    sheet = values.sheet
    widths = [len(item["categories"]) if "categories" in item else 1 + item["flag_missing"] for item in rule["columns"]]
    check_size(f"{sheet.name}, as {sum(widths):,} inputs a row,", 4 * len(sheet) * sum(widths))
    inputs = np.zeros((len(sheet), sum(widths)), np.float32)
    for item, block in zip(rule["columns"], np.split(inputs, np.cumsum(widths)[:-1], axis=1), strict=True):
        if (column := sheet.columns.get(column_key(item["name"]))) is None:
            raise ValueError(f"{sheet.name} lacks the column {item['name']!r}, which the model was trained on. Add it.")
        if item["kind"] != "category":
            numbers = values.required_numbers(column)
            if values.holds_dates(column) != (item["kind"] == "date") and not np.isnan(numbers).all():
                raise ValueError(
                    f"{sheet.name}: column {column.name!r} held {item['kind']}s in training, and does not here. Write "
                    "it the same way."
                )
            block[:, 0] = np.nan_to_num((numbers - item["mean"]) / item["std"])
            block[:, 1:] = np.isnan(numbers)[:, None]
        else:
            positions = {key or "": position for position, key in enumerate(item["categories"])}
            by_cell = np.array([positions.get(category_key(text or ""), -1) for text in values.categories(column)])
            chosen = by_cell[column.codes]
            block[chosen >= 0, chosen[chosen >= 0]] = 1
    return torch.from_numpy(inputs)
