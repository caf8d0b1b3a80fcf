"""Makes the user's one module each client's own in turn, and hands it back unchanged."""

import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from io import IOBase
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torchmetrics import Metric, MetricCollection

from plfed.client import ClientModule, context_of, is_lightning_module
from plfed.core.messages import RoundCounter
from plfed.core.options import Precision
from plfed.core.weights import Part, Weights
from plfed.training.module.layout import Layout
from plfed.training.module.snapshot import Changes, Snapshot, has_own_code, is_same_glance, label, names_of
from plfed.training.module.stand_in import Hooks, TrainerStandIn, clip_gradients
from plfed.training.module.storable import decode
from plfed.training.module.tensors import Modes, ModuleTensors
from plfed.utils.devices import recurrent_kernels
from plfed.utils.internals import BatchNorm, attached_trainer, keep_on_rank, load_metric, report_placement, saved_metric
from plfed.utils.seeding import preserved_rng, seed_globals


class BoundModule(ModuleTensors):
    """One module that stands for every client's copy: it takes on their weights, and all else that they have changed.

    Attributes:
        trainer: What the module finds as ``self.trainer``.
        given: The module as every client starts from it, while it is attached.
        holders: Its layers and callbacks, by their dotted names.
        attachments: How often it has been attached. Between two, a callback may have changed the module.
        may_change: Whether running it can change anything but the tensors that algorithms exchange.
        deferred: What notes the calls of metric objects in their place, while clients are batched.
        keeps_state: Whether any client is known to have changed it.
        keeps_scores: Whether a client's schedulers and hooks see its own scores, rather than the federation's.
        sharing: The :class:`~plfed.training.sharing.Sharing` of its batches between ranks, if there is any.
    """

    def __init__(
        self,
        trainer: TrainerStandIn,
        device: torch.device,
        precision: Precision,
        movable: Collection[str] = (),
        callbacks: Sequence[Any] = (),
        shard: bool = False,
    ) -> None:
        self.trainer, self.device = trainer, device
        self.module: ClientModule = trainer.module
        self.context, self.rounds = context_of(self.module), RoundCounter()
        dtype = torch.float64 if precision.name == "64-true" else None
        super().__init__(Layout(self.module, device, dtype, movable, shard), {})
        self.precision = precision.for_weights(self.layout.dtype, self.layout.base.values())
        self.hooks = trainer.hooks = Hooks(self.module, trainer, callbacks)
        self.modes, self.attachments = Modes(self.module, self.layout, self.own), 0
        self.single_threaded = self.keeps_state = self.keeps_scores = self._is_attached = False
        self._layers: list[Any] = list(self.module.modules())
        self.holders: dict[str, Any] = dict(self.module.named_modules(prefix="self"))
        self.holders |= {f"callbacks.{position}": own for position, own in enumerate(self.hooks.callbacks)}
        self._norms = [layer for layer in self._layers if isinstance(layer, BatchNorm)]
        self._trainable = self._trainable_names()
        self._found: Changes | None = None
        self.deferred: Any = None
        self.sharing: Any = None
        self._prepared: list[Changes] = []
        self._shared_since: tuple[list[int], list[Any]] | None = None

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Borrow the module, and the global random generators, for the length of the block."""
        if self._is_attached:
            yield
            return
        with preserved_rng(self.device), torch.no_grad(), ExitStack() as restore:
            self._check_unchanged()
            self._is_attached = True
            restore.callback(setattr, self, "_is_attached", False)
            if self.single_threaded:
                restore.callback(torch.set_num_threads, torch.get_num_threads())
                torch.set_num_threads(1)
            restore.enter_context(self.borrowed())
            restore.enter_context(self.sharing.attached() if self.sharing else nullcontext())
            restore.enter_context(self.modes.borrowed())
            restore.enter_context(lent(self.trainer))
            for layer in filter(is_lightning_module, self._layers):
                restore.callback(report_placement, layer, layer.device, layer.dtype)
                report_placement(layer, self.device, self.layout.dtype)
            context = self.context
            context.rounds, context.stage, context.progress, context.own = self.rounds, None, None, self.own
            self.attachments, self._exits = self.attachments + 1, restore
            self.has_own_code = has_own_code(self.module) or bool(self.hooks.callbacks)
            for changes in self._prepared:
                restore.callback((before := self.snapshot()).restore)
                before.apply(changes)
            self.given = self.snapshot()
            for path, own in self.given.objects.items() if self.rounds.running else ():
                if isinstance(own, Iterator) and not isinstance(own, IOBase):
                    raise TypeError(f"`{label(path)}` is an iterator, which clients cannot each have. Keep an index.")
            self.may_change = self.has_own_code or len(self.given.objects) > 1
            objects = [*self._layers, *self.given.objects.values()]
            held = (own for own in objects if isinstance(own, Metric | MetricCollection))
            found = (own for outer in held for own in outer.modules() if isinstance(own, Metric))
            self.metrics = list({id(metric): metric for metric in found}.values())
            for metric in self.metrics:
                keep_on_rank(metric.to(self.device))
            try:
                yield
            finally:
                self._forget()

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
        self.module._check_before_training()
        if changed := self._trainable ^ self._trainable_names():
            raise RuntimeError(
                f"`requires_grad` of `{min(changed)}` changed during the run, which has settled what its clients train "
                f"and send. Set it before `fit`, or in `{kind}.on_train_epoch_start`."
            )

    def snapshot(self, callbacks: bool = True) -> Snapshot:
        """The module as it is now. Without code of the user's own, only a buffer outside both parts can change."""
        self.unbind()
        constants = {f"self.{name}": self.originals[name] for name in self.layout.constants}
        roots: dict[str, Any] = {path: own for path, own in constants.items() if not isinstance(own, nn.Parameter)}
        if self.has_own_code:
            roots = constants | {"self": self.module, "callbacks": self.hooks.callbacks if callbacks else None}
            roots |= {f"data.{client}": own for client, own in self.trainer.datamodules.items()}
        exchanged = {id(own) for name, own in self.originals.items() if name not in self.layout.constants}
        return Snapshot(roots | {"own": self.own}, exchanged | {id(self.trainer)})

    def prepare(self, action: Callable[[], Any]) -> Changes:
        """Run ``action`` once. What it changes holds for every client, whenever the module is attached."""
        before = self.snapshot(callbacks=False)
        action()
        self.keep_changed_flags(self.layout.whole)
        changes = before.changes()
        self._prepared += [changes] if changes else []
        self._exits.callback(before.restore)
        self.given = self.snapshot()
        return changes

    @contextmanager
    def carrying(self, *stored: Mapping[str, Tensor], shared: bool = False) -> Iterator[None]:
        """Make the ``stored`` changes of a client, each on top of those before, and undo all changes afterwards.

        A module that is ``shared`` by a cohort must not change at all.
        """
        try:
            for position, changes in enumerate(filter(None, stored)):
                self.apply(changes, self.snapshot() if position else self.given)
            self._shared_since = self.given.glance() if shared else None
            self.context.objection = None
            yield
            if self.context.objection is not None:
                raise self.context.objection
            self.check_alone(thoroughly=True)
        finally:
            self._forget()

    def apply(self, stored: Mapping[str, Tensor], snapshot: Snapshot) -> None:
        snapshot.apply(decode(dict(stored), snapshot, self.device))
        self.modes.forget()
        self.set_flags(self.layout.whole, again=True)

    def _forget(self) -> None:
        self.unbind()
        self.given.restore(self._found)
        self._found = self.deferred = None
        self.reset_metrics()
        if self.has_own_code:
            self.modes.forget()
        self.take_gradients()
        self.set_flags(self.layout.whole, again=self.has_own_code)
        self._shared_since = self.context.progress = self.context.steps = self.context.scores = None

    def last_changes(self) -> Changes:
        """All that a client has changed, as the last thing within :meth:`carrying`."""
        self.unbind()
        self._found = self.given.changes()
        return self._found

    def turn_to(self, client: str) -> None:
        """Tell the module whose step follows."""
        if client != self.context.client:
            self.check_alone()
        self.context.client = client

    def check_alone(self, thoroughly: bool = False) -> None:
        """Fall back if a cohort shares the module, and one of its clients has changed it."""
        if self._shared_since is None:
            return
        self.unbind()
        if any(metric.update_called for metric in self.metrics):
            self.context.fall_back("its step updates a metric object")
        if not is_same_glance(self._shared_since, self.given.glance()) or (thoroughly and self.given.changes()):
            self.context.fall_back(self.what_changed())

    def what_changed(self) -> str:
        changes = self.given.changes()
        return f"it changes `{label(*next(iter(changes)))}`" if changes else "it changes its own attributes"

    def changed_attributes(self, empty: bool = False) -> dict[str, Any]:
        """The attributes of the layers and callbacks that have changed, by dotted name; if asked, ``empty`` ones."""
        self.unbind()
        ways = (list(accumulate(names_of(*place), "{}.{}".format)) for place in self.given.changes())
        places = (next(name for name in [*way[1:], ""] if name not in self.holders).rpartition(".") for way in ways)
        found = {f"{p}.{k}": getattr(self.holders[p], k) for p, _, k in places if hasattr(self.holders.get(p), k)}
        return {name: value for name, value in found.items() if empty or not isinstance(value, list | dict) or value}

    @contextmanager
    def rehearsal(self) -> Iterator[Snapshot]:
        """Run the module in a way that leaves no trace in it."""
        stage, objection, before = self.context.stage, self.context.objection, self.snapshot()
        self.collect()
        loaded = dict(self.loaded)
        try:
            yield before
        finally:
            self.load(loaded)
            before.restore()
            self.context.stage, self.context.objection = stage, objection
            self.reset_metrics(every=True)

    def reset_metrics(self, every: bool = False) -> None:
        """Make the module's metrics forget, so that no client's samples reach another's score."""
        for metric in self.metrics:
            if every or metric.update_called:
                metric.reset()

    def load_metrics(self, kept: Mapping[str, Any]) -> None:
        for position, state in kept.get("metrics", {}).items():
            load_metric(self.metrics[position], state)

    def save_metrics(self, kept: dict[str, Any]) -> None:
        """Move the state of the metrics that a client has not reset into what it has ``kept``."""
        kept.pop("metrics", None)
        if states := {position: saved_metric(own) for position, own in enumerate(self.metrics) if own.update_called}:
            kept["metrics"] = states
        self.reset_metrics()

    def train(self, part: Part) -> None:
        """Get ready to train ``part``."""
        self.context.stage = "train"
        self.modes.train(part)
        self.set_flags(part)

    def keep_changed_settings(self, part: Part) -> None:
        """Keep what the client has frozen, thawed or put in another mode while it trained ``part``."""
        if self.has_own_code:
            self.modes.keep_changes()
            self.keep_changed_flags(part)

    @contextmanager
    def evaluating(self, weights: Weights | None) -> Iterator[Callable[..., Any]]:
        """Load one model in eval mode, and give ``run(function, *arguments)``, which makes one pass with it."""

        def run(function: Callable[..., Any], *arguments: Any) -> Any:
            self.context.logged = {}
            with self.autocast(), self._kernels():
                return function(*arguments)

        self.load({} if weights is None else weights.named())
        self.modes.eval()
        if self.context.stage in (None, "train"):
            self.context.stage = "val"
        yield run

    def state_dict(self) -> dict[str, Any]:
        """The module's state dict as it is now, copied to the host and without the frozen base."""
        base = {id(self.originals[name]) for name in self.layout.base}
        state = {key: own for key, own in self.module.state_dict(keep_vars=True).items() if id(own) not in base}
        return {k: own.detach().to("cpu", copy=True) if isinstance(own, Tensor) else own for k, own in state.items()}

    def seed(self, seed: int) -> None:
        """Seed the generators of torch, NumPy and Python, which dropout, mixup and the like draw from."""
        seed_globals(seed, self.device)

    def autocast(self) -> AbstractContextManager[Any]:
        """Enter once for each forward pass. Casts are not cached, as the weights change between passes."""
        dtype = self.precision.autocast_dtype
        return nullcontext() if dtype is None else torch.autocast(self.device.type, dtype, cache_enabled=False)

    def training_pass(self, batch_size: int) -> AbstractContextManager[Any]:
        """The context of one training pass."""
        if not self._recurrent and (batch_size > 1 or not self._norms):
            return self.autocast()
        (stack := ExitStack()).enter_context(self.autocast())
        stack.enter_context(self._lone_sample() if batch_size == 1 and self._norms else nullcontext())
        stack.enter_context(self._kernels(backward=True))
        return stack

    def backward_pass(self) -> AbstractContextManager[Any]:
        return self.sharing.averaging(self._parameters) if self.sharing else nullcontext()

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
                restore.callback(layer.train)

        with ExitStack() as restore:
            for layer in self._norms:
                restore.enter_context(layer.register_forward_pre_hook(use_running_statistics))
            yield
        if switched:
            warnings.warn(
                "A batch holds a single sample, so BatchNorm normalises it with its running statistics and does not "
                "update them. The sample is still trained on.",
                stacklevel=1,
            )


@contextmanager
def lent(trainer: TrainerStandIn) -> Iterator[TrainerStandIn]:
    """Give ``trainer`` to its module, and to the ``LightningModule`` objects inside, which log through that."""
    root, methods = trainer.module, {"optimizers": trainer.module_optimizers, "clip_gradients": clip_gradients}
    layers: list[Any] = list(filter(is_lightning_module, root.modules()))
    with ExitStack() as stack:
        for layer in layers:
            stack.callback(setattr, layer, "trainer", attached_trainer(layer))
        for layer in layers:
            layer.trainer = trainer
            for name, method in (methods | ({} if layer is root else {"log": root.log})).items():
                if name not in vars(layer):
                    vars(layer)[name] = method
                    stack.callback(vars(layer).pop, name)
        yield trainer
