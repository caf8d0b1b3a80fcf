"""Reads the columns that say whose a row is and what is to be predicted."""

import logging
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from plfed.data.io.files import natural_key
from plfed.data.io.tables.folders import SPLIT_ORDER, SPLITS
from plfed.data.io.tables.rows import TOTALS
from plfed.data.io.tables.sheet import Column, Sheet, refuse
from plfed.data.io.tables.values import Values, category_key

log = logging.getLogger(__name__)

Task = Literal["auto", "classification", "regression"]
_FEW_CLASSES = 20
_MANY_CLASSES = 1000


class Targets(NamedTuple):
    """Class indices ``[N]`` with their names, or numbers ``[N, 1]``; and which rows have a target at all."""

    values: np.ndarray
    class_names: tuple[str, ...] | None
    present: np.ndarray


def read_targets(values: Values, column: Column, task: Task, known: Sequence[str] | None = None) -> Targets:
    """Read the label column. If all its classes are among ``known``, they keep those numbers."""
    read = values.required_numbers if task == "regression" else values.numbers
    numbers = None if task == "classification" else read(column)
    numeric = numbers is not None and not np.isnan(numbers).all() and not values.first_rules
    gaps = values.number_gaps(column) if numeric else values.category_gaps(column)
    values.report_gaps(column, gaps, numeric)
    if numbers is not None and (task == "regression" or not _are_classes(values.sheet, column, numbers)):
        values.unit(column)
        targets = Targets(numbers.astype(np.float32)[:, None], None, ~np.isnan(numbers))
    else:
        targets = _classes(values, column, gaps, task, known)
    if not targets.present.any():
        raise ValueError(f"{values.sheet.name}: the label column {column.name!r} is empty. Check `label_column`.")
    return report_unlabelled(values.sheet, targets)


def report_unlabelled(sheet: Sheet, targets: Targets) -> Targets:
    if len(absent := np.flatnonzero(~targets.present)):
        log.warning("Left out %d rows without a label. The first is %s.", len(absent), sheet.where(absent[0]))
    return targets


def _are_classes(sheet: Sheet, column: Column, numbers: np.ndarray) -> bool:
    distinct = np.unique(numbers[~np.isnan(numbers)])
    if (distinct % 1).any():
        return False
    if len(distinct) > _FEW_CLASSES and distinct[0] in (0, 1) and distinct[-1] - distinct[0] == len(distinct) - 1:
        raise ValueError(
            f"{sheet.name}: column {column.name!r} holds the whole numbers from {distinct[0]:g} to {distinct[-1]:g}, "
            "which may be classes or amounts. Set `task` to classification or regression."
        )
    return len(distinct) <= _FEW_CLASSES


def _classes(values: Values, column: Column, gaps: np.ndarray, task: Task, known: Sequence[str] | None) -> Targets:
    spellings = values.spellings(column, gaps, column.uses())
    spellings.pop("", None)
    if known and spellings.keys() <= {values.category(column, name) for name in known}:
        names = list(known)
    else:
        keys = sorted(spellings, key=natural_key)
        names = [key if key.lstrip("-").isdigit() else spellings[key].most_common(1)[0][0] for key in keys]
    if len(names) == 1:
        raise ValueError(f"{values.sheet.name}: every label in {column.name!r} is {names[0]!r}. Check `label_column`.")
    if task == "auto" and len(names) > _MANY_CLASSES:
        advice = "Check `label_column`, or set `task` to classification."
        raise ValueError(f"{values.sheet.name}: column {column.name!r} has {len(names):,} different texts. {advice}")
    numbers = values.positions(column, [values.category(column, name) for name in names], values.is_exact(column))
    labels = np.where(gaps, -1, numbers)[column.codes]
    return Targets(labels.astype(np.int64), tuple(names), labels >= 0)


def read_owners(sheet: Sheet, name: str, values: Values | None = None) -> list[str]:
    """Each row's client id, as written: ``007``, ``7`` and ``NA`` are three. With ``values``, slips are refused."""
    column = sheet.column(name)
    used = np.flatnonzero(column.uses())
    ids = column.cells.take(used).to_pylist()
    if "" in ids:
        quote = sheet.quote(column, used[ids.index("")])
        raise ValueError(f"{quote}, which is no client id. Fill it in, or delete the row.")
    seen: dict[str, str] = {}
    for cell, client in zip(used.tolist(), ids, strict=True):
        other = seen.setdefault(client.casefold(), client)
        total = client.lower().removesuffix(":") in TOTALS and sheet.files[0].format.skip_notes
        if values and not values.is_exact(column) and (total or other != client):
            slip = "a total. Delete such rows" if total else f"{other!r}. Spell them alike"
            advice = "or list the column in `exact_columns` if that is a client of its own"
            refuse(values.rules, f"{sheet.quote(column, cell)}, which seems to be {slip}, {advice}.")
    return column.texts()


def read_splits(sheet: Sheet, column: Column) -> np.ndarray:
    """The split that each row names, as a position in ``SPLIT_ORDER``."""
    names = [SPLITS.get(category_key(text)) for text in column.cells.to_pylist()]
    if None in names:
        raise ValueError(f"{sheet.quote(column, names.index(None))}, which is no split. Write train, val or test.")
    return np.array(list(map(SPLIT_ORDER.index, names)))[column.codes]


def read_times(values: Values, name: str) -> np.ndarray:
    column = values.sheet.column(name)
    try:
        times = values.required_numbers(column)
    except ValueError as error:
        error.add_note("For `time_column`, a `date_format` such as %Y-%m says how to read other dates.")
        raise
    if (gaps := np.isnan(times)).any():
        quote = values.sheet.quote(column, int(column.codes[gaps.argmax()]))
        raise ValueError(f"{quote}, so the row has no place in time. Fill it in, or delete the row.")
    return times
