"""The datasets of a federation, by split and client."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from plfed.data.io.files import tidy_name
from plfed.data.samples.tensors import tensor_rows

Datasets = Mapping[str, Any]


@dataclass
class Clients:
    """Map-style datasets by client id. A client may lack validation or test data, or have test data alone."""

    train: Datasets
    val: Datasets = field(default_factory=dict)
    test: Datasets = field(default_factory=dict)


def only(clients: Clients, ids: list[str]) -> Clients:
    """The datasets of these clients, in this order."""
    splits = (clients.train, clients.val, clients.test)
    return Clients(*({client: split[client] for client in ids if client in split} for split in splits))


def check_clients(clients: Clients) -> Clients:
    """Return ``clients`` if each has a text as its id and some training samples."""
    if not isinstance(clients.train, Mapping) or not clients.train:
        raise ValueError("There are no clients. Give `train` as a dict from client id to dataset.")
    for client, dataset in clients.train.items():
        if not isinstance(client, str):
            raise TypeError(f"The client id {client!r} is not a string. Use `str({client!r})`.")
        if not hasattr(dataset, "__getitem__") or not hasattr(dataset, "__len__"):
            raise TypeError(f"Client {client!r} has a {type(dataset).__name__}. Give a map-style dataset.")
        if len(dataset) == 0:
            raise ValueError(f"Client {client!r} has no training samples. Leave it out.")
    for split in ("val", "test"):
        if not isinstance(datasets := getattr(clients, split), Mapping):
            raise TypeError(f"`{split}` is a {type(datasets).__name__}. Give a dict from client id to dataset.")
    if unknown := [client for client in clients.val if client not in clients.train]:
        raise ValueError(f"`val` has clients that `train` lacks: {unknown[:5]}. Such a site can only test.")
    if outside := outside_sites(clients):
        spelt = {tidy_name(client).casefold() for client in clients.train}
        if wrong := [c for c in outside if not isinstance(c, str) or tidy_name(c).casefold() in spelt]:
            raise ValueError(f"`test` has clients that `train` spells otherwise: {wrong[:5]}. Use the same ids.")
    return clients


def outside_sites(clients: Clients) -> list[str]:
    """The clients that only test."""
    return [client for client in clients.test if client not in clients.train]


@contextmanager
def naming_shapes(data: Any) -> Iterator[None]:
    """Add to torch's error the clients whose tensors differ in shape, which some models allow and others do not."""
    try:
        yield
    except RuntimeError as error:
        holders: dict[str, str] = {}
        for split, datasets in vars(data.clients).items() if hasattr(data, "clients") else ():
            for client, dataset in datasets.items():
                if rows := tensor_rows(dataset):
                    holders.setdefault(str([tuple(own.shape[1:]) for own in rows.columns]), f"`{split}` of {client!r}")
        if type(error) is not RuntimeError or len(holders) < 2:
            raise
        found = ", ".join(f"{shapes} in {holder}" for shapes, holder in list(holders.items())[:4])
        raise ValueError(f"{error}. The clients' samples differ in shape: {found}. Give all the same shape.") from error


def ids_at(site: str | None, clients: Clients) -> list[str]:
    """All clients that train; or at a real ``site``, that one alone."""
    if site is not None and site not in clients.train:
        raise ValueError(f"The kit is for {site!r}, but the data's clients are {list(clients.train)[:5]}. Match them.")
    return list(clients.train) if site is None else [site]
