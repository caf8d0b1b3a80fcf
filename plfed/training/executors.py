"""A batch's loss and gradients, for one client or under ``vmap``, with loss scaling and a log of what steps report."""

import sysconfig
import traceback
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

import torch
from torch import Tensor
from torchmetrics import Metric

from plfed.client import Fallback, StepContext
from plfed.core.batches import Batch
from plfed.core.weights import Part, Weights
from plfed.training.batching import BatchingRules, PromoteLosses, Stack
from plfed.training.loader import map_inputs
from plfed.training.module.binding import BoundModule
from plfed.training.module.heads import run_head
from plfed.training.module.snapshot import is_same_glance
from plfed.training.objective import Features, Objective
from plfed.training.optimization.steppers import SMALLEST_TAPPED, Gradient
from plfed.utils.devices import download, has_float64, upload, weights_left_in_place
from plfed.utils.seeding import python_rng_state

INITIAL_LOSS_SCALE, SMALLEST_LOSS_SCALE = 2.0**16, 2.0**-6
_ENGINE = (str(Path(__file__).parents[1]), sysconfig.get_path("purelib"), sysconfig.get_path("stdlib"))

Loss = Callable[..., Any]
"""``loss(module, batch, **extras)``, for one client. Returns what ``training_step`` may return."""

Correction = Callable[[Weights, Batch], Tensor]


@dataclass
class Fit:
    """What a learner is asked to train, in place. See ``Cohort.fit``.

    Attributes:
        kept: What each client keeps of its optimizers between visits, or ``None`` if nothing lasts.
        steps: The steps that each has taken. Both hold this optimizer's under :attr:`slot`.
    """

    weights: Weights
    part: Part
    correction: Correction | None
    loss: Loss | None
    name: str
    kept: list[dict[str, Any]] | None
    steps: list[dict[str, int]]

    @cached_property
    def slot(self) -> str:
        return f"{self.name}:{self.part.params[:1]}:{self.part.size}"

    def check(self, batch: Batch) -> None:
        if batch.holds_features and self.part.params != self.part.resolve("head").params:
            raise ValueError('Feature batches can train the head alone. Pass `part="head"`, or use `cohort.batches`.')


@dataclass
class Request:
    """What to differentiate: the loss of ``weights`` (a row for each client of ``batch``), with respect to ``part``.

    ``memo`` lasts as long as the same weights and part are asked about, so that views of them are made once.
    """

    weights: Weights
    batch: Batch
    part: Part
    loss: Loss | None = None
    scale: Tensor | None = None
    memo: dict[str, Any] = field(default_factory=dict, init=False)

    def tensors(self) -> dict[str, Tensor]:
        """The trainable tensors by name, a row a client."""
        if "tensors" not in self.memo:
            self.memo["tensors"] = self.weights.part.split(self.weights.params)
        return self.memo["tensors"]


@dataclass
class Result:
    """Tensors with a row a client. A parameter that the loss did not use has no gradient."""

    gradients: dict[str, Gradient]
    logged: dict[str, Tensor]
    outputs: dict[str, Tensor] = field(default_factory=dict)


@dataclass(eq=False)
class Executor(ABC):
    """The one thing that differs between ways of running an algorithm."""

    model: BoundModule
    name: ClassVar[str]

    @abstractmethod
    def differentiate(self, request: Request) -> Result:
        """Run the forward and backward pass, updating the buffers of the request's weights in place."""

    def call(self, request: Request, data: Any, extras: Mapping[str, Tensor]) -> dict[str, Any]:
        """What one client's step returns, with the loss under ``"loss"``."""
        module = self.model.module
        self.model.context.logged = {}
        returned: Any
        if isinstance(request.loss, Objective):
            data = Features(*data) if request.batch.holds_features else data
            returned = request.loss(module, data, request.batch.index, **extras)
        elif request.loss is not None:
            returned = request.loss(module, data, **extras)
        elif request.batch.holds_features:
            returned = module.loss(run_head(module, data[0]), data[1])
        else:
            returned = module.training_step(data, request.batch.index)
        return dict(returned) if isinstance(returned, Mapping) else {"loss": returned}

    def _step(self, request: Request, data: Any, extras: Mapping[str, Tensor]) -> tuple[dict[str, Any], dict[str, Any]]:
        """One client's step: what it logged, with its loss, and what else a custom loss returned."""
        with self.model.deferred.noting() if self.model.deferred else nullcontext({}) as noted:
            outputs = self.call(request, data, extras)
        logged = logged_means(self.model, request.batch.size, outputs.pop("loss", None))
        return logged, noted | {name: value.detach() for name, value in outputs.items() if request.loss}


