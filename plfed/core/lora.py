"""Finds the LoRA layers that PEFT has put in a model, by the names of their tensors."""

import re
from dataclasses import dataclass

from torch import Tensor

from plfed.core.weights import Part

_FACTOR_A = re.compile(r"(?P<path>.*)lora_A\.(?P<adapter>[^.]+)\.weight")


@dataclass(frozen=True)
class LoraLayer:
    """One adapter's share of a layer that computes with W + s B A.

    Attributes:
        adapter: The adapter's name.
        weight: The name of W.
        a: The name of A.
        b: The name of B.
        scale: s.
        transposed: Whether W is stored as inputs × outputs, as in GPT-2.
        plain: Whether that formula is the whole of it, which it is not under DoRA or with a bias on B.
    """

    adapter: str
    weight: str
    a: str
    b: str
    scale: float
    transposed: bool
    plain: bool

    def as_update(self, product: Tensor, weight: Tensor) -> Tensor:
        """s times ``product``, a matrix of outputs × inputs such as B A, laid out as ``weight`` is."""
        return self.scale * (product.mT if self.transposed else product).reshape(weight.shape)


def lora_layers(part: Part) -> list[LoraLayer]:
    """The LoRA layers of the model that ``part`` belongs to, for each adapter in turn within a layer."""
    found = []
    for name, slot in part.slots.items():
        if (match := _FACTOR_A.fullmatch(name)) and hasattr(layer := slot.ancestors[-2], "scaling"):
            path, adapter = match["path"], match["adapter"]
            found.append(
                LoraLayer(
                    adapter,
                    f"{path}base_layer.weight",
                    name,
                    f"{path}lora_B.{adapter}.weight",
                    float(layer.scaling[adapter]),  # type: ignore[index, arg-type]
                    bool(getattr(layer, "fan_in_fan_out", False)),
                    adapter not in getattr(layer, "lora_variant", ())
                    and f"{path}lora_B.{adapter}.bias" not in part.slots,
                )
            )
    return found
