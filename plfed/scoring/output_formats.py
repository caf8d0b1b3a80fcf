"""Finds out what a model's output means, by watching it and its loss at work on a few training samples."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple
from unittest.mock import Mock, patch

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from plfed.backends.simulation import Simulation
from plfed.client import overrides
from plfed.core.weights import Weights
from plfed.data.samples.labels import TargetReader, TrainingTargets
from plfed.metrics.outputs import IGNORED_LABEL, OUTPUT_KINDS, OutputFormat, Task, tensors_in
from plfed.training.runtime import Runtime
from plfed.utils.checks import check_choice
from plfed.utils.internals import tree_map_only
from plfed.utils.seeding import preserved_rng, torch_generator

PROBED_SAMPLES = 7
_COMPETING = {"cross_entropy", "nll_loss", "log_softmax", "softmax", "kl_div", "multi_margin_loss"}
_INDEPENDENT = {"binary_cross_entropy", "binary_cross_entropy_with_logits", "multilabel_soft_margin_loss"}
_INDEPENDENT |= {"sigmoid", "log_sigmoid", "soft_margin_loss"}
_DISTANCES = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "gaussian_nll_loss"}


class Probe(NamedTuple):
    """What a step gave for a few samples, how to read that, and the bytes of its activations for one sample."""

    form: OutputFormat | None
    example: tuple[Any, Any]
    sample_bytes: int


class _Call(NamedTuple):
    name: str
    values: Tensor
    ignored: int | None


class _Watcher(TorchFunctionMode):
    """Notes the losses and activations that tell what values mean, and the memory that a batch's results take."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.calls: list[_Call] = []
        self.nbytes, self._size = 0, size

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs := kwargs or {})), getattr(func, "__name__", "")
        if name in _COMPETING | _INDEPENDENT | _DISTANCES and (given := tensors_in((args, kwargs))):
            self.calls.append(_Call(name, given[0], kwargs.get("ignore_index")))
        self.nbytes += sum(tensor.nbytes for tensor in tensors_in(result) if self._size in tensor.shape[:2])
        return result


def probe_step(runtime: Runtime, step: str) -> Probe | None:
    """Try ``validation_step``, ``test_step`` or ``predict_step``, once a run. The model must be attached.

    ``None`` means that the step gives no output and target for training samples.
    """
    model, known = runtime.model, runtime.probes
    key = step if overrides(model.module, step) or step == "predict_step" else "default"
    if key not in known:
        with model.rehearsal(), preserved_rng(model.device), patch.object(model.context, "on_log", Mock()):
            model.seed(0)
            known[key] = _Prober(runtime, step).probe()
    return known[key]


def prediction_format(simulation: Simulation) -> OutputFormat | None:
    """How to read what ``predict_step`` returns, or ``None`` if nothing in it fits the targets."""
    with simulation.model.attached():
        probe = probe_step(simulation.runtime, "predict_step")
    return None if probe is None else probe.form


def check_default_loss(simulation: Simulation) -> None:
    """Refuse to train with the default cross-entropy where a sample has several labels."""
    module, data = simulation.model.module, simulation.data
    if not module._loss_is_cross_entropy or overrides(module, "training_step"):
        return
    with simulation.model.attached(), preserved_rng():
        batch = next(simulation.runtime.loader.samples([*data.clients.train.values()][:1]).in_order(slice(0, 1), 1))[1]
        target = module.split_batch(batch)[1]
        is_row = isinstance(target, Tensor) and target.ndim == 2 and target.shape[1] > 1
        probe = probe_step(simulation.runtime, "predict_step") if is_row else None
        if probe is None or getattr(probe.example[0], "shape", ())[1:] != target.shape[1:]:
            return
        read = TargetReader(data.collate_fn, module.split_batch)
        if TrainingTargets(data.clients.train.values(), read, target.shape[1:]).indicators == "multilabel":
            raise ValueError(
                "A sample has several labels or none, and cross-entropy lets exactly one class win. Use binary "
                "cross-entropy: set `multilabel=True` on a ready model, or override `loss`."
            )