def logged_means(model: BoundModule, size: int, loss: Tensor | None = None) -> dict[str, Tensor]:
    """The ``loss`` of a batch of ``size``, and the other means over it that the step logged."""
    context, logged = model.context, {}
    for name, value in context.logged.items():
        if is_batch_mean(value, context.log_options.get(name, {}), size):
            logged[name.removeprefix("train/")] = as_scalar(value, model.device)
        elif context.stacked:
            context.fall_back(f"it logs `{name}` as a metric object or with a reduction of its own")
    if loss is not None:
        if loss.numel() != 1:
            raise ValueError(f"The loss has shape {list(loss.shape)}. Return its mean over the batch.")
        logged["loss"] = loss.reshape(()) if loss.dim() else loss
    return logged


def backward(request: Request, logged: dict[str, Tensor], leaves: Mapping[str, Any]) -> dict[str, Tensor]:
    """Differentiate each client's logged loss, times its scale, and detach it."""
    if (loss := logged.get("loss")) is None:
        return {}
    logged["loss"] = loss.detach()
    if not loss.requires_grad or not leaves:
        return {}
    seed = torch.ones_like(loss) if request.scale is None else request.scale.to(loss.dtype).reshape(loss.shape)
    gradients = torch.autograd.grad(loss, list(leaves.values()), seed, allow_unused=True)
    return {name: own.to_dense() for name, own in zip(leaves, gradients, strict=True) if own is not None}


def leaves_of(tensors: Mapping[str, Tensor], part: Part) -> dict[str, Tensor]:
    """``data`` gives each a version counter of its own, so that a step may change one in place."""
    return {name: tensors[name].data.requires_grad_() for name in part.params}


class LossScale:
    """A scale for each of so many ``clients`` in float16. Where gradients overflow, it falls and the pass repeats."""

    def __init__(self, model: BoundModule, clients: int) -> None:
        self._model, self.values = model, model.layout.initial.params.new_full((clients,), INITIAL_LOSS_SCALE)

    def lower(self, rows: slice, gradients: Iterable[Tensor]) -> bool:
        """Lower the scale of each of ``rows`` whose ``gradients`` overflowed, and say whether any did."""
        scales = self.values[rows]
        total = sum((own.reshape(len(scales), -1).sum(1) for own in gradients), torch.zeros_like(scales))
        overflowed = ~total.isfinite() & (scales > SMALLEST_LOSS_SCALE)
        scales.copy_(torch.where(overflowed, scales / 4, scales))
        return bool(overflowed.any())

    @contextmanager
    def scaled(self, loss: Tensor) -> Iterator[Tensor]:
        """One client's ``loss``, scaled for the block's backward pass. What that adds to the gradients is unscaled."""
        model, (scale,) = self._model, self.values
        earlier = model.take_gradients()
        found = self._try(loss * scale)
        while self.lower(slice(0, 1), (own.to_dense() for own in found.values())):
            found = self._try(loss * scale)
        if model.hooks.among(("on_before_backward", "backward")) or not model.module.automatic_optimization:
            yield loss * scale
            found = model.take_gradients()
        else:
            yield loss.detach().requires_grad_()  # The pass that succeeded need not be repeated.
        for parameter, gradient in earlier.items():
            parameter.grad = gradient
        for parameter, gradient in found.items():
            parameter.grad = gradient / scale + earlier[parameter] if parameter in earlier else gradient / scale

    def _try(self, scaled: Tensor) -> dict[Tensor, Tensor]:
        with self._model.backward_pass():
            scaled.backward(retain_graph=True)
        return self._model.take_gradients()


