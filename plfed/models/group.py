"""Different models for different clients: the group, and the wrappers that bring its members into line."""

from collections.abc import Sequence
from typing import Any, NoReturn

from lightning.pytorch import LightningModule
from torch import Tensor, nn

from plfed.client import ClientModule
from plfed.data.info import DataInfo
from plfed.models.around_body import AroundBody, Body
from plfed.models.base import SupervisedModel
from plfed.models.dense import MLP
from plfed.models.fenda import PrivateBranch
from plfed.models.split import SplitModel, as_client_module
from plfed.utils.checks import check_count, check_range


class ModelGroup(ClientModule):
    """Gives each client one of several modules. A run trains copies of them, and leaves them as they are.

    Args:
        members: Ready models or LightningModules. Client i gets member i modulo their number.
        assign: Each client's member instead, as its position in ``members``, by the client's id.
        features: The width D to which every body's features are pooled, under a new linear head.
        shared: The small model that FML, FedKD and FedMRL average. The default is ``MLP([32])``.
        lr: A learning rate for all members, in place of their own.
    """

    def __init__(
        self,
        members: Sequence[LightningModule],
        assign: dict[str | int, int] | None = None,
        features: int | None = None,
        shared: ClientModule | None = None,
        lr: float | None = None,
    ) -> None:
        super().__init__()
        self.members = list(map(as_client_module, members))
        self._shared = [shared]  # In a list, so that it is no layer of this module.
        if not self.members:
            raise ValueError("`members` is empty. Give a list of modules, such as `[MLP([64]), CNN()]`.")
        if len({member.reads_text for member in self.members}) > 1:
            raise ValueError("Some members have their own tokenizer, and others read token ids. Choose one kind.")
        self.assign = None if assign is None else {str(client): member for client, member in assign.items()}
        if wrong := [client for client, own in (self.assign or {}).items() if own not in range(len(self.members))]:
            raise ValueError(f"`assign` gives {wrong[0]!r} no member. Give a position from 0 to {len(members) - 1}.")
        self.features = None if features is None else check_count("features", features)
        self.lr, self.reads_text = None if lr is None else check_range("lr", lr), self.members[0].reads_text
        for position, own in enumerate(self.members if lr is not None else ()):
            if not isinstance(own, SupervisedModel) or (isinstance(own, SplitModel) and own._has_own_optimizer):
                raise ValueError(f"Member {position} makes its own optimizer, which would ignore `lr`. Leave it out.")

    def extra_repr(self) -> str:
        return "\n".join(map(repr, [*self.members, *filter(None, self._shared)]))

    def parts(self) -> NoReturn:
        raise TypeError("A ModelGroup is the whole model of a simulated run, and has no layers. Give one member here.")


class PooledModel(AroundBody):
    """A linear head on the features of ``body``.

    Args:
        features: The width D to which they are brought by adaptive average pooling. By default they keep theirs.
    """

    def __init__(self, body: Body | None = None, features: int | None = None, **kwargs: Any) -> None:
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
    _needs_classes = True

    def __init__(self, body: Body | None = None, shared: Body | None = None, **kwargs: Any) -> None:
        self._shared = [shared]
        super().__init__(body, **kwargs)

    def layers(self, info: DataInfo, outputs: int) -> tuple[nn.Module, nn.Sequential]:
        own, own_width = self.pooled(info)
        default = None if any(isinstance(layer, nn.Embedding) for layer in own.modules()) else MLP([32])
        shared, width = self.encoder(info, default if self._shared[0] is None else self._shared[0])
        return nn.Sequential(shared, SharedHead(width, outputs)), self.private(own, own_width, width, outputs)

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
        branch, fused = PrivateBranch({"encoder": encoder}), max(width, shared_width)
        return nn.Sequential(branch, nn.Linear(width + shared_width, fused), nn.Linear(fused, outputs))

    def forward(self, inputs: Any) -> Tensor:
        return self.head((self.body[0](inputs), inputs))
