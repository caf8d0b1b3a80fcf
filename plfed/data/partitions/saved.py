"""A partition kept in a file, so that runs with other seeds or on other machines deal the same samples."""

import hashlib
import json
from pathlib import Path
from typing import Any

import numpy as np
from numpy.random import RandomState

from plfed.data.io.files import read_json
from plfed.data.partitions.allocation import Rows
from plfed.data.partitions.listed import listed_rows
from plfed.data.partitions.rules import Natural, Partition, Samples
from plfed.data.partitions.splits import HoldOut
from plfed.utils.atomic import replace_file
from plfed.utils.seeding import numpy_generator

FORMAT_VERSION = 1


class Saved(Partition):
    """The partition in a file that ``plfed partition --output`` or ``save_partition`` wrote, or in a JSON of your own.

    Args:
        path: The file. plfed's own is refused if it was changed, or was made for other samples. Yours gives each client
            its row numbers from 0, as in ``{"a": [0, 5], "b": [1]}``, or has such a mapping for ``train`` and ``test``.
    """

    def __init__(self, path: str | Path = "partition.json") -> None:
        self.path = Path(path)

    def split(self, train: Samples, test: Samples | None, hold_out: HoldOut, seed: int) -> tuple[Rows, Rows]:
        stored = read_json(self.path)
        if isinstance(stored, dict) and stored.keys() & {"format_version", "fingerprint"}:
            return self._own_rows(stored, train, test)
        held, aside = listed_rows(self.path, stored, train, test)
        rng = numpy_generator(seed, "partition")
        return self._with_test(train, held, test, hold_out, rng) if aside is None else (held, aside)

    def _own_rows(self, stored: dict[str, Any], train: Samples, test: Samples | None) -> tuple[Rows, Rows]:
        try:
            if (version := stored["format_version"]) != FORMAT_VERSION:
                raise ValueError(f"it has format version {version!r}, and this plfed reads version {FORMAT_VERSION}")
            if stored["fingerprint"] != _digest([stored["samples"], stored["train"], stored["test"]]):
                raise ValueError("it was changed after it was written")
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            cause = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"Cannot use {self.path}: {cause}. Write it again with `plfed partition`.") from error
        if stored["samples"] != _samples_digest(train, test):
            raise ValueError(
                f"{self.path} was made for other samples, or for these in another order. Give the same data options "
                "(such as `classes` and `merge_splits`) as when it was written."
            )
        kept, aside = (
            {client: np.array(rows, dtype=np.int64) for client, rows in stored[split].items()}
            for split in ("train", "test")
        )
        return kept, aside

    def assign_test(self, train: Samples, held: Rows, test: Samples, rng: RandomState) -> Rows:
        owners = train.owners
        natural = owners is not None and all(owners[row] == client for client, rows in held.items() for row in rows)
        return (Natural() if natural else Partition()).assign_test(train, held, test, rng)


def write_partition(path: Path, samples: tuple[Samples, Samples | None], rows: tuple[Rows, Rows]) -> None:
    """Write a file for :class:`Saved`. Another file of that name is never replaced."""
    train, test = ({client: held.tolist() for client, held in split.items()} for split in rows)
    source = _samples_digest(*samples)
    header = {"format_version": FORMAT_VERSION, "fingerprint": _digest([source, train, test]), "samples": source}
    content = json.dumps(header | {"train": train, "test": test}, separators=(",", ":")).encode()
    if path.exists() and path.read_bytes() != content:
        raise FileExistsError(f"{path} holds another partition. Choose another place, or delete it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    replace_file(path, content)


def _samples_digest(*parts: Samples | None) -> str:
    return _digest(
        [
            [len(part), *(None if column is None else list(map(str, column)) for column in (part.labels, part.owners))]
            for part in parts
            if part is not None
        ]
    )


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]
