"""Chooses, by rule and by checking results, the fastest way to run a model that changes nothing but rounding."""

import logging
import math
import warnings
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor, nn

from plfed.client import Fallback, overrides
from plfed.core.batches import Batch
from plfed.core.options import Precision
from plfed.training.deferred_metrics import deferring
from plfed.training.dense import DenseExecutor, Stage, find_stages
from plfed.training.executors import Executor, LoopExecutor, Request, VmapExecutor, as_fallback
from plfed.training.loader import BatchLoader, TensorSamples
from plfed.training.module.binding import BoundModule
from plfed.training.module.heads import HeadWatcher
from plfed.training.module.snapshot import has_own_code, label
from plfed.training.module.stand_in import BATCH_HOOKS
from plfed.training.optimization.steppers import as_tensor
from plfed.utils.devices import is_host, rounding_slack
from plfed.utils.internals import has_backward_hooks, has_hooks, has_tensor_hooks, tree_leaves, tree_map
from plfed.utils.seeding import torch_generator

log = logging.getLogger("plfed")

# Bytes in one client's step. Past either, a step is all arithmetic, and batching saves nothing.
LARGEST_WEIGHTS_ON_CPU = 8_000_000
LARGEST_ACTIVATIONS_ON_CPU = 3_000_000
CONVOLUTION_BATCH_ON_CPU = 32
LARGEST_TRIAL_BATCH = 256
LARGEST_COHORT = 1024


class Choice(NamedTuple):
    executor: Executor
    reason: str


