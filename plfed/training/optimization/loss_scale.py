"""Loss scaling for float16. Where a client's gradients overflow, its scale falls and the pass is repeated."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from plfed.training.module.binding import BoundModule

INITIAL_LOSS_SCALE = 2.0**16
SMALLEST_LOSS_SCALE = 2.0**-6


class LossScale:
    """A scale for each client, as many as ``zeros`` has."""

    def __init__(self, model: BoundModule, zeros: Tensor) -> None:
        self._model, self.values = model, zeros + INITIAL_LOSS_SCALE

    def lower(self, rows: slice, gradients: Iterable[Tensor]) -> bool:
        """Lower the scale of each of ``rows`` whose ``gradients`` overflowed, and say whether any did."""
        scales = self.values[rows]
        total = sum((own.reshape(len(scales), -1).sum(1) for own in gradients), torch.zeros_like(scales))
        overflowed = ~total.isfinite() & (scales > SMALLEST_LOSS_SCALE)
        scales.copy_(torch.where(overflowed, scales / 4, scales))
        return bool(overflowed.any())

    @contextmanager
    def scaled(self, loss: Tensor) -> Iterator[Tensor]:
        """One client's ``loss``, scaled for the block's backward pass. What that adds to the gradients is unscaled."""
        model, (scale,) = self._model, self.values
        earlier = model.take_gradients()
        found = self._try(loss * scale)
        while self.lower(slice(0, 1), (own.to_dense() for own in found.values())):
            found = self._try(loss * scale)
        if model.hooks.among(("on_before_backward", "backward")) or not model.module.automatic_optimization:
            yield loss * scale
            found = model.take_gradients()
        else:
            yield loss.detach().requires_grad_()  # The pass that succeeded need not be repeated.
        for parameter, gradient in earlier.items():
            parameter.grad = gradient
        for parameter, gradient in found.items():
            parameter.grad = gradient / scale + earlier[parameter] if parameter in earlier else gradient / scale

    def _try(self, scaled: Tensor) -> dict[Tensor, Tensor]:
        with self._model.backward_pass():
            scaled.backward(retain_graph=True)
        return self._model.take_gradients()
