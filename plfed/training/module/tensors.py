"""Points a module's tensors at a client's weights without copying them, and sets which of its layers train."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from plfed.client import ClientModule
from plfed.core.weights import Part
from plfed.training.module.layout import Layout
from plfed.training.module.snapshot import same_values
from plfed.utils.internals import refresh_flat_weights

_SIDES = ("body", "head")
_DROPOUT_OR_NORM = re.compile("drop|norm|stochasticdepth|rrelu", re.IGNORECASE)


class ModuleTensors:
    """The module keeps its own ``Parameter`` objects, so lists of them, closures and hooks on them all work.

    Attributes:
        originals: Those objects, and the buffers, by name.
        loaded: The memory that they stand for at the moment.
        shared: The names of the tensors that the server holds.
        own: What the client has made its own: values in place of some ``buffers`` and ``weights``, and which
            parameters are ``trainable``.
    """

    def __init__(self, layout: Layout, own: dict[str, Any]) -> None:
        self.layout, self.own = layout, own
        self.originals: dict[str, Tensor] = {}
        self.shared: frozenset[str] = frozenset()
        self.loaded: dict[str, Tensor] = {}
        self._displaced: dict[str, list[Tensor]] = {}
        self._parameters: dict[str, Tensor] = {}
        self._flagged: Part | None = None
        self._recurrent = list({slot.layer for slot in layout.slots.values() if isinstance(slot.layer, nn.RNNBase)})

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Start from the initial weights, and give every tensor its own memory back afterwards."""
        self.originals = {name: self.bound(name) for name in self.layout.slots}
        self._parameters = {name: own for name, own in self.originals.items() if isinstance(own, nn.Parameter)}
        self._parameters |= {name: self.originals[name] for name in self.layout.whole.params}
        before = [(own, own.data, own.requires_grad, own.grad) for own in self.originals.values()]
        try:
            self.take_gradients()
            for name, value in (self.layout.constants | self.layout.base).items():
                self.originals[name].data = value
            self.load(self.layout.initial.named())
            self._flagged = self.layout.whole
            yield
        finally:
            self.unbind()
            self.loaded = {}
            for tensor, memory, requires_grad, gradient in before:
                tensor.grad = None
                tensor.data, tensor.requires_grad, tensor.grad = memory, requires_grad, gradient

    def load(self, tensors: Mapping[str, Tensor], channels_last: bool = False) -> None:
        """Let the module work on one model's ``tensors``, or on the client's own in their place.

        With ``channels_last`` it gets copies of the kernels, or each convolution would convert one in each pass.
        """
        self.unbind()
        if self.own:
            tensors = {**tensors, **self.own.get("buffers", {}), **self.own.get("weights", {})}
        self.loaded.update(tensors)
        for name, tensor in tensors.items():
            is_kernel = channels_last and tensor.dim() == 4
            self.originals[name].data = tensor.contiguous(memory_format=torch.channels_last) if is_kernel else tensor

    @torch.no_grad()
    def collect(self) -> None:
        """Take in whatever the module put in the place of a loaded tensor, or assigned to its ``data``."""
        for name, tensor in self.loaded.items():
            original, slot = self.originals[name], self.layout.slots[name]
            if slot.kind == "buffer" and (found := self.bound(name)) is not original:
                original.data = found.detach()
                for table, key in slot.places:
                    table[key] = original
            if original.data_ptr() != tensor.data_ptr():
                if original.shape != tensor.shape:
                    raise ValueError(f"`{name}` changes its shape. Register it with `persistent=False`.")
                original.data = tensor.copy_(original)

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        """Put other objects in the layers until :meth:`unbind`, as ``vmap`` needs."""
        for name, tensor in tensors.items():
            places = self.layout.slots[name].places
            if name not in self._displaced:
                self._displaced[name] = [table[key] for table, key in places]
            for table, key in places:
                table[key] = tensor

    def bound(self, name: str) -> Tensor:
        table, key = self.layout.slots[name].places[0]
        return table[key]

    def unbind(self) -> None:
        if self._displaced:
            for name, tensors in self._displaced.items():
                for (table, key), tensor in zip(self.layout.slots[name].places, tensors, strict=True):
                    table[key] = tensor
            self._displaced = {}
            for layer in self._recurrent:
                refresh_flat_weights(layer)

    def take_gradients(self) -> dict[Tensor, Tensor]:
        """Remove the parameters' gradients, and return them."""
        gradients = {own: own.grad for own in self._parameters.values() if own.grad is not None}
        for parameter in gradients:
            parameter.grad = None
        return gradients

    def set_flags(self, part: Part, again: bool = False) -> None:
        """Let ``part`` alone require gradients, but for what the client has frozen or thawed."""
        if again or self._flagged is not part:
            for name, flag in self._flags(part).items():
                self._parameters[name].requires_grad = flag
            self._flagged = part

    def keep_changed_flags(self, part: Part) -> None:
        """Keep what the client has frozen or thawed since :meth:`set_flags`."""
        for name, flag in self._flags(part).items():
            if self._parameters[name].requires_grad == flag:
                continue
            if not flag and self.layout.slots[name].kind != "param" and name in {*self.shared, *self.layout.base}:
                raise RuntimeError(
                    f"A hook thaws `{name}`, which was frozen when the run began, so the clients do not share it. "
                    "Leave it trainable in `__init__`, and freeze it in `on_train_start`."
                )
            self.own["trainable"] = self.own.get("trainable", {}) | {name: not flag}

    def _flags(self, part: Part) -> dict[str, bool]:
        chosen, slots = self.own.get("trainable", {}), self.layout.slots
        return {name: name in part.names and chosen.get(name, slots[name].kind == "param") for name in self._parameters}

    @contextmanager
    def keeping_changes(self, refuse: str | None = None, shared_too: bool = False) -> Iterator[None]:
        """What the block changes in the loaded model becomes the client's own, and the model stays as it was.

        A weight that the server holds is kept only if ``shared_too``. ``refuse`` names the block, to raise instead.
        """
        given = dict(self.loaded)
        self.load({name: tensor.clone() for name, tensor in given.items()})
        yield
        self.collect()
        own = self.own.get("buffers", {}) | self.own.get("weights", {})
        for name in [n for n, tensor in given.items() if n not in own and not same_values(self.loaded[n], tensor)]:
            kind = "weights" if self.layout.slots[name].kind == "param" else "buffers"
            if kind == "buffers" or shared_too or name not in self.shared:
                self.own[kind] = self.own.get(kind, {}) | {name: self.loaded[name]}
            elif refuse:
                raise RuntimeError(
                    f"{refuse} changes `{name}`, which all clients share, for one client alone. Set starting weights "
                    "in `__init__`, or choose an algorithm under which that layer is personal."
                )
        self.load(given)

    @torch.no_grad()
    def take_own_weights(self, tensors: Mapping[str, Tensor]) -> None:
        """Move the weights that the client has set outside training into the model that it now trains."""
        for name, value in self.own.pop("weights", {}).items():
            tensors[name].copy_(value)


class Modes:
    """Layers that the user put in eval mode stay so, as in Lightning, unless that is the whole network.

    In a frozen part, only dropout and norm layers leave training mode. Any other code that reads ``self.training``,
    such as a detector that returns losses or boxes, still sees that it is being trained.
    """

    def __init__(self, module: ClientModule, layout: Layout, own: dict[str, Any]) -> None:
        self._module, self._layout, self._layers, self._own = module, layout, list(module.modules()), own
        self._current: Part | bool | None = None
        self._set: list[bool] = []

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        """Take note of the modes that the module is handed over in, and give them back afterwards."""
        self._current, given = None, {layer: layer.training for layer in self._layers}
        whole = not self._module.training or sum(given.values()) == 1 or self._module.frozen_base is not None
        self._kept = set() if whole else {layer for layer, training in given.items() if not training}
        try:
            yield
        finally:
            for layer, training in given.items():
                layer.training = training

    def train(self, part: Part) -> None:
        if self._current is part:
            return
        self._module.train()
        idle = () if getattr(self._module, "keeps_lightnings_modes", False) else self._layout.frozen_layers
        frozen = {inner for layer in idle for inner in layer.modules()} | self._outside(part)
        statistics = {self._layout.slots[name].layer for name in (~part).buffers}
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
