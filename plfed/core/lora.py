"""Finds the LoRA layers that PEFT has put in a model, by the names of their tensors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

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


def lora_traits(name: str, layers: Sequence[Any]) -> dict[str, Any]:
    """If the tensor ``name`` is an A, the settings of its adapter. ``layers`` lead to it, outermost first."""
    if not (match := _FACTOR_A.fullmatch(name)) or not hasattr(layer := layers[-3], "scaling"):
        return {}
    is_variant = match["adapter"] in getattr(layer, "lora_variant", ())
    return {"lora": (float(layer.scaling[match["adapter"]]), bool(getattr(layer, "fan_in_fan_out", False)), is_variant)}


def lora_layers(part: Part) -> list[LoraLayer]:
    """The adapted layers of the model that ``part`` belongs to."""
    found = []
    for name, slot in part.slots.items():
        if "lora" in slot.traits and (match := _FACTOR_A.fullmatch(name)):
            (scale, transposed, is_variant), path, adapter = slot.traits["lora"], match["path"], match["adapter"]
            weight, b = f"{path}base_layer.weight", f"{path}lora_B.{adapter}.weight"
            plain = not is_variant and f"{path}lora_B.{adapter}.bias" not in part.slots
            found.append(LoraLayer(adapter, weight, name, b, scale, transposed, plain))
    return found
