"""DP-SGD: cohorts whose every gradient is the clipped, noisy mean over a fresh Poisson sample."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, groupby
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from plfed.data.transforms import Normalize
from plfed.engine.execution.batches import Batch, Work
from plfed.engine.execution.dense import DenseExecutor, find_stages
from plfed.engine.execution.differentiation import Differentiator
from plfed.engine.execution.executors import Request, Result
from plfed.engine.execution.loader import LazySamples, Samples, TensorSamples
from plfed.engine.execution.objective import Features, Objective
from plfed.engine.execution.runtime import Runtime
from plfed.engine.federation.cohort import Cohort
from plfed.engine.model.weights import Weights
from plfed.privacy.clipping import PerSampleDense, add_clipped
from plfed.seeding import derive_seed

GRADIENT_BYTES = 64 * 2**20  # For the gradients of the samples that are differentiated at once.


@dataclass(frozen=True)
class Mechanism:
    """The settings of a step. In a ``rehearsal`` steps are counted, and no data is read."""

    clip_norm: float
    noise_multiplier: float
    refusal: Callable[..., Exception]
    rehearsal: bool = False


@dataclass
class Turn(Batch):
    """A batch without samples. Each gradient that is asked for draws its own from ``source``."""

    source: Any = None


def expected_batch(samples: int, batch_size: int | None) -> int:
    return min(batch_size or samples, samples)


class PrivateDifferentiator(Differentiator):
    """Gives (Σ clip(g_i) + N(0, z²C² I)) / b, where each of a client's n samples is taken with the probability b/n.

    A client's samples and noise come from streams of its own, so no two gradients share either.

    Attributes:
        steps: The gradients that each client has taken.
    """

    def __init__(
        self, runtime: Runtime, ids: Sequence[str], datasets: Sequence[Any], seeds: Sequence[int], mechanism: Mechanism
    ) -> None:
        super().__init__(runtime, ids)
        self._scales = None  # Each sample's own pass scales its loss.
        self._runtime, self._clients, self._datasets, self._seeds = runtime, ids, datasets, seeds
        self._mechanism, self.steps = mechanism, [0] * len(ids)
        self._expected = [expected_batch(len(dataset), runtime.loader.data.batch_size) for dataset in datasets]
        self._samplers = [np.random.default_rng(seed) for seed in seeds]
        self._noises = [torch.Generator().manual_seed(derive_seed(seed, "noise")) for seed in seeds]
        self._logged: dict[str, Tensor] = {}
        self._seen = [0] * len(ids)

    def groups(self, batch: Batch) -> Iterator[Batch]:
        yield batch

    def totals(self, kept: Sequence[bool]) -> dict[str, tuple[float, int]]:
        count = sum(seen for seen, keep in zip(self._seen, kept, strict=True) if keep)
        return super().totals(kept) | {
            name: (sum(value for value, keep in zip(sums.tolist(), kept, strict=True) if keep), count)
            for name, sums in self._logged.items()
        }

    def _run(self, request: Request) -> Result:
        """The result holds no loss, as an algorithm or an optimizer could act on it."""
        turn, part = request.batch, request.part
        if not isinstance(turn, Turn):
            raise self._mechanism.refusal("it makes batches of its own", "Take them from `cohort.batches`")
        if turn.source.holds_features and part is not part.resolve("head"):
            raise ValueError('Feature batches can train the head alone. Pass `part="head"`, or use `cohort.batches`.')
        rows = range(turn.rows.start, turn.rows.stop)
        for row in rows:
            self.steps[row] += 1
        if self._mechanism.rehearsal:
            return Result({}, {})
        drawn, totals = [self._draw(row) for row in rows], part.split(self._noise(rows, request.weights, part.size))
        if any(map(len, drawn)) and not self._add_dense(request, turn.source, drawn, totals):
            most = max(1, GRADIENT_BYTES // self._runtime.layout.initial.nbytes)
            for position, own in enumerate(drawn):
                total = {name: tensor[position : position + 1] for name, tensor in totals.items()}
                for start in range(0, len(own), most):
                    self._add_apart(request, turn.source, position, own[start : start + most], total)
        return Result(dict(totals), {})

    def _draw(self, row: int) -> np.ndarray:
        """A Poisson sample: a binomial number of the client's samples, chosen uniformly."""
        samples, sampler = len(self._datasets[row]), self._samplers[row]
        count = sampler.binomial(samples, self._expected[row] / samples)
        self._seen[row] += count
        return sampler.choice(samples, count, replace=False, shuffle=False)

    def _noise(self, rows: range, like: Weights, size: int) -> Tensor:
        noise = torch.empty(len(rows), size, dtype=like.params.dtype)
        deviation = self._mechanism.noise_multiplier * self._mechanism.clip_norm
        for row, own in zip(rows, noise, strict=True):
            own.normal_(0, deviation / self._expected[row], generator=self._noises[row])
        return self._runtime.loader.upload(noise)

    def _add_dense(
        self, request: Request, samples: Samples, drawn: list[np.ndarray], totals: dict[str, Tensor]
    ) -> bool:
        """Add all clients' gradients in one pass, if the model is a stack of linear layers. Padding has no share."""
        runtime, rows = self._runtime, request.batch.rows
        plain = samples.holds_features or (runtime.loader.data.augment is None and self._reads_apart(samples))
        if not plain or request.loss is not None or not runtime.model.precision.name.endswith("true"):
            return False
        positions = np.zeros((len(drawn), max(map(len, drawn))), dtype=np.int64)
        shares = np.zeros(positions.shape)
        for position, own in enumerate(drawn):
            positions[position, : len(own)] = own
            shares[position, : len(own)] = 1 / self._expected[rows.start + position]
        batch = Batch(rows, positions.shape[1], 0, 0, self._seeds, holds_features=samples.holds_features)
        samples.fill(batch, torch.from_numpy(positions))
        executor = runtime.selector.executor(batch)
        if not isinstance(executor, DenseExecutor) or not _suits(executor.stages, request, totals):
            return False
        dense = Request(request.weights, batch, request.part)
        dense.memo = request.memo
        result = PerSampleDense(runtime.model, executor.stages).per_sample(dense)
        self._add(
            result, totals, runtime.loader.upload(torch.from_numpy(shares).to(request.weights.params.dtype)), rows
        )
        return True

    def _add_apart(
        self, request: Request, samples: Samples, position: int, drawn: np.ndarray, totals: dict[str, Tensor]
    ) -> None:
        """Add some of one client's gradients. Each sample is a batch of one, and stands where a client usually does."""
        turn, count = request.batch, len(drawn)
        row = turn.rows.start + position
        seeds = [derive_seed(self._seeds[row], self.steps[row], index) for index in drawn.tolist()]
        extras = {name: value[position].expand(count, *value.shape[1:]) for name, value in turn.extras.items()}
        batch = Batch(slice(0, count), 1, turn.epoch, turn.index, seeds, extras=extras)
        self._fill_apart(batch, samples, row, torch.from_numpy(drawn))
        if batch.holds_features and isinstance(request.loss, Objective):
            batch.data = Features(*batch.data)
        own = request.weights[position]
        buffers = {name: buffer.expand(count, *buffer.shape).clone() for name, buffer in own.buffers.items()}
        weights = Weights(own.part, own.params.expand(count, -1), buffers)
        differentiate = Differentiator(self._runtime, [self._clients[row]] * count)
        result = differentiate(Request(weights, batch, request.part, request.loss), clip=False)
        for name, buffer in own.buffers.items():
            if not torch.equal(buffers[name], buffer.expand_as(buffers[name])):
                layer = type(own.part.slots[name].layer).__name__
                raise self._mechanism.refusal(f"`{name}` follows the data without noise", "Replace the layer", layer)
        self._add(result, totals, own.params.new_full((1, count), 1 / self._expected[row]), slice(row, row + 1))

    def _fill_apart(self, batch: Batch, samples: Samples, row: int, positions: Tensor) -> None:
        batch.holds_features = samples.holds_features
        if isinstance(samples, TensorSamples) and self._reads_apart(samples):
            index = positions + [0, *accumulate(samples.sizes)][row]
            index = index if samples.index is None else samples.index[index]
            apart = TensorSamples(samples.columns, index, [1] * len(index), samples.arrange, samples.loader)
            apart.fill(batch, torch.zeros_like(index).unsqueeze(1))
        else:
            LazySamples([self._datasets[row]] * len(positions), self._runtime.loader).fill(
                batch, positions.unsqueeze(1)
            )

    def _reads_apart(self, samples: Samples) -> bool:
        """Whether a sample is known to be read the same whatever is beside it. A user's transform may mix them."""
        transform = self._runtime.loader.data.transform
        return isinstance(samples, TensorSamples) and (transform is None or type(transform) is Normalize)

    def _add(self, result: Result, totals: dict[str, Tensor], shares: Tensor, rows: slice) -> None:
        add_clipped(totals, result.gradients, shares, self._mechanism.clip_norm)
        for name, values in result.logged.items():
            if name not in self._logged:
                self._logged[name] = shares.new_zeros(len(self._clients))
            self._logged[name][rows] += torch.where(shares > 0, values.view_as(shares), 0).sum(1)


