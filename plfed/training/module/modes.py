"""Which layers run in training mode while a part of a model is trained."""

import re
from collections.abc import Callable
from typing import Any

from torch import nn

from plfed.client import ClientModule
from plfed.core.weights import Part
from plfed.training.module.layout import Layout

_SIDES = ("body", "head")
_DROPOUT_OR_NORM = re.compile("drop|norm|stochasticdepth|rrelu", re.IGNORECASE)


class Modes:
    """Layers that the user put in eval mode stay so, as in Lightning, unless that is the whole network.

    In a frozen part, only dropout and norm layers leave training mode. Any other code that reads ``self.training``,
    such as a detector that returns losses or boxes, still sees that it is being trained.
    """

    def __init__(self, module: ClientModule, layout: Layout, own: dict[str, Any]) -> None:
        self._own = own
        self._module, self._layout, self._layers = module, layout, list(module.modules())
        self._current: Part | bool | None = None
        self._kept: set[nn.Module] = set()
        self._given: list[bool] = []
        self._set: list[bool] = []

    def begin(self) -> None:
        """Take note of the modes that the module is handed over in."""
        self._current, given = None, [layer.training for layer in self._layers]
        if given != self._given:
            whole = not self._module.training or not any(given[1:]) or self._module.frozen_base is not None
            self._given, self._kept = given, {layer for layer in self._layers if not (layer.training or whole)}

    def end(self) -> None:
        for layer, training in zip(self._layers, self._given, strict=True):
            layer.training = training

    def train(self, part: Part) -> None:
        if self._current is part:
            return
        self._module.train()
        idle = () if getattr(self._module, "keeps_lightnings_modes", False) else self._layout.frozen_layers
        frozen = {inner for layer in idle for inner in layer.modules()} | self._outside(part)
        statistics = {
            slot.layer for slot in self._layout.slots.values() if slot.kind == "buffer" and slot.name not in part.names
        }
        chosen = {self._layers[index]: mode for index, mode in self._own.get("modes", {}).items()}
        kept = {layer for layer in self._kept | chosen.keys() if not chosen.get(layer, False)}
        for layer in kept | statistics | set(filter(_is_dropout_or_norm, frozen)):
            layer.training = False
        self._current, self._set = part, [layer.training for layer in self._layers]

    def eval(self) -> None:
        if self._current is not False:
            self._module.eval()
            self._current = False

    def eval_by(self, hook: Callable[[], Any]) -> None:
        """Let the module's own ``hook`` choose the modes for scoring, until :meth:`forget`."""
        self.train(self._layout.whole)
        hook()
        self._current = False

    def forget(self) -> None:
        self._current = None

    def keep_changes(self) -> None:
        """Make the modes that a client has set since :meth:`train` its own."""
        for index, (layer, was) in enumerate(zip(self._layers, self._set, strict=True)):
            if layer.training != was:
                self._own["modes"], self._current = self._own.get("modes", {}) | {index: layer.training}, None

    def _outside(self, part: Part) -> set[nn.Module]:
        # A body with no weights is not frozen, and a base keeps its dropout whichever adapter is trained.
        if part is self._layout.whole or self._layout.adapted:
            return set()
        body, head = ({inner for root in self._module.parts()[side] for inner in root.modules()} for side in _SIDES)
        if part is part.resolve("head"):
            return body - head
        return head if part is part.resolve("body") else set()


def _is_dropout_or_norm(layer: nn.Module) -> bool:
    """Attention and recurrent layers count, as they drop values by themselves. So does any leaf that has buffers."""
    if isinstance(layer, nn.MultiheadAttention | nn.RNNBase):
        return True
    is_leaf = next(layer.children(), None) is None
    named = any(_DROPOUT_OR_NORM.search(kind.__name__) for kind in type(layer).__mro__)
    return is_leaf and (named or next(layer.buffers(), None) is not None)
