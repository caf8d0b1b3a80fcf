"""Prepares new rows for a model that was trained on a table, and warns of values that it has not met."""

import logging
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils.data import TensorDataset

from plfed.data.encoded import Rule
from plfed.data.inputs import NewInput, Request
from plfed.data.io.tables.files import read_sheets
from plfed.data.io.tables.folders import table_files
from plfed.data.io.tables.rows import Wanted
from plfed.data.io.tables.sheet import Column, FileFormat, Sheet, column_key, expectation
from plfed.data.io.tables.targets import read_owners
from plfed.data.io.tables.values import Values, examples
from plfed.data.sources.table_encoder import Statistics, category_positions, encode_rows, pooled_scale, show
from plfed.data.splits import group_rows

log = logging.getLogger(__name__)

_FAR_IN_DEVIATIONS = 6


class NewRows(NamedTuple):
    """The rows of one file: each one's name, its client if that is known, and the cells to carry along by column."""

    sheet: Sheet
    names: list[str]
    clients: list[str] | None
    kept: dict[str, list[str]]


def read_table_input(rule: Rule, reader: Mapping[str, Any], request: Request) -> NewInput:
    """Read and encode the rows of ``request`` by the training data's ``rule``."""
    if "own_columns" in rule:
        client = request.client or (request.known[0] if len(request.known) == 1 else None)
        if client not in rule["own_columns"]:
            raise ValueError(f"Each client has its own columns. Give `--client`, such as {list(request.known[:5])}.")
        rule = rule | {"columns": rule["own_columns"][client]}
    items = rule["columns"]
    missing = request.options.get("missing_values", reader.get("missing_values", ()))
    exact = [item["name"] for item in items if item.get("exact")]
    parts = read_parts([item["name"] for item in items], reader, request)
    inputs = []
    for part in parts:
        values = Values(part.sheet, missing if isinstance(missing, list | tuple) else [missing], exact)
        inputs.append(encode_rows(values, rule, partial(_scales, values, _statistics_by_rows(rule, part))))
        for item in items:
            if item["kind"] == "category":
                _warn_of_unseen(values, item)
    return joined(TensorDataset(torch.cat(inputs)), parts)


def read_parts(columns: list[str], reader: Mapping[str, Any], request: Request) -> list[NewRows]:
    """Read ``columns`` from each file, as ``reader`` says that the training files were read."""
    client, known, options = request.client, request.known, dict(request.options)
    owner_column = options.pop("client_column", reader.get("client_column"))
    options.pop("missing_values", None)
    files, named = table_files(request.path), [*columns, *request.keep]
    for file in files:
        file.owner = client or (file.owner if file.owner in known else known[0] if len(known) == 1 else None)
        stored = reader.get("own_formats", {}).get(file.owner, reader.get("format", {}))
        file.format = FileFormat().updated(stored).updated(options)
        file.expected = expectation(reader.get("shown", {}), file.owner)
    owner_key, found = column_key(owner_column if owner_column and client is None else ""), []
    wanted = Wanted(named, [*named, owner_key], to_predict=True, label=reader.get("label_column"))
    for sheet in read_sheets(files, wanted, Path(request.path).expanduser().is_dir()):
        (file,), owners = sheet.files, sheet.columns.get(owner_key)
        names = np.char.add(f"{file.path.name}:" * (len(files) > 1), sheet.lines.astype(str)).tolist()
        clients = None if file.owner is None else [file.owner] * len(sheet)
        kept = {name: sheet.columns[column_key(name)].texts() for name in request.keep}
        found.append(NewRows(sheet, names, clients if owners is None else read_owners(sheet, owners), kept))
    return found


def joined(dataset: Any, parts: list[NewRows]) -> NewInput:
    """The ``dataset`` of several files' rows, with what is known about each row."""
    clients = [client for part in parts for client in part.clients or ()]
    kept = {name: [cell for part in parts for cell in part.kept[name]] for name in parts[0].kept}
    names = [name for part in parts for name in part.names]
    return NewInput(dataset, names, clients if len(clients) == len(names) else None, kept)


def _statistics_by_rows(rule: Rule, part: NewRows) -> list[tuple[np.ndarray, dict[str, Statistics]]] | None:
    """Under ``scaling: client``, each client's rows and its statistics by column."""
    if rule.get("scaling") != "client":
        return None
    begin = f"The ids begin {list(rule['clients'])[:5]}."
    if part.clients is None:
        raise ValueError(
            f"Each client scales its own numbers, and {part.sheet.name} does not say whose its rows are. Add the "
            f"client column, or give `--client`. {begin}"
        )
    groups = group_rows(part.clients)
    if unknown := [client for client in groups if client not in rule["clients"]]:
        raise KeyError(f"There is no client {unknown[0]!r}. {begin} A new client needs `adapt`.")
    return [(rows, rule["clients"][client]) for client, rows in groups.items()]


def _scales(values: Values, own: Any, item: dict[str, Any], numbers: np.ndarray) -> list[tuple[Any, Statistics | None]]:
    """The scales of a column of numbers, after warning of its gaps and of values far outside the training range."""
    scales = pooled_scale(item, numbers) if own is None else [(rows, by.get(item["name"])) for rows, by in own]
    column = values.sheet.columns[column_key(item["name"])]
    low, high = np.full((2, len(numbers)), np.nan)
    for rows, scale in scales:
        if scale is not None:
            spread = _FAR_IN_DEVIATIONS / 2 * scale["std"]  # An export of format 1 does not hold the range.
            low[rows], high[rows] = scale.get("min", scale["mean"] - spread), scale.get("max", scale["mean"] + spread)
    if (far := np.maximum(low - numbers, numbers - high) > (high - low) / 2).any():
        span = " to ".join(show(item, end[far.argmax()]) for end in (low, high))
        _warn(
            values,
            column,
            far,
            f"far outside the training range of {'about ' * (own is None and 'min' not in item)}{span}",
            "Check the unit.",
        )
    if not item["flag_missing"] and (gaps := np.isnan(numbers)).any():
        _warn(values, column, gaps, "a gap, which no training row had", "It counts as the mean.")
    return scales


def _warn_of_unseen(values: Values, item: dict[str, Any]) -> None:
    column = values.sheet.columns[column_key(item["name"])]
    if (unseen := category_positions(values, column, item) < 0).any():
        effect = f"The unseen categories {examples(column, unseen)} count as none of the known ones."
        _warn(values, column, unseen[column.codes], "a category that the model does not know", effect)


def _warn(values: Values, column: Column, rows: np.ndarray, what: str, advice: str) -> None:
    first, others = int(rows.argmax()), int(rows.sum()) - 1
    cell = column.cells[int(column.codes[first])].as_py()[:60]
    more = f" So do {others:,} more rows." if others > 1 else " So does one more row." * others
    log.warning("%s: column %r holds %r, %s.%s %s", values.sheet.where(first), column.name, cell, what, more, advice)
