"""What the ready models share: the task's loss and scores, SGD, and layers that are built to fit the data."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plfed.checks import check_count, check_range
from plfed.client import ClientModule, Metrics
from plfed.data.info import DataInfo
from plfed.models.regression import Rescale, regression_metrics


class SupervisedModel(ClientModule):
    """A classifier or a regressor that trains with SGD.

    Args:
        lr: The learning rate.
        momentum: SGD's momentum.
        weight_decay: The L2 penalty on every trainable tensor.
    """

    def __init__(self, lr: float = 0.05, momentum: float = 0.0, weight_decay: float = 0.0) -> None:
        super().__init__()
        self.lr = check_range("lr", lr)
        self.momentum = check_range("momentum", momentum, 0, 1)
        self.weight_decay = check_range("weight_decay", weight_decay)
        self.regression = False

    @property
    def _float(self) -> torch.dtype:
        """The dtype for new layers, which follows calls such as ``double()``."""
        return cast(torch.dtype, self.dtype)

    def loss(self, output: Any, target: Any) -> Tensor:
        """Cross-entropy for classes. For numbers, the mean squared error, in standard deviations if they are known."""
        if self.regression:
            return self._squared_error(output, target.reshape(output.shape))
        return F.cross_entropy(output, target)

    def _squared_error(self, output: Tensor, target: Tensor) -> Tensor:
        return F.mse_loss(output, target)

    @property
    def _loss_is_cross_entropy(self) -> bool:
        return not self.regression and getattr(self.loss, "__func__", None) is SupervisedModel.loss

    def configure_metrics(self) -> Metrics:
        return regression_metrics() if self.regression else super().configure_metrics()

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=self.momentum, weight_decay=self.weight_decay)


class BuiltModel(SupervisedModel):
    """A model whose sizes come from the data. A subclass sets its options, then calls this constructor.

    Args:
        input_shape: The shape of one input. Give it, with ``num_classes`` or ``num_targets``, to build the layers
            without data, as when loading exported weights.
        num_classes: The number of classes. Data with more classes enlarges the head.
        num_targets: The number of values to predict, for regression.
    """

    head: nn.Sequential

    def __init__(
        self,
        input_shape: Sequence[int] | None = None,
        num_classes: int | None = None,
        num_targets: int | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        if num_classes is not None and num_targets is not None:
            raise ValueError("Give `num_classes` to classify or `num_targets` to regress, not both.")
        self._least_classes = None if num_classes is None else check_count("num_classes", num_classes)
        self._built_for: tuple[Any, int] | None = None
        if input_shape is not None and (num_classes or num_targets) is not None:
            targets = 1 if num_targets is None else check_count("num_targets", num_targets)
            self.build(DataInfo(check_sizes("input_shape", input_shape), num_classes, targets))

    def layers(self, info: DataInfo, outputs: int) -> tuple[nn.Module, nn.Sequential]:
        """A new body and head for the data."""
        raise NotImplementedError

    def input_signature(self, info: DataInfo) -> Any:
        """What the body's shape depends on."""
        return tuple(info.input_shape)

    def build(self, info: DataInfo) -> None:
        """Create the layers. Those that fit the data already are kept, with their weights."""
        if info.num_classes is not None and self._least_classes is not None:
            info = replace(info, num_classes=max(info.num_classes, self._least_classes))
        inputs, outputs = self.input_signature(info), info.num_classes or info.num_targets
        regression = info.num_classes is None
        if self._built_for == (inputs, outputs) and self.regression == regression:
            return
        body, head = self.layers(info, outputs)
        if regression and info.target_mean is not None and info.target_std is not None:
            head.add_module("rescale", Rescale(info.target_mean, info.target_std, self._float))
        if self._built_for is None or self._built_for[0] != inputs:
            self.body = body.to(self.device, self._float)
        self.head = head.to(self.device, self._float)
        self._built_for, self.regression = (inputs, outputs), regression

    def _squared_error(self, output: Tensor, target: Tensor) -> Tensor:
        if isinstance(last := self.head[-1], Rescale):
            output, target = output / last.std, target / last.std
        return F.mse_loss(output, target)

    def load_state_dict(self, state_dict: Mapping[str, Any], *args: Any, **kwargs: Any) -> Any:
        """Load weights, and the scale of the targets if they come with one."""
        if self._built_for is None:
            raise ValueError(
                f"This {type(self).__name__} has no layers yet. Give its constructor the input's size and "
                "`num_classes` (or `num_targets`), or call `build(data.info)`."
            )
        if "head.rescale.std" in state_dict and not isinstance(self.head[-1], Rescale):
            outputs = self._built_for[1]
            self.head.add_module("rescale", Rescale([0.0] * outputs, [1.0] * outputs, self._float).to(self.device))
        return super().load_state_dict(state_dict, *args, **kwargs)


def check_sizes(name: str, sizes: Sequence[int]) -> tuple[int, ...]:
    """Return ``sizes`` as a tuple if it is a list of whole numbers above zero."""
    if isinstance(sizes, str) or not isinstance(sizes, Sequence):
        raise TypeError(f"`{name}` is {sizes!r}. Give a list of sizes, such as [128, 64].")
    return tuple(check_count(f"{name}[{position}]", size) for position, size in enumerate(sizes))
