"""Reads cells as numbers, dates, categories, labels and ids. It reports what it changes, and refuses to guess."""

import logging
import re
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from copy import copy
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from plfed.data.io.files import CURRENT_RULES, FIRST_RULES, natural_key
from plfed.data.io.tables import notation
from plfed.data.io.tables.files import SPLIT_ORDER, SPLITS
from plfed.data.io.tables.notation import COMMA, POINT, UNCLEAR, Readings, read_days, read_numbers
from plfed.data.io.tables.rows import TOTALS
from plfed.data.io.tables.sheet import MIXED, Column, Sheet, TableFile, agreed, column_key, matches, refuse

log = logging.getLogger("plfed")

_DASHES = frozenset({"-", "--", "–", "—"})
MISSING = frozenset({"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?", "."}) | _DASHES
_ERRORS = frozenset({"#div/0!", "#value!", "#ref!", "#num!"})
_MORE_ERRORS = frozenset({"#name?", "#null!"})
# These are gaps among numbers, but "none" is a fair category.
_WORDS = frozenset({"none", "missing", "unknown"})
_ANY_GAP = MISSING | _WORDS | _ERRORS | _MORE_ERRORS
_YEAR_2040 = 25_567  # In days since 1970.
_PER_FILE = "for all files, or in `formats` for this one"
_FEW_CLASSES, _MANY_CLASSES = 20, 1000

Task = Literal["auto", "classification", "regression"]


def category_key(text: str) -> str:
    """What spellings of one category share. A single letter keeps its case, which may be all that tells it apart."""
    text = re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", unicodedata.normalize("NFKC", text))
    return " ".join(text.casefold().split()).removesuffix(".") if len(text) > 1 else text


def examples(column: Column, chosen: np.ndarray) -> str:
    """The first few different texts among the chosen cells."""
    texts = pc.unique(column.cells.filter(chosen))
    return ", ".join(repr(text[:30]) for text in texts[:4].to_pylist()) + " and others" * (len(texts) > 4)


