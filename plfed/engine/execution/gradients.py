"""Linear layers' weight gradients as products that are never written out, as that takes longer than computing them."""

from typing import NamedTuple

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
