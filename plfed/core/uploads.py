"""Gathers what clients send: summed as it arrives, then across ranks in one flat reduction."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from plfed.cluster.ranks import Ranks
from plfed.core.weights import Part, State, Weights, count_bytes, flatten_state, map_state, parts_of, unflatten_state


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
    _sums: State = field(default_factory=dict)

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


class Collector:
    """One rank's share of an exchange. Its memory grows with the cohort only for uploads that are ``stacked``."""

    def __init__(
        self,
        clients: Sequence[int],
        sizes: Sequence[int],
        weighting: str,
        stacked: Collection[str],
        summed: Collection[str] = (),
    ) -> None:
        self._clients, self._stacked, self._summed = list(clients), stacked, set(summed) - set(stacked)
        self._row = {client: row for row, client in enumerate(clients)}
        self._sizes = torch.tensor([sizes[client] for client in clients], dtype=torch.float64)
        self._weights = self._sizes if weighting == "samples" else torch.ones_like(self._sizes)
        self._totals: dict[str, Tensor] = {}
        self._parts: dict[str, list[str] | None] = {}
        self._dtypes: dict[str, torch.dtype] = {}

    def add(self, clients: Sequence[int], upload: State) -> None:
        rows = [self._row[client] for client in clients]
        self._parts = {key: None if part is None else sorted(part.names) for key, part in parts_of(upload).items()}
        for key, value in upload.items():
            for name, tensor in flatten_state({key: value}).items():
                self._dtypes[name] = tensor.dtype
                if key in self._stacked:
                    exact = tensor if tensor.is_floating_point() else tensor.cpu().double()
                    if name not in self._totals:
                        self._totals[name] = exact.new_zeros(len(self._clients), *tensor.shape[1:])
                    self._totals[name][rows] = exact
                else:
                    total = _weighted_sum(tensor, torch.ones(len(rows)) if key in self._summed else self._weights[rows])
                    self._totals[name] = self._totals[name].add_(total) if name in self._totals else total

    def header(self) -> dict[str, Any]:
        """What an idle rank needs to join the reduction. Integers travel here, where they stay exact."""
        return {
            "parts": self._parts,
            "forms": {name: (total.shape, self._dtypes[name]) for name, total in self._totals.items()},
            "integers": {name: t for name, t in self._totals.items() if not self._dtypes[name].is_floating_point},
        }

    def finish(self, ranks: Ranks, headers: list[dict[str, Any]], answered: set[int], like: Weights) -> Uploads:
        """Sum over ranks, given every rank's header."""
        header = max(headers, key=lambda candidate: len(candidate["forms"]))
        floats = {
            name: self._totals[name] if name in self._totals else like.params.new_zeros(shape, dtype=dtype)
            for name, (shape, dtype) in sorted(header["forms"].items())
            if dtype.is_floating_point
        }
        totals = ranks.sum(floats)
        totals |= {name: sum(h["integers"].get(name, 0) for h in headers) for name in header["integers"]}

        rows = [row for row, client in enumerate(self._clients) if client in answered]
        weight = float(self._weights[rows].sum())
        parts: dict[str, Part | None] = {k: None if n is None else like.part.of(n) for k, n in header["parts"].items()}
        for key, value in unflatten_state(totals, parts).items():
            for name, total in flatten_state({key: value}).items():
                if key in self._stacked:
                    total = total[rows] if len(rows) < len(self._clients) else total
                elif key not in self._summed:
                    total = total.div_(weight)
                dtype = header["forms"][name][1]
                dtype = torch.int64 if key in self._summed and not dtype.is_floating_point else dtype
                totals[name] = _like(total, dtype).to(like.params.device)
        state = unflatten_state(totals, parts)
        return Uploads(
            [self._clients[row] for row in rows],
            self._sizes[rows].to(like.params),
            self._weights[rows],
            {key: value for key, value in state.items() if key not in self._stacked and key not in self._summed},
            {key: value for key, value in state.items() if key in self._stacked},
            {key: value for key, value in state.items() if key in self._summed},
        )
