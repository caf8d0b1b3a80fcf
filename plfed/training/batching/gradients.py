"""Linear layers' weight gradients as products that are never written out, as that takes longer than computing them."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

SMALLEST_TAPPED = 8192  # Values in a weight. For fewer, the tap costs more than it saves.


class Outer(NamedTuple):
    """A linear layer's weight gradient, ``deltaᵀ inputs``, left unmultiplied so that a step can add it in one pass."""

    delta: Tensor
    inputs: Tensor


Gradient = Tensor | Outer


def as_tensor(gradient: Gradient) -> Tensor:
    return torch.bmm(gradient.delta.mT, gradient.inputs) if isinstance(gradient, Outer) else gradient


def multiplied_if_small(gradient: Any) -> Any:
    """Multiplying into a cohort's rows saves a copy but goes client by client, so it pays only for large layers."""
    if isinstance(gradient, Outer) and gradient.delta.shape[-1] * gradient.inputs.shape[-1] < SMALLEST_TAPPED:
        return as_tensor(gradient)
    return gradient
