"""A partition that another program wrote: client ids with row numbers."""

import logging
from pathlib import Path
from typing import Any

import numpy as np

from plfed.data.partitions.allocation import Rows
from plfed.data.partitions.rules import Samples

log = logging.getLogger(__name__)

_FORMS = 'Write {"a": [0, 5], ...}, {"train": {"a": [0, 5], ...}, "test": {...}} or {"a": {"train": [0], "test": [5]}}.'


def listed_rows(path: Path, stored: Any, train: Samples, test: Samples | None) -> tuple[Rows, Rows | None]:
    """Each client's training rows, and its test rows if the file lists any: of ``test``, or else of ``train``."""
    splits = _by_split(path, stored)
    kept = _checked(path, splits["train"], train, "training")
    aside = _checked(path, splits["test"], test or train, "test") if splits.get("test") else None
    if strangers := [client for client in aside or () if client not in kept]:
        raise ValueError(f"{path} gives client {strangers[0]!r} test rows only. Give it training rows, or remove it.")
    for groups in [[kept, aside or {}]] if test is None else [[kept], [aside or {}]]:
        rows = np.concatenate([np.arange(0), *(own for group in groups for own in group.values())])
        if len(rows) and (uses := np.bincount(rows)).max() > 1:
            holders = [client for group in groups for client, own in group.items() if uses.argmax() in own]
            raise ValueError(f"{path} lists a row more than once, under {holders}. Give each to one client and split.")
    if unused := len(train) - sum(
        len(own) for group in (kept, aside if test is None else None) for own in (group or {}).values()
    ):
        log.warning("%s gives %d of the %d samples to no client, and they are left out.", path, unused, len(train))
    return kept, aside


def _by_split(path: Path, stored: Any) -> dict[str, dict[str, Any]]:
    if isinstance(stored, dict) and stored:
        if all(isinstance(rows, list) for rows in stored.values()) and not {"train", "test"} <= stored.keys():
            return {"train": stored}
        if all(isinstance(inner, dict) for inner in stored.values()):
            if "train" in stored and stored.keys() <= {"train", "test"}:
                return stored
            if all("train" in own and own.keys() <= {"train", "test"} for own in stored.values()):
                return {s: {c: own[s] for c, own in stored.items() if s in own} for s in ("train", "test")}
    raise ValueError(f"{path} does not list each client's rows. {_FORMS}")


def _checked(path: Path, listed: dict[str, Any], samples: Samples, what: str) -> Rows:
    """The samples that the source's row numbers stand for, without those that the source has left out."""
    positions = np.arange(len(samples)) if samples.positions is None else samples.positions
    held, absent = {}, 0
    for client, rows in listed.items():
        if not isinstance(rows, list) or any(type(row) is not int for row in rows):
            raise ValueError(f"{path}: the {what} rows of client {client!r} are not whole numbers. {_FORMS}")
        if wrong := [row for row in rows if not 0 <= row < len(positions)]:
            raise ValueError(
                f"{path}: client {client!r} has the {what} row {wrong[0]}, and the source has the rows 0 to "
                f"{len(positions) - 1}. Count from 0, without the header."
            )
        own = np.sort(positions[np.array(rows, dtype=np.int64)])
        absent += int((own < 0).sum())
        if (own >= 0).any():
            held[client] = own[own >= 0]
    if absent:
        log.warning("%s lists %d %s rows that the source leaves out, as for want of a label.", path, absent, what)
    if empty := [client for client in listed if client not in held and what == "training"]:
        log.warning("%s: left out %d clients without training rows, such as %r.", path, len(empty), empty[0])
    return held
