"""The small convolutional networks of the federated-learning papers."""

from collections.abc import Sequence
from typing import Any

from torch import nn

from plfed.data.info import DataInfo
from plfed.models.base import BuiltModel, check_sizes
from plfed.models.dense import DenseStack
from plfed.utils.checks import check_count


class CNN(BuiltModel):
    """Convolutions, each with 2×2 max-pooling and ReLU, then linear layers. The default is FedRep's for CIFAR-10.

    Args:
        channels: The output channels of each convolution.
        hidden: The width of each hidden linear layer.
        kernel_size: The side of the convolutions' kernels.
        padding: The zeros on each side of a convolution's input. By default there are none, unless the images would
            shrink to nothing; then there is half a kernel of them.
        head_layers: How many of the last linear layers form the head.
        dropout: The share of the last layer's inputs to drop in training.
        batch_norm: Whether each convolution is batch-normalised, as FedBN needs.
    """

    def __init__(
        self,
        channels: Sequence[int] = (64, 64),
        hidden: Sequence[int] = (120, 64),
        kernel_size: int = 5,
        padding: int | None = None,
        head_layers: int = 1,
        dropout: float = 0.0,
        batch_norm: bool = False,
        **kwargs: Any,
    ) -> None:
        self.channels = check_sizes("channels", channels)
        self.kernel_size = check_count("kernel_size", kernel_size)
        self.padding = None if padding is None else check_count("padding", padding, 0)
        self.batch_norm = batch_norm
        self.dense = DenseStack(hidden, head_layers, dropout)
        super().__init__(**kwargs)

    def layers(self, info: DataInfo, outputs: int) -> tuple[nn.Module, nn.Sequential]:
        shape = tuple(info.input_shape)
        if len(shape) not in (2, 3):
            raise ValueError(
                f"A CNN takes images of shape (channels, height, width), and the inputs have shape {shape}. "
                f"Use `--model {'MLP' if info.vocab_size is None else 'LSTM'}`."
            )
        depth, height, width = shape if len(shape) == 3 else (1, *shape)
        paddings = (0, self.kernel_size // 2) if self.padding is None else (self.padding,)
        if (padding := next((own for own in paddings if self._side(min(height, width), own)), None)) is None:
            raise ValueError(
                f"Images of {height}×{width} shrink to nothing in {len(self.channels)} convolutions with pooling. "
                "Give fewer `channels`, a smaller `kernel_size` or more `padding`."
            )
        stem: list[nn.Module] = [] if len(shape) == 3 else [nn.Unflatten(1, (1, height))]
        for channels in self.channels:
            stem.append(nn.Conv2d(depth, channels, self.kernel_size, padding=padding))
            if self.batch_norm:
                stem.append(nn.BatchNorm2d(channels))
            # ReLU and max-pooling commute, and this order leaves ReLU a quarter of the work.
            stem += [nn.MaxPool2d(2), nn.ReLU()]
            depth = channels
        features = depth * self._side(height, padding) * self._side(width, padding)
        return self.dense.attach([*stem, nn.Flatten()], features, outputs)

    def _side(self, side: int, padding: int) -> int:
        """What the convolutions and poolings leave of an image's side."""
        for _ in self.channels:
            if (side := (side + 2 * padding - self.kernel_size + 1) // 2) < 1:
                return 0
        return side
