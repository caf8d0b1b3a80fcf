"""Reads a table of new input as the training files were read, with whose each row is and the columns to carry along."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from plfed.data.io.tables.files import read_sheets
from plfed.data.io.tables.folders import table_files
from plfed.data.io.tables.formats import FileFormat, expectation
from plfed.data.io.tables.header import Wanted
from plfed.data.io.tables.sheet import Sheet, column_key
from plfed.data.io.tables.targets import read_owners

READER_OPTIONS = ("client_column", "missing_values")


class NewRows(NamedTuple):
    """The rows of one file: each one's name, its client if that is known, and the cells to carry along by column."""

    sheet: Sheet
    names: list[str]
    clients: list[str] | None
    kept: dict[str, list[str]]


def read_new_rows(
    path: str | Path,
    columns: Sequence[str],
    reader: Mapping[str, Any],
    options: Mapping[str, Any],
    client: str | None,
    known: Sequence[str],
    keep: Sequence[str],
) -> list[NewRows]:
    """Read ``columns`` and ``keep`` from a file, or from each file of a folder.

    Args:
        reader: The description of how the training files were read.
        options: What to change in that.
        client: Whose all rows are. Without it the client column says, or else a file's name if it is among ``known``.
    """
    owner_column = None if client is not None else options.get("client_column", reader.get("client_column"))
    changes = {name: value for name, value in options.items() if name not in READER_OPTIONS}
    files = table_files(path)
    for file in files:
        file.owner = client or (file.owner if file.owner in known else known[0] if len(known) == 1 else None)
        stored = reader.get("own_formats", {}).get(file.owner, reader.get("format", {}))
        file.format = FileFormat().updated(stored).updated(changes)
        file.expected = expectation(reader.get("shown", {}), file.owner)
    named = [*columns, *keep]
    wanted = Wanted(named, [*named, owner_column or ""], to_predict=True, label=reader.get("label_column"))
    found = []
    for sheet in read_sheets(files, wanted, Path(path).expanduser().is_dir()):
        (file,), owners = sheet.files, sheet.columns.get(column_key(owner_column or ""))
        names = np.char.add(f"{file.path.name}:" * (len(files) > 1), sheet.lines.astype(str)).tolist()
        clients = None if file.owner is None else [file.owner] * len(sheet)
        kept = {name: sheet.columns[column_key(name)].texts() for name in keep}
        found.append(NewRows(sheet, names, clients if owners is None else read_owners(sheet, owners), kept))
    return found
