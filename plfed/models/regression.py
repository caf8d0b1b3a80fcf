"""What a model needs in order to predict numbers: an output scale and scores."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchmetrics import MeanAbsoluteError, MeanSquaredError, Metric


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


class _SquaredError(MeanSquaredError):
    def update(self, preds: Tensor, target: Tensor) -> None:
        super().update(preds.flatten(), target.flatten())


class _AbsoluteError(MeanAbsoluteError):
    def update(self, preds: Tensor, target: Tensor) -> None:
        super().update(preds.flatten(), target.flatten())


def regression_metrics() -> dict[str, Metric]:
    """Root mean squared and mean absolute error. Targets may be ``[N]`` where outputs are ``[N, 1]``."""
    metrics = {"rmse": _SquaredError(squared=False), "mae": _AbsoluteError()}
    return {name: metric.set_dtype(torch.float64) for name, metric in metrics.items()}
