"""Models of linear layers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Any

from torch import nn

from plfed.data.info import DataInfo
from plfed.models.base import BuiltModel, check_sizes
from plfed.utils.checks import check_count, check_range


@dataclass
class DenseStack:
    """The linear layers that end a network, and where its head begins."""

    hidden: Sequence[int]
    head_layers: int
    dropout: float
    batch_norm: bool = False

    def __post_init__(self) -> None:
        self.hidden = check_sizes("hidden", self.hidden)
        check_range("dropout", self.dropout, 0, 1)
        if check_count("head_layers", self.head_layers) > len(self.hidden) + 1:
            raise ValueError(
                f"`head_layers` is {self.head_layers}, but the model's linear layers number {len(self.hidden) + 1}. "
                "Lower it, or add sizes to `hidden`."
            )

    def attach(self, stem: Sequence[nn.Module], features: int, outputs: int) -> tuple[nn.Sequential, nn.Sequential]:
        """The body and the head of a network that starts with ``stem``, which gives ``features`` values."""
        sizes = [features, *self.hidden]
        blocks: list[list[nn.Module]] = [list(stem)]
        for inputs, width in pairwise(sizes):
            blocks.append([nn.Linear(inputs, width), *([nn.BatchNorm1d(width)] if self.batch_norm else []), nn.ReLU()])
        if self.dropout:
            blocks[-1].append(nn.Dropout(self.dropout))
        blocks.append([nn.Linear(sizes[-1], outputs)])
        cut = len(blocks) - self.head_layers
        return nn.Sequential(*chain(*blocks[:cut])), nn.Sequential(*chain(*blocks[cut:]))


def flat_size(info: DataInfo) -> int:
    """The number of values in one input, which must not be text."""
    if info.vocab_size is not None:
        raise ValueError("The data is text, as token ids, and this model takes numbers. Use `--model LSTM`.")
    return math.prod(info.input_shape)


class Linear(BuiltModel):
    """Logistic or linear regression: one layer as the head, or the product of a shared and a personal matrix.

    Args:
        rank: The size of a linear representation, which the body then computes. Without it the body has no weights.
        bias: Whether the layers add a constant. Linear FedRep needs none.
    """

    def __init__(self, rank: int | None = None, bias: bool = True, **kwargs: Any) -> None:
        self.rank = None if rank is None else check_count("rank", rank)
        self.bias = bias
        super().__init__(**kwargs)

    def layers(self, info: DataInfo, outputs: int) -> tuple[nn.Module, nn.Sequential]:
        features = flat_size(info)
        body = nn.Sequential(nn.Flatten())
        if self.rank is not None:
            body.append(nn.Linear(features, self.rank, bias=self.bias))
        return body, nn.Sequential(nn.Linear(self.rank or features, outputs, bias=self.bias))


class MLP(BuiltModel):
    """Linear layers with ReLU between them, on flattened inputs.

    Args:
        hidden: The width of each hidden layer.
        head_layers: How many of the last linear layers form the head.
        dropout: The share of the last layer's inputs to drop in training.
        batch_norm: Whether each hidden layer is batch-normalised, as FedBN needs.
    """

    def __init__(
        self,
        hidden: Sequence[int] = (128, 64),
        head_layers: int = 1,
        dropout: float = 0.0,
        batch_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        self.dense = DenseStack(hidden, head_layers, dropout, batch_norm)
        super().__init__(**kwargs)

    def layers(self, info: DataInfo, outputs: int) -> tuple[nn.Module, nn.Sequential]:
        return self.dense.attach([nn.Flatten()], flat_size(info), outputs)