class _Prober:
    def __init__(self, runtime: Runtime, step: str) -> None:
        self._runtime, self._module, self._name = runtime, runtime.model.module, step
        self._clients = runtime.loader.data.clients.train
        samples = runtime.loader.samples([max(self._clients.values(), key=len)])
        self._size, self._batch = next(samples.in_order(slice(0, 1), PROBED_SAMPLES))
        kind = self._module.output_kind
        self._kind = kind and check_choice("output_kind", kind, OUTPUT_KINDS)

    def probe(self) -> Probe | None:
        try:
            with _Watcher(self._size) as watcher:
                output, target = self._run(self._runtime.layout.initial.clone(), with_loss=True)
        except (TypeError, ValueError, LookupError, AttributeError):  # The real step reports any fault.
            return None
        nbytes = watcher.nbytes + sum(tensor.nbytes for tensor in tensors_in(self._batch))
        return Probe(self._format(output, target, watcher.calls), (output, target), nbytes // self._size)

    def _run(self, weights: Weights, with_loss: bool = False) -> tuple[Any, Any]:
        with self._runtime.model.evaluating(weights) as run:
            return run(self._step, tree_map_only(Tensor, torch.clone, self._batch), with_loss)

    def _step(self, batch: Any, with_loss: bool) -> tuple[Any, Any]:
        """The batch's output and target."""
        module = self._module
        if self._name == "predict_step":
            if with_loss:
                with suppress(AttributeError):  # A step that needs its hooks has computed its loss by then, as a rule.
                    module.test_step(batch, 0)
            return module.predict_step(batch, 0), module.split_batch(batch)[1]
        returned = getattr(module, self._name)(batch, 0) if with_loss or overrides(module, self._name) else None
        if isinstance(returned, dict) and {"output", "target"} <= returned.keys():
            return returned["output"], returned["target"]
        inputs, target = module.split_batch(batch)
        return module(inputs), target

    def _format(self, output: Any, target: Any, calls: list[_Call]) -> OutputFormat | None:
        if (form := _prediction_among(output, target, calls)) is None:
            return None
        values = form.pick(output)
        calls = [call for call in calls if call.values.numel() == values.numel()]
        if self._kind == "numbers" or getattr(self._module, "regression", False):
            return replace(form, task="regression")
        if not values.is_floating_point():
            return form
        draws = [] if self._kind else self._bounded_outputs(form, values)
        probabilities = "probabilities" in self._kind if self._kind else any(bool((draw > 0).any()) for draw in draws)
        ignored = next((call.ignored for call in calls if call.ignored is not None), IGNORED_LABEL)
        form = replace(form, probabilities=probabilities, ignored=ignored)
        if values.numel() != target.numel():
            return replace(form, class_axis=_class_axis(form, values, calls))
        task = self._task(form, target, {call.name for call in calls}, draws)
        return task and replace(form, task=task)

    def _task(self, form: OutputFormat, target: Tensor, used: set[str], draws: list[Tensor]) -> Task | None:
        """The task of an output that has a value for each value of the target."""
        single, labels = form.task == "binary", bool(((target == 0) | (target == 1) | (target == IGNORED_LABEL)).all())
        if "multilabel" in (self._kind or "") or getattr(self._module, "multilabel", False):
            return "binary" if single else "multilabel"
        if self._kind:
            return "binary" if single else "multiclass"
        adds_up = form.probabilities and not single and all(((draw.sum(1) - 1).abs() < 0.05).all() for draw in draws)
        if adds_up or (not single and used & _COMPETING and not used & _INDEPENDENT):
            return None if labels and (target.sum(1) > 1).any() else "multiclass"
        if not labels:
            return None if used & _INDEPENDENT and not used & _DISTANCES else "regression"
        if not single and target.ndim == 2 and (target.sum(1) == 1).all() and self._is_one_hot(target):
            return "multiclass"
        if used & _DISTANCES and not used & _INDEPENDENT:
            return "regression"
        return "binary" if single else "multilabel"

    def _is_one_hot(self, target: Tensor) -> bool:
        if overrides(self._module, "validation_step", "test_step"):  # Its targets may be of its own making.
            return True
        read = TargetReader(self._runtime.loader.data.collate_fn, self._module.split_batch)
        return TrainingTargets(self._clients.values(), read, target.shape[1:]).indicators == "one_hot"

    def _bounded_outputs(self, form: OutputFormat, values: Tensor) -> list[Tensor]:
        """The output, and those under ever wilder heads; or none, if one leaves [0, 1], as logits do in the end."""
        initial, generator, draws = self._runtime.layout.initial, torch_generator("probe"), [values]
        head = initial.select("head") if initial.select("head").part.size else initial
        noises = (scale * torch.randn(head.part.size, generator=generator).to(head.params) for scale in (3, 30))
        heads = (head + sign * noise for noise in noises for sign in (1, -1))
        while not ((draws[-1] < 0) | (draws[-1] > 1)).any():
            if (wilder := next(heads, None)) is None:
                return draws
            draws.append(form.pick(self._run(initial.clone().load(wilder))[0]))
        return []


def _prediction_among(output: Any, target: Any, calls: list[_Call]) -> OutputFormat | None:
    """The first tensor that fits the target and that the loss was given; failing that, one of that tensor's size."""

    def rank(form: OutputFormat) -> int:
        values = form.pick(output)
        alike = [call.values for call in calls if call.values.numel() == values.numel()]
        return bool(alike) + any(torch.equal(seen.flatten(), values.flatten().to(seen.dtype)) for seen in alike)

    forms = [(OutputFormat.by_shapes(tensor, target), position) for position, tensor in enumerate(tensors_in(output))]
    return max((replace(form, position=position) for form, position in forms if form), key=rank, default=None)


def _class_axis(form: OutputFormat, values: Tensor, calls: list[_Call]) -> int:
    """A sequence as long as there are classes fits either way. Its classes come last if the loss had to move them."""
    losses = [call.values for call in calls if call.name in ("cross_entropy", "nll_loss")]
    if values.ndim == 3 and values.shape[1] == values.shape[2] and losses:
        return 1 if losses[0].shape == values.shape and losses[0].stride() == values.stride() else -1
    return form.class_axis
