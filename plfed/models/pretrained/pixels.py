"""Gives a pretrained network its images as it was trained on them."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from plfed.data.info import DataInfo


class Pixels(nn.Module):
    """Takes a batch of images back to 8-bit colour, and then through the model's own ``preprocess``, if it is given.

    The images are 8-bit, or in [0, 1], or normalised by the data module that :meth:`expect` was told of.
    """

    def __init__(self, preprocess: Callable[[Tensor], Tensor] | None, channels: int = 3) -> None:
        super().__init__()
        self.preprocess, self.channels = preprocess, channels
        self._normalised: tuple[tuple[float, ...], tuple[float, ...]] | None = None

    def expect(self, info: DataInfo, name: str) -> None:
        if len(shape := tuple(info.input_shape)) != 3 or shape[0] not in (1, self.channels):
            raise ValueError(
                f"{name} takes images of 1 or {self.channels} channels, and the inputs have shape {shape}. Give it a "
                "source of images, such as ImageFolder."
            )
        self._normalised = (info.pixel_mean, info.pixel_std) if info.pixel_mean and info.pixel_std else None

    def forward(self, images: Tensor) -> Tensor:
        if self.preprocess is None:
            return images.expand(-1, self.channels, -1, -1)
        return self.preprocess(self._as_bytes(images).expand(-1, self.channels, -1, -1))

    def _as_bytes(self, images: Tensor) -> Tensor:
        if images.dtype == torch.uint8:
            return images
        if self._normalised is not None:
            mean, std = (images.new_tensor(values).view(-1, 1, 1) for values in self._normalised)
            images = images * std + mean
        elif not torch.compiler.is_exporting() and (images.min() < -1e-3 or images.max() > 1 + 1e-3):
            raise ValueError(
                "The model normalises images itself, and these are not in [0, 1]. Give it 8-bit pixels or values in "
                "[0, 1]; or set `preprocess=False` for images that are prepared already."
            )
        return (images * 255).round().clamp(0, 255).to(torch.uint8)
