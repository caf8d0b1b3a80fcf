"""Reads texts as numbers, with a decimal point and with a decimal comma."""

import unicodedata
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from plfed.data.io.tables.sheet import change, matches

# What a cell shows of the decimal mark: 12 is the same with EITHER, 1.5 needs a POINT, and 1.234 is UNCLEAR.
EITHER, POINT, COMMA, UNCLEAR = range(4)
PLAIN = r"^[+-]?((\d+\.?\d*|\.\d+)([eE][+-]?\d+)?|(?i:inf|infinity))$"
CURRENCY = r"R\$|[$€£¥₹]|\b(?:USD|EUR|GBP|CHF)\b"
_SPACE = r"[\s\p{Z}]"
_MAY_BE_A_NUMBER = r"^[^:/a-df-zAI-OQTV-Z]+$"
_WIDE_OR_FOREIGN = r"[\x{FF01}-\x{FF5E}]|[^\P{Nd}0-9]"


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
    for pattern, replacement in (
        (rf"^'|{_SPACE}*(?:{CURRENCY}){_SPACE}*", ""),
        (r"^\((.*)\)$", r"-\1"),
        (r"^([^-]*\d)-$", r"-\1"),
    ):
        texts = pc.replace_substring_regex(texts, pattern, replacement)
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
    valid &= matches(texts, PLAIN)
    values = np.full(len(texts), np.nan)
    values[valid] = _floats(texts.filter(valid))
    return values
