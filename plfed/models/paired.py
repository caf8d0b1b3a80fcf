"""Any body at a chosen width, alone or beside a small model that all clients share."""

from typing import Any

from torch import Tensor, nn

from plfed.client import ClientModule
from plfed.data.info import DataInfo
from plfed.models.around_body import AroundBody
from plfed.models.dense import MLP
from plfed.models.fenda import PrivateBranch
from plfed.utils.checks import check_count


class PooledModel(AroundBody):
    """A linear head on the features of ``body``.

    Args:
        features: The width D to which they are brought by adaptive average pooling. By default they keep theirs.
    """

    def __init__(
        self, body: ClientModule | nn.Module | None = None, features: int | None = None, **kwargs: Any
    ) -> None:
        self.features = None if features is None else check_count("features", features)
        if getattr(body, "reads_text", False):
            raise ValueError(f"{type(body).__name__} reads text. `features` and `shared` need tensors as inputs.")
        super().__init__(body, **kwargs)

    def pooled(self, info: DataInfo) -> tuple[nn.Module, int]:
        encoder, width = self.encoder(info)
        if self.features is None or self.features == width:
            return encoder, width
        return nn.Sequential(*encoder.children(), nn.AdaptiveAvgPool1d(self.features)), self.features

    def layers(self, info: DataInfo, outputs: int) -> tuple[nn.Module, nn.Sequential]:
        encoder, width = self.pooled(info)
        return encoder, nn.Sequential(nn.Linear(width, outputs))


class SharedHead(nn.Linear):
    """The last layer of the shared model in a :class:`PairedModel`."""


class PairedModel(PooledModel):
    """Two classifiers, each an encoder and a linear layer: the shared one as ``body``, the private one as ``head``.

    It predicts with the private one, which is made from the argument ``body``.

    Args:
        shared: The source of the shared encoder. The default is ``MLP([32])``, or for token ids ``body`` again.
    """

    body: nn.Sequential

    def __init__(
        self,
        body: ClientModule | nn.Module | None = None,
        shared: ClientModule | nn.Module | None = None,
        **kwargs: Any,
    ) -> None:
        self._shared = [shared]
        super().__init__(body, **kwargs)

    def input_signature(self, info: DataInfo) -> Any:
        return super().input_signature(info), self.require_classes(info)

    def layers(self, info: DataInfo, outputs: int) -> tuple[nn.Module, nn.Sequential]:
        own, own_width = self.pooled(info)
        default = None if any(isinstance(layer, nn.Embedding) for layer in own.modules()) else MLP([32])
        shared, width = self.encoder(info, default if self._shared[0] is None else self._shared[0])
        body = nn.Sequential(shared, SharedHead(width, outputs))
        return body, self.private(own, own_width, width, outputs)

    def private(self, encoder: nn.Module, width: int, shared_width: int, outputs: int) -> nn.Sequential:
        return nn.Sequential(encoder, nn.Linear(width, outputs))

    def forward(self, inputs: Any) -> Tensor:
        return self.head(inputs)


class FedKDModel(PairedModel):
    """A :class:`PairedModel` with a private matrix W, ``head.bridge``, from the shared features to the private ones."""

    def private(self, encoder: nn.Module, width: int, shared_width: int, outputs: int) -> nn.Sequential:
        head = super().private(encoder, width, shared_width, outputs)
        head.register_parameter("bridge", nn.Parameter(nn.Linear(shared_width, width, bias=False).weight.data))
        return head


class FedMRLModel(PairedModel):
    """h_v(R[z_v, z_w]): a :class:`PairedModel` that predicts from both encoders, through a private linear layer R."""

    def private(self, encoder: nn.Module, width: int, shared_width: int, outputs: int) -> nn.Sequential:
        fused = max(width, shared_width)
        return nn.Sequential(PrivateBranch(encoder), nn.Linear(width + shared_width, fused), nn.Linear(fused, outputs))

    def forward(self, inputs: Any) -> Tensor:
        return self.head((self.body[0](inputs), inputs))
