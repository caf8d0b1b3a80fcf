"""Sees, and can change, what passes through a module's head, whatever code calls it."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor, nn

from plfed.client import ClientModule


def head_layers(module: ClientModule) -> list[nn.Module]:
    """The modules that form the head, in the order in which the model defines them."""
    layers = module.parts()["head"]
    return layers if len(layers) == 1 else [layer for layer in module.modules() if any(layer is own for own in layers)]


def run_head(module: ClientModule, features: Tensor) -> Tensor:
    """The logits of ``features``, for a head that is one module."""
    (head,) = module.parts()["head"]
    return head(features)


class HeadWatcher:
    """While it is entered, notes the head's input and output. ``change(features, logits)`` replaces that output.

    Of a head with several modules, the input is that of the first to be called, and the output that of the last.
    """

    def __init__(self, module: ClientModule, change: Callable[[Any, Any], Any] | None = None) -> None:
        self._layers, self._change, self._name = head_layers(module), change, type(module).__name__
        self._inside, self.calls = False, 0
        self.features: Any = None
        self.logits: Any = None

    def __enter__(self) -> Self:
        self._hooks = [layer.register_forward_pre_hook(self._before) for layer in self._layers]
        self._hooks.append(self._layers[-1].register_forward_hook(self._after))
        return self

    def __exit__(self, *exception: object) -> None:
        for hook in self._hooks:
            hook.remove()

    def require_one_call(self) -> None:
        if self._inside or self.calls != 1:
            found = "ends with another of its modules than its last" if self._inside else f"runs {self.calls} times"
            raise ValueError(
                f"This algorithm works on what enters and leaves the head, but in a step of {self._name} the head "
                f"{found}. Make the head one module, and call it once a step, as `self.head(features)`."
            )

    def _before(self, layer: nn.Module, inputs: tuple[Any, ...]) -> None:
        if not self._inside:
            self._inside, self.features = True, inputs[0] if inputs else None

    def _after(self, layer: nn.Module, inputs: tuple[Any, ...], output: Any) -> Any:
        self._inside, self.logits, self.calls = False, output, self.calls + 1
        return None if self._change is None else self._change(self.features, output)
