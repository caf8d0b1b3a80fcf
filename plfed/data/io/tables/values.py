"""Reads a column's cells as numbers, dates or categories, and refuses to guess where a guess could be wrong."""

import math
import re
import unicodedata
from collections.abc import Collection
from contextlib import suppress
from datetime import UTC, date, datetime
from functools import cached_property
from typing import Any

import numpy as np

from plfed.data.io.tables.sheet import Column, Sheet

MISSING = frozenset(
    {"", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n", "?", ".", "-", "--", "–", "—"}
)
# These are gaps among numbers, but "none" is a fair category.
_NO_NUMBER = frozenset({"none", "missing", "unknown", "#div/0!", "#value!", "#ref!", "#num!"})
_PLAIN = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|[+-]?inf(inity)?", re.IGNORECASE)
_NARROW = {point: point - 0xFEE0 for point in range(0xFF01, 0xFF5F)}  # Full-width digits and signs.
_DIGIT = re.compile(r"\d")
_GROUPED = {
    decimal: re.compile(rf"[+-]?[1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}}([{decimal}]\d*)?")
    for decimal, group in (".,", ",.")
}
_CURRENCY = re.compile(r"\s*(?:R\$|[$€£¥₹]|\b(?:USD|EUR|GBP|CHF)\b)\s*")
_DAYS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"),
)
_TIMES = ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
_DATE_LIKE = re.compile(r"\d{1,4}[-/. ]\w{1,9}[-/. ]\d{1,4}\b|[A-Za-z]{3,9} \d{1,2}, \d{4}|\d{4}-\d\d-\d\dT")


def as_text(cell: Any) -> str:
    """A cell as it would stand in a CSV file."""
    if isinstance(cell, float | np.floating):
        return "" if math.isnan(cell) else str(int(cell)) if float(cell).is_integer() else str(cell)
    return str(cell)


def category_key(text: str) -> str:
    """What spellings of one category share. A single letter keeps its case, which may be all that tells it apart."""
    text = re.sub(r"^(-?\d+)[.,]0{1,2}$", r"\1", unicodedata.normalize("NFKC", text))
    return " ".join(text.casefold().split()).removesuffix(".") if len(text) > 1 else text


def number(text: str, decimal: str) -> float:
    """The number that ``text`` spells with this decimal mark, or NaN. It may have grouping, a currency or a percent."""
    text = _CURRENCY.sub("", text.translate(_NARROW).replace("−", "-").removeprefix("'"))
    text = re.sub(r"^\((.*)\)$|^([^-]*\d)-$", lambda match: f"-{match[1] or match[2]}", text)
    scale, text = (100, text[:-1].rstrip()) if text.endswith("%") else (1, text)
    text = re.sub(r"(?<=\d)[\s'’](?=\d{3}(?!\d))", "", text)
    if (group := "," if decimal == "." else ".") in text:
        if not _GROUPED[decimal].fullmatch(text):
            return math.nan
        text = text.replace(group, "")
    text = text.replace(decimal, ".")
    return float(text) / scale if _PLAIN.fullmatch(text) else math.nan


def _both_readings(cell: Any) -> tuple[float, float]:
    if not isinstance(cell, str):
        return (math.nan, math.nan) if isinstance(cell, date) else (cell, cell)
    if not _PLAIN.fullmatch(cell):
        return (number(cell, "."), number(cell, ",")) if _DIGIT.search(cell) else (math.nan, math.nan)
    value = float(cell)
    return value, value if "." not in cell else number(cell, ",") if cell[-4:-3] == "." else math.nan


def _day(cell: Any, order: str) -> float | None:
    """Days since 1970, for a date that is stored as one, written in ISO's way, or written in ``order``."""
    text = str(cell)
    for time in ("iso", *_TIMES):
        with suppress(ValueError, re.error):
            moment = datetime.fromisoformat(text) if time == "iso" else datetime.strptime(text, order + time)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp() / 86_400
    return None


def _fits(text: str, date_format: str | None) -> bool:
    """Whether ``text`` is in the user's format. A plain number never is, as ``20240131`` may as well be an amount."""
    return date_format is not None and not _PLAIN.fullmatch(text) and _day(text, date_format) is not None


