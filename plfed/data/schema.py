"""What is public about a table: each column's range or categories, so that nothing need be learned from its rows."""

import json
import logging
from collections.abc import Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np

from plfed.data.io.tables.sheet import Column, column_key
from plfed.data.io.tables.values import Targets, Values, report_unlabelled
from plfed.data.io.text import read_json

log = logging.getLogger("plfed")

SchemaLike = str | Path | dict[str, dict[str, Any]]
_EXAMPLES = {
    "number": {"low": 0, "high": 100},
    "date": {"low": "2000-01-01", "high": "2030-12-31"},
    "category": {"categories": ["A", "B"]},
}


def schema_hint(kinds: Mapping[str, str]) -> str:
    """Asks for the schema of columns of these ``kinds``. Its values are made up, as the data's own are not public."""
    example = json.dumps({name: _EXAMPLES[kind] for name, kind in kinds.items()}, ensure_ascii=False)
    return f"give `schema` (`--data.schema`) a JSON file like this, with each column's possible values: {example}"


class Schema:
    """The entries ``declared`` in a JSON file or a dict, such as ``{"age": {"low": 0, "high": 110}}``."""

    def __init__(self, source: SchemaLike, label: str) -> None:
        if isinstance(source, Mapping):
            where, self.declared = "`schema`", json.loads(json.dumps(source, default=str))
        else:
            where, self.declared = str(source), read_json(source)
        if not isinstance(self.declared, dict) or column_key(label) not in map(column_key, self.declared):
            raise ValueError(f"{where} does not list the label; {schema_hint({'age': 'number', label: 'category'})}.")
        self._items = {column_key(name): _item(name, entry, where) for name, entry in self.declared.items()}
        if len(self._items) < len(self.declared):
            raise ValueError(f"{where} lists a column twice, in different spellings. Keep one.")
        self.label = self._items[column_key(label)]

    def columns(self, values: Values, features: Sequence[str]) -> list[dict[str, Any]]:
        """The rule for each of ``features``, in the schema's order. Numbers are clipped and scaled to [−1, 1]."""
        if unlisted := [key for key in features if key not in self._items]:
            raise ValueError(f"The schema does not list the feature column {unlisted[0]!r}. Add it.")
        if not features:
            raise ValueError("The schema lists no column to learn from, beside the label. Add them.")
        items = [dict(item) for key, item in self._items.items() if key in features]
        for item in items:
            column = values.sheet.column(item["name"])
            if item["kind"] == "category":
                item["categories"] = [key or None for key in _keys(item, values, column)]
                item["exact"] = values.is_exact(column)
            elif item["kind"] == "number":
                values.unit(column)  # It refuses a mixture.
        return items

    def targets(self, values: Values, column: Column) -> Targets:
        """The labels. Amounts are clipped to their range, and a class that is not listed counts as no label."""
        if "categories" not in (item := self.label):
            numbers, _ = values.required_numbers(column), values.unit(column)
            if outside := int(((numbers < item["min"]) | (numbers > item["max"])).sum()):
                log.warning("Clipped %d labels to the schema's range. Scores are against the clipped ones.", outside)
            clipped = numbers.clip(item["min"], item["max"]).astype(np.float32)
            targets = Targets(clipped[:, None], None, ~np.isnan(numbers))
        else:
            if len(names := item["categories"]) < 2 or not all(names):
                raise ValueError(f"The schema needs two or more categories for the label {column.name!r}, and no null.")
            labels = values.positions(column, _keys(item, values, column), values.is_exact(column))[column.codes]
            targets = Targets(labels.astype(np.int64), tuple(names), labels >= 0)
        if not targets.present.any():
            raise ValueError(f"{values.sheet.name}: no label in {column.name!r} fits the schema. Check its entry.")
        return report_unlabelled(values.sheet, targets)


def _keys(item: dict[str, Any], values: Values, column: Column) -> list[str]:
    keys = [values.category(column, name) for name in item["categories"]]
    if len(set(keys)) < len(keys):
        advice = "Keep one, or name the column in `exact_columns`."
        raise ValueError(f"The schema lists a category of {column.name!r} twice. {advice}")
    return keys


def _item(name: str, entry: Any, where: str) -> dict[str, Any]:
    """A column's entry in the terms of a table's rule."""
    try:
        if entry.keys() == {"categories"} and isinstance(listed := entry["categories"], list) and listed:
            return {"name": name, "kind": "category", "categories": ["" if own is None else str(own) for own in listed]}
        dated, flag = isinstance(entry["low"], str), entry.get("flag_missing", False)
        ends = entry["low"], entry["high"]
        low, high = (float((date.fromisoformat(end) - date(1970, 1, 1)).days if dated else end) for end in ends)
        if entry.keys() <= {"low", "high", "flag_missing"} and isinstance(flag, bool) and -1e30 < low < high < 1e30:
            scale = {"mean": (low + high) / 2, "std": (high - low) / 2, "min": low, "max": high, "clip": True}
            return {"name": name, "kind": "date" if dated else "number", **scale, "flag_missing": flag}
    except (AttributeError, KeyError, TypeError, ValueError, OverflowError):
        pass
    forms = " or ".join(map(json.dumps, _EXAMPLES.values()))
    raise ValueError(f"{where} has {json.dumps(entry):.80} for {name!r}. Write {forms}, with `low` below `high`.")
