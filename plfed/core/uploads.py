"""Gathers what clients send: summed at each site as it arrives, and then over the sites' replies."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from plfed.core.messages import Reply, Request
from plfed.core.weights import State, Weights, count_bytes, flatten_state, map_state, parts_of, unflatten_state


@dataclass
class Uploads:
    """What the clients of one exchange sent. Its length is their number.

    Attributes:
        clients: The indices of the clients that answered, in the order in which they were asked.
        sizes: Their numbers of training samples, ``[m]``.
    """

    clients: list[int]
    sizes: Tensor
    _weights: Tensor
    _means: State
    _stacks: State
    _sums: State

    def __len__(self) -> int:
        return len(self.clients)

    def mean(self, key: str) -> Any:
        """The mean of an upload under the aggregator's ``weighting``. Integer buffers are rounded."""
        if key in self._means:
            return self._means[key]
        return map_state({key: self.stack(key)}, lambda rows: _mean(rows, self._weights))[key]

    def sum(self, key: str) -> Any:
        """The plain sum of an upload that is among the aggregator's ``summed`` or ``stacked``."""
        if key in self._sums:
            return self._sums[key]
        if key in self._means:
            raise KeyError(f"The sum of the upload {key!r} is not available. Add it to the aggregator's `summed`.")
        return map_state({key: self.stack(key)}, lambda rows: rows.sum(0))[key]

    def stack(self, key: str) -> Any:
        """An upload with a row for each of :attr:`clients`."""
        if key not in self._stacks:
            sent = key in self._means or key in self._sums
            hint = "Add it to the aggregator's `stacked`" if sent else "Return it from `local_update`"
            raise KeyError(f"The upload {key!r} is not available. {hint}.")
        return self._stacks[key]


def count_upload(upload: State, sparse: Collection[str]) -> int:
    """An upload's bytes. Of a ``sparse`` one, ``[C, rows, ...]``, the rows of zeros are not sent."""
    thinned = [upload[key] for key in sparse if key in upload]
    unsent = sum(int((~t.reshape(*t.shape[:2], -1).any(2)).sum()) * t[0, 0].nbytes for t in thinned)
    return count_bytes(upload) - unsent


def average(models: Sequence[Weights], weights: Sequence[float]) -> Weights:
    """The weighted mean of single models, buffers too."""
    shares, flat = torch.tensor(weights, dtype=torch.float64), [flatten_state({"model": model}) for model in models]
    means = {name: _mean(torch.stack([own[name] for own in flat]), shares) for name in flat[0]}
    return unflatten_state(means, {"model": models[0].part})["model"]


def _mean(rows: Tensor, weights: Tensor) -> Tensor:
    return _like(_weighted_sum(rows, weights / weights.sum()), rows.dtype).to(rows.device)


def _weighted_sum(rows: Tensor, weights: Tensor) -> Tensor:
    rows = rows if rows.is_floating_point() else rows.cpu().double()
    return (weights.to(rows) @ rows.reshape(len(rows), -1)).view(rows.shape[1:])


def _like(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor if dtype.is_floating_point else tensor.round().to(dtype)


def add_upload(reply: Reply, request: Request, upload: State, rows: list[int], weights: Tensor) -> None:
    """Add what ``rows`` of the request's clients sent to ``reply``, which grows with them only if it is ``stacked``."""
    totals = reply.totals
    reply.parts = {key: None if part is None else sorted(part.names) for key, part in parts_of(upload).items()}
    for key, value in upload.items():
        for name, tensor in flatten_state({key: value}).items():
            reply.dtypes[name] = str(tensor.dtype).removeprefix("torch.")
            if key in request.stacked:
                exact = tensor if tensor.is_floating_point() else tensor.cpu().double()
                if name not in totals:
                    totals[name] = exact.new_zeros(len(request.clients), *tensor.shape[1:])
                totals[name][rows] = exact
            else:
                total = _weighted_sum(tensor, torch.ones(len(rows)) if key in request.summed else weights[rows])
                totals[name] = totals[name].add_(total) if name in totals else total


def weights_of(request: Request, clients: Sequence[int], sizes: Sequence[int]) -> Tensor:
    by_samples = request.weighting == "samples"
    return torch.tensor([sizes[client] if by_samples else 1 for client in clients], dtype=torch.float64)


def join_replies(request: Request, replies: Sequence[Reply], sizes: Sequence[int], like: Weights) -> Uploads:
    """What the clients that answered ``request`` have sent, in the order in which they were asked."""
    replies = [reply for reply in replies if len(reply.diverged) < len(reply.clients)]
    position = {client: row for row, client in enumerate(client for reply in replies for client in reply.clients)}
    answered = position.keys() - {client for reply in replies for client in reply.diverged}
    clients, first = [client for client in request.clients if client in answered], next(iter(replies), Reply([]))
    rows, weights = [position[client] for client in clients], weights_of(request, clients, sizes)
    parts = {key: None if names is None else like.part.of(names) for key, names in first.parts.items()}
    totals = {}
    for key, value in unflatten_state(first.totals, parts).items():
        for name in flatten_state({key: value}):
            shares, dtype = [reply.totals[name] for reply in replies], getattr(torch, first.dtypes[name])
            if key in request.stacked:
                total = torch.cat(shares) if len(shares) > 1 else shares[0]
                total = total if rows == list(position.values()) else total[rows]
            elif key in request.summed:
                total, dtype = sum(shares[1:], shares[0]), dtype if dtype.is_floating_point else torch.int64
            else:
                total = sum(shares[1:], shares[0]).div_(float(weights.sum()))
            totals[name] = _like(total, dtype).to(like.params.device)
    state = unflatten_state(totals, parts)
    stacks = {key: state.pop(key) for key in request.stacked if key in state}
    sums = {key: state.pop(key) for key in request.summed if key in state}
    own_sizes = torch.tensor([sizes[client] for client in clients], dtype=torch.float64).to(like.params)
    return Uploads(clients, own_sizes, weights, state, stacks, sums)
