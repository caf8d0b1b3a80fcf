"""Finds test samples that are in the training data too, and tells a leak from repeats that chance explains."""

import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Subset

from plfed.data.clients import Clients, only, tensor_rows
from plfed.data.samples.contents import raw_bytes, value_bytes
from plfed.utils.seeding import numpy_generator

log = logging.getLogger("plfed")

_MAX_CLIENTS, _MAX_SHUFFLED_VALUES = 2000, 10**8


def report_leaks(clients: Clients) -> None:
    """Warn of a leak among the samples that are in memory. Of very many clients, some are looked at."""
    some = only(clients, list(clients.train)[:: 1 + len(clients.train) // _MAX_CLIENTS])
    readable = some.test and all(map(_in_memory, [*some.train.values(), *some.test.values()]))
    if readable and (line := describe_overlap([some], tolerated=0.01)).startswith("Warning: "):
        log.warning("%s", line.removeprefix("Warning: "))


def describe_overlap(groups: Sequence[Clients], tolerated: float = 0) -> str:
    """A line, if more than the share ``tolerated`` of the test samples have the input of a training sample."""
    training = {client: dataset for group in groups for client, dataset in group.train.items()}
    trained = {client: _digests(dataset) for client, dataset in training.items()}
    anywhere = Counter(digest for digests in trained.values() for digest in digests)
    shared: Counter[str] = Counter()
    own = tested = 0
    for client, dataset in (pair for group in groups for pair in group.test.items()):
        repeated = [digest for digest in _digests(dataset) if digest in anywhere]
        shared[client], tested = len(repeated), tested + len(dataset)
        own += sum(map(set(trained.get(client, ())).__contains__, repeated))
    if (count := shared.total()) <= tolerated * tested:
        return ""
    found = f"{count:,} test samples have the same input as a training sample"
    # Without a leak, a test sample repeats a training sample as often as a training sample repeats another.
    rate = _share_repeated(np.fromiter(anywhere.values(), int))
    spread = (tested * rate * (1 - rate) * (1 + 2 * tested / anywhere.total())) ** 0.5
    if rate and count <= tested * rate + 4 * spread + 1 and rate <= 3 * _rate_by_chance(list(training.values())):
        return f"{found}. The inputs are so coarse that chance explains it: {tested * rate:,.0f} are to be expected."
    where = f"{own:,} of them at the same client. Client {shared.most_common(1)[0][0]!r} has the most"
    return f"Warning: {found}, {where}. Test scores may be too high."


def _in_memory(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _in_memory(dataset.dataset)
    rows = tensor_rows(dataset)
    return type(dataset) in (list, tuple) if rows is None else all(own.layout == torch.strided for own in rows.columns)


def _inputs(sample: Any) -> Any:
    """A sample without its target, where that is the last of several parts."""
    return sample[:-1] if isinstance(sample, tuple | list) and len(sample) > 1 else sample


def _input_rows(dataset: Any) -> list[np.ndarray] | None:
    """The inputs of a dataset of tensors, each as a matrix with a row a sample."""
    if (rows := tensor_rows(dataset)) is None or not len(dataset):
        return None
    sample = _inputs(rows.sample(list(rows.columns)))
    columns = sample.values() if isinstance(sample, Mapping) else sample
    return [raw_bytes(own if rows.index is None else own[rows.index]).reshape(len(dataset), -1) for own in columns]


def _digests(dataset: Any) -> list[int]:
    """A digest of each sample's input. Inputs of an unknown type are passed over."""
    if (columns := _input_rows(dataset)) is not None:
        return list(map(hash, zip(*(map(np.ndarray.tobytes, column) for column in columns), strict=True)))
    samples = (b"".join(value_bytes(_inputs(dataset[row]))) for row in range(len(dataset)))
    return [hash((sample,)) for sample in samples if sample]


def _share_repeated(counts: np.ndarray) -> float:
    return float(counts[counts > 1].sum() / counts.sum())


def _rate_by_chance(datasets: list[Any]) -> float:
    """The share of training rows that repeat once each column is shuffled, which undoes the copying of whole rows.

    Columns of two values stay together, as a one-hot category spans several. Inputs that are no flat rows give 0.
    """
    shapes = {None if own is None else own.columns[0].shape[1:] for own in map(tensor_rows, datasets)}
    if len(shapes) > 1 or (shape := shapes.pop()) is None or len(shape) > 1:
        return 0.0
    if shape.numel() * sum(map(len, datasets)) > _MAX_SHUFFLED_VALUES:
        return 0.0
    rows, rng = np.concatenate([own[0] for own in map(_input_rows, datasets) if own]), numpy_generator(0, "leaks")
    for column in rows.T:
        if len(np.unique(column)) > 2:
            rng.shuffle(column)
    return _share_repeated(np.unique(rows.view(f"V{rows[0].nbytes}"), return_counts=True)[1])
