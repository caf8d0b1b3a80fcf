"""torchvision's classification networks by name, and the layers that give a pretrained network its images."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plfed.data.info import DataInfo
from plfed.models.split import WrappedModel
from plfed.models.surgery import load_weights
from plfed.utils.checks import check_count
from plfed.utils.devices import is_host, upload
from plfed.utils.internals import assert_later

Transform = Callable[[Tensor], Tensor]
# GoogLeNet and Inception have side outputs for training, which would need a loss of their own.
_SIDE_OUTPUTS = ("aux1", "aux2", "AuxLogits")
_NOT_PIXELS = (
    "The model normalises images itself, and these are not in [0, 1]. Give it 8-bit pixels or values in [0, 1]; or set "
    "`preprocess=False` for images that are prepared already."
)


class Pixels(nn.Module):
    """Takes a batch of images back to 8-bit colour, and then through the model's own ``preprocess``, if it is given.

    The images are 8-bit, or in [0, 1], or normalised by the data module that :meth:`expect` was told of. Without
    ``preprocess`` they keep their values, and are resized to ``size`` if that is given.
    """

    def __init__(self, preprocess: Transform | None, channels: int = 3, size: int | None = None) -> None:
        super().__init__()
        self.preprocess, self.channels, self.size = preprocess, channels, size
        self._normalised: tuple[tuple[float, ...], tuple[float, ...]] | None = None

    def expect(self, info: DataInfo, name: str) -> None:
        if len(shape := tuple(info.input_shape)) != 3 or shape[0] not in (1, self.channels):
            raise ValueError(
                f"{name} takes images of 1 or {self.channels} channels, and the inputs have shape {shape}. Give it a "
                "source of images, such as ImageFolder."
            )
        self._normalised = (info.pixel_mean, info.pixel_std) if info.pixel_mean and info.pixel_std else None

    def forward(self, images: Tensor) -> Tensor:
        if self.preprocess is not None:
            return self.preprocess(self._as_bytes(images).expand(-1, self.channels, -1, -1))
        if self.size is not None and images.shape[-2:] != (self.size, self.size):
            images = F.interpolate(images, self.size, mode="bilinear", antialias=self.size < images.shape[-1])
        return images.expand(-1, self.channels, -1, -1)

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

    resize: Transform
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


def run_blank(model: nn.Module, image: Tensor, name: str, fix: str) -> Tensor:
    """The output for one ``image`` in eval mode, or an error that ends in the ``fix``."""
    training = model.training
    try:
        with torch.no_grad():
            return model.eval()(image.unsqueeze(0))
    except (RuntimeError, AssertionError) as error:
        raise ValueError(f"{name} cannot take images of shape {tuple(image.shape)}: {error} {fix}.") from error
    finally:
        model.train(training)


class TorchvisionModel(WrappedModel):
    """One of torchvision's classifiers, with its last layer resized to the data. Grey images are repeated as RGB.

    Args:
        name: The network, such as ``resnet18`` or ``mobilenet_v3_small``.
        head: The names of the submodules that form the head. The default is the last layer.
        weights: ``DEFAULT`` or another of torchvision's names for weights to download, or a safetensors or PyTorch
            file, or an export's folder. The default is a random start.
        image_size: The side that images are resized to before they enter the network, in place of the weights' own.
        num_classes: The number of classes. Give it to build the network without data. Data with more enlarges the head.
        preprocess: Whether weights that torchvision names get images resized and normalised as in their training.
    """

    body: nn.Sequential

    def __init__(
        self,
        name: str = "resnet18",
        head: Sequence[str] | str | None = None,
        weights: str | None = None,
        image_size: int | None = None,
        num_classes: int | None = None,
        preprocess: bool = True,
        **kwargs: Any,
    ) -> None:
        from torchvision import models

        super().__init__(**kwargs)
        self.name, self.weights, self._head_choice, self.preprocess = name.lower(), weights, head, preprocess
        if self.name not in (names := models.list_models(models)):
            choices = ", ".join(get_close_matches(self.name, names, n=5) or names)
            raise ValueError(f"torchvision has no classifier called {name!r}. Try one of: {choices}.")
        known = list(models.get_model_weights(self.name).__members__)
        if weights is not None and weights not in known and not Path(weights).expanduser().exists():
            raise FileNotFoundError(f"`weights` is {weights!r}. Give a file, or one of: {', '.join(known)}.")
        self._download = weights if weights in known else None
        self.image_size = None if image_size is None else check_count("image_size", image_size)
        self._least_classes = 0 if num_classes is None else check_count("num_classes", num_classes)
        self._outputs = 0
        if num_classes is not None:
            self._resize(num_classes)

    def build(self, info: DataInfo) -> None:
        """Create the network, or give it a new last layer if the number of outputs has changed."""
        Pixels(None).expect(info, self.name)
        info = self._take_task(info, self._least_classes)
        self.regression = info.num_classes is None
        self._resize(info.num_classes or info.num_targets)
        self.body[0] = entry = self._entry(self.network)  # `preprocess` may have been set since, for a stored run.
        entry[0].expect(info, self.name)  # type: ignore[operator]
        blank = torch.zeros(*info.input_shape, dtype=self.dtype, device=self.device)
        run_blank(self, blank, self.name, "Set `image_size`, usually to 224")

    def _resize(self, outputs: int) -> None:
        if outputs == self._outputs:
            return
        network = self.network if self._outputs else self._new_network()
        name, old = [item for item in network.named_modules() if isinstance(item[1], nn.Linear | nn.Conv2d)][-1]
        if old.weight.shape[0] != outputs:
            kind = nn.Linear if isinstance(old, nn.Linear) else partial(nn.Conv2d, kernel_size=1)
            network.set_submodule(name, kind(old.weight.shape[1], outputs))
        self._prepare(network.to(self.device, self.dtype), name if self._head_choice is None else self._head_choice)
        if self.weights is not None and self._download is None and not self._outputs:
            load_weights(network, self.weights, replaceable=(name, *_SIDE_OUTPUTS))
        self._outputs = outputs
        self._set_parts(network, [self._entry(network)], self.head_names == (name,) and isinstance(old, nn.Linear))

    def _entry(self, network: nn.Module) -> nn.Sequential:
        """What images pass through before the network."""
        from torchvision import models
        from torchvision.transforms import v2

        if not (self._download and self.preprocess):
            return nn.Sequential(Pixels(None, size=self.image_size))
        own, side = models.get_model_weights(self.name)[self._download].transforms(), self.image_size
        resize = v2.Resize((side, side) if side else own.resize_size, own.interpolation)
        preprocess = Preprocess(v2.Compose([resize, v2.CenterCrop(side or own.crop_size)]), own.mean, own.std)
        return nn.Sequential(Pixels(preprocess), Cast(network))

    def _new_network(self) -> nn.Module:
        from torchvision import models

        quiet = {"init_weights": True} if self.name in ("googlenet", "inception_v3") and not self._download else {}
        network = models.get_model(self.name, weights=self._download, **quiet)
        if hasattr(network, "aux_logits"):
            network.aux_logits = False
            for name in _SIDE_OUTPUTS:
                setattr(network, name, None)
        return network
