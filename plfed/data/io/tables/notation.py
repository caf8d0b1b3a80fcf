"""Reads texts as numbers: with a decimal point or comma, with a unit such as kg, or as a date's days since 1970."""

import math
import re
import unicodedata
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from plfed.data.io.tables.sheet import change, matches

# What a cell shows of the decimal mark: 12 is the same with EITHER, 1.5 needs a POINT, and 1.234 is UNCLEAR.
EITHER, POINT, COMMA, UNCLEAR = range(4)
_PLAIN = r"^[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|(?i:inf|infinity))$"
_CURRENCY = r"R\$|[$€£¥₹]|\b(?:USD|EUR|GBP|CHF)\b"
_SPACE = r"[\s\p{Z}]"
_MAY_BE_A_NUMBER = r"^[^:/a-df-zAI-OQTV-Z]+$"
_WIDE_OR_FOREIGN = r"[\x{FF01}-\x{FF5E}]|[^\P{Nd}0-9]"
_NAME = r"(?:[\pL°]+[²³]?(?:/\pL+[²³23]?)?|[ck]?m[23])"
_NAMED = rf"^([+−-]?\d(?:[\d.,'\s\p{{Z}}]*\d)?)[\s\p{{Z}}]?{_NAME}$"
_SAME = {"USD": "$", "EUR": "€", "GBP": "£", "％": "%"}
DATE_FORMATS = (
    *("%Y-%m-%d", "%Y/%m/%d", "%Y.%m.%d", "%d.%m.%Y", "%d.%m.%y"),
    *("%d/%m/%Y", "%m/%d/%Y", "%d/%m/%y", "%m/%d/%y", "%d-%m-%Y", "%m-%d-%Y"),
    *("%d %b %Y", "%d %B %Y", "%d-%b-%Y", "%d-%b-%y", "%b %d, %Y", "%B %d, %Y"),
)
_DATE_LIKE = r"^(\d{1,4}[-/. ]\w{1,9}[-/. ]\d{1,4}\b|[A-Za-z]{3,9} \d{1,2}, \d{4}|\d{4}-\d\d-\d\dT)"
_TIMES = ("", " %H:%M:%S", " %H:%M", " %I:%M:%S %p", " %I:%M %p")
_EPOCH, _EPOCH_IN_UTC = datetime(1970, 1, 1), datetime(1970, 1, 1, tzinfo=UTC)


class Readings(NamedTuple):
    """What some cells say as numbers.

    Attributes:
        values: Each cell's number, or NaN. That of an unclear cell is the one with a decimal point.
        marks: What each cell shows of the decimal mark.
        rivals: For the unclear cells alone, in order, the number with a decimal comma.
    """

    values: np.ndarray
    marks: np.ndarray
    rivals: np.ndarray


def read_numbers(cells: pa.Array, stored: np.ndarray | None = None) -> Readings:
    """Read the ``cells`` that have no number in ``stored``. They may have grouping, a currency or a percent."""
    point = np.full(len(cells), np.nan) if stored is None else stored.copy()
    comma, written = point.copy(), np.flatnonzero(np.isnan(point))
    cells = cells.take(written) if len(written) < len(cells) else cells
    # Nearly all cells are digits around one mark, and each further step takes only the cells that are left.
    for mark, own, other in ((".", point, comma), (",", comma, point)):
        simple = matches(cells, rf"^-?\d+[{mark}]\d+$")
        texts, rows = cells.filter(simple), written[simple]
        own[rows] = _floats(pc.replace_substring(texts, ",", ".") if mark == "," else texts)
        grouped = matches(texts, r"^-?[1-9]\d{0,2}[.,]\d{3}$")
        other[rows[grouped]] = _floats(pc.replace_substring(texts.filter(grouped), mark, ""))
        cells, written = cells.filter(~simple), written[~simple]
    whole = matches(cells, r"^-?\d+$|^[+-]?(?i:inf|infinity)$")
    point[written[whole]] = comma[written[whole]] = _floats(cells.filter(whole))
    if (others := ~whole & matches(cells, _MAY_BE_A_NUMBER)).any():
        texts, scale = _bare(cells.filter(others))
        point[written[others]], comma[written[others]] = (_with_mark(texts, mark) / scale for mark in ".,")
    has_point, has_comma = ~np.isnan(point), ~np.isnan(comma)
    unclear = has_point & has_comma & (point != comma)
    marks = np.select([unclear, has_point & ~has_comma, has_comma & ~has_point], [UNCLEAR, POINT, COMMA], EITHER)
    return Readings(np.where(has_point, point, comma), marks.astype(np.int8), comma[unclear])


def _floats(plain: pa.Array) -> np.ndarray:
    return pc.ascii_ltrim(plain, "+").cast(pa.float64()).to_numpy(zero_copy_only=False)


