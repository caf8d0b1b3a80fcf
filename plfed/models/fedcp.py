"""Features that a gate divides between a private and a shared head, as FedCP trains."""

from copy import deepcopy
from typing import Any

from torch import Tensor, nn
from torch.nn import functional as F

from plfed.data.info import DataInfo
from plfed.models.around_body import AroundBody


class GatedBody(nn.Module):
    """All that FedCP shares: the ``encoder`` φ, the ``gate`` and the ``shared_head`` h."""

    def __init__(self, encoder: nn.Module, width: int, shared_head: nn.Linear) -> None:
        super().__init__()
        self.encoder = encoder
        self.gate = nn.Sequential(nn.Linear(width, 2 * width), nn.LayerNorm(2 * width), nn.ReLU())
        self.shared_head = shared_head


class FedCPModel(AroundBody):
    """h_k(r ⊙ z) + h((1 − r) ⊙ z), where a gate gives each feature of z = φ(x) a share r. Both heads start equal."""

    body: GatedBody
    _needs_classes = True

    def layers(self, info: DataInfo, outputs: int) -> tuple[nn.Module, nn.Sequential]:
        encoder, width = self.encoder(info)
        head = nn.Linear(width, outputs)
        return GatedBody(encoder, width, deepcopy(head)), nn.Sequential(head)

    @staticmethod
    def context(head_weight: Tensor) -> Tensor:
        """The sum of a private head's rows, scaled to length 1."""
        return F.normalize(head_weight.detach().sum(-2), dim=-1)

    def classify(self, features: Tensor, context: Tensor, noise: Tensor | float = 0.0) -> Tensor:
        """The logits. A softmax of two values is the sigmoid of their difference, to which ``noise`` is added."""
        private, shared = self.body.gate(features * context).chunk(2, -1)
        share = (private - shared + noise).sigmoid()
        return self.head(share * features) + self.body.shared_head((1 - share) * features)

    def forward(self, inputs: Any) -> Tensor:
        return self.classify(self.body.encoder(inputs), self.context(self.head[0].weight))  # type: ignore[arg-type]
