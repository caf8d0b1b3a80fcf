"""The units that numbers are written with: currencies, per cent, and names such as kg."""

import re

import pyarrow as pa
import pyarrow.compute as pc

from plfed.data.io.tables.numbers import CURRENCY
from plfed.data.io.tables.sheet import matches

_NAME = r"(?:[\pL°]+[²³]?(?:/\pL+[²³23]?)?|[ck]?m[23])"
_NAMED = rf"^([+−-]?\d(?:[\d.,'\s\p{{Z}}]*\d)?)[\s\p{{Z}}]?{_NAME}$"
_SAME = {"USD": "$", "EUR": "€", "GBP": "£", "％": "%"}


def without_units(cells: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(cells, _NAMED, r"\1")


def have_units(texts: pa.Array) -> bool:
    """Whether all are amounts such as ``72 kg``. ``1st`` and ``2nd`` are not, nor ``1 low``, ``2 mid``, ``3 high``."""
    if not len(texts) or not matches(texts, _NAMED).all():
        return False
    units = len(units_of(texts))
    return units == 1 or (all(matches(texts, r"[\s\p{Z}]")) and not 2 < units == len(pc.unique(texts)))


def units_of(amounts: pa.Array) -> dict[str, int]:
    """Each unit with the position of an amount that has it. A bare number has ``""``, except beside a currency."""
    found = pc.extract_regex(amounts, f"(?P<unit>[%％]|{CURRENCY}|{_NAME}$)").flatten()[0].fill_null("")
    units = {
        _SAME.get(unit, re.sub(r"(?<=\w\w)s$", "", unit)): found.index(unit).as_py()
        for unit in pc.unique(found).to_pylist()
    }
    return {unit: at for unit, at in units.items() if unit or not any(re.fullmatch(CURRENCY, own) for own in units)}