class ExecutorSelector:
    """The executors of a run: one for the whole model, and one for heads on cached features.

    Every faster path is tried against the loop on a few samples of ``dataset`` before it is trusted.
    """

    def __init__(
        self, model: BoundModule, loader: BatchLoader, dataset: Any, requested: str, obstacle: str | None
    ) -> None:
        self._model, self._loader, self.requested = model, loader, requested
        self._example = loader.samples([dataset])
        self._trial_size = min(loader.data.batch_size or len(dataset), len(dataset), LARGEST_TRIAL_BATCH)
        self.loop = LoopExecutor(model)
        self._obstacle = "it was asked for" if requested == "loop" else obstacle or self._unseen() or self._probe()
        self.loop.channels_last = self._obstacle is None and self._takes_channels_last()
        self.given_up: dict[str, str] = {}
        self._choices = {False: self._choose(features=False)}
        self._checked, self.merges, self.largest_cohort = model.attachments, True, LARGEST_COHORT

    @property
    def choice(self) -> Choice:
        return self._choices[False]

    @property
    def one_at_a_time(self) -> bool:
        """Whether every cohort is one client, who may do with the module what it likes."""
        return self._obstacle is not None

    @property
    def loops(self) -> bool:
        return self.choice.executor is self.loop

    @property
    def inference_batch_size(self) -> int:
        """The samples that the body takes at once. On a CPU, large batches of feature maps fall out of the cache."""
        size = self._loader.data.eval_batch_size
        return min(size, CONVOLUTION_BATCH_ON_CPU) if self.loop.channels_last and is_host(self._model.device) else size

    def executor(self, batch: Batch) -> Executor:
        executor = self.executor_of_many(batch.holds_features)
        return self.loop if batch.data is None or (len(batch) == 1 and type(executor) is VmapExecutor) else executor

    def executor_of_many(self, features: bool) -> Executor:
        """The executor for several clients' samples or, with ``features``, for their cached features."""
        if self._checked != self._model.attachments:  # A callback may have changed the layers since.
            self._checked = self._model.attachments
            if not self.one_at_a_time and (reason := self._unseen()):
                self._model.context.fall_back(reason)
            for kind, choice in list(self._choices.items()):
                if isinstance(choice.executor, DenseExecutor) and choice.executor.stages != self._stages(kind):
                    self._choices[kind] = self._choose(kind)
        if features not in self._choices:
            self._choices[True] = self._choose(features=True)
        return self._choices[features].executor

    def give_up(self, fallback: Fallback | torch.OutOfMemoryError, clients: int = 1) -> None:
        """For the rest of the run, do without the faster way that failed, or halve ``clients`` that were too many."""
        if not isinstance(fallback, Fallback):
            if clients == 1:
                raise fallback
            self.largest_cohort = clients // 2
            return
        if fallback.path in self.given_up:
            raise fallback
        self.given_up[fallback.path] = reason = str(fallback)
        self.merges &= fallback.path == "channels_last"
        self.loop.channels_last &= fallback.path == "merging"
        if fallback.path == "batching" and not self.one_at_a_time:
            if self._model.rounds.current and not self.loops:
                log.info("Executor: loop from round %d, as %s.", self._model.rounds.current, reason)
            self._obstacle, self._choices = reason, {False: self._loop_because(reason, features=False)}

    def _unseen(self) -> str | None:
        """What a batched step would get wrong without any error."""
        model = self._model
        if model.given.aliases:
            return f"it keeps a parameter in `{label(model.given.aliases[0])}`"
        if any(map(has_backward_hooks, model.module.modules())) or any(map(has_tensor_hooks, model.originals.values())):
            return "it has a backward hook"
        return None

    def _probe(self) -> str | None:
        """Why a first step shows that clients cannot share the module, if it does."""
        if not self._model.may_change:
            return None
        request = self._trial(features=False)
        single = replace(request, weights=request.weights[:1], batch=next(request.batch.singles()))
        try:
            with self._model.carrying(shared=True), deferring(self._model):
                self.loop.differentiate(single)
        except Fallback as fallback:
            return str(fallback)
        return None

    def splits(self, step: str) -> bool:
        """Whether ``step`` is the loss of the head on features that the body can compute beforehand."""
        if step == "training_step" and self._model.hooks.among(BATCH_HOOKS):
            return False
        return self._is_head_on_body(step) and self._loader.data.collate_fn is None and self._body_is_samplewise

    def shares_batches(self, step: str) -> bool:
        """Whether the body may take several clients' samples in one batch. The user's own code might mix them."""
        module = self._model.module
        return self.splits(step) and (module.frozen_base is not None or not has_own_code(module.body))

    def _is_head_on_body(self, step: str) -> bool:
        """Whether nothing of the module's own comes between ``step`` and the loss of ``head(body(inputs))``."""
        return not overrides(self._model.module, "forward", "parts", step) and not has_hooks(self._model.module)

    @cached_property
    def sample_bytes(self) -> tuple[int, int]:
        """The memory that one sample takes, and that its activations take in a step of the loop."""
        return (0, 0) if self.one_at_a_time else self._measure(self.loop)

    @cached_property
    def batched_bytes(self) -> tuple[int, int]:
        """The same under ``vmap``, where attention, for one, writes out what its fused kernel does not."""
        return self._measure(own) if type(own := self.choice.executor) is VmapExecutor else self.sample_bytes

    def _measure(self, executor: Executor) -> tuple[int, int]:
        request, saved, layout = self._trial(features=False), list[Tensor](), self._model.layout
        batch = next(request.batch.singles()) if executor is self.loop else request.batch
        with torch.autograd.graph.saved_tensors_hooks(lambda own: saved.append(own) or own, lambda own: own):  # type: ignore[func-returns-value]
            self._outcome(executor, request, batch)
        sample = sum(leaf.nbytes for leaf in tree_leaves(batch.piece(0)) if isinstance(leaf, Tensor))
        held = {tensor.untyped_storage().data_ptr() for tensor in (layout.constants | layout.base).values()}
        sizes = {own.data_ptr(): own.nbytes() for own in (t.untyped_storage() for t in saved if not t.is_sparse)}
        kept = [size for address, size in sizes.items() if address not in held]
        passing = 0 if executor is self.loop else 2 * max(kept, default=0)  # The gradients into and out of the largest.
        activations = (sum(kept) + passing) // len(batch)
        return sample // batch.size, max(activations - layout.initial.nbytes, 0) // batch.size

    @property
    def step_bytes(self) -> float:
        """The bytes of one client's weights and activations in a step.

        A step with hooks is not tried. It is taken to make of each input value an activation for each row of weights.
        """
        if not self.one_at_a_time:
            return self._model.layout.initial.nbytes + self._trial_size * self.sample_bytes[1]
        if not isinstance(self._example, TensorSamples):
            return math.inf
        tensors, inputs = self._model.originals.values(), sum(own[0].numel() for own in self._example.columns)
        activations = self._trial_size * inputs * sum(len(own) for own in tensors if own.dim() > 1)
        return sum(own.nbytes for own in tensors) + activations * self._model.layout.dtype.itemsize

    def _choose(self, features: bool) -> Choice:
        model = self._model
        if self._obstacle:
            return self._loop_because(self._obstacle, features)
        stages = self._stages(features)
        if stages is None and self.requested == "auto" and is_host(model.device) and self._is_large(features):
            return Choice(self.loop, "a step this large gains nothing from batching on a CPU")

        request = self._trial(features)
        if request.batch.data is None:
            return self._loop_because("its batches are not tensors of one shape", features)
        expected = [self._outcome(self.loop, request, single) for single in request.batch.singles()]
        if stages is not None and self._objection(dense := DenseExecutor(model, stages), request, expected) is None:
            return Choice(dense, "the model is a stack of linear layers")
        if objection := self._objection(batched := VmapExecutor(model), request, expected):
            return self._loop_because(objection, features)
        return Choice(batched, "the step gives the loop's results under vmap")

    def _is_large(self, features: bool) -> bool:
        layout = self._model.layout
        if (layout.initial.select("head") if features else layout.initial).nbytes > LARGEST_WEIGHTS_ON_CPU:
            return True
        return not features and self._trial_size * self.sample_bytes[1] > LARGEST_ACTIVATIONS_ON_CPU

    def _stages(self, features: bool) -> list[Stage] | None:
        module, is_plain = self._model.module, self._is_head_on_body("training_step")
        return find_stages(self._model, [module.head] if features else [module.body, module.head]) if is_plain else None

    def _loop_because(self, reason: str, features: bool) -> Choice:
        if self.requested == "batched" and not features:
            raise ValueError(f'This model cannot be batched exactly: {reason}. Use `executor="auto"` or `"loop"`.')
        return Choice(self.loop, reason)

    def _samples(self, size: int) -> Batch:
        """Two clients' batches, both drawn from the trial dataset."""
        batch, pieces = Batch(slice(0, 1), size, 0, 0, [0, 1]), []
        for start in (0, size):
            self._example.fill(batch, torch.arange(start, start + size).unsqueeze(0) % self._example.sizes[0])
            pieces.append(batch.piece(0))
        stacked = None if batch.data is None else tree_map(lambda leaf: torch.cat([leaf, leaf.flip(1)]), batch.data)
        return replace(batch, rows=slice(0, 2), data=stacked, pieces=pieces if stacked is None else None)

    def _trial(self, features: bool) -> Request:
        initial, batch = self._model.layout.initial, self._samples(self._trial_size)
        if features:
            pairs = [self._features(batch.piece(row)) for row in range(2)]
            batch = replace(batch, data=tree_map(lambda *rows: torch.stack(rows), *pairs), holds_features=True)
        noise = torch.randn(2, initial.part.size, generator=torch_generator("trial")).to(initial.params)
        return Request(initial + 1e-3 * noise, batch, initial.part.resolve("head" if features else "all"))

    def _features(self, data: Any) -> tuple[Any, Any]:
        model = self._model
        inputs, target = model.module.split_batch(data)
        with model.rehearsal(), model.evaluating(model.layout.initial.clone()):
            if self._is_head_on_body("forward"):
                return model.module.body(inputs), target
            with HeadWatcher(model.module) as head:
                model.module(inputs)
            return head.features, target

    def _outcome(self, executor: Executor, request: Request, batch: Batch) -> dict[str, Tensor]:
        """Everything that a step produces, computed without autocast so that results can be compared closely."""
        model, weights = self._model, request.weights[batch.rows].clone()
        with patch.object(model, "precision", Precision()), model.rehearsal(), deferring(model):
            result = executor.differentiate(replace(request, weights=weights, batch=batch))
        gradients = [as_tensor(result.gradients[name]).flatten(1) for name in sorted(result.gradients)]
        return result.logged | weights.buffers | ({"gradients": torch.cat(gradients, 1)} if gradients else {})

    def _objection(self, executor: Executor, request: Request, expected: list[dict[str, Tensor]]) -> str | None:
        try:
            with warnings.catch_warnings(action="ignore"), self._model.rehearsal(), deferring(self._model):
                found = self._outcome(executor, request, request.batch)
                executor.differentiate(replace(request, weights=request.weights.clone()))
        except Exception as error:
            return str(as_fallback(error))
        agrees = all(_agree(found, row, own) for row, own in enumerate(expected))
        return None if agrees else "its step gives other results when batched"

    def _takes_channels_last(self) -> bool:
        """False for a model without convolutions, or one whose own code depends on the layout, as ``view`` does."""
        if not any(isinstance(layer, nn.Conv2d) for layer in self._model.module.modules()):
            return False
        request, trial = self._trial(features=False), LoopExecutor(self._model)
        trial.channels_last, single = True, next(request.batch.singles())
        try:
            found = self._outcome(trial, request, single)
        except RuntimeError:
            return False
        return not self._model.has_own_code or _agree(found, 0, self._outcome(self.loop, request, single))

    @cached_property
    def _body_is_samplewise(self) -> bool:
        """Whether the body, in eval mode, gives a sample the same features whatever is beside it."""
        data = self._samples(4).piece(0)
        if not all(isinstance(leaf, Tensor) for leaf in tree_leaves(data)):
            return False
        whole = tree_leaves(self._features(data))
        half = tree_leaves(self._features(tree_map(lambda leaf: leaf[2:], data)))
        return all(
            isinstance(a, Tensor) and a.shape[:1] == (4,) and a[2:].shape == b.shape and _close(a[2:], b, 1e-4)
            for a, b in zip(whole, half, strict=True)
        )


def _agree(found: dict[str, Tensor], row: int, expected: dict[str, Tensor]) -> bool:
    return found.keys() == expected.keys() and all(_close(found[n][row], value[0]) for n, value in expected.items())


def _close(found: Tensor, expected: Tensor, tolerance: float = 1e-3) -> bool:
    slack = rounding_slack(found.device)
    found, expected = found.cpu().double().nan_to_num(0, 0, 0), expected.cpu().double().nan_to_num(0, 0, 0)
    return bool((found - expected).norm() <= slack * tolerance * expected.norm() + 1e-7)