class Values:
    """Interprets the columns of a sheet. Each file has its own decimal mark and date format.

    Args:
        missing: Further spellings of an empty cell.
        exact: The columns whose cells are categories exactly as written.
        rules: The version of the reading rules.

    Attributes:
        remarks: By column, what was done to its cells that a reader of the file might not expect.
    """

    def __init__(
        self, sheet: Sheet, missing: Collection[str] = (), exact: Collection[str] = (), rules: int = CURRENT_RULES
    ) -> None:
        self.sheet, self.exact = sheet, set(map(column_key, exact))
        self.rules, self.first_rules = rules, rules == FIRST_RULES
        self.missing = {"", *(str(value).strip().lower() for value in missing)}
        codes = read_numbers(pa.array(list(self.missing)))
        self._codes = codes.values[~np.isnan(codes.values) & (codes.marks != COMMA)]
        self.remarks: dict[str, dict[str, None]] = {}
        self._readings: dict[str, Readings] = {}
        self._dated: dict[str, bool] = {}
        self._numbers: dict[str, np.ndarray] = {}

    def take(self, rows: np.ndarray) -> "Values":
        """The values of these rows only. Other rows' cells have no say in them."""
        values = copy(self)
        values.sheet, values._dated, values._numbers = self.sheet.take(rows), {}, {}
        return values

    def remark(self, column: Column, remark: str, advice: str | None = None) -> None:
        """Note something about a column. With ``advice`` on how to override it, it is also a warning, given once."""
        known = self.remarks.setdefault(column.key, {})
        if advice is not None and remark not in known:
            log.warning("Column %r: %s. %s", column.name, remark, advice)
        known[remark] = None

    def is_exact(self, column: Column) -> bool:
        return column.key in self.exact

    def category_gaps(self, column: Column) -> np.ndarray:
        """Which cells are empty, if the column holds categories."""
        words = set(self.missing)
        if self.first_rules:
            return _among(column, words | MISSING)
        if not self.is_exact(column):
            signs = matches(column.cells, r"^\d?\++(/?-)?$").any()  # Beside +, a dash is a test's result.
            words |= (MISSING - _DASHES if signs else MISSING) | _ERRORS | _MORE_ERRORS
        return _among(column, words) | self._coded(column)

    def number_gaps(self, column: Column) -> np.ndarray:
        """Which cells are empty, if the column holds numbers or dates. So are the cells of rows that were left out."""
        words = self.missing | (_ANY_GAP - _MORE_ERRORS if self.first_rules else _ANY_GAP)
        gaps = self._coded(column) | (column.uses() == 0)
        if (others := np.isnan(self._read(column).values)).any():
            gaps |= others & _among(column, words)
        return gaps

    def report_gaps(self, column: Column, gaps: np.ndarray, numeric: bool) -> None:
        """Say which texts count as empty. Those that might be values get a warning."""
        uses = column.uses()
        if not (marks := gaps & (uses > 0) & matches(column.cells, ".")).any():
            return
        certain = self.missing | (MISSING - _DASHES if numeric else set())
        doubtful = (marks & ~_among(column, certain) & ~self._coded(column)).any()
        advice = "List them in `missing_values` if so, or the column in `exact_columns` to keep them as categories."
        remark = f"{uses[marks].sum():,} cells count as empty: {examples(column, marks)}"
        self.remark(column, remark, advice if doubtful else None)

    def category(self, column: Column, text: str) -> str:
        """The key of the category that a text of the column spells."""
        return text if self.is_exact(column) else category_key(text)

    def spellings(self, column: Column, gaps: np.ndarray, uses: np.ndarray) -> dict[str, Counter[str]]:
        """The ``uses`` of each category's spellings, with ``gaps`` under ``""``. Warns of those that are merged."""
        found: dict[str, Counter[str]] = {}
        used, key_of = np.flatnonzero(uses), str if self.is_exact(column) else category_key
        for text, gap, count in zip(column.cells.take(used).to_pylist(), gaps[used], uses[used].tolist(), strict=True):
            found.setdefault("" if gap else key_of(text), Counter())[text] += count
        if merged := [own for key, own in found.items() if len(own) > 1 and key and not key.lstrip("-").isdigit()]:
            listed = "; ".join(" = ".join(map(repr, list(own)[:4])) for own in merged[:3]) + "; ..." * (len(merged) > 3)
            advice = "To keep them apart, list the column in `exact_columns`."
            if any(all(re.fullmatch(r"(?i)(([a-z])\2)+", text) for text in own) for own in merged):
                doubt = f"{self.sheet.name}: column {column.name!r} has {listed}, which may be genotypes."
                refuse(self.rules, f"{doubt} {advice} Or spell them alike.")
            self.remark(column, f"different spellings count as one: {listed}", advice)
        return found

    def positions(self, column: Column, keys: Sequence[str | None], exact: bool) -> np.ndarray:
        """The position in ``keys`` of each cell's category, or -1. A text that is among them is no gap."""
        known = {key or "": position for position, key in enumerate(keys)}
        found = np.array([known.get(text if exact else category_key(text), -1) for text in column.cells.to_pylist()])
        return np.where(self.category_gaps(column) & (found < 0), known.get("", -1), found)

    def numbers(self, column: Column) -> np.ndarray | None:
        """As :meth:`required_numbers`, or ``None`` for a column in which most cells are neither numbers nor dates."""
        empty, rows = self.number_gaps(column), column.uses()
        others = rows[~empty & np.isnan(self._read(column).values)].sum()
        if self.is_exact(column) or (others and 2 * others >= rows[~empty].sum() and not self.holds_dates(column)):
            return None
        return self.required_numbers(column)

    def required_numbers(self, column: Column) -> np.ndarray:
        """Each row's number, with NaN for an empty cell. A date counts days since 1970."""
        if column.name not in self._numbers:
            self._numbers[column.name] = self._cell_numbers(column)
        return self._numbers[column.name][column.codes]

    def _cell_numbers(self, column: Column) -> np.ndarray:
        empty, readings = self.number_gaps(column), self._read(column)
        if not (other := ~empty & np.isnan(readings.values)).any():
            values = self._with_marks(column, readings, empty)
        elif self.holds_dates(column):
            values = np.full(len(empty), np.nan)
            for file, cells in self._by_file(column):
                if len(filled := cells.start + np.flatnonzero(~empty[cells])):
                    values[filled] = self._dates(file, column, filled)
        else:
            raise ValueError(
                f"{self.sheet.quote(column, int(other.argmax()))}, which is not a number. Correct it, or add it to "
                "`missing_values`. A column of codes belongs in `categorical_columns`, or for labels, set `task`."
            )
        if (huge := np.abs(values) > 1e30).any():
            quote = self.sheet.quote(column, int(huge.argmax()))
            raise ValueError(f"{quote}, which is too large to train on. Correct it, or add it to `missing_values`.")
        return values

    def unit(self, column: Column, trained: str | None = None) -> str:
        """The one unit of a column of numbers, if any. It must agree with the one that the model was ``trained`` on."""
        cells = np.flatnonzero(~self.number_gaps(column) & (abs(self._read(column).values) > 0))  # No date, no zero.
        units = notation.units_of(column.cells.take(cells))
        quotes, unit = [self.sheet.quote(column, cells[at]) for at in units.values()], next(iter(units), trained or "")
        if len(units) > 1:
            advice = "Write one unit in all cells, or list a column of codes in `categorical_columns`."
            refuse(self.rules, f"{quotes[0]}, and {quotes[1]}, in another unit. {advice}")
        if trained not in (None, unit) and (unit or trained == "%"):
            refuse(self.rules, f"{quotes[0]}, but the training rows had {trained or 'no unit'}. Write it as they did.")
        if unit:
            self.remark(column, "50% counts as 0.5" if unit == "%" else f"in {unit}")
        return unit

    def holds_dates(self, column: Column) -> bool:
        """Whether most of a column's first cells are dates."""
        if column.name not in self._dated:
            first = column.cells.take(np.flatnonzero(~self.number_gaps(column))[:100])
            self._dated[column.name] = notation.are_dates(first, {file.format.date_format for file in self.sheet.files})
        return self._dated[column.name]

    def _read(self, column: Column) -> Readings:
        if column.name not in self._readings:
            readings = read_numbers(column.cells, column.numbers)
            words = np.isnan(readings.values) & ~_among(column, self.missing | _ANY_GAP)
            if self.rules == CURRENT_RULES and (bare := notation.without_units(column.cells, words)) is not None:
                readings = read_numbers(bare, column.numbers)
            self._readings[column.name] = readings
        return self._readings[column.name]

    def _coded(self, column: Column) -> np.ndarray:
        """The cells that hold a number which stands for a gap, however it is spelt."""
        if not len(self._codes):
            return np.zeros(len(column.cells), bool)
        readings = self._read(column)
        coded: np.ndarray = np.isin(readings.values, self._codes)
        coded[readings.marks == UNCLEAR] |= np.isin(readings.rivals, self._codes)
        return coded

    def _by_file(self, column: Column) -> Iterator[tuple[TableFile, slice]]:
        """Each file with its cells. The first rules take all files for one."""
        ends = [len(column.cells)] if column.ends is None or self.first_rules else column.ends.tolist()
        return zip(self.sheet.files, map(slice, [0, *ends], ends), strict=False)

    def _expected(self, file: TableFile, aspect: str, key: str) -> str | None:
        """What the training files showed, for a file of test rows or of new input: its own client's, or else all."""
        if file.split != "train":
            trained = [other for other in self.sheet.files if other.split == "train"]
            for others in ([other for other in trained if other.owner == file.owner], trained):
                if found := agreed(other.shown[aspect].get(key) for other in others):
                    return found
        return file.expected.get(aspect, {}).get(key)

    def _with_marks(self, column: Column, readings: Readings, empty: np.ndarray) -> np.ndarray:
        """Each cell's number, with the decimal mark of its file."""
        key, values, marks = column.key, np.where(empty, np.nan, readings.values), readings.marks * ~empty
        rivals = np.zeros(len(values))
        rivals[readings.marks == UNCLEAR] = readings.rivals
        for file, cells in self._by_file(column):
            mark, shown = file.format.decimal, _shown(marks[cells])
            if mark and (wrong := marks[cells] == (COMMA if mark == "." else POINT)).any():
                quote = self.sheet.quote(column, cells.start + int(wrong.argmax()))
                raise ValueError(f"{quote}, but `decimal` is {mark!r}. Correct one.")
            mark = mark or agreed(shown)
            if len(unclear := cells.start + np.flatnonzero(marks[cells] == UNCLEAR)) and mark in (None, MIXED):
                mark = mark or self._mark_from_elsewhere(file, column, (abs(values) < abs(rivals))[unclear].all())
                if mark in (None, MIXED):
                    cell = int(unclear[0])
                    doubt = f"{self.sheet.quote(column, cell)}, which may be {values[cell]:g} or {rivals[cell]:g}"
                    raise ValueError(f"{doubt}. Set `decimal` to the decimal mark, '.' or ',', {_PER_FILE}.")
            if mark == ",":
                values[unclear] = rivals[unclear]
            if mark := mark or agreed(self._marks[id(file)]):
                file.shown["decimal"][key] = mark
        return values

    def _mark_from_elsewhere(self, file: TableFile, column: Column, points: bool) -> str | None:
        """The mark of a column that does not show it: the other columns' and the training files', if they agree."""
        expected, separator = self._expected(file, "decimal", column.key), file.shown["separator"].get("")
        if shown := agreed(self._marks[id(file)]):
            return agreed([shown, None if expected == MIXED else expected])
        # Where a decimal comma is usual, cells are separated by semicolons.
        usual = {",": ".", ";": ","}.get(separator or "")
        if expected is not None:
            return expected if usual in (None, expected) or separator == self._expected(file, "separator", "") else None
        others = self.sheet.files if self.first_rules else [file]
        semicolons = any(";" in other.shown["separator"].values() for other in others)
        if not points or semicolons or any("," in marks for marks in self._marks.values()):
            return None
        return "." if usual or self.rules != CURRENT_RULES else None

    @cached_property
    def _marks(self) -> dict[int, set[str]]:
        """By file, the decimal marks that its columns of numbers show beyond doubt."""
        found: dict[int, set[str]] = {id(file): set() for file in self.sheet.files}
        for column in self.sheet.columns.values():
            readings = self._read(column)
            if readings.marks.any() and (~np.isnan(readings.values) | self.number_gaps(column)).all():
                for file, cells in self._by_file(column):
                    found[id(file)] |= _shown(readings.marks[cells])
        return found

    def _dates(self, file: TableFile, column: Column, cells: np.ndarray) -> np.ndarray:
        """Read the dates in every format that fits them all, and insist that those formats agree."""
        texts, key, furthest = np.array(column.cells.take(cells), object), column.key, 0
        if not np.isnan(read_days(texts[:1])[0]) and not np.isnan(days := read_days(texts)).any():
            return days
        fitting: dict[str, np.ndarray] = {}
        for candidate in [file.format.date_format] if file.format.date_format else notation.DATE_FORMATS:
            days = read_days(texts[:100], [candidate])
            days = days if np.isnan(days).any() else read_days(texts, [candidate])
            if (failed := np.isnan(days)).any():
                furthest = max(furthest, cells[failed.argmax()])
            else:
                fitting[candidate] = days
        if not fitting:
            advice = "Correct it, set `date_format`, or list the column in `categorical_columns` or `ignore_columns`."
            raise ValueError(f"{self.sheet.quote(column, furthest)}, which is not a date like those above it. {advice}")
        if (expected := self._expected(file, "date_format", key)) in fitting:
            fitting = {expected: fitting[expected]}
        (chosen, days), *others = fitting.items()
        if differing := [cells[(days != other).argmax()] for _, other in others if (days != other).any()]:
            doubt = f"{self.sheet.quote(column, differing[0])}, where the day and the month could be either way round"
            raise ValueError(f"{doubt}. Set `date_format` to one of {', '.join(fitting)}, {_PER_FILE}.")
        if not others:
            file.shown["date_format"][key] = chosen
        if "%y" in chosen and not file.format.date_format and days.max() > _YEAR_2040:
            advice = f"Write the years in full, or set `date_format` to {chosen} if they lie in 1969 to 2068."
            refuse(self.rules, f"{self.sheet.quote(column, cells[days.argmax()])}, of either century. {advice}")
        return days


def _shown(marks: np.ndarray) -> set[str]:
    return {mark for mark, only in ((".", POINT), (",", COMMA)) if (marks == only).any()}


def _among(column: Column, words: Collection[str]) -> np.ndarray:
    """Which cells are one of ``words``, in any letter case."""
    found = pc.is_in(pc.utf8_lower(column.cells), pa.array(list(words), column.cells.type))
    return found.to_numpy(zero_copy_only=False)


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
        holds = f"{sheet.name}: column {column.name!r} holds the whole numbers from {distinct[0]:g} to {distinct[-1]:g}"
        raise ValueError(f"{holds}, which may be classes or amounts. Set `task` to classification or regression.")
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
