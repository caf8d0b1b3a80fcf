"""Groups a column's cells into categories."""

import re
from collections import Counter

import numpy as np

from plfed.data.io.tables.formats import refuse
from plfed.data.io.tables.sheet import Column
from plfed.data.io.tables.values import Values, category_key


class Categories:
    """The categories that ``rows`` of a column hold, if the cells ``gaps`` are empty. The empty one's key is ``""``.

    Attributes:
        spellings: For each category's key, how many of the rows spell it each way.
    """

    def __init__(self, values: Values, column: Column, gaps: np.ndarray, rows: np.ndarray | slice = slice(None)):
        self.values, self.column, self.gaps = values, column, gaps
        self.key = str if values.is_exact(column) else category_key
        self.spellings: dict[str, Counter[str]] = {}
        uses = column.uses(rows)
        used = np.flatnonzero(uses)
        for text, gap, count in zip(column.cells.take(used).to_pylist(), gaps[used], uses[used].tolist(), strict=True):
            self.spellings.setdefault("" if gap else self.key(text), Counter())[text] += count

    def report_merges(self) -> None:
        """Warn of different spellings that count as one category, unless they are one number."""
        merged = [own for key, own in self.spellings.items() if len(own) > 1 and key and not key.lstrip("-").isdigit()]
        if merged:
            listed = "; ".join(" = ".join(map(repr, list(own)[:4])) for own in merged[:3]) + "; ..." * (len(merged) > 3)
            advice = "To keep them apart, list the column in `exact_columns`."
            if any(all(re.fullmatch(r"(?i)(([a-z])\2)+", text) for text in own) for own in merged):
                where = f"{self.values.sheet.name}: column {self.column.name!r}"
                refuse(
                    self.values.rules, f"{where} has {listed}, which may be genotypes. {advice} Or spell them alike."
                )
            self.values.remark(self.column, f"different spellings count as one: {listed}", advice)


def positions(column: Column, gaps: np.ndarray, keys: list[str], exact: bool) -> np.ndarray:
    """The position in ``keys`` of each cell's category, or -1. A text that is among them is no gap."""
    known = {key: position for position, key in enumerate(keys)}
    texts, empty = column.cells.to_pylist(), known.get("", -1)
    found = np.array([known.get(text if exact else category_key(text), -1) for text in texts])
    return np.where(gaps & (found < 0), empty, found)
