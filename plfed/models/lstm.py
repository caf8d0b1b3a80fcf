"""A recurrent model of text."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from plfed.data.info import DataInfo
from plfed.models.base import BuiltModel
from plfed.models.dense import DenseStack
from plfed.utils.checks import check_count
from plfed.utils.devices import is_host


class LSTMLayer(nn.LSTM):
    """``nn.LSTM`` for weights that are slices of a client's one flat tensor."""

    def flatten_parameters(self) -> None:
        """Leave the weights where they are. On a GPU the stock layer moves them, away from the optimizer's tensor."""


class TextEncoder(nn.Module):
    """Turns ``[N, length]`` token ids into the LSTM's state after each row's last token. Padding is skipped."""

    def __init__(self, embedding: nn.Embedding, size: int, num_layers: int, padding_id: int | None) -> None:
        super().__init__()
        self.embedding = embedding
        self.lstm = LSTMLayer(embedding.embedding_dim, size, num_layers, batch_first=True)
        self.padding_id = padding_id

    def forward(self, tokens: Tensor) -> Tensor:
        tokens = tokens.long()
        if self.padding_id is None:
            return self.lstm(self.embedding(tokens))[0][:, -1]
        padding = tokens == self.padding_id
        lengths = (~padding).sum(1)
        # With all padding moved to the end, it cannot reach the states that are read.
        order = padding.argsort(dim=1, stable=True)
        if is_host(tokens.device):  # An accelerator would have to be waited for to learn the longest length.
            order = order[:, : max(int(lengths.max()), 1)]
        states = self.lstm(self.embedding(tokens.gather(1, order)))[0]
        return states[torch.arange(len(tokens), device=tokens.device), lengths - 1] * (lengths > 0).unsqueeze(1)


class LSTM(BuiltModel):
    """An embedding, an LSTM and linear layers: one prediction for each sequence of token ids.

    Where the data brings word vectors, they are the embedding. They are frozen, so they are never sent.

    Args:
        embedding_dim: The size of a learned embedding.
        hidden_size: The size of the LSTM's state.
        num_layers: The number of stacked LSTM layers.
        hidden: The width of each hidden linear layer after the LSTM.
        head_layers: How many of the last linear layers form the head.
        dropout: The share of the last layer's inputs to drop in training.
        vocab_size: The number of token ids, for data that does not say, or to build the layers without data.
        padding_id: The id that fills short sequences; ``None`` if every id is a token.
    """

    def __init__(
        self,
        embedding_dim: int = 32,
        hidden_size: int = 128,
        num_layers: int = 1,
        hidden: Sequence[int] = (),
        head_layers: int = 1,
        dropout: float = 0.0,
        vocab_size: int | None = None,
        padding_id: int | None = 0,
        **kwargs: Any,
    ) -> None:
        self.embedding_dim = check_count("embedding_dim", embedding_dim)
        self.hidden_size = check_count("hidden_size", hidden_size)
        self.num_layers = check_count("num_layers", num_layers)
        self.dense = DenseStack(hidden, head_layers, dropout)
        self.vocab_size = None if vocab_size is None else check_count("vocab_size", vocab_size)
        self.padding_id = None if padding_id is None else check_count("padding_id", padding_id, 0)
        if vocab_size is not None and kwargs.get("input_shape") is None:
            kwargs["input_shape"] = (1,)  # The layers do not depend on the sequences' length.
        super().__init__(**kwargs)

    def input_signature(self, info: DataInfo) -> tuple[int, int, bool]:
        """The embedding's rows and columns, and whether it is frozen."""
        if info.word_vectors is not None:
            return info.word_vectors.shape[0], info.word_vectors.shape[1], True
        if (size := info.vocab_size or self.vocab_size) is None or len(info.input_shape) != 1:
            raise ValueError(
                f"An LSTM takes sequences of token ids, and the data gives inputs of shape {info.input_shape} with no "
                "vocabulary. If they are token ids, set the model's `vocab_size`; otherwise use MLP or CNN."
            )
        return size, self.embedding_dim, False

    def layers(self, info: DataInfo, outputs: int) -> tuple[nn.Module, nn.Sequential]:
        rows, columns, frozen = self.input_signature(info)
        embedding = nn.Embedding(rows, columns).requires_grad_(not frozen)
        encoder = TextEncoder(embedding, self.hidden_size, self.num_layers, self.padding_id)
        return self.dense.attach([encoder], self.hidden_size, outputs)

    def build(self, info: DataInfo) -> None:
        super().build(info)
        # Another vocabulary of the same size keeps the layers, but needs its own vectors.
        if info.word_vectors is not None:
            self.body.get_parameter("0.embedding.weight").copy_(info.word_vectors)