def _narrow(text: str) -> str:
    """With full-width signs and other scripts' digits in ASCII."""
    return "".join(chr(ord(c) - 0xFEE0) if "！" <= c <= "～" else str(unicodedata.decimal(c, c)) for c in text)


def _bare(texts: pa.Array) -> tuple[pa.Array, np.ndarray]:
    """The texts as signs, digits, points and commas alone; and what to divide each by."""
    if not matches(texts, r"[^\d.,-]|.-").any():
        return texts, np.ones(len(texts))
    texts = pc.replace_substring(change(texts, matches(texts, _WIDE_OR_FOREIGN), _narrow), "−", "-")
    texts = pc.replace_substring_regex(texts, rf"^'|{_SPACE}*(?:{_CURRENCY}){_SPACE}*", "")
    for negative in (r"^\((.*)\)$", r"^([^-]*\d)-$"):
        texts = pc.replace_substring_regex(texts, negative, r"-\1")
    scale = np.where(matches(texts, "%$"), 100.0, 1.0)
    texts = pc.replace_substring_regex(texts, f"{_SPACE}*%$", "")
    while matches(texts, group := r"(\d)[\s\p{Z}'’](\d{3}(?:\D|$))").any():
        texts = pc.replace_substring_regex(texts, group, r"\1\2")
    return texts, scale


def _with_mark(texts: pa.Array, decimal: str) -> np.ndarray:
    group = "," if decimal == "." else "."
    grouped = rf"^[+-]?[1-9]\d{{0,2}}([{group}]\d{{2,3}})*[{group}]\d{{3}}([{decimal}]\d*)?$"
    valid = ~matches(texts, f"[{group}]") | matches(texts, grouped)
    texts = pc.replace_substring(pc.replace_substring(texts, group, ""), decimal, ".")
    valid &= matches(texts, _PLAIN)
    values = np.full(len(texts), np.nan)
    values[valid] = _floats(texts.filter(valid))
    return values


def without_units(cells: pa.Array, words: np.ndarray) -> pa.Array | None:
    """The cells as bare numbers, if all ``words`` are like ``72 kg``, and not ``1st`` or ``1 low, 2 mid, 3 high``."""
    if not len(texts := cells.filter(words)) or not matches(texts, _NAMED).all():
        return None
    units = len(units_of(texts))
    amounts = units == 1 or (all(matches(texts, _SPACE)) and not 2 < units == len(pc.unique(texts)))
    return pc.replace_substring_regex(cells, _NAMED, r"\1") if amounts else None


def units_of(amounts: pa.Array) -> dict[str, int]:
    """Each unit with the position of an amount that has it. A bare number has ``""``, except beside a currency."""
    found = pc.extract_regex(amounts, f"(?P<unit>[%％]|{_CURRENCY}|{_NAME}$)").flatten()[0].fill_null("")
    written = pc.unique(found).to_pylist()
    units = {_SAME.get(unit, re.sub(r"(?<=\w\w)s$", "", unit)): found.index(unit).as_py() for unit in written}
    return {unit: at for unit, at in units.items() if unit or not any(re.fullmatch(_CURRENCY, own) for own in units)}


def read_days(texts: np.ndarray, formats: Iterable[str] = ()) -> np.ndarray:
    """Each text as ISO 8601, or else in the first of ``formats`` that fits with or without a time; or NaN."""
    import pandas as pd

    seconds = np.fromiter(map(_iso_seconds, texts), float, len(texts))
    for own in formats:
        day = re.sub(f"({'|'.join(_TIMES)})$", "", own)
        for written in [own] if re.search("%[HIXc]", day) else [day + time for time in _TIMES]:
            if (left := np.isnan(seconds) & (texts != "now") & (texts != "today")).any():  # pandas takes these words.
                moments = pd.to_datetime(texts[left], format=written, errors="coerce", utc=True, cache=False)
                seconds[left] = (moments - _EPOCH_IN_UTC).total_seconds()
    return seconds / 86_400


def are_dates(cells: pa.Array, formats: Collection[str | None]) -> bool:
    """Whether most cells are dates. ``None`` is any usual format. A number is none, as 20240131 may be an amount."""
    texts, like, given = np.array(cells, object), matches(cells, _DATE_LIKE), list(filter(None, formats))
    usual = read_days(texts[like], [*given, *DATE_FORMATS * (None in formats)])
    others = read_days(texts[~like & ~matches(cells, _PLAIN) & bool(given)], given)
    return 2 * np.isfinite([*usual, *others]).sum() > len(texts)


def _iso_seconds(text: str) -> float:
    """A moment without a time zone is in UTC. pandas 2 would give it the zone of the text before it."""
    try:
        moment = datetime.fromisoformat(text)
    except ValueError:
        return math.nan
    return (moment - (_EPOCH if moment.tzinfo is None else _EPOCH_IN_UTC)).total_seconds()
