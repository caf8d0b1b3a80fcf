"""Gives a class one number where clients' own datasets number it differently."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from torch.utils.data import ConcatDataset, Subset

from plfed.data.clients import Clients
from plfed.data.samples.fingerprint import fingerprint
from plfed.data.samples.loaders import OwnSample, OwnSamples

log = logging.getLogger(__name__)


def match_classes(clients: Clients) -> tuple[Clients, tuple[str, ...]] | None:
    """``clients`` with labels by the sorted names of all classes, and those names, if their ``class_to_idx`` clash."""
    splits = vars(clients).values()
    found = {id(own): list(_numberings(own)) for split in splits for own in split.values()}
    pairs = {pair for tables in found.values() for table in tables for pair in table.items()}
    names = sorted({name for name, _ in pairs}, key=str)
    distinct = {frozenset(table.items()) for tables in found.values() for table in tables}
    if len(distinct) < 2 or len(pairs) == len(names) == len({number for _, number in pairs}):
        return None

    def renumbered(client: str, dataset: Any) -> Any:
        tables = found[id(dataset)]
        if not tables or any(table != tables[0] for table in tables) or len(set(tables[0].values())) < len(tables[0]):
            raise ValueError(
                f"The datasets number their classes differently, and those of client {client!r} cannot be matched by "
                "name. Give all the same `class_to_idx`."
            )
        return _Renumbered(dataset, {number: names.index(name) for name, number in tables[0].items()})

    log.info("The datasets number their classes differently. They are matched by name, in the order %s.", names[:10])
    matched = Clients(*({client: renumbered(client, own) for client, own in split.items()} for split in splits))
    return matched, tuple(map(str, names))


def _numberings(dataset: Any) -> Iterator[dict[str, int]]:
    """A dataset with a ``target_transform`` has labels of its own making."""
    if isinstance(dataset, Subset | OwnSamples):
        yield from _numberings(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        yield from (table for part in dataset.datasets for table in _numberings(part))
    elif hasattr(dataset, "class_to_idx") and getattr(dataset, "target_transform", None) is None:
        yield dict(dataset.class_to_idx)


@dataclass(eq=False)
class _Renumbered:
    dataset: Any
    numbers: dict[int, int]

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, row: int) -> Any:
        found = self.dataset[row]
        sample = found.sample if isinstance(found, OwnSample) else found
        try:
            sample = sample[0], self.numbers[int(sample[1])], *sample[2:]
        except (LookupError, TypeError, ValueError) as error:
            raise ValueError("The classes cannot be matched by name: a sample is not `(input, class)`.") from error
        return found._replace(sample=sample) if isinstance(found, OwnSample) else sample

    @property
    def fingerprint(self) -> str:
        return fingerprint({str(self.numbers): self.dataset})
