"""Gives a pretrained network its images as it was trained on them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from plfed.data.info import DataInfo
from plfed.utils.devices import is_host, upload
from plfed.utils.internals import assert_later

_NOT_PIXELS = (
    "The model normalises images itself, and these are not in [0, 1]. Give it 8-bit pixels or values in [0, 1]; or set "
    "`preprocess=False` for images that are prepared already."
)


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
            mean, std = _by_channel(self._normalised, images)
            images = images * std + mean
        elif not torch.compiler.is_exporting():
            fits = (images.min() >= -1e-3) & (images.max() <= 1 + 1e-3)
            if not is_host(images.device):
                assert_later(fits, _NOT_PIXELS)
            elif not fits:
                raise ValueError(_NOT_PIXELS)
        return (images * 255).round().clamp(0, 255).to(torch.uint8)


@dataclass
class Preprocess:
    """Resizes 8-bit images, and normalises them."""

    resize: Callable[[Tensor], Tensor]
    mean: Sequence[float]
    std: Sequence[float]

    def __call__(self, pixels: Tensor) -> Tensor:
        images = self.resize(pixels) / 255
        mean, std = _by_channel((self.mean, self.std), images)
        return (images - mean) / std


class Cast(nn.Module):
    """Brings images to the type of the network's first layer."""

    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        vars(self)["network"] = network

    def forward(self, images: Tensor) -> Tensor:
        return images.to(next(vars(self)["network"].parameters()).dtype)


def _by_channel(rows: Sequence[Sequence[float]], like: Tensor) -> list[Tensor]:
    return [upload(torch.tensor(row, dtype=like.dtype), like.device).view(-1, 1, 1) for row in rows]
