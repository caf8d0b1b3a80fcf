"""The clients that an algorithm works on at once, and everything that it can ask of them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.utils.data import Subset

from plfed.core.batches import Batch, Work
from plfed.core.messages import Task
from plfed.core.weights import PartLike, State, Weights
from plfed.site.inference import Inference, Reading, count_classes, extract_features, task_of
from plfed.training.batched import BatchedLearner, Differentiator
from plfed.training.eager import EagerLearner
from plfed.training.executors import Correction, Fit, Loss, Request
from plfed.training.loader import BatchStream, LazySamples, Samples
from plfed.training.objective import Evaluation, Features
from plfed.training.optimization.steppers import Outer, multiplied_if_small
from plfed.training.runtime import Runtime
from plfed.utils.checks import check_range
from plfed.utils.seeding import derive_seed, torch_generator


class Cohort:
    """C clients whose weights are the rows of one tensor. One client at a time is C = 1.

    The clients are in order of decreasing size. A client's results never depend on who else is in its cohort.

    Attributes:
        ids: The clients' ids.
        round: The round, from 1.
        state: What the clients keep between visits, a row each. Changes last only if the round completes.
    """

    def __init__(
        self,
        runtime: Runtime,
        ids: Sequence[str],
        datasets: Sequence[Any],
        keys: Sequence[tuple[int | str, ...]],
        state: State,
        kept: list[dict[str, Any]] | None,
        steps: list[dict[str, int]],
        check_interrupt: Callable[[], None],
    ) -> None:
        self.ids, self.state, self.round = ids, state, runtime.model.rounds.current
        self._runtime, self._initial, self._datasets, self._keys = runtime, runtime.layout.initial, datasets, keys
        self._kept, self._steps, self._check_interrupt = kept, steps, check_interrupt
        self._differentiate = Differentiator(runtime, ids)
        self._is_slice, self._streams = False, 0
        self._later: Iterable[Any] | None = None

    def __len__(self) -> int:
        return len(self.ids)

    @property
    def lr(self) -> Tensor:
        """The step size η of this round: a scalar, or ``[P]`` where parameter groups differ."""
        return self._runtime.optimizers.lr

    @property
    def sizes(self) -> Tensor:
        """The number of training samples of each client, ``[C, 1]``."""
        return self._column([len(dataset) for dataset in self._datasets])

    @property
    def task(self) -> Task:
        """The numbers of classes and of features."""
        return task_of(self._runtime)

    def resolve(self, work: Work) -> list[Work]:
        """Each client's own amount of ``work`` at this visit, as a plain number."""
        if not work.varies:
            return [work] * len(self)
        return [work.for_client(client, seed) for client, seed in zip(self.ids, self._seeds("work"), strict=True)]

    def count_steps(self, work: Work) -> Tensor:
        """The number of updates that ``work`` comes to for each client, ``[C, 1]``."""
        clients = zip(self.ids, self._datasets, self.resolve(work), strict=True)
        return self._column([self._runtime.loader.count_updates(*own) for own in clients])

    def split(self, fraction: float, purpose: str, redraw: bool = False) -> tuple[Cohort, Cohort]:
        """The same clients twice: without a random ``fraction`` of their training data, and with only that.

        The slice is the same at every visit, unless ``redraw``. Each side gets at least one sample, so a client that
        has only one has it on both sides.
        """
        check_range("fraction", fraction, 0, 1, "()")
        sides: tuple[list[Any], list[Any]] = [], []
        for dataset, key, client in zip(self._datasets, self._keys, self.ids, strict=True):
            generator = torch_generator(*(key if redraw else (key[0], client)), "slice", purpose)
            order = torch.randperm(len(dataset), generator=generator).tolist()
            held = max(1, min(int(fraction * len(order) + 0.5), len(order) - 1))
            for side, positions in zip(sides, (order[held:] or order, order[:held]), strict=True):
                side.append(Subset(dataset, sorted(positions)))
        return self._on(sides[0]), self._on(sides[1])

    def model(self, *pieces: Weights) -> Weights:
        """New whole models, a row a client, made of ``pieces``. What they leave out has its initial value."""
        weights = self._initial.map(lambda tensor: tensor.new_empty(len(self), *tensor.shape))
        covered = frozenset().union(*(piece.part.names for piece in pieces))
        rest = ~weights.part.of(covered)
        for piece in (self._initial.select(rest), *pieces) if rest else pieces:
            weights.load(piece)
        return weights

    def batches(self, work: Work, purpose: str = "train") -> Iterator[Batch]:
        """The clients' training batches. They depend on the seed, the round, the client and ``purpose`` alone.

        Clients differ in how many batches they have, so a batch may be for some of them: ``batch.rows`` says which.
        """
        return self._batches(self._training_samples, work, purpose)

    def feature_batches(self, weights: Weights, work: Work, purpose: str = "train") -> Iterator[Batch]:
        """Batches for fitting heads, in which the body of ``weights`` has been run once on un-augmented samples.

        They are ordinary batches where the module's own ``forward`` or ``training_step`` would make that wrong.
        """
        features = None
        if (work.epochs or work.steps) and self._runtime.selector.splits("training_step"):
            features = extract_features(self._runtime, weights, self._training_samples)
        if features is None and isinstance(self._training_samples, LazySamples):
            self._training_samples.read_once()
        return self._batches(features or self._training_samples, work, purpose)

    def head_batch(self, batch: Batch) -> Batch:
        """The features that a step with ``Objective(keep=True)`` found, as a batch that trains another head."""
        data = Features(batch.outputs["features"].unflatten(2, self.task.feature_shape), batch.outputs["target"])
        holds_features = self._runtime.selector.splits("training_step")
        return replace(batch.with_extras(), data=data, pieces=None, holds_features=holds_features)

    def samples(self, batch: Batch) -> tuple[Any, Any]:
        """A batch's inputs and targets, each ``[clients, size, ...]``, for rules that work on them directly."""
        if batch.data is None:
            raise ValueError("This algorithm needs samples that are tensors of one shape. Pad them in the dataset.")
        return self._runtime.model.module.split_batch(batch.data)

    def full_batches(self) -> Iterator[Batch]:
        """Each client's whole training data as one batch."""
        return self._batches(self._training_samples, Work(steps=1), "all", whole=True)

    def noise(self, shape: Sequence[int], purpose: str, batch: Batch | None = None) -> Tensor:
        """Standard normal noise of ``shape`` for each client, or for each client of ``batch``."""
        seeds = self._seeds(purpose) if batch is None else [batch.seed(row, purpose) for row in range(len(batch))]
        draws = [torch.randn(*shape, generator=torch.Generator().manual_seed(seed)) for seed in seeds]
        return self._runtime.loader.upload(torch.stack(draws)).to(self._initial.params.dtype)

    def evaluate(self, weights: Weights, batch: Batch, fn: Reading | None = None) -> Any:
        """The :class:`Evaluation` of ``batch``, ``[clients, size, ...]``, in eval mode and without gradients.

        ``weights`` are the whole models of ``batch.rows``, or one model for all. With ``fn``, the result is that of
        ``fn(module, data)`` for each client, stacked.
        """
        self._check(weights, batch, shared=True)
        return self._inference.on_batch(weights, batch, fn)

    def evaluate_all(self, weights: Weights) -> list[Evaluation]:
        """Each client's :class:`Evaluation` on all its training data, un-augmented and in order."""
        self._check(weights, shared=True)
        self._check_interrupt()
        return self._inference.on_samples(weights, self._training_samples, self._seeds("evaluate"))

    def losses(self, weights: Weights) -> Tensor:
        """Each client's mean loss on all its training data, ``[C]``, in eval mode."""
        self._check(weights, shared=True)
        self._check_interrupt()
        return self._inference.losses(weights, self._training_samples, self._seeds("evaluate"))

    def class_counts(self) -> Tensor:
        """Each client's training samples of each class, ``[C, classes]``."""
        pairs = zip(self._datasets, [None] * len(self) if self._is_slice else self.ids, strict=True)
        counts = torch.stack([count_classes(self._runtime, dataset, client) for dataset, client in pairs])
        return self._runtime.loader.upload(counts.to(self._initial.params.dtype))

    def class_means(self, weights: Weights | Sequence[Evaluation]) -> Tensor:
        """Each client's mean features of each class, ``[C, classes, D]``; zeros for a class that it lacks.

        In place of weights, it takes what :meth:`evaluate_all` gave for them.
        """
        counts, found = self.class_counts(), self.evaluate_all(weights) if isinstance(weights, Weights) else weights
        sums = [F.one_hot(seen.labels, counts.shape[1]).mT.to(counts) @ seen.features for seen in found]
        return torch.stack(sums) / counts.clamp(min=1).unsqueeze(2)

    def refresh_statistics(self, weights: Weights) -> Weights:
        """Recompute the BatchNorm statistics of ``weights`` in one pass over the training data, and return them."""
        self._check(weights)
        self._inference.refresh_statistics(weights, self.batches(Work(epochs=1), "statistics"))
        return weights

    def grad(
        self,
        weights: Weights,
        batch: Batch,
        part: PartLike = "all",
        loss: Loss | None = None,
        clip: bool = True,
        log: bool = True,
    ) -> Tensor:
        """The gradient of each client's mean loss on ``batch`` with respect to ``part``, as ``[clients, P]``.

        ``weights`` are the whole models of ``batch.rows``; their buffers are updated, as by any training pass. With
        ``clip``, the trainer's ``gradient_clip_val`` applies, and with ``log`` the pass counts in the round's
        ``train/loss``. Afterwards ``batch.outputs["loss"]`` holds each client's loss.
        """
        part = weights.part.resolve(part)
        self._check(weights, batch)
        if (optimizers := self._runtime.optimizers).hooks and optimizers.strict:
            raise ValueError(
                f"The module uses {', '.join(optimizers.hooks)}, but this algorithm steps by a rule of its own, "
                "which would leave that out. Remove it, or choose another algorithm, such as FedAvg or Ditto."
            )
        flat = weights.params.new_empty(len(batch), part.size)
        differentiate, losses = self._differentiate if log else self._unlogged, flat.new_zeros(len(batch))
        for group in differentiate.groups(batch):
            rows = slice(group.rows.start - batch.rows.start, group.rows.stop - batch.rows.start)
            result = differentiate(Request(weights[rows], group, part, loss), clip)
            gradients, losses[rows] = result.gradients, result.logged.get("loss", 0)
            for name, view in part.split(flat[rows]).items():
                if isinstance(gradient := multiplied_if_small(gradients.get(name, 0)), Outer):
                    view.baddbmm_(gradient.delta.mT, gradient.inputs, beta=0)
                else:
                    view[...] = gradient
        batch.outputs = batch.outputs | {"loss": losses}
        return flat

    def fit(
        self,
        weights: Weights,
        batches: Iterable[Batch],
        part: PartLike = "all",
        correction: Correction | None = None,
        loss: Loss | None = None,
        name: str = "model",
    ) -> Weights:
        """Train ``part`` of ``weights`` in place with the module's optimizer, a step a batch, and return them.

        The rest is frozen: it runs in eval mode and gets no backward pass, decay or momentum.

        Args:
            weights: The whole models of all the cohort's clients.
            batches: From :meth:`batches` or :meth:`feature_batches`.
            part: What to train.
            correction: ``correction(w, batch)`` is added to the gradient; ``w`` is ``part`` for ``batch.rows``.
            loss: ``loss(module, batch, **batch.extras)`` for one client, in place of ``training_step``; or an
                :class:`Objective`, which changes that step.
            name: Tells a client's optimizers apart, where their state is kept between visits.
        """
        part = weights.part.resolve(part)
        self._check(weights)
        if part:
            self._fit(Fit(weights, part, correction, loss, name, self._kept, self._steps), batches)
        return weights

    def stepping(
        self,
        weights: Weights,
        part: PartLike = "all",
        correction: Correction | None = None,
        loss: Loss | None = None,
        name: str = "model",
    ) -> AbstractContextManager[Callable[[Batch], None]]:
        """:meth:`fit` a batch at a time: gives ``step(batch)``, so that several models can take turns on a batch."""
        self._check(weights)
        return self._stepping(Fit(weights, weights.part.resolve(part), correction, loss, name, self._kept, self._steps))

    def fit_part(self, weights: Weights, work: Work, part: PartLike, cache_features: bool = True) -> Weights:
        """:meth:`fit` for an amount of ``work``; if ``part`` is the head, on :meth:`feature_batches` where allowed."""
        part = weights.part.resolve(part)
        if not part.size:
            return weights
        purpose = "head" if part is part.resolve("head") else "train"
        is_cached = cache_features and purpose == "head"
        batches = self.feature_batches(weights, work, purpose) if is_cached else self.batches(work, purpose)
        return self.fit(weights, batches, part)

    def log(self, name: str, values: Tensor, batch: Batch) -> None:
        """Record a value for each client of ``batch``. Its mean over samples is the round's ``train/<name>``."""
        self._differentiate.log.record(name, values.expand(len(batch)), [batch.rows], batch.size)

    @cached_property
    def _training_samples(self) -> Samples:
        return self._runtime.loader.samples(self._datasets)

    @cached_property
    def _inference(self) -> Inference:
        return Inference(self._runtime, self.ids)

    @cached_property
    def _unlogged(self) -> Differentiator:
        return Differentiator(self._runtime, self.ids)

    def _fit(self, fit: Fit, batches: Iterable[Batch]) -> None:
        """Nothing of the algorithm's runs within a stream, so there a learner may choose the order of the steps."""
        runtime, plan = self._runtime, None
        if isinstance(batches, BatchStream):
            if fit.loss is None and runtime.frozen_features.applies:
                runtime.frozen_features.serve(batches)
            if self._is_batched(batches.samples.holds_features):
                with BatchedLearner(runtime, fit, self._differentiate).active(batches.remaining) as learner:
                    return learner.take_all(batches)
            ahead = batches.remaining()
            rows = [batch.rows.start for batch in ahead]
            if rows == sorted(rows) and all(len(batch) == 1 for batch in ahead):
                batches.alone = fit.correction is None
                for row, own in groupby(ahead, lambda batch: batch.rows.start):
                    self._eager(fit, row, planned := list(own)).finish(planned, batches)
                return
        if runtime.model.trainer.counts_steps:
            batches = plan = list(batches)
        with self._stepping(fit, plan) as step:
            for batch in batches:
                step(batch)

    @contextmanager
    def _stepping(self, fit: Fit, plan: list[Batch] | None = None) -> Iterator[Callable[[Batch], None]]:
        batched, eager = list[BatchedLearner](), dict[int, EagerLearner]()

        def step(batch: Batch) -> None:
            if not (batched or eager) and self._is_batched(batch.holds_features):
                learner = BatchedLearner(self._runtime, fit, self._differentiate)
                batched.append(exits.enter_context(learner.active(lambda: plan)))
            if batched:
                return batched[0].take(batch)
            for single in batch.in_turn():
                if (row := single.rows.start) not in eager:
                    eager[row] = self._eager(fit, row, [b for b in plan or () if b.rows.start <= row < b.rows.stop])
                with eager[row].active():
                    eager[row].take(single)

        with ExitStack() as exits:
            yield step
            for learner in eager.values():
                learner.finish()

    def _is_batched(self, features: bool) -> bool:
        """Gradients that are made in a way of their own, as private ones are, need the stacked optimizers too."""
        selector, is_plain = self._runtime.selector, type(self._differentiate) is Differentiator
        return not is_plain or selector.executor_of_many(features) is not selector.loop

    def _eager(self, fit: Fit, row: int, plan: list[Batch]) -> EagerLearner:
        client, loader = self.ids[row], self._runtime.loader
        batches = plan or loader.count_steps(client, self._datasets[row], Work(epochs=1))
        return EagerLearner(self._runtime, fit, row, client, self._differentiate.log, batches)

    def _on(self, datasets: list[Any]) -> Cohort:
        twin = copy(self)
        vars(twin).pop("_training_samples", None)
        twin._datasets, twin._is_slice = datasets, True
        return twin

    def _batches(self, samples: Samples, work: Work, purpose: str, whole: bool = False) -> Iterator[Batch]:
        loader, seeds, works = self._runtime.loader, self._seeds(purpose), self.resolve(work)
        if (every := self._runtime.model.trainer.accumulate_grad_batches) > 1 and not whole:
            works = [own if own.steps is None else Work(steps=own.steps * every) for own in works]
        together = samples.holds_features or not self._runtime.selector.loops
        plan = loader.plan(self.ids, self._datasets, seeds, None if whole else works, together)
        self._streams += 1
        later, self._later = self._later, None
        return BatchStream(samples, plan, self._check_interrupt, self._foreseen(later or (), work, purpose, whole))

    def _foreseen(self, cohorts: Iterable[Any], *request: Any) -> Iterator[Any]:
        """The streams of later ``cohorts`` if they make the same request, for the workers to read ahead in."""
        for ids, datasets, keys in cohorts:
            twin = self._on(datasets)
            twin.ids, twin._keys = ids, keys
            yield twin._batches(LazySamples(datasets, self._runtime.loader), *request)

    def _seeds(self, purpose: str) -> list[int]:
        return [derive_seed(*key, purpose) for key in self._keys]

    def _column(self, values: list[int]) -> Tensor:
        return self._initial.params.new_tensor(values).unsqueeze(1)

    def _check(self, weights: Weights, batch: Batch | None = None, shared: bool = False) -> None:
        rows, wanted = len(self), "one for each client, as `cohort.model(...)` gives"
        if batch is not None:
            rows, wanted = len(batch), "those of the batch, as in `w[batch.rows]`"
        if weights.params.shape not in ((rows, size := self._initial.part.size), (size,) if shared else None):
            raise ValueError(
                f"Got weights of shape {list(weights.params.shape)}, not {[rows, size]}. Pass whole models: {wanted}."
            )
