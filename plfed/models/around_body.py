"""The base of models that add layers of their own to any body."""

from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn

from plfed.client import ClientModule, overrides
from plfed.data.info import DataInfo
from plfed.models.base import BuiltModel
from plfed.models.dense import MLP
from plfed.utils.checks import check_optional_count

Body = ClientModule | nn.Module


class AroundBody(BuiltModel):
    """A model that is built around a copy of ``body``.

    Args:
        body: Any module that gives features, or a client module such as ``CNN`` or ``SplitModel``, of which the layers
            before the head are taken, and any setting that is not given here. The default is ``MLP()``.
        body_features: The number of values that the body gives for a sample. It is needed only if a sample's input is
            not one tensor.
        lr: The learning rate. The default is the body's, or 0.05.
        momentum: SGD's momentum. The default is the body's, or 0.
        weight_decay: The L2 penalty on every trainable tensor. The default is the body's, or 0.
    """

    _needs_classes = False  # Whether the body has layers that depend on their number.

    def __init__(
        self,
        body: Body | None = None,
        body_features: int | None = None,
        lr: float | None = None,
        momentum: float | None = None,
        weight_decay: float | None = None,
        **kwargs: Any,
    ) -> None:
        if body is not None and not isinstance(body, nn.Module):
            raise TypeError(f"`body` is {body!r}. Give an instance of `torch.nn.Module`, such as `MLP()`.")
        self._source = [MLP() if body is None else body]  # In a list, so that it is no layer of this module.
        self.body_features = check_optional_count("body_features", body_features)
        super().__init__(**kwargs)
        self._set_sgd(lr=lr, momentum=momentum, weight_decay=weight_decay)

    def build(self, info: DataInfo) -> None:
        self._take_settings(self._source[0])
        super().build(info)

    def input_signature(self, info: DataInfo) -> Any:
        source = self._source[0]
        inputs = source.input_signature(info) if isinstance(source, BuiltModel) else super().input_signature(info)
        if self._needs_classes and info.num_classes is None:
            raise ValueError(
                f"{type(self).__name__} needs classes, and the targets are numbers. For regression choose another "
                "algorithm, such as FedPer or FENDA."
            )
        return (inputs, info.num_classes) if self._needs_classes else inputs

    def encoder(self, info: DataInfo, source: nn.Module | None = None) -> tuple[nn.Module, int]:
        """A new copy of the body, or of ``source``, that gives a vector for each sample; and that vector's length."""
        body = deepcopy(self._source[0] if source is None else source)
        if isinstance(body, ClientModule):
            body.build(info)
            body = _UpToHead(body) if overrides(body, "parts", "forward") else body.body
        encoder = nn.Sequential(body, nn.Flatten()).to(self.dtype)
        if source is None and self.body_features is not None:
            return encoder, self.body_features
        reads_tokens = any(isinstance(layer, nn.Embedding) for layer in encoder.modules())
        probe = torch.ones(2, *info.input_shape, dtype=torch.long if reads_tokens else self.dtype)
        try:
            with torch.no_grad():
                return encoder, deepcopy(encoder).cpu().eval()(probe).shape[1]
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"The body does not run on inputs of shape {tuple(info.input_shape)}: {error}. Check that it fits the "
                "data, or give `body_features`."
            ) from error


class _AtHead(Exception):
    """Carries the head's input out of a network's ``forward``."""


class _Exit(nn.Module):
    def forward(self, features: Tensor, *others: Any, **options: Any) -> Tensor:
        raise _AtHead(features)


class _UpToHead(nn.Module):
    """Runs a client module's own ``forward`` until it reaches the head, whose weights are dropped."""

    def __init__(self, module: ClientModule) -> None:
        super().__init__()
        head = module.parts()["head"]
        for parent in list(module.modules()):
            for name, child in list(parent.named_children()):
                if child in head:
                    setattr(parent, name, _Exit())
        for name, child in module.named_children():
            self.add_module(name, child)
        self._module = [module]

    def forward(self, inputs: Any) -> Tensor:
        try:
            self._module[0].forward(inputs)
        except _AtHead as reached:
            return reached.args[0]
        raise ValueError("The model's `forward` never calls its head. Call it as `self.head(features)`.")