class Values:
    """Interprets the columns of a sheet.

    Args:
        decimal: The decimal mark, or ``None`` to take it from the cells.
        date_format: The ``strptime`` format of dates, or ``None`` to take it from the cells.
        missing: Further spellings of an empty cell.
    """

    def __init__(self, sheet: Sheet, decimal: str | None, date_format: str | None, missing: Collection[str]) -> None:
        self.sheet, self.decimal, self.date_format = sheet, decimal, date_format
        self.missing = MISSING | {str(value).strip().casefold() for value in missing}
        self._orders = [date_format] if date_format else _DAYS
        self._readings: dict[str, np.ndarray] = {}

    def categories(self, column: Column) -> list[str | None]:
        """The text of each of the column's cells, with ``None`` for an empty one."""
        return [None if (text := as_text(cell)).casefold() in self.missing else text for cell in column.cells]

    def numbers(self, column: Column) -> np.ndarray | None:
        """As :meth:`required_numbers`, or ``None`` for a column in which most cells are neither numbers nor dates."""
        empty, readings = self._empty(column), self._read(column)
        rows = np.bincount(column.codes, minlength=len(empty))
        others = rows[~empty & np.isnan(readings).all(0)].sum()
        if others and 2 * others >= rows[~empty].sum() and not self.holds_dates(column):
            return None
        return self.required_numbers(column)

    def required_numbers(self, column: Column) -> np.ndarray:
        """Each row's number, with NaN for an empty cell. A date counts days since 1970."""
        empty, readings = self._empty(column), self._read(column)
        if (other := ~empty & np.isnan(readings).all(0)).any():
            if self.holds_dates(column):
                return self._dates(column, empty)[column.codes]
            raise ValueError(
                f"{self.sheet.quote(column, int(other.argmax()))}, which is not a number. Correct it, or add it to "
                "`missing_values`. A column of codes belongs in `categorical_columns`, or for labels, set `task`."
            )
        readings = np.where(empty, np.nan, readings)
        values = self._choose(column, readings)
        if (huge := np.abs(values) > 1e30).any():
            raise ValueError(
                f"{self.sheet.quote(column, int(huge.argmax()))}, which is too large to train on. Correct it, or add "
                "it to `missing_values`."
            )
        return values[column.codes]

    def _empty(self, column: Column) -> np.ndarray:
        codes = [value for text in self.missing if not math.isnan(value := number(text, "."))]
        readings = self._read(column)
        empty: np.ndarray = np.isin(readings[0], codes) | np.isin(readings[1], codes)
        words = self.missing | _NO_NUMBER
        empty |= np.bincount(column.codes, minlength=len(empty)) == 0  # The cells of rows that were left out.
        for cell in np.flatnonzero(np.isnan(readings).all(0) & ~empty):
            empty[cell] = as_text(column.cells[cell]).casefold() in words
        return empty

    def _read(self, column: Column) -> np.ndarray:
        """Each cell's value with a decimal point (row 0) and with a decimal comma (row 1)."""
        if isinstance(column.cells, np.ndarray):
            return np.broadcast_to(column.cells.astype(float), (2, len(column.cells)))
        if column.name not in self._readings:
            self._readings[column.name] = np.array([_both_readings(cell) for cell in column.cells], dtype=float).T
        return self._readings[column.name]

    def _choose(self, column: Column, readings: np.ndarray) -> np.ndarray:
        """Settle the decimal mark of a column: by its own cells, or else by the other columns'."""
        point, comma = readings
        only = {".": ~np.isnan(point) & np.isnan(comma), ",": np.isnan(point) & ~np.isnan(comma)}
        unclear = (point < comma) | (point > comma)
        marks = {self.decimal} if self.decimal else {mark for mark in only if only[mark].any()}
        if self.decimal and (wrong := only["," if self.decimal == "." else "."]).any():
            raise ValueError(
                f"{self.sheet.quote(column, int(wrong.argmax()))}, but `decimal` is {self.decimal!r}. Correct one."
            )
        if unclear.any() and len(marks) != 1:
            marks = marks or self._marks
            if not marks and not self.sheet.semicolons and (np.abs(point) < np.abs(comma))[unclear].all():
                marks = {"."}
            if len(marks) != 1:
                cell = int(unclear.argmax())
                raise ValueError(
                    f"{self.sheet.quote(column, cell)}, which may be {point[cell]:g} or {comma[cell]:g}. Set `decimal` "
                    "to the decimal mark, '.' or ','."
                )
        return np.where(np.isnan(point) | (unclear & (marks == {","})), readings[1], readings[0])

    @cached_property
    def _marks(self) -> set[str]:
        """The decimal marks that the sheet's columns of numbers show beyond doubt."""
        marks = set()
        for column in self.sheet.columns.values():
            point, comma = ~np.isnan(self._read(column))
            if (point | comma | self._empty(column)).all():
                marks |= {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}
        return marks

    def holds_dates(self, column: Column) -> bool:
        """Whether most of a column's first cells are dates."""
        texts = [str(column.cells[cell]) for cell in np.flatnonzero(~self._empty(column))[:100]]
        likely = (text for text in texts if _DATE_LIKE.match(text) or _fits(text, self.date_format))
        return 2 * sum(any(_day(text, order) is not None for order in self._orders) for text in likely) > len(texts)

    def _dates(self, column: Column, empty: np.ndarray) -> np.ndarray:
        """Read the dates in every order that fits them all, and insist that those orders agree."""
        filled = np.flatnonzero(~empty).tolist()
        days: dict[str, list[float]] = {order: [] for order in self._orders}
        for cell in filled:
            found = {order: _day(column.cells[cell], order) for order in days}
            days = {order: days[order] for order in days if found[order] is not None}
            if not days:
                raise ValueError(
                    f"{self.sheet.quote(column, cell)}, which is not a date like those above it. Correct it, set "
                    "`date_format`, or list the column in `categorical_columns` or `ignore_columns`."
                )
            for order in days:
                days[order].append(found[order] or 0.0)
        first, *others = days.values()
        if rival := next((other for other in others if other != first), None):
            cell = filled[int(np.argmax(np.array(first) != np.array(rival)))]
            raise ValueError(
                f"{self.sheet.quote(column, cell)}, where the day and the month could be either way round. Set "
                f"`date_format` to one of: {', '.join(days)}."
            )
        values = np.full(len(empty), np.nan)
        values[filled] = first
        return values
