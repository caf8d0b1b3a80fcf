"""A classifier on stochastic features, as FedCR trains."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plfed.client import ClientModule, Metrics
from plfed.data.info import DataInfo
from plfed.metrics import Accuracy, CalibrationError
from plfed.models.base import SupervisedModel
from plfed.models.dense import MLP
from plfed.models.surgery import load_weights
from plfed.utils.checks import check_count

SMALLEST_STD = 1e-3


class GaussianHead(nn.Linear):
    """A linear head on features that come as a mean and a raw deviation, side by side.

    It predicts from the mean, or averages the logits of ``samples`` draws.
    """

    def __init__(self, width: int, classes: int, samples: int = 0) -> None:
        super().__init__(width, classes)
        self.samples = samples

    def forward(self, features: Tensor) -> Tensor:
        mean, std = as_gaussian(features)
        if self.samples and not self.training:
            mean = mean + std * torch.randn(self.samples, *mean.shape, device=mean.device, dtype=mean.dtype).mean(0)
        return super().forward(mean)


def as_gaussian(features: Tensor) -> tuple[Tensor, Tensor]:
    mean, raw = features.chunk(2, -1)
    return mean, F.softplus(raw) + SMALLEST_STD


class GaussianModel(SupervisedModel):
    """Wraps any body so that it gives a Gaussian over ``width`` features, under a linear head.

    Args:
        body: Any module that gives a vector for each sample, or a client module whose body is taken, with any
            setting that is not given here. The default is ``MLP()``.
        width: The number Z of stochastic features.
        body_features: The length of the body's output. Give it, with ``num_classes``, to build the layers without data.
        num_classes: The number of classes.
        prediction_samples: Draws whose logits a prediction averages; 0 predicts from the mean, which is their limit.
        weights: A file of this model's tensors, or an export's folder, to start from.
        lr: The learning rate. The default is the body's, or 0.05.
        momentum: SGD's momentum. The default is the body's, or 0.
        weight_decay: The L2 penalty on every trainable tensor. The default is the body's, or 0.
    """

    head: GaussianHead

    def __init__(
        self,
        body: nn.Module | None = None,
        width: int = 32,
        body_features: int | None = None,
        num_classes: int | None = None,
        prediction_samples: int = 0,
        weights: str | Path | None = None,
        lr: float | None = None,
        momentum: float | None = None,
        weight_decay: float | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self._set_sgd(lr=lr, momentum=momentum, weight_decay=weight_decay)
        self.width, self.weights = check_count("width", width), weights
        self.prediction_samples = check_count("prediction_samples", prediction_samples, 0)
        self._source = [MLP() if body is None else body]  # In a list, so that a client module's head is left out.
        self._least_classes = num_classes or 0
        if body_features is not None and num_classes is not None:
            self._add_layers(body_features, num_classes)

    @property
    def _encoder(self) -> nn.Module:
        return source.body if isinstance(source := self._source[0], ClientModule) else source

    def build(self, info: DataInfo) -> None:
        self._take_settings(self._source[0])
        info = self._take_task(info, self._least_classes)
        if info.num_classes is None:
            raise ValueError("GaussianModel is a classifier, and the targets are not classes. Choose another model.")
        self._add_layers(None if hasattr(self, "body") else self._count_features(info), info.num_classes)

    def _count_features(self, info: DataInfo) -> int:
        source = self._source[0].double() if self.dtype == torch.float64 else self._source[0]
        if isinstance(source, ClientModule):
            source.build(info)
        encoder, training = self._encoder, self._encoder.training
        reads_tokens = any(isinstance(layer, nn.Embedding) for layer in encoder.modules())
        probe = next(encoder.parameters(), torch.empty(0)).new_ones(2, *info.input_shape)
        with torch.no_grad():
            output = encoder.eval()(probe.long() if reads_tokens else probe)
        encoder.train(training)
        return output[0].numel()

    def _add_layers(self, body_features: int | None, classes: int) -> None:
        like = next(self._encoder.parameters(), torch.empty(0, dtype=self.dtype))
        if body_features is not None:
            last = nn.Linear(body_features, 2 * self.width, dtype=like.dtype).to(like.device)
            self.body = nn.Sequential(self._encoder, nn.Flatten(), last)
        if not hasattr(self, "head") or self.head.out_features != classes:
            self.head = GaussianHead(self.width, classes, self.prediction_samples).to(like.device, like.dtype)
            if self.weights is not None:
                load_weights(self, self.weights, replaceable=("head",))

    def encode(self, inputs: Any) -> tuple[Tensor, Tensor]:
        """The mean and standard deviation of each input's features."""
        return as_gaussian(self.body(inputs))

    def classify(self, features: Tensor) -> Tensor:
        """The logits of drawn features."""
        return F.linear(features, self.head.weight, self.head.bias)

    def configure_metrics(self) -> Metrics:
        if self.metric_names is not None:
            return super().configure_metrics()
        return {"accuracy": Accuracy(), "calibration_error": CalibrationError()}
