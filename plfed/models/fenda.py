"""A shared and a private body side by side, as FENDA-FL trains."""

from typing import Any

import torch
from torch import Tensor, nn

from plfed.data.info import DataInfo
from plfed.models.around_body import AroundBody, Body


class SharedBranch(nn.ModuleDict):
    """Gives the features of its ``encoder``, and passes the inputs on to the private branch."""

    def forward(self, inputs: Any) -> tuple[Tensor, Any]:
        return self["encoder"](inputs), inputs


class PrivateBranch(nn.ModuleDict):
    """Puts the features of its ``encoder`` before the shared ones."""

    def forward(self, pair: tuple[Tensor, Any]) -> Tensor:
        shared, inputs = pair
        return torch.cat([self["encoder"](inputs), shared], 1)


class FENDAModel(AroundBody):
    """h([φ_k(x), φ(x)]): a linear layer on the features of two bodies. φ is the ``body``; φ_k and h are the ``head``.

    It classifies or regresses.

    Args:
        private_body: The source of φ_k, as ``body`` is of φ. The default is a copy of φ with its weights drawn anew.
    """

    def __init__(self, body: Body | None = None, private_body: Body | None = None, **kwargs: Any) -> None:
        self._private = [private_body]
        super().__init__(body, **kwargs)

    def layers(self, info: DataInfo, outputs: int) -> tuple[nn.Module, nn.Sequential]:
        (shared, width), (private, private_width) = self.encoder(info), self.encoder(info, self._private[0])
        for layer in private.modules() if self._private[0] is None else ():
            if hasattr(layer, "reset_parameters") and all(own.requires_grad for own in layer.parameters()):
                layer.reset_parameters()  # type: ignore[operator]
        head = nn.Sequential(PrivateBranch({"encoder": private}), nn.Linear(private_width + width, outputs))
        return SharedBranch({"encoder": shared}), head
