"""Prepares new rows for a model that was trained on a table, and warns of values that it has not met."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import TensorDataset

from plfed.data.encoded import Rule
from plfed.data.inputs import NewInput, Request
from plfed.data.io.tables.files import read_sheets
from plfed.data.io.tables.folders import table_files
from plfed.data.io.tables.rows import Wanted
from plfed.data.io.tables.sheet import FileFormat, Sheet, column_key, expectation
from plfed.data.io.tables.targets import read_owners
from plfed.data.io.tables.values import Values, examples
from plfed.data.sources.table_encoder import OwnScales, encode_rows, scales_of, show
from plfed.data.splits import group_rows

log = logging.getLogger(__name__)

_FAR_IN_DEVIATIONS = 6


def read_table_input(rule: Rule, reader: Mapping[str, Any], request: Request) -> NewInput:
    """Read and encode the rows of ``request`` by the training data's ``rule``."""
    items = rule["columns"]
    if "own_columns" in rule:
        client = request.client or (request.known[0] if len(request.known) == 1 else None)
        if (items := rule["own_columns"].get(client)) is None:
            raise ValueError(f"Each client has its own columns. Give `--client`, such as {list(request.known[:5])}.")
    missing = request.options.get("missing_values", reader.get("missing_values", ()))
    exact = [item["name"] for item in items if item.get("exact")]
    found, inputs = read_new_rows([item["name"] for item in items], reader, request), []
    for sheet, clients in found.dataset:
        values = Values(sheet, missing if isinstance(missing, list | tuple) else [missing], exact)
        own = _own_scales(rule["clients"], sheet, clients) if rule.get("scaling") == "client" else None
        inputs.append(encode_rows(values, items, own))
        for item in items:
            _warn_of_novelties(values, item, own)
    return found._replace(dataset=TensorDataset(torch.cat(inputs)))


def read_new_rows(columns: list[str], reader: Mapping[str, Any], request: Request) -> NewInput:
    """Read ``columns`` as the training files were read. The dataset has each file's sheet, with any rows' clients."""
    client, known, options = request.client, request.known, dict(request.options)
    owner_column = options.pop("client_column", reader.get("client_column"))
    options.pop("missing_values", None)
    files, named = table_files(request.path), [*columns, *request.keep]
    for file in files:
        file.owner = client or (file.owner if file.owner in known else known[0] if len(known) == 1 else None)
        stored = reader.get("own_formats", {}).get(file.owner, reader.get("format", {}))
        file.format = FileFormat().updated(stored).updated(options)
        file.expected = expectation(reader.get("shown", {}), file.owner)
    owner_key, parts, names = column_key(owner_column if owner_column and client is None else ""), [], []
    wanted = Wanted(named, [*named, owner_key], to_predict=True, label=reader.get("label_column"))
    for sheet in read_sheets(files, wanted, Path(request.path).expanduser().is_dir()):
        (file,), owners = sheet.files, sheet.columns.get(owner_key)
        names += np.char.add(f"{file.path.name}:" * (len(files) > 1), sheet.lines.astype(str)).tolist()
        by_name = [] if file.owner is None else [file.owner] * len(sheet)
        parts.append((sheet, by_name if owners is None else read_owners(sheet, owners)))
    clients = [client for _, own in parts for client in own]
    kept = {name: [cell for sheet, _ in parts for cell in sheet.column(name).texts()] for name in request.keep}
    return NewInput(parts, names, clients if len(clients) == len(names) else None, kept)


def _own_scales(statistics: Mapping[str, Any], sheet: Sheet, clients: list[str]) -> OwnScales:
    begin, groups = f"The ids begin {list(statistics)[:5]}.", group_rows(clients)
    if not clients:
        cause = f"Each client scales its own numbers, and {sheet.name} does not say whose its rows are."
        raise ValueError(f"{cause} Add the client column, or give `--client`. {begin}")
    if unknown := [client for client in groups if client not in statistics]:
        raise KeyError(f"There is no client {unknown[0]!r}. {begin} A new client needs `adapt`.")
    return [(rows, statistics[client]) for client, rows in groups.items()]


def _warn_of_novelties(values: Values, item: dict[str, Any], own: OwnScales) -> None:
    """Warn of a column's unseen categories, or of its gaps and its numbers far outside the training range."""
    column = values.sheet.column(item["name"])

    def warn(rows: np.ndarray, what: str, advice: str) -> None:
        first, others = int(rows.argmax()), int(rows.sum()) - 1
        more = f" So do {others:,} more rows." if others > 1 else " So does one more row." * others
        log.warning("%s, %s.%s %s", values.sheet.quote(column, column.codes[first], first), what, more, advice)

    if item["kind"] == "category":
        if (unseen := values.positions(column, item["categories"], item.get("exact", False)) < 0).any():
            effect = f"The unseen categories {examples(column, unseen)} count as none of the known ones."
            warn(unseen[column.codes], "a category that the model does not know", effect)
        return
    numbers = values.required_numbers(column)
    low, high = np.full((2, len(numbers)), np.nan)
    for rows, scale in scales_of(item, own):
        spread = _FAR_IN_DEVIATIONS / 2 * scale["std"]  # An export of format 1 does not hold the range.
        low[rows], high[rows] = scale.get("min", scale["mean"] - spread), scale.get("max", scale["mean"] + spread)
    if (far := np.maximum(low - numbers, numbers - high) > (high - low) / 2).any():
        about = "about " * (own is None and "min" not in item)
        span = " to ".join(show(item, end[far.argmax()]) for end in (low, high))
        warn(far, f"far outside the training range of {about}{span}", "Check the unit.")
    if not item["flag_missing"] and (gaps := np.isnan(numbers)).any():
        warn(gaps, "a gap, which no training row had", "It counts as the mean.")
