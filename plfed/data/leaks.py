"""Finds test samples that are in the training data too, and tells a leak from repeats that chance explains."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plfed.data.clients import Clients
from plfed.data.samples.batches import split_batch, take
from plfed.data.samples.fingerprint import input_digests
from plfed.data.samples.tensors import tensor_rows
from plfed.utils.seeding import numpy_generator

_MAX_SHUFFLED_VALUES = 10**8


def describe_overlap(groups: Sequence[Clients]) -> list[str]:
    """A line, if the input of any test sample is also that of a training sample."""
    training = {client: dataset for group in groups for client, dataset in group.train.items()}
    trained = {client: Counter(input_digests(dataset)) for client, dataset in training.items()}
    anywhere: Counter[bytes] = Counter()
    for digests in trained.values():
        anywhere.update(digests)
    shared: Counter[str] = Counter()
    own = tested = 0
    for client, dataset in (pair for group in groups for pair in group.test.items()):
        repeated = [digest for digest in input_digests(dataset) if digest in anywhere]
        shared[client], tested = len(repeated), tested + len(dataset)
        own += sum(digest in trained[client] for digest in repeated)
    if not (count := shared.total()):
        return []
    found = f"{count:,} test samples have the same input as a training sample"
    # Without a leak, a test sample repeats a training sample as often as a training sample repeats another.
    rate = _share_repeated(np.fromiter(anywhere.values(), int))
    spread = (tested * rate * (1 - rate) * (1 + 2 * tested / anywhere.total())) ** 0.5
    if rate and count <= tested * rate + 4 * spread + 1 and rate <= 3 * _rate_by_chance(list(training.values())):
        return [f"{found}. The inputs are so coarse that chance explains it: {tested * rate:,.0f} are to be expected."]
    return [
        f"Warning: {found}, {own:,} of them at the same client. Client {shared.most_common(1)[0][0]!r} has the most. "
        "Test scores may be too high."
    ]


def _share_repeated(counts: np.ndarray) -> float:
    return float(counts[counts > 1].sum() / counts.sum())


def _rate_by_chance(datasets: list[Any]) -> float:
    """The share of training rows that repeat once each column is shuffled, which undoes the copying of whole rows.

    Columns of two values stay together, as a one-hot category spans several. Inputs that are no flat rows give 0.
    """
    if any(tensor_rows(dataset) is None for dataset in datasets):
        return 0.0
    first = split_batch(take(datasets[0], [0]))[0]
    if (
        not isinstance(first, Tensor)
        or first.ndim > 2
        or first.numel() * sum(map(len, datasets)) > _MAX_SHUFFLED_VALUES
    ):
        return 0.0
    inputs = torch.cat([split_batch(take(dataset, range(len(dataset))))[0] for dataset in datasets])
    rows, rng = inputs.float().reshape(len(inputs), -1).numpy(force=True), numpy_generator(0, "leaks")
    for column in rows.T:
        if len(np.unique(column)) > 2:
            rng.shuffle(column)
    return _share_repeated(np.unique(rows.view(f"V{rows[0].nbytes}"), return_counts=True)[1])
