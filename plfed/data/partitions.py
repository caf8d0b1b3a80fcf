"""Who holds which samples: by a rule, or as a file says."""

import hashlib
import json
import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.random import RandomState
from torch.utils.data import ConcatDataset, Subset, TensorDataset

from plfed.data.io.files import natural_key
from plfed.data.io.text import read_json
from plfed.data.splits import HoldOut, Rows, apportion, deal, divide, group_rows
from plfed.utils.atomic import replace_file
from plfed.utils.checks import check_count, check_optional_count, check_positive, check_range
from plfed.utils.configured import Configured
from plfed.utils.seeding import numpy_generator

log = logging.getLogger("plfed")

Owners = Sequence[str] | np.ndarray | None
FORMAT_VERSION = 1
_FORMS = 'Write {"a": [0, 5], ...}, {"train": {"a": [0, 5], ...}, "test": {...}} or {"a": {"train": [0], "test": [5]}}.'


@dataclass
class Samples:
    """Samples that have not been dealt to clients yet.

    Attributes:
        dataset: A map-style dataset of ``(input, target)``.
        labels: Each sample's class index, or ``None`` for regression.
        owners: The id of the client that each sample comes from, where the source tells.
        positions: If the source left rows out or reordered them, the sample that each of its rows became, or -1.
        groups: A number from 0 for each sample. Those that share one stay in one split.
    """

    dataset: Any
    labels: np.ndarray | None = None
    owners: Owners = None
    positions: np.ndarray | None = None
    groups: np.ndarray | None = None

    def __post_init__(self) -> None:
        if self.labels is not None:  # Of any integer type or bool, in a column or one-hot.
            labels = np.asarray(self.labels)
            one_hot = labels.ndim == 2 and labels.shape[1] > 1
            self.labels = labels.argmax(1) if one_hot else labels.reshape(-1).astype(np.int64, copy=False)

    def __len__(self) -> int:
        return len(self.dataset)

    def __add__(self, other: "Samples") -> "Samples":
        dataset: Any = ConcatDataset([self.dataset, other.dataset])
        if type(self.dataset) is type(other.dataset) is TensorDataset:
            dataset = TensorDataset(*map(torch.cat, zip(self.dataset.tensors, other.dataset.tensors, strict=True)))
        labels = None if self.labels is None or other.labels is None else np.concatenate([self.labels, other.labels])
        owners = None if self.owners is None or other.owners is None else [*self.owners, *other.owners]
        first, second = (np.arange(len(part)) if part.positions is None else part.positions for part in (self, other))
        positions = np.concatenate([first, np.where(second < 0, -1, second + len(self))])
        groups = None if self.groups is None or other.groups is None else np.concatenate([self.groups, other.groups])
        return Samples(dataset, labels, owners, positions, groups)


def samples_of(inputs: np.ndarray, targets: np.ndarray, owners: Owners, positions: np.ndarray | None = None) -> Samples:
    """Samples that share the memory of two arrays. Targets of an integer type are classes."""
    dataset = TensorDataset(torch.from_numpy(inputs), torch.from_numpy(targets))
    return Samples(dataset, targets if targets.dtype.kind == "i" else None, owners, positions)


