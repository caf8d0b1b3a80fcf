"""What a model needs in order to predict numbers: an output scale."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn


class Rescale(nn.Module):
    """``mean + std * x``: lets the layers before it work near unit scale, whatever the targets' units."""

    mean: Tensor
    std: Tensor

    def __init__(self, mean: Sequence[float], std: Sequence[float], dtype: torch.dtype | None = None) -> None:
        super().__init__()
        self.register_buffer("mean", torch.tensor(mean, dtype=dtype))
        self.register_buffer("std", torch.tensor(std, dtype=dtype))

    def forward(self, standardised: Tensor) -> Tensor:
        return self.mean + self.std * standardised
