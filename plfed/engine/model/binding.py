"""Lends the user's one module to each client in turn, and hands it back unchanged."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from plfed.client import ClientModule, RoundCounter, context_of
from plfed.engine.model.layout import Layout
from plfed.engine.model.pooling import pooling_first
from plfed.engine.model.precision import Precision
from plfed.engine.model.weights import Part, Weights
from plfed.internals import BatchNorm, keep_on_rank, refresh_flat_weights, report_placement
from plfed.seeding import preserved_rng


class BoundModule:
    """A module whose tensors can be pointed at any client's weights, without copying them."""

    def __init__(self, module: ClientModule, device: torch.device, precision: Precision) -> None:
        self.module, self.device = module, device
        self.layout = Layout(module, device, precision.dtype)
        self.precision = precision.for_weights(self.layout.dtype)
        self.context, self.rounds = context_of(module), RoundCounter()
        self._layers = list(module.modules())
        self._norms = [layer for layer in self._layers if isinstance(layer, BatchNorm)]
        self._recurrent = [layer for layer in self._layers if isinstance(layer, nn.RNNBase)]
        # cuDNN copies a recurrent layer's weights into a buffer of its own, so they must be bound anew for each step.
        self.moves_weights = device.type == "cuda" and bool(self._recurrent)
        self._training: Part | bool | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Borrow the module, and the global random generators, for the length of the block."""
        module = self.module
        if list(module.modules()) != self._layers:
            raise RuntimeError(
                f"The layers of this {type(module).__name__} were replaced after the run was opened. Give each run an "
                "instance of its own, or let `build` keep layers that exist already."
            )
        originals = [(table, key, table[key]) for slot in self.layout.slots.values() for table, key in slot.places]
        modes = [(layer, layer.training) for layer in self._layers]
        placement, reordered = (module.device, module.dtype), pooling_first(self._layers)
        try:
            for stack, forward in reordered.items():
                vars(stack)["forward"] = forward
            report_placement(module, self.device, self.layout.dtype)
            self.context.rounds = self.rounds
            for layer, _ in modes:
                if isinstance(layer, Metric):
                    layer.to(self.device)
                    keep_on_rank(layer)
            self.bind(self.layout.values())
            self._training = None
            with preserved_rng(self.device), torch.no_grad():
                yield
        finally:
            for stack in reordered:
                vars(stack).pop("forward", None)
            for table, key, tensor in originals:
                table[key] = tensor
            for layer, training in modes:
                layer.training = training
            for layer in self._recurrent:
                refresh_flat_weights(layer)
            report_placement(module, *placement)

    def bind(self, tensors: Mapping[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            for table, key in self.layout.slots[name].places:
                table[key] = tensor

    def collect(self, buffers: Mapping[str, Tensor]) -> None:
        """Copy into ``buffers`` any that a layer replaced rather than changed in place."""
        for name, buffer in buffers.items():
            table, key = self.layout.slots[name].places[0]
            if table[key] is not buffer:
                buffer.copy_(table[key].detach())

    def train(self, part: Part) -> None:
        """Put ``part`` in training mode, and whatever is frozen in eval mode."""
        if self._training is part:
            return
        self.module.train()
        roots = self.module.parts()
        if part is part.resolve("head"):
            _set_mode(roots["body"], False)
            _set_mode(roots["head"], True)
        elif part is part.resolve("body"):
            _set_mode(roots["head"], False)
        _set_mode(
            [slot.layer for slot in part.slots.values() if slot.kind == "buffer" and slot.name not in part.names], False
        )
        _set_mode(self.layout.frozen_layers, False)
        self._training = part

    @contextmanager
    def evaluating(self, weights: Weights) -> Iterator[Callable[..., Any]]:
        """Bind one model in eval mode, and give ``run(function, *arguments)``, which makes one pass with it."""

        def run(function: Callable[..., Any], *arguments: Any) -> Any:
            self.context.logged = {}
            with self.precision.autocast(self.device):
                return function(*arguments)

        self.bind(weights.named())
        if self._training is not False:
            self.module.eval()
            self._training = False
        yield run

    def seed(self, seed: int) -> None:
        """Seed the generator that dropout and the like draw from."""
        torch.default_generator.manual_seed(seed)
        if self.device.type == "cuda":
            torch.cuda.default_generators[self.device.index or 0].manual_seed(seed)
        elif self.device.type == "mps":
            torch.mps.manual_seed(seed)

    def training_pass(self, batch_size: int) -> AbstractContextManager[Any]:
        """The context of one training pass."""
        stack = ExitStack()
        stack.enter_context(self.precision.autocast(self.device))
        if batch_size == 1 and self._norms:
            stack.enter_context(self._lone_sample())
        if self.moves_weights and not all(layer.training for layer in self._recurrent):
            stack.enter_context(torch.backends.cudnn.flags(enabled=False))  # It has no backward pass in eval mode.
        return stack

    @contextmanager
    def _lone_sample(self) -> Iterator[None]:
        """One value a channel has no variance, so BatchNorm uses its running statistics and leaves them alone."""
        switched = []

        def use_running_statistics(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if layer.training and inputs[0].numel() == inputs[0].shape[1]:
                switched.append(layer.eval())

        hooks = [layer.register_forward_pre_hook(use_running_statistics) for layer in self._norms]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
            _set_mode(switched, True)
        if switched:
            warnings.warn(
                "A batch holds a single sample, so BatchNorm normalises it with its running statistics and does not "
                "update them. The sample is still trained on.",
                stacklevel=1,
            )


def _set_mode(layers: list[nn.Module], training: bool) -> None:
    for layer in layers:
        layer.train(training)
