"""Lends the user's one module to each client in turn, and hands it back unchanged."""

import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric

from plfed.client import ClientModule, RoundCounter, check_before_training, context_of, is_lightning_module
from plfed.core.precision import Precision
from plfed.core.weights import Part, Weights
from plfed.data import FederatedDataModule
from plfed.training.module.attributes import Attributes
from plfed.training.module.layout import Layout
from plfed.training.module.modes import Modes
from plfed.training.module.stand_in import TrainerStandIn
from plfed.training.module.threads import one_thread
from plfed.utils.devices import has_cudnn, recurrent_kernels
from plfed.utils.internals import BatchNorm, keep_on_rank, refresh_flat_weights, report_placement
from plfed.utils.seeding import preserved_rng, seed_globals


class BoundModule:
    """A module whose tensors can be pointed at any client's weights, without copying them.

    Attributes:
        trainer: What the module finds as ``self.trainer``.
        originals: The user's own tensors by name, while the module is attached.
        frozen: The trainable tensors that the module's own hooks have frozen.
        started: Whether the hooks that start a fit have been called.
        attachments: How often it has been attached. Between two, a callback may have changed the module.
    """

    def __init__(
        self, module: ClientModule, device: torch.device, precision: Precision, movable: Collection[str] = ()
    ) -> None:
        self.module, self.device = module, device
        self.layout = Layout(module, device, precision.dtype, movable)
        self.precision = precision.for_weights(self.layout.dtype, self.layout.base.values())
        self.context, self.rounds = context_of(module), RoundCounter()
        self.trainer = TrainerStandIn(module, FederatedDataModule())
        self.modes, self.attachments = Modes(module, self.layout), 0
        self.originals: dict[str, Tensor] = {}
        self.frozen: set[str] = set()
        self.started = self.single_threaded = False
        self._layers: list[Any] = list(module.modules())
        self._norms = [layer for layer in self._layers if isinstance(layer, BatchNorm)]
        self._recurrent = [layer for layer in self._layers if isinstance(layer, nn.RNNBase)]
        self._metrics = [layer for layer in self._layers if isinstance(layer, Metric)]
        self._trainable = self._trainable_names()
        # cuDNN copies a recurrent layer's weights into a buffer of its own, so they must be bound anew for each step.
        self.moves_weights = has_cudnn(device) and bool(self._recurrent)

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Borrow the module, and the global random generators, for the length of the block."""
        with preserved_rng(self.device), torch.no_grad(), ExitStack() as restore:
            self._check_unchanged()
            restore.enter_context(one_thread() if self.single_threaded else nullcontext())
            originals = [(table, key, table[key]) for slot in self.layout.slots.values() for table, key in slot.places]
            restore.callback(self._hand_back, originals)
            self.originals = self.bound(self.layout.slots)
            self.modes.begin()
            restore.callback(self.modes.end)
            restore.enter_context(self.trainer.lent())
            for layer in self._layers:
                if isinstance(layer, Metric):
                    keep_on_rank(layer.to(self.device))
                elif is_lightning_module(layer):
                    restore.callback(report_placement, layer, layer.device, layer.dtype)
                    report_placement(layer, self.device, self.layout.dtype)
            self.context.rounds, self.context.stage, self.context.progress = self.rounds, None, None
            self.attachments += 1
            vars(self).pop("attributes", None)
            self.bind(self.layout.values() | self.layout.base)
            yield

    def _hand_back(self, originals: list[tuple[dict[str, Any], str, Tensor]]) -> None:
        for table, key, tensor in originals:
            table[key] = tensor
        for layer in self._recurrent:
            refresh_flat_weights(layer)

    def _trainable_names(self) -> set[str]:
        return {name for name, parameter in self.module.named_parameters() if parameter.requires_grad}

    def _check_unchanged(self) -> None:
        kind = type(self.module).__name__
        if list(self.module.modules()) != self._layers:
            raise RuntimeError(
                f"The layers of this {kind} were replaced after the run was opened. Give each run an "
                "instance of its own, or let `build` keep layers that exist already."
            )
        if not self.rounds.running:
            return
        check_before_training(self.module)
        if changed := self._trainable ^ self._trainable_names():
            raise RuntimeError(
                f"`requires_grad` of `{min(changed)}` changed during the run, which has settled what its clients train "
                f"and send. Set it before `fit`, or in `{kind}.on_train_epoch_start`."
            )

    @cached_property
    def attributes(self) -> Attributes:
        return Attributes(self._layers)

    @contextmanager
    def rehearsal(self) -> Iterator[None]:
        """Run the module in a way that leaves no trace in it."""
        stage = self.context.stage
        try:
            with self.attributes.rehearsal():
                yield
        finally:
            self.context.stage = stage
            self.reset_metrics(every=True)

    @contextmanager
    def as_given(self) -> Iterator[None]:
        """Put the user's own tensors back for the length of the block."""
        lent = self.bound(self.originals)
        self.bind(self.originals)
        try:
            yield
        finally:
            self.bind(lent)

    def reset_metrics(self, every: bool = False) -> None:
        """Make the module's metrics forget, so that no client's samples reach another's score."""
        for layer in self._metrics:
            if every or layer.update_called:
                layer.reset()

    def bound(self, names: Iterable[str]) -> dict[str, Tensor]:
        """The tensors that the module holds under ``names`` at the moment."""
        return {name: table[key] for name in names for table, key in self.layout.slots[name].places[:1]}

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
        """Get ready to train ``part``."""
        self.context.stage = "train"
        self.modes.train(part)

    @contextmanager
    def evaluating(self, weights: Weights) -> Iterator[Callable[..., Any]]:
        """Bind one model in eval mode, and give ``run(function, *arguments)``, which makes one pass with it."""

        def run(function: Callable[..., Any], *arguments: Any) -> Any:
            self.context.logged = {}
            with self.precision.autocast(self.device), self._kernels():
                return function(*arguments)

        self.bind(weights.named())
        self.modes.eval()
        if self.context.stage in (None, "train"):
            self.context.stage = "val"
        yield run

    def seed(self, seed: int) -> None:
        """Seed the generators of torch, NumPy and Python, which dropout, mixup and the like draw from."""
        seed_globals(seed, self.device)

    def training_pass(self, batch_size: int) -> AbstractContextManager[Any]:
        """The context of one training pass."""
        stack = ExitStack()
        stack.enter_context(self.precision.autocast(self.device))
        if batch_size == 1 and self._norms:
            stack.enter_context(self._lone_sample())
        if self._recurrent:
            stack.enter_context(self._kernels(backward=True))
        return stack

    def _kernels(self, backward: bool = False) -> AbstractContextManager[Any]:
        if not self._recurrent:
            return nullcontext()
        frozen = backward and not all(layer.training for layer in self._recurrent)
        return recurrent_kernels(self.device, self.precision.autocast_dtype, frozen)

    @contextmanager
    def _lone_sample(self) -> Iterator[None]:
        """One value a channel has no variance, so BatchNorm uses its running statistics and leaves them alone."""
        switched = []

        def use_running_statistics(layer: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            if inputs[0].numel() != inputs[0].shape[1]:
                return
            if layer.running_mean is None:
                raise ValueError(
                    "A batch holds a single sample, which BatchNorm with `track_running_stats=False` cannot normalise. "
                    "Track running statistics, use GroupNorm, or count local work in `steps`, which are full batches."
                )
            if layer.training:
                switched.append(layer.eval())

        hooks = [layer.register_forward_pre_hook(use_running_statistics) for layer in self._norms]
        try:
            yield
        finally:
            for hook in hooks:
                hook.remove()
            for layer in switched:
                layer.train()
        if switched:
            warnings.warn(
                "A batch holds a single sample, so BatchNorm normalises it with its running statistics and does not "
                "update them. The sample is still trained on.",
                stacklevel=1,
            )