class LoopExecutor(Executor):
    """Runs the module as it is written, on one client and its own parameters. Right for every model."""

    name = "loop"
    channels_last = False

    def arrange(self, data: Any) -> Any:
        return map_inputs(data, _with_channels_last) if self.channels_last else data

    def run(self, request: Request, step: Callable[[Request, Any, Mapping[str, Tensor]], Any]) -> Any:
        """One client's training pass. The module's own code may fail on channels that are last, as ``view`` does."""
        batch, data = request.batch, request.batch.piece(0)
        self.model.seed(batch.seed(0, "step"))
        try:
            with self.model.training_pass(batch.size):
                extras = {name: rows[0] for name, rows in batch.extras.items()}
                return step(request, data if batch.holds_features else self.arrange(data), extras)
        except RuntimeError as error:
            if self.channels_last and not isinstance(error, Fallback | torch.OutOfMemoryError):
                self.model.context.fall_back(str(error), "channels_last")
            raise

    def differentiate(self, request: Request) -> Result:
        model = self.model
        if "loop" not in request.memo:
            request.memo["loop"] = request.weights[0].named()
        model.load(request.memo["loop"], self.channels_last)
        model.train(request.part)
        with torch.enable_grad():
            logged, outputs = self.run(request, self._step)
        if (loss := logged.get("loss")) is not None:
            logged["loss"] = loss.detach()
            if loss.requires_grad:
                with model.backward_pass():
                    loss.backward(None if request.scale is None else request.scale.to(loss.dtype).reshape(()))
        found = model.take_gradients()
        gradients = {n: found[own].to_dense() for n in request.part.params if (own := model.originals[n]) in found}
        model.collect()
        return Result(*({name: own[None] for name, own in named.items()} for named in (gradients, logged, outputs)))


def _with_channels_last(x: Tensor) -> Tensor:
    """Images in the layout that convolutions then keep to and are faster on."""
    return torch.empty_like(x, memory_format=torch.channels_last).copy_(x) if x.dim() == 4 else x


class VmapExecutor(Executor):
    """Runs the module once for a whole cohort, under ``torch.vmap``."""

    name = "batched"

    def differentiate(self, request: Request) -> Result:
        model, batch, weights = self.model, request.batch, request.weights
        params = request.tensors()
        leaves = leaves_of(params, request.part)
        buffers = {name: buffer.clone() for name, buffer in weights.buffers.items()}  # A failed pass leaves no trace.
        large = [name for name, leaf in leaves.items() if leaf.dim() == 3 and leaf.shape[1:].numel() >= SMALLEST_TAPPED]

        def step(params: dict[str, Tensor], buffers: dict[str, Tensor], data: Any, extras: dict[str, Tensor]) -> Any:
            model.bind(params | buffers)
            stack.grouped = request.memo.get("grouped")
            stack.watched = {id(params[n]): n for n in (*large, *(stack.grouped.matrices if stack.grouped else ()))}
            returned = self._step(request, data, extras)
            for name, buffer in buffers.items():
                if model.bound(name) is not buffer:
                    buffer.copy_(model.bound(name).detach())
            return returned

        model.train(request.part)
        with torch.enable_grad(), model.training_pass(batch.size), stacked(model, batch) as stack:
            logged, outputs = torch.vmap(step)(params | leaves, buffers, batch.data, batch.extras)
        held = {f"self.{name}": model.originals[name] for name in request.part.params if model.has_own_code}
        found = backward(request, logged, leaves | stack.outputs | held)
        if used := sorted(held.keys() & found.keys()):
            raise Fallback(f"it keeps a reference of its own to `{used[0]}`")
        gradients = stack.complete(found, weights.params.dtype)
        for name, buffer in buffers.items():
            weights.buffers[name].copy_(buffer)
        return Result(gradients, logged, outputs)


@contextmanager
def stacked(model: BoundModule, batch: Batch | None = None) -> Iterator[Stack]:
    """Enter around ``vmap``, for the batching rules. With ``batch``, each of its clients may draw from torch.

    It raises :class:`Fallback` if the module did anything else that would differ from client to client in a loop.
    """
    seeds = None if batch is None else lambda: [batch.seed(row, "step") for row in range(len(batch))]
    stack, context = Stack(model.device, seeds), model.context
    model.unbind()
    rules, before = BatchingRules(stack), model.has_own_code and (model.given.glance(), python_rng_state())
    earlier, context.objection, context.stacked = context.objection, None, True
    promoted = PromoteLosses() if model.precision.autocast_dtype else nullcontext()
    try:
        with weights_left_in_place(model.module), promoted, rules:
            yield stack
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise context.objection or as_fallback(error) from error
    finally:
        objection, context.objection, context.stacked = context.objection, earlier, False
        model.unbind()
    if error_caught := objection or rules.error:
        raise as_fallback(error_caught)
    if before and not is_same_glance(before[0], model.given.glance()):
        raise Fallback(model.what_changed())
    if before and before[1] != python_rng_state():
        raise Fallback("it draws random numbers from NumPy or Python")


