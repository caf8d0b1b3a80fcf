"""Encodes each client's rows by a rule of its own, from the columns that it has filled in."""

from collections.abc import Iterable
from copy import copy

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from plfed.data.clients import Clients, outside_sites
from plfed.data.encoded import Rule
from plfed.data.io.tables.sheet import Column, Sheet, column_key
from plfed.data.sources.table_encoder import FORMULA, TableEncoder, encode_rows, pooled_scale


def with_all_columns(parts: list[Sheet]) -> list[Sheet]:
    """Give each file's sheet, as empty columns, those that only other clients have."""
    names = {key: column.name for part in parts for key, column in part.columns.items()}
    trained = {part.files[0].owner: part for part in parts if part.files[0].split == "train"}
    for part in parts:
        own = trained.get(part.files[0].owner, part)
        if lost := [column.name for key, column in own.columns.items() if key not in part.columns]:
            raise ValueError(f"{part.name} lacks the columns {lost}, which {own.name} has. Add them.")
    for part in parts:
        part.columns |= {k: Column.of_values(n, [""] * len(part)) for k, n in names.items() if k not in part.columns}
    return parts


def inputs_of(rule: Rule, client: str) -> tuple[str, ...]:
    """What each of a client's inputs stands for."""
    items = rule["own_columns"][client]
    ends = [own.get("categories") or [own["kind"], "gap"][: 1 + own["flag_missing"]] for own in items]
    return tuple(f"{column_key(item['name'])}: {end}" for item, own in zip(items, ends, strict=True) for end in own)


class OwnColumnsEncoder(TableEncoder):
    """Its rule has no common ``columns``, and rows stay numbers until :meth:`encode_each`."""

    def learn(self, rows: np.ndarray) -> Rule:
        return {"formula": FORMULA, "columns": [], "own_columns": {}}

    def encode(self, rule: Rule, rows: np.ndarray) -> Tensor:
        return torch.arange(len(self.values.sheet))

    def encode_each(self, rule: Rule, groups: Iterable[Clients]) -> Rule:
        """Replace every dataset. Returns ``rule`` with the columns of the clients that it lacked."""
        known = dict(rule["own_columns"])
        for group in groups:
            if outside := outside_sites(group):
                raise ValueError(f"Client {outside[0]!r} has no training rows to learn its own columns from. Add some.")
            for client, trained in group.train.items():
                splits = [split for split in vars(group).values() if client in split]
                rows, targets = zip(*(split[client][list(range(len(split[client])))] for split in splits), strict=True)
                own, first = copy(self), np.arange(len(trained))
                own.values = values = self.values.take(torch.cat(rows).numpy())
                columns = [values.sheet.columns[key] for key in self.features]
                own.features = [column_key(c.name) for c in columns if c.uses(first)[~values.category_gaps(c)].any()]
                known[client] = known.get(client) or TableEncoder.learn(own, first)["columns"]
                inputs = encode_rows(values, {"columns": known[client]}, pooled_scale).split(list(map(len, rows)))
                for split, *tensors in zip(splits, inputs, targets, strict=True):
                    split[client] = TensorDataset(*tensors)
        return rule | {"own_columns": known}

    def describe(self, rule: Rule) -> dict[str, str]:
        used = [column_key(item["name"]) for own in rule["own_columns"].values() for item in own]
        return {key: f"used by {used.count(key)} of {len(rule['own_columns'])} clients" for key in self.features}
