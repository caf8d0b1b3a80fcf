"""Reads the columns that say whose a row is and what is to be predicted."""

import logging
from collections import Counter
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from plfed.data.io.files import natural_key
from plfed.data.io.tables.sheet import Column, Sheet
from plfed.data.io.tables.values import Values, as_text, category_key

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
    if task == "regression":
        numbers: np.ndarray | None = values.required_numbers(column)
    else:
        numbers = None if task == "classification" else values.numbers(column)
    if numbers is not None and (task == "regression" or not _are_classes(values.sheet, column, numbers)):
        targets = Targets(numbers.astype(np.float32)[:, None], None, ~np.isnan(numbers))
    else:
        targets = _classes(values, column, task, known)
    if not targets.present.any():
        raise ValueError(f"{values.sheet.name}: the label column {column.name!r} is empty. Check `label_column`.")
    if len(absent := np.flatnonzero(~targets.present)):
        log.warning("Left out %d rows without a label. The first is %s.", len(absent), values.sheet.where(absent[0]))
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


def _classes(values: Values, column: Column, task: Task, known: Sequence[str] | None) -> Targets:
    texts, uses = values.categories(column), np.bincount(column.codes, minlength=len(column.cells))
    spellings: dict[str, Counter[str]] = {}
    for text, count in zip(texts, uses.tolist(), strict=True):
        if text is not None and count:
            spellings.setdefault(category_key(text), Counter())[text] += count
    if known and spellings.keys() <= set(map(category_key, known)):
        names = list(known)
    else:
        names = [
            key if key.lstrip("-").isdigit() else spellings[key].most_common(1)[0][0]
            for key in sorted(spellings, key=natural_key)
        ]
    if len(names) == 1:
        raise ValueError(f"{values.sheet.name}: every label in {column.name!r} is {names[0]!r}. Check `label_column`.")
    if task == "auto" and len(names) > _MANY_CLASSES:
        raise ValueError(
            f"{values.sheet.name}: column {column.name!r} has {len(names):,} different texts. Check `label_column`, or "
            "set `task` to classification."
        )
    numbers = {category_key(name): position for position, name in enumerate(names)}
    labels = np.array([-1 if text is None else numbers.get(category_key(text), -1) for text in texts])[column.codes]
    return Targets(labels.astype(np.int64), tuple(names), labels >= 0)


def read_owners(sheet: Sheet, column: Column) -> list[str]:
    """Each row's client id. It is text exactly as written: ``007``, ``7`` and ``NA`` are three clients."""
    ids = [as_text(cell) for cell in column.cells]
    used = np.unique(column.codes).tolist()
    if empty := [cell for cell in used if not ids[cell]]:
        raise ValueError(f"{sheet.quote(column, empty[0])}, which is no client id. Fill it in, or delete the row.")
    seen: dict[str, str] = {}
    for client in (ids[cell] for cell in used):
        if (other := seen.setdefault(client.casefold(), client)) != client:
            log.warning("%r and %r differ in letter case only, and count as two clients.", other, client)
            break
    return [ids[cell] for cell in column.codes.tolist()]
