"""The areas under the ROC and precision-recall curves, exactly, for many clients and classes at once."""

import torch
from torch import Tensor

_VALUES_AT_ONCE = 2**21


def curve_areas(
    scores: Tensor, positive: Tensor, negative: Tensor, owners: Tensor, clients: int
) -> tuple[Tensor, Tensor]:
    """AUROC and average precision, each ``[clients, classes]``, and NaN where they are undefined.

    AUROC is the chance that a positive scores above a negative, with half for a tie. Average precision is the mean,
    over the positives, of the precision among the samples that score at least as high.

    Args:
        scores: ``[samples, classes]``, in any scale that keeps their order.
        positive: 1.0 where a sample is of a class, and otherwise 0.0.
        negative: 1.0 where it is not. An ignored sample is neither.
        owners: The client of each sample.
        clients: The number of clients.

    >>> positive, owners = torch.tensor([[0.0], [1], [0], [1]]), torch.zeros(4, dtype=torch.long)
    >>> curve_areas(torch.tensor([[1.0], [2], [3], [4]]), positive, 1 - positive, owners, 1)
    (tensor([[0.7500]]), tensor([[0.8333]]))
    """
    width = max(1, _VALUES_AT_ONCE // max(len(scores), 1))
    chunks = zip(*(tensor.split(width, 1) for tensor in (scores, positive, negative)), strict=True)
    roc, precision = zip(*(_areas(s.T, p.T, n.T, owners, clients) for s, p, n in chunks), strict=True)
    return torch.cat(roc).T, torch.cat(precision).T


def _areas(scores: Tensor, positive: Tensor, negative: Tensor, owners: Tensor, clients: int) -> tuple[Tensor, Tensor]:
    order = scores.contiguous().argsort(dim=1, descending=True)
    if clients > 1:
        order = order.gather(1, owners[order].argsort(dim=1, stable=True))
    scores, owners = scores.gather(1, order), owners[order]
    positive, negative = positive.gather(1, order).where(~scores.isnan(), torch.nan), negative.gather(1, order)
    starts = (scores != scores.roll(1, 1)) | (owners != owners.roll(1, 1))
    starts[:, :1] = False
    ties = starts.cumsum(1)

    def by_client(values: Tensor) -> Tensor:
        return values.new_zeros(len(values), clients).scatter_add_(1, owners, values)

    def counted(members: Tensor) -> tuple[Tensor, Tensor]:
        """For each sample, the members of its own client that score at least as high, and those that tie with it."""
        members = members.nan_to_num(0)  # One client's NaN must not reach the running sums of the next.
        tied, totals = torch.zeros_like(members).scatter_add_(1, ties, members), by_client(members)
        earlier_clients = (totals.cumsum(1) - totals).gather(1, owners)
        return tied.cumsum(1).gather(1, ties) - earlier_clients, tied.gather(1, ties)

    (hits, tied_hits), (false_alarms, _), positives = counted(positive), counted(negative), by_client(positive)
    roc = by_client(negative * (hits - tied_hits / 2)) / (positives * by_client(negative))
    return roc, by_client(positive * hits / (hits + false_alarms).clamp(min=1)) / positives
