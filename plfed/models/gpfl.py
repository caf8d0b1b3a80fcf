"""Features that are conditioned on a client's classes, as GPFL trains."""

from typing import Any

import torch
from torch import Tensor, nn

from plfed.data.info import DataInfo
from plfed.models.around_body import AroundBody


class ConditionedBody(nn.Module):
    """All that GPFL shares: the ``encoder`` φ, the ``table`` T with a row a class, and the networks γ and β."""

    def __init__(self, encoder: nn.Module, width: int, classes: int) -> None:
        super().__init__()
        self.encoder, self.table = encoder, nn.Parameter(torch.randn(classes, width))
        self.gamma, self.beta = (nn.Sequential(nn.Linear(width, width), nn.ReLU(), nn.LayerNorm(width)) for _ in "γβ")

    def transform(self, features: Tensor, context: Tensor) -> Tensor:
        """t(z, s) = ReLU((1 + γ(s)) ⊙ z + β(s)), for ``[..., 1, D]`` contexts s."""
        return ((1 + self.gamma(context)) * features + self.beta(context)).relu()


class GPFLModel(AroundBody):
    """h(t(φ(x), s)): a linear head on features that a client's context s scales and shifts.

    The context is a buffer of the head, so it is part of each client's state dict.
    """

    body: ConditionedBody
    _needs_classes = True

    def layers(self, info: DataInfo, outputs: int) -> tuple[nn.Module, nn.Sequential]:
        encoder, width = self.encoder(info)
        body, head = ConditionedBody(encoder, width, outputs), nn.Sequential(nn.Linear(width, outputs))
        head.register_buffer("context", body.table.detach().mean(0, keepdim=True))
        return body, head

    def forward(self, inputs: Any) -> Tensor:
        return self.head(self.body.transform(self.body.encoder(inputs), self.head.context))  # type: ignore[arg-type]