class Partition(Configured):
    """Deals samples to clients. A subclass implements :meth:`assign`."""

    def assign(self, samples: Samples, rng: RandomState) -> Rows:
        """The rows of ``samples`` that each client holds, by client id. No row goes to two clients."""
        raise NotImplementedError("`Partition` is a base class. Choose one of: IID, Shards, Dirichlet, Natural, Saved.")

    def assign_test(self, train: Samples, held: Rows, test: Samples, rng: RandomState) -> Rows:
        """Deal an official test set, disjointly and in each client's own class proportions."""
        ids, holders, owners = list(held), np.full(len(train), -1), np.full(len(test), -1)
        for position, rows in enumerate(held.values()):
            holders[rows] = position
        trained, tested = (group_rows(np.zeros(len(s), int) if s.labels is None else s.labels) for s in (train, test))
        owed = np.zeros(len(ids))
        for label, rows in tested.items():
            among = holders[trained.get(label, np.arange(0))]
            if (weights := np.bincount(among[among >= 0], minlength=len(ids))).any():
                owners[rng.permutation(rows)] = np.repeat(np.arange(len(ids)), apportion(len(rows), weights, owed))
        dealt = group_rows(owners)
        if (unwanted := dealt.pop("-1", None)) is not None:
            log.warning("Left out %d test samples of classes that no client trains on.", len(unwanted))
        return {ids[int(position)]: rows for position, rows in dealt.items()}

    def split(self, train: Samples, test: Samples | None, hold_out: HoldOut, seed: int) -> tuple[Rows, Rows]:
        """Each client's training rows, and its test rows: of ``test``, or without one, held out of ``train``."""
        rng = numpy_generator(seed, "partition")
        held = {client: np.asarray(rows, dtype=np.int64) for client, rows in self._assign_groups(train, rng).items()}
        if held and np.bincount(np.concatenate(list(held.values())), minlength=1).max() > 1:
            raise ValueError(f"{type(self).__name__}.assign deals a sample twice. Give each to one client at most.")
        return _set_aside(train, held, hold_out) if test is None else (held, self.assign_test(train, held, test, rng))

    def _assign_groups(self, samples: Samples, rng: RandomState) -> Rows:
        """Deal each group whole, as one sample of the class of its first."""
        if samples.groups is None or isinstance(self, Natural):
            return self.assign(samples, rng)
        groups = list(group_rows(samples.groups).values())
        first = [int(rows[0]) for rows in groups]
        labels, owners = (None if own is None else np.asarray(own)[first] for own in (samples.labels, samples.owners))
        dealt = self.assign(Samples(Subset(samples.dataset, first), labels, owners), rng)
        return {c: np.sort(np.concatenate([groups[at] for at in own])) for c, own in dealt.items() if len(own)}


class IID(Partition):
    """Every client draws from the whole set at random.

    Args:
        num_clients: The number of clients.
        size_skew: Quantity skew: sizes are log-normal with this standard deviation. At 0 they are equal.
    """

    def __init__(self, num_clients: int = 100, size_skew: float = 0.0) -> None:
        self.num_clients = check_count("num_clients", num_clients)
        self.size_skew = check_range("size_skew", size_skew, 0, 10, "[]")

    def assign(self, samples: Samples, rng: RandomState) -> Rows:
        _check_enough(samples, self.num_clients)
        sizes = 1 + apportion(len(samples) - self.num_clients, rng.lognormal(0, self.size_skew, self.num_clients))
        return deal([np.arange(len(samples))], sizes[None], rng)


