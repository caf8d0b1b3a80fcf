"""Finds the row that names a table's columns, and the columns to read."""

import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from plfed.data.io.files import CURRENT_RULES
from plfed.data.io.tables.formats import TableFile
from plfed.data.io.tables.sheet import column_key, tidy

TITLE_ROWS = 100
_MAX_SPARE_BYTES = 10**8  # No text file of this size can pass the limit of cells.
# pandas writes its row numbers under no name, and calls that column "Unnamed: 0" when it reads it back.
NAMELESS = re.compile(r"|unnamed: \d+|index level \d+")


class NoSuchTable(ValueError):
    """A file is empty, or lacks a column that is needed."""


class Header(NamedTuple):
    """The columns' names, how many of the required ones are among them, and the position of the first row below."""

    names: Sequence[Any]
    found: int
    end: int


def filled(row: Sequence[Any]) -> int:
    """How many of a row's cells are not empty."""
    return sum(tidy(cell) != "" for cell in row)


@dataclass
class Wanted:
    """Which columns to read, and for what.

    Attributes:
        required: The columns that must be there. They show which row is the header.
        keep: If given, the only columns to use.
        ignore: The columns not to learn from.
        rules: The version of the reading rules.
        to_predict: Whether the rows are new input. Each then counts, however empty it is.
        label: The column that new input without a header may lack.
        optional_in_tests: A required column that a file of test or validation rows may lack.
        met: The name of each column that some file had, by its key.
    """

    required: Sequence[str]
    keep: Collection[str] | None = None
    ignore: Collection[str] = ()
    rules: int = CURRENT_RULES
    to_predict: bool = False
    label: str | None = None
    optional_in_tests: str | None = None
    met: dict[str, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        self._kept, self._ignored = set(map(column_key, self.keep or ())), set(map(column_key, self.ignore))

    def ignores(self, key: str) -> bool:
        """Whether a column is not used. It is still read from a file of moderate size, as it may be a group's id."""
        return key in self._ignored or (self.keep is not None and key not in self._kept)

    def _spares(self, file: TableFile) -> bool:
        return self.rules == CURRENT_RULES and not self.to_predict and file.path.stat().st_size <= _MAX_SPARE_BYTES

    def check_ignored(self) -> None:
        """Refuse to ignore a column that no file had: the one that was meant would be learned from."""
        if unknown := [name for name in self.ignore if column_key(name) not in self.met]:
            raise ValueError(f"`ignore_columns` has {unknown}, but the columns are {sorted(self.met)[:40]}.")

    def find_header(self, rows: Sequence[Sequence[Any]], names: Sequence[str] | None = None) -> Header:
        """The first row with the most required names; or ``names``, unless such a row mostly consists of them."""
        best, header = (-1, False), Header((), 0, 0)
        required = list(map(column_key, self.required))
        for position, row in enumerate(rows):
            keys = set(map(column_key, row))
            if (merit := (sum(key in keys for key in required), filled(row) > 1)) > best:
                best, header = merit, Header(row, merit[0], position + 1)
            if best == (len(required), True):
                break
        if names is None:
            return header
        known = set(map(column_key, names))
        if 2 * sum(column_key(cell) in known for cell in header.names) > filled(header.names):
            return header
        if self.label is not None and max(map(len, rows), default=0) == len(names) - 1:
            names = [name for name in names if column_key(name) != column_key(self.label)]
        return Header(names, sum(key in known for key in required), 0)

    def select(self, file: TableFile, header: Sequence[Any]) -> dict[str, int]:
        """The position of each column to read."""
        keys = list(map(column_key, header))
        required = [name for name in self.required if file.split == "train" or name != self.optional_in_tests]
        if missing := [name for name in required if column_key(name) not in keys]:
            names = ", ".join(repr(str(cell)[:40]) for cell in header[:40] if cell != "")
            raise NoSuchTable(
                f"{file.path} has no column {' or '.join(map(repr, missing[:5]))}. Its header seems to be: {names}. "
                "Check the name. If no row names the columns, set `column_names`; if the names are cut wrongly or "
                "garbled, set `separator` or `encoding`."
            )
        positions: dict[str, int] = {}
        for position, key in enumerate(keys):
            self.met.setdefault(key, str(header[position]))
            if NAMELESS.fullmatch(key) or ((ignored := self.ignores(key)) and not self._spares(file)):
                continue
            if positions.setdefault(key, position) != position and not ignored:
                raise ValueError(
                    f"{file.path}: columns {positions[key] + 1} and {position + 1} are both called "
                    f"{header[position]!r}. Rename one."
                )
        return positions