def as_fallback(error: Exception) -> Exception:
    """The error of a batched step, with the line of the module that caused it."""
    if isinstance(error, Fallback | torch.OutOfMemoryError):
        return error
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if not frame.filename.startswith(_ENGINE)]
    place = f" at `{frames[-1].line}`" if frames and frames[-1].line else ""
    return Fallback(f"its step cannot be batched{place} ({str(error).strip().partition(chr(10))[0][:120]})")


def is_batch_mean(value: Any, options: Mapping[str, Any], size: int) -> bool:
    """Whether a logged value is simply averaged over the samples, of which its batch has ``size``."""
    return not isinstance(value, Metric) and _reduction(options) == "mean" and options.get("batch_size") in (None, size)


def _reduction(options: Mapping[str, Any]) -> str:
    if (function := options.get("reduce_fx")) is None:
        return "mean"
    return getattr(function, "__name__", function).lower().replace("avg", "mean")


class TrainingLog:
    """A name's figure is its mean over the samples of the round.

    A metric object, or a value with a reduction of its own, is first reduced over each epoch of each client.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._means: dict[str, list[tuple[list[slice], int, Tensor]]] = defaultdict(list)
        self._epoch = slice(0), 0
        self._pending: dict[str, list[tuple[Any, Mapping[str, Any], int]]] = defaultdict(list)

    def record(self, name: str, values: Tensor, rows: list[slice], size: int) -> None:
        """Note the mean of a batch of ``size`` for each client in these runs of ``rows``."""
        self._means[name].append((rows, size, values.clone()))

    def begin(self, rows: slice, epoch: int) -> None:
        """Say whose step, of which epoch, is about to run."""
        if self._pending and self._epoch != (rows, epoch):
            self.end_epoch()
        self._epoch = rows, epoch

    def hold(self, context: StepContext, size: int) -> None:
        """Keep what one client's step logged that cannot be averaged."""
        for name, value in context.logged.items():
            if not is_batch_mean(value, options := context.log_options.get(name, {}), size):
                self._pending[name.removeprefix("train/")].append((value, options, size))

    def end_epoch(self) -> None:
        pending, self._pending = self._pending, defaultdict(list)
        for name, entries in pending.items():
            self.record(name, self._reduce(entries), [self._epoch[0]], sum(size for *_, size in entries))
        for value, *_ in (entries[-1] for entries in pending.values()):
            if isinstance(value, Metric):
                value.reset()

    def _reduce(self, entries: list[tuple[Any, Mapping[str, Any], int]]) -> Tensor:
        last, options, _ = entries[-1]
        if isinstance(last, Metric):
            return as_scalar(last.compute(), self._device)
        values = [as_scalar(value, self._device) for value, *_ in entries]
        if (reduction := _reduction(options)) != "mean":
            return getattr(torch, reduction)(torch.stack(values))
        sizes = [options.get("batch_size") or size for _, options, size in entries]
        return torch.stack([value * size for value, size in zip(values, sizes, strict=True)]).sum() / sum(sizes)

    def totals(self, kept: Sequence[bool]) -> dict[str, tuple[float, int]]:
        """For each logged name, its sum over the samples of the ``kept`` clients, and their number."""
        self.end_epoch()
        found, joined = {}, download([torch.hstack([values for *_, values in own]) for own in self._means.values()])
        for (name, own), values in zip(self._means.items(), joined, strict=True):
            sizes = [size * is_kept for runs, size, _ in own for rows in runs for is_kept in kept[rows]]
            found[name] = sum(n * value for n, value in zip(sizes, values.tolist(), strict=True) if n), sum(sizes)
        return found


def as_scalar(value: Any, device: torch.device) -> Tensor:
    """A logged number as a tensor on ``device``. Filling one, unlike copying, does not make the host wait."""
    if isinstance(value, Tensor):
        value = value if value.device == device else upload(value, device)
        return value.reshape(()) if value.dim() else value
    return torch.full((), float(value), dtype=torch.float64 if has_float64(device) else None, device=device)