class Shards(Partition):
    """Each class is cut into equal shards, and each client is dealt a few at random, as in the FedRep paper.

    Args:
        num_clients: The number of clients.
        classes_per_client: The shards that a client is dealt.
        distinct: Deal no client two shards of one class. The paper's split may.
        size_skew: Quantity skew: a client's shards are scaled by a log-normal factor with this standard deviation.
    """

    def __init__(
        self, num_clients: int = 100, classes_per_client: int = 2, distinct: bool = False, size_skew: float = 0.0
    ) -> None:
        self.num_clients = check_count("num_clients", num_clients)
        self.classes_per_client = check_count("classes_per_client", classes_per_client)
        self.distinct = distinct
        self.size_skew = check_range("size_skew", size_skew, 0, 10, "[]")

    def assign(self, samples: Samples, rng: RandomState) -> Rows:
        classes = _classes(samples, self)
        if self.classes_per_client > len(classes):
            raise ValueError(f"`classes_per_client` is {self.classes_per_client}. Give at most {len(classes)}.")
        total = self.num_clients * self.classes_per_client
        if total < len(classes):
            advice = "Raise `num_clients` or `classes_per_client`."
            raise ValueError(f"{total} shards cannot cover {len(classes)} classes. {advice}")
        sizes = np.array([len(rows) for rows in classes])
        shards = np.full(len(classes), total // len(classes))
        shards[np.argsort(-sizes, kind="stable")[: total % len(classes)]] += 1
        if (short := np.flatnonzero(sizes < shards)).size:
            cause = f"A class of {sizes[short[0]]} samples cannot be cut into {shards[short[0]]} shards."
            raise ValueError(f"{cause} Lower `num_clients` or `classes_per_client`, or use the Dirichlet partition.")
        held = np.zeros((len(classes), self.num_clients), dtype=np.int64)
        np.add.at(held, (self._hands(shards, rng), np.arange(self.num_clients)[:, None]), 1)
        scale = rng.lognormal(0, self.size_skew, self.num_clients)
        counts = [row + apportion(size - row.sum(), row * scale) for size, row in zip(sizes, held, strict=True)]
        return deal(classes, np.stack(counts), rng)

    def _hands(self, shards: np.ndarray, rng: RandomState) -> np.ndarray:
        """The class of each shard of each client."""
        if not self.distinct:
            return rng.permutation(np.repeat(np.arange(len(shards)), shards)).reshape(self.num_clients, -1)
        left, hands = shards.copy(), []
        for _ in range(self.num_clients):  # Taking from the classes with most shards left never runs into a repeat.
            hands.append(np.argsort(rng.random_sample(len(left)) - left, kind="stable")[: self.classes_per_client])
            left[hands[-1]] -= 1
        return np.stack(hands)


class Dirichlet(Partition):
    """Each class is shared among the clients in proportions drawn from Dir(α).

    Nothing is drawn twice: a client that ends up too small is topped up from the largest ones.

    Args:
        num_clients: The number of clients.
        alpha: The concentration. The smaller it is, the fewer classes a client sees.
        min_size: The fewest samples that a client is dealt. The default is 10, or as many as there are for each.
        balance: Give no further class to a client that has reached the mean size, as PFLlib does.
    """

    def __init__(
        self, num_clients: int = 100, alpha: float = 0.5, min_size: int | None = None, balance: bool = False
    ) -> None:
        self.num_clients = check_count("num_clients", num_clients)
        self.alpha = check_positive("alpha", alpha)
        self.min_size = check_optional_count("min_size", min_size)
        self.balance = balance

    def assign(self, samples: Samples, rng: RandomState) -> Rows:
        classes = _classes(samples, self)
        mean_size = len(samples) // self.num_clients
        least = self.min_size or min(10, mean_size)
        if least > mean_size:
            raise ValueError(f"`min_size` is {least}. Give at most {mean_size}, or lower `num_clients`.")
        counts = np.zeros((len(classes), self.num_clients), dtype=np.int64)
        sizes = np.zeros(self.num_clients, dtype=np.int64)
        for label, rows in enumerate(classes):
            # Gamma(α) is Gamma(α + 1) · U^(1/α). Taken in logarithms, it does not underflow for a small α.
            shares = np.log(rng.standard_gamma(self.alpha + 1, self.num_clients))
            shares -= rng.standard_exponential(self.num_clients) / max(self.alpha, 1e-300)
            if self.balance:
                shares[sizes >= len(samples) / self.num_clients] = -np.inf
            counts[label] = apportion(len(rows), np.exp(shares - shares.max()))
            sizes += counts[label]
        for client in np.flatnonzero(sizes < least):
            while sizes[client] < least:
                donor = sizes.argmax()
                largest = counts[:, donor].argmax()
                moved = min(least - sizes[client], sizes[donor] - least, counts[largest, donor])
                counts[largest, [donor, client]] += -moved, moved
                sizes[[donor, client]] += -moved, moved
        return deal(classes, counts, rng)


class Natural(Partition):
    """Each sample stays with the client that it comes from: a writer, an author, a site.

    Args:
        num_clients: Keep this many clients, drawn at random. The default keeps all.
        min_samples: Leave out clients with fewer samples than this, not counting an official test set.
    """

    def __init__(self, num_clients: int | None = None, min_samples: int = 1) -> None:
        self.num_clients = check_optional_count("num_clients", num_clients)
        self.min_samples = check_count("min_samples", min_samples)

    def assign(self, samples: Samples, rng: RandomState) -> Rows:
        if samples.owners is None:
            raise ValueError("This data does not say whose each sample is. Use the partition IID, Shards or Dirichlet.")
        everyone = group_rows(samples.owners)
        held = {client: rows for client, rows in everyone.items() if len(rows) >= self.min_samples}
        if len(held) < (self.num_clients or 1):
            cause = f"{len(held):,} of {len(everyone):,} clients have at least {self.min_samples} samples."
            raise ValueError(f"{cause} Lower `min_samples`{' or `num_clients`' if self.num_clients else ''}.")
        if small := [client for client in everyone if client not in held]:
            message = "Left out %d of %d clients, which have fewer than %d samples: %s"
            log.warning(message, len(small), len(everyone), self.min_samples, small[:5])
        if self.num_clients is None:
            return held
        ids = sorted(held, key=natural_key)
        return {ids[position]: held[ids[position]] for position in rng.permutation(len(ids))[: self.num_clients]}

    def assign_test(self, train: Samples, held: Rows, test: Samples, rng: RandomState) -> Rows:
        if test.owners is None or train.owners is None:
            return super().assign_test(train, held, test, rng)
        owned, known = group_rows(test.owners), set(train.owners)
        strangers = [client for client in owned if client not in known]
        if strangers and len(strangers) == len(owned):
            raise ValueError(
                f"No client of the test data {strangers[:5]} is in the training data, so no personal model can "
                "be scored. Give each test sample the id of a client that trains. To score clients that do not train, "
                "give the test data to `plfed adapt`."
            )
        if strangers:
            log.warning("Left out %d clients that have test data only: %s", len(strangers), strangers[:5])
        return {client: owned[client] for client in held if client in owned}


def _set_aside(train: Samples, held: Rows, hold_out: HoldOut) -> tuple[Rows, Rows]:
    labels = train.labels
    groups = None if train.groups is None else {c: train.groups[rows] for c, rows in held.items()}
    kept, aside = divide(held, lambda c, rows: hold_out(c, len(rows), None if labels is None else labels[rows]), groups)
    return kept, aside


def _classes(samples: Samples, partition: Shards | Dirichlet) -> list[np.ndarray]:
    if samples.labels is None:
        raise ValueError(f"{type(partition).__name__} deals by class, and this data has none. Use IID or Natural.")
    _check_enough(samples, partition.num_clients)
    return list(group_rows(samples.labels).values())


def _check_enough(samples: Samples, num_clients: int) -> None:
    if num_clients > len(samples):
        raise ValueError(f"`num_clients` is {num_clients:,}, but there are {len(samples):,} samples. Lower it.")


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
        held, aside = _listed_rows(self.path, stored, train, test)
        if aside is None and test is not None:
            aside = self.assign_test(train, held, test, numpy_generator(seed, "partition"))
        return _set_aside(train, held, hold_out) if aside is None else (held, aside)

    def _own_rows(self, stored: dict[str, Any], train: Samples, test: Samples | None) -> tuple[Rows, Rows]:
        if (version := stored.get("format_version")) != FORMAT_VERSION:
            raise ValueError(f"{self.path} has format version {version!r}, not {FORMAT_VERSION}. Write it again.")
        if stored.get("fingerprint") != _digest([stored.get(key) for key in ("samples", "train", "test")]):
            raise ValueError(f"{self.path} was changed after it was written. Write it again with `plfed partition`.")
        if stored["samples"] != _samples_digest(train, test):
            advice = "Give the same data options (such as `classes` and `merge_splits`) as when it was written."
            raise ValueError(f"{self.path} was made for other samples, or for these in another order. {advice}")
        kept, aside = ({c: np.array(rows, np.int64) for c, rows in stored[name].items()} for name in ("train", "test"))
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
    found = [(len(part), part.labels, part.owners) for part in parts if part is not None]
    return _digest([[size, *(None if own is None else list(map(str, own)) for own in rest)] for size, *rest in found])


def _digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:16]