def _suits(stages: Sequence[Any], request: Request, totals: dict[str, Tensor]) -> bool:
    """Whether the stack draws no random numbers, and each trained bias has a trained weight to be found from."""
    layers = [stage for stage in stages if isinstance(stage, tuple) and stage[0] in request.part.names]
    found = {name for layer in layers for name in layer}
    return totals.keys() <= found and not any(isinstance(stage, nn.Dropout) for stage in stages)


class PrivateCohort(Cohort):
    """A cohort that reaches its data through private gradients alone."""

    def __init__(self, mechanism: Mechanism, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.mechanism = mechanism
        self.private = PrivateDifferentiator(self._runtime, self.ids, self._datasets, self._seeds("private"), mechanism)
        self._training.differentiate = self._differentiate = self._unlogged = self.private

    def resolve(self, work: Work) -> list[Work]:
        """A rehearsal takes the most that a range allows."""
        amount = work.epochs if work.steps is None else work.steps
        if self.mechanism.rehearsal and isinstance(amount, tuple | list | range):
            work = Work(epochs=amount[-1]) if work.steps is None else Work(steps=amount[-1])
        return super().resolve(work)

    def feature_batches(self, weights: Weights, work: Work, purpose: str = "train") -> Iterator[Batch]:
        """Features are cached only where the body's structure shows that it treats each sample by itself."""
        model, samples = self._runtime.model, self._training_samples
        cached = self._runtime.selector.splits("training_step") and find_stages(model, [model.module.body]) is not None
        if cached and self.private._reads_apart(samples) and not self.mechanism.rehearsal:
            return super().feature_batches(weights, work, purpose)
        return self.batches(work, purpose)

    def _batches(self, samples: Samples, work: Work, purpose: str, whole: bool = False) -> Iterator[Batch]:
        """As many turns as ``work`` has steps without privacy."""
        batch_size, seeds = self._runtime.loader.data.batch_size, self._seeds(purpose)
        plans = [  # Each client's epochs, and the steps in each.
            (1, own.steps) if own.epochs is None else (own.epochs, Work(epochs=1).count(size, batch_size))
            for own, size in zip(self.resolve(work), samples.sizes, strict=True)
        ]
        for epoch in range(max(epochs for epochs, _ in plans)):
            for index in range(max(steps for _, steps in plans)):
                start = 0
                for active, run in groupby(epoch < epochs and index < steps for epochs, steps in plans):
                    rows = slice(start, start := start + len(list(run)))
                    if active:
                        self._check_interrupt()
                        size = expected_batch(samples.sizes[rows.start], batch_size)
                        yield Turn(rows, size, epoch, index, seeds, source=samples)


def _refused(name: str) -> property:
    def refuse(cohort: PrivateCohort) -> NoReturn:
        hint = "Learn from the data through `cohort.fit` and `cohort.grad` alone"
        raise cohort.mechanism.refusal(f"`cohort.{name}` reads the data without noise", hint)

    return property(refuse)


# Whatever else a cohort offers, today or later, is refused.
_PRIVATE = {
    *("lr", "sizes", "task", "resolve", "count_steps", "model", "noise", "log"),
    *("batches", "feature_batches", "grad", "fit", "fit_part", "stepping"),
}
for _name in {name for name in dir(Cohort) if not name.startswith("_")} - _PRIVATE:
    setattr(PrivateCohort, _name, _refused(_name))
