"""The arithmetic of a run: the weights' type, autocast and loss scaling."""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from plfed.utils.checks import check_choice
from plfed.utils.internals import tree_map_only

INITIAL_LOSS_SCALE = 2.0**16
SMALLEST_LOSS_SCALE = 2.0**-6

_ALIASES = {"32": "32-true", "64": "64-true", "16": "16-mixed", "bf16": "bf16-mixed"}
_AUTOCAST = {"32-true": None, "64-true": None, "bf16-mixed": torch.bfloat16, "16-mixed": torch.float16}


_NEEDS_FLOAT32 = {
    *("cross_entropy", "binary_cross_entropy", "binary_cross_entropy_with_logits", "kl_div", "softmax", "log_softmax"),
    *("logsumexp", "softplus", "layer_norm", "group_norm", "norm", "cosine_similarity"),
}


class _PromoteLosses(TorchFunctionMode):
    """Runs losses and their like in float32. Autocast would, but ``vmap`` takes them apart before it sees them."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _NEEDS_FLOAT32 or name.endswith("_loss"):
            args = tree_map_only(torch.Tensor, lambda t: t.float() if t.is_floating_point() else t, args)
        return func(*args, **(kwargs or {}))


@dataclass(frozen=True)
class Precision:
    """One of Lightning's precision settings. Weights, corrections and averages never drop below float32."""

    name: str = "32-true"
    float16_base: bool = False

    @classmethod
    def parse(cls, value: str | int) -> "Precision":
        return cls(check_choice("precision", _ALIASES.get(str(value), str(value)), _AUTOCAST))

    @property
    def dtype(self) -> torch.dtype | None:
        """The type that the weights are converted to; ``None`` keeps the module's own."""
        return torch.float64 if self.name == "64-true" else None

    def for_weights(self, dtype: torch.dtype, base: Iterable[torch.Tensor] = ()) -> "Precision":
        """The precision really in use when the weights have ``dtype``, beside the tensors of a frozen ``base``."""
        if dtype != torch.float64:
            return Precision(self.name, any(tensor.dtype == torch.float16 for tensor in base))
        if _AUTOCAST[self.name] is not None:
            raise ValueError(f"`precision` is {self.name}, but the model is in float64. Call `model.float()` first.")
        return Precision("64-true")

    @property
    def scales_loss(self) -> bool:
        return self.name == "16-mixed" or self.float16_base

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return _AUTOCAST[self.name]

    def autocast(self, device: torch.device) -> AbstractContextManager[Any]:
        """Enter once for each forward pass. Casts are not cached, as the weights change between passes."""
        dtype = _AUTOCAST[self.name]
        return nullcontext() if dtype is None else torch.autocast(device.type, dtype, cache_enabled=False)

    def under_vmap(self) -> AbstractContextManager[Any]:
        """Enter around ``vmap``, as well as :meth:`autocast`."""
        return nullcontext() if _AUTOCAST[self.name] is None else _PromoteLosses()