def _listed_rows(path: Path, stored: Any, train: Samples, test: Samples | None) -> tuple[Rows, Rows | None]:
    """Each client's training rows, and its test rows if the file lists any: of ``test``, or else of ``train``."""
    splits = _by_split(path, stored)
    kept = _checked(path, splits["train"], train, "training")
    aside = _checked(path, splits["test"], test or train, "test") if splits.get("test") else None
    if strangers := [client for client in aside or () if client not in kept]:
        raise ValueError(f"{path} gives client {strangers[0]!r} test rows only. Give it training rows, or remove it.")
    by_source = [[kept, aside or {}]] if test is None else [[kept], [aside or {}]]
    for groups in by_source:
        rows = np.concatenate([np.arange(0), *(own for group in groups for own in group.values())])
        if len(rows) and (uses := np.bincount(rows)).max() > 1:
            holders = [client for group in groups for client, own in group.items() if uses.argmax() in own]
            raise ValueError(f"{path} lists a row more than once, under {holders}. Give each to one client and split.")
    if unused := len(train) - sum(len(own) for group in by_source[0] for own in group.values()):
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
            limit = f"the source has the rows 0 to {len(positions) - 1}. Count from 0, without the header"
            raise ValueError(f"{path}: client {client!r} has the {what} row {wrong[0]}, and {limit}.")
        own = np.sort(positions[np.array(rows, dtype=np.int64)])
        absent += int((own < 0).sum())
        if (own >= 0).any():
            held[client] = own[own >= 0]
    if absent:
        log.warning("%s lists %d %s rows that the source leaves out, as for want of a label.", path, absent, what)
    if empty := [client for client in listed if client not in held and what == "training"]:
        log.warning("%s: left out %d clients without training rows, such as %r.", path, len(empty), empty[0])
    return held
