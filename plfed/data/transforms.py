"""What is done to whole batches of 8-bit images."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from plfed.utils.devices import upload


class Normalize:
    """Turns whole-number pixels ``[N, C, H, W]`` into float32 ``(pixel / scale − mean) / std``, channel by channel."""

    def __init__(self, mean: Sequence[float] = (0.0,), std: Sequence[float] = (1.0,), scale: int = 255) -> None:
        self.mean, self.std, self.scale = tuple(mean), tuple(std), scale
        centre, spread = (torch.tensor(values, dtype=torch.float64).view(-1, 1, 1) for values in (mean, std))
        self._factor, self._shift = (1 / (scale * spread)).float(), (-centre / spread).float()

    def __call__(self, inputs: Tensor) -> Tensor:
        if self._factor.device != inputs.device:
            self._factor, self._shift = upload(self._factor, inputs.device), upload(self._shift, inputs.device)
        return inputs.to(torch.float32, copy=True).mul_(self._factor).add_(self._shift)

    def describe(self) -> dict[str, Any]:
        """The rule and its numbers, for use outside plfed."""
        numbers = {"scale": self.scale, "mean": [*self.mean], "std": [*self.std]}
        return {"formula": "(pixel / scale - mean) / std", **numbers}


class CropAndFlip:
    """Pads each image of ``[N, C, H, W]`` with ``fill``, crops it back at random, and mirrors it half the time."""

    def __init__(self, padding: int = 4, flip: bool = True, fill: int = 0) -> None:
        self.padding, self.flip, self.fill = padding, flip, fill

    def __call__(self, inputs: Tensor, generator: torch.Generator, *others: torch.Generator) -> Tensor:
        """With ``others``, each generator draws for an equal share of the images, in turn."""
        generators = generator, *others
        count, _, height, width = inputs.shape
        span = 2 * self.padding + 1
        # One even range serves the two offsets and the coin, so that one draw and one transfer are enough.
        drawn = [torch.randint(2 * span, (3, count // len(generators)), generator=own) for own in generators]
        draws = upload(torch.cat(drawn, 1), inputs.device)
        top, left, _ = draws // 2
        windows = F.pad(inputs, [self.padding] * 4, value=self.fill).unfold(2, height, 1).unfold(3, width, 1)
        crops = windows[torch.arange(count, device=inputs.device), :, top, left]
        return torch.where((draws[2] < span).view(-1, 1, 1, 1), crops.flip(3), crops) if self.flip else crops
