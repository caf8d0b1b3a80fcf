"""The eager learner, which defines the result: one client, trained as Lightning's own loop would train it."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim import SGD, Adam, AdamW, Optimizer

from plfed.client import LocalProgress
from plfed.core.batches import Batch
from plfed.training.executors import Fit, LossScale, Request, TrainingLog, logged_means
from plfed.training.module.stand_in import BATCH_HOOKS, START_HOOKS, clip_gradients
from plfed.training.optimization.client_optimizers import ClientOptimizers
from plfed.training.runtime import Runtime
from plfed.utils.devices import is_host
from plfed.utils.internals import as_lightning_optimizer, unprofiled_step
from plfed.utils.seeding import derive_seed


class EagerLearner:
    """Trains the client ``row`` of ``fit`` on the module's own parameters, with its optimizers and every hook.

    It is also the strategy through which a module with manual optimization takes its backward passes and steps.

    Args:
        plan: The batches that it will get, if they are known, or else their number in an epoch.
    """

    def __init__(
        self, runtime: Runtime, fit: Fit, row: int, client: str, log: TrainingLog, plan: Sequence[Batch] | int
    ) -> None:
        self._runtime, self._model, self._hooks = runtime, runtime.model, runtime.model.hooks
        kept, steps = fit.kept[row] if fit.kept else None, fit.steps[row].get(fit.slot, 0)
        self._fit, self._rows, self._client, self._log, self._kept = fit, slice(row, row + 1), client, log, kept
        self._weights, self._tensors = fit.weights[self._rows], fit.weights[row].named()
        self._last = {} if isinstance(plan, int) else {batch.epoch: batch.index for batch in plan}
        self._every = self._model.trainer.accumulate_grad_batches
        batches = [plan] if isinstance(plan, int) else [last + 1 for last in self._last.values()]
        self.progress = LocalProgress(sum(batches), sum(-(-n // self._every) for n in batches), kept is None, steps)
        self.progress.learner = self
        self.lightning_module = self._hooks.target
        self._scale = self._model.precision.scales_loss and LossScale(self._model, 1)
        self._frozen = (~fit.part).params if runtime.optimizers.hooks else ()
        self._gradients: dict[Tensor, Tensor] = {}
        self._batch = Batch(self._rows, 1, -1, 0, ())
        self._in_epoch = self._skipping = self._unstepped = False
        self._samples, self._seeds_hooks = 0, bool(self._hooks.among(set(BATCH_HOOKS) - {"on_train_batch_end"}))

    @contextmanager
    def active(self) -> Iterator[None]:
        """The module is this client's for the length of the block. Its weights are up to date afterwards."""
        model, fit = self._model, self._fit
        model.turn_to(self._client)
        model.context.progress, model.context.logged = self.progress, {}
        try:
            with torch.enable_grad():
                if not self.progress.optimizers:
                    self._start()
                model.load(self._tensors, self._runtime.selector.loop.channels_last and fit.correction is None)
                model.train(fit.part)
                for parameter, gradient in self._gradients.items():
                    parameter.grad = gradient
                yield
            model.collect()
            model.keep_changed_settings(fit.part)
            self._gradients = model.take_gradients()
        finally:
            model.context.progress = None

    def _turn_to(self, batch: Batch | None) -> None:
        """Get ready for ``batch``, ending and beginning epochs on the way. It need not be loaded yet."""
        if self._in_epoch and (batch is None or batch.epoch != self._batch.epoch):
            if self._unstepped:
                self._step(lambda: None)
            self._call(max(self._samples, 1), "on_train_epoch_end")
            self._log.end_epoch()
            self._in_epoch = False
        if batch is not None and not self._in_epoch and not self._model.trainer.should_stop:
            self._batch, self._samples, self._in_epoch, self._skipping = batch, 0, True, False
            self._log.begin(self._rows, batch.epoch)
            if "on_train_epoch_start" in self._hooks:
                self._model.seed(batch.seed(0, "epoch"))
                self._call(batch.size, "on_train_epoch_start")

    def take(self, batch: Batch) -> None:
        self._fit.check(batch)
        self._turn_to(batch)
        if self._skipping or self._model.trainer.should_stop:
            return
        self._batch, self.progress.is_last_batch = batch, self._last.get(batch.epoch) == batch.index
        batch.pieces = [data := batch.piece(0)]  # One object for all the hooks, which may change it.
        if self._seeds_hooks:
            self._model.seed(batch.seed(0, "batch"))
        if self._call(batch.size, "on_train_batch_start", data, batch.index) == -1:
            self._skipping = True
            return
        returned: dict[str, Any] = {}
        if not self._model.module.automatic_optimization:
            self._forward(returned)
        elif (batch.index + 1) % self._every and not self.progress.is_last_batch:
            self._forward_and_backward(returned)
            self._unstepped = True
        else:
            self._step(lambda: self._forward_and_backward(returned))
        self._call(batch.size, "on_train_batch_end", returned, data, batch.index)
        self._samples += batch.size

    def finish(self, plan: Sequence[Batch] = (), batches: Any = None) -> None:
        """Take the ``batches`` of ``plan`` without a break, end the last epoch, and keep what lasts."""
        with self.active():
            for batch in plan:
                self._turn_to(batch)  # An epoch begins before its first batch is loaded, as in Lightning.
                self.take(next(batches))
            self._turn_to(None)
            self._optimizers.finish()
        self._fit.steps[self._rows.start][self._fit.slot] = self.progress.step

    def backward(self, loss: Tensor, _optimizer: Any = None, *arguments: Any, **options: Any) -> None:
        """Add the gradients of ``loss`` to the parameters'."""
        size = self._batch.size
        with self._scale.scaled(loss) if self._scale else nullcontext(loss) as scaled, self._model.backward_pass():
            self._call(size, "on_before_backward", scaled)
            if "backward" in self._hooks:
                self._call(size, "backward", scaled, *arguments, **options)
            else:
                scaled.backward(*arguments, **options)
        self._call(size, "on_after_backward")

    def optimizer_step(self, optimizer: Optimizer, closure: Callable[[], Any], **options: Any) -> Any:
        """A step that the module takes by itself. Only such a one counts in ``global_step``."""
        result = optimizer.step(closure=closure, **options)
        self.progress.step += not self._model.module.automatic_optimization
        return result

    @cached_property
    def lightning_optimizers(self) -> list[Any]:
        return [as_lightning_optimizer(optimizer, self, self._hooks.target) for optimizer in self.progress.optimizers]

    @cached_property
    def _fusable(self) -> list[dict[str, Any]]:
        """The groups that may take their step in one call, which on a CPU torch does not choose by itself."""
        optimizer, is_plain = self.progress.optimizers[0], not self._runtime.selector.loop.channels_last
        if type(optimizer) not in (SGD, Adam, AdamW) or not (is_plain and is_host(self._model.device)):
            return []
        chosen = ("fused", "foreach", "capturable", "differentiable")
        groups = [group for group in optimizer.param_groups if not any(map(group.get, chosen))]
        return [group for group in groups if all(own.is_floating_point() for own in group["params"])]

    def _start(self) -> None:
        model = self._model
        model.take_own_weights(self._tensors)
        model.load(self._tensors)
        self._optimizers = ClientOptimizers(self._runtime.optimizers, self.progress, self._kept, self._fit.slot)
        self._gradients = model.take_gradients()
        if not model.module.automatic_optimization:
            for optimizer in self.progress.optimizers:
                optimizer.register_step_pre_hook(self._before_own_step)
        if (hooks := self._hooks.among(START_HOOKS)) and not model.own.get("started"):
            model.seed(derive_seed("start"))
            model.train(whole := model.layout.whole)
            with model.keeping_changes(refuse="`" + "` or `".join(hooks) + "`"):
                for hook in hooks:
                    self._hooks(hook)
            model.keep_changed_settings(whole)
            model.take_own_weights(self._tensors)
            model.own["started"] = True

    def _step(self, compute: Callable[[], Tensor | None]) -> None:
        """Let the optimizer step on the gradients that ``compute`` leaves, as often as it asks for them."""
        batch, progress, trainer = self._batch, self.progress, self._model.trainer
        fused: list[dict[str, Any]] = []

        def closure() -> Tensor | None:
            with torch.enable_grad():
                loss = compute()
                self._complete_gradients(progress.optimizers[0])
            for group in fused:
                group["fused"] = _can_fuse(group["params"], progress.optimizers[0].state) or None
            return loss

        if "optimizer_step" in self._hooks:
            epoch = trainer.current_epoch
            self._call(batch.size, "optimizer_step", epoch, batch.index, self.lightning_optimizers[0], closure)
        else:
            fused += self._fusable
            unprofiled_step(progress.optimizers[0])(closure=closure)
            for group in fused:
                group["fused"] = None
        self._optimizers.count_step(batch.index)
        self._unstepped = False

    def _before_own_step(self, optimizer: Optimizer, arguments: tuple[Any, ...], options: dict[str, Any]) -> Any:
        given = options.get("closure") or next(iter(arguments[1:]), None)

        def closure() -> Any:
            with torch.enable_grad():
                loss = given and given()
                self._complete_gradients(optimizer)
            return loss

        return arguments[:1], options | {"closure": closure}

    def _forward_and_backward(self, returned: dict[str, Any]) -> Tensor | None:
        loss, batch, optimizer = self._forward(returned), self._batch, self.progress.optimizers[0]
        if not self._unstepped:
            self._call(batch.size, "on_before_zero_grad", optimizer)
            if "optimizer_zero_grad" in self._hooks:
                self._call(batch.size, "optimizer_zero_grad", self._model.trainer.current_epoch, batch.index, optimizer)
            else:
                for group in optimizer.param_groups:
                    for parameter in group["params"]:
                        parameter.grad = None
        if loss is not None and self._every > 1:
            returned["loss"] = (loss := loss / self._every).detach()
        if loss is not None and loss.requires_grad:
            self.backward(loss)
        return returned.get("loss")

    def _forward(self, returned: dict[str, Any]) -> Tensor | None:
        batch, fit, loop = self._batch, self._fit, self._runtime.selector.loop
        self._take_logged(batch.size)
        outputs = loop.run(Request(self._weights, batch, fit.part, fit.loss), loop.call)
        loss = outputs.get("loss")
        self._take_logged(batch.size, None if loss is None else loss.detach())
        returned |= {name: v.detach() if isinstance(v, Tensor) else v for name, v in outputs.items() if v is not None}
        if fit.loss is not None:
            batch.outputs = {name: value[None] for name, value in returned.items() if name != "loss"}
        return loss

    def _complete_gradients(self, optimizer: Optimizer) -> None:
        """Clip the gradients, and add the algorithm's correction for the parameters of ``optimizer``."""
        model, fit, size = self._model, self._fit, self._batch.size
        for name in self._frozen:  # A hook may have thawed them.
            model.originals[name].grad = None
        self._call(size, "on_before_optimizer_step", optimizer)
        if "configure_gradient_clipping" in self._hooks and model.module.automatic_optimization:
            self._call(size, "configure_gradient_clipping", optimizer, self._runtime.clip_norm, None)
        elif self._runtime.clip_norm:
            clip_gradients(optimizer, self._runtime.clip_norm)
        if fit.correction is None:
            return
        model.collect()
        with torch.no_grad():
            term = fit.correction(self._weights.select(fit.part), self._batch).expand(1, -1)[0]
        model.load(self._tensors)  # The correction may have run the module on other weights.
        model.train(fit.part)
        held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        for name, share in fit.part.split(term).items():
            if (parameter := model.originals[name]).requires_grad and parameter in held:
                parameter.grad = share.clone() if parameter.grad is None else share + parameter.grad

    def _call(self, size: int, hook: str, *arguments: Any, **options: Any) -> Any:
        """Call a hook. What it logs counts for ``size`` samples."""
        if hook not in self._hooks:
            return None
        result = self._hooks(hook, *arguments, **options)
        self._take_logged(size)
        return result

    def _take_logged(self, size: int, loss: Tensor | None = None) -> None:
        context = self._model.context
        if context.logged or loss is not None:
            for name, value in logged_means(self._model, size, loss).items():
                self._log.record(name, value, [self._rows], size)
                self.progress.latest[f"train/{name}"] = value
            self._log.hold(context, size)
            context.logged = {}


def _can_fuse(parameters: list[Tensor], state: Mapping[Tensor, Any]) -> bool:
    """A fused step reads memory as it lies, and SGD's must be the first for all of its parameters or for none."""
    pairs = [(own, own.grad) for own in parameters if own.grad is not None]
    is_dense = all(not grad.is_sparse and grad.is_contiguous() and own.is_contiguous() for own, grad in pairs)
    return is_dense and len({own in state for own, _ in pairs}) == 1
