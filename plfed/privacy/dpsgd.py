"""DP-SGD: cohorts whose every gradient is the clipped, noisy mean over a fresh Poisson sample."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import compress, groupby
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from plfed.core.batches import Batch, Work
from plfed.core.weights import Weights
from plfed.data import FederatedDataModule
from plfed.data.transforms import Normalize
from plfed.privacy.base import Key, PrivateChannel, PublicStreams, Streams
from plfed.site.cohort import Cohort
from plfed.training.batched import Differentiator
from plfed.training.batching import Grouped
from plfed.training.dense import DenseExecutor, find_stages
from plfed.training.executors import Executor, Request, Result, VmapExecutor, backward, leaves_of, logged_means, stacked
from plfed.training.loader import LazySamples, Samples, TensorSamples
from plfed.training.objective import Features, Objective
from plfed.training.optimization.steppers import Gradient, Outer, as_tensor
from plfed.training.runtime import Runtime
from plfed.utils.internals import tree_map
from plfed.utils.seeding import derive_seed

GRADIENT_BYTES = 64 * 2**20  # For the gradients of the samples that are differentiated at once.
MOST_TOSSED = 4096

Drawn = list[np.ndarray]  # The positions of each client's samples in a step.
Sums = dict[str, Tensor]  # For each weight, a row a client.


@dataclass
class Turn(Batch):
    """A batch without samples. Each gradient that is asked for draws its own from ``source``."""

    source: Any = None


def expected_batch(data: FederatedDataModule, client: str, samples: int) -> int:
    """The size b that a client's batches have on average: that of its own loader, if it has one."""
    size = data.batchings[client].size if client in data.batchings else data.batch_size
    return min(size or samples, samples)


class PrivateDifferentiator(Differentiator):
    """Gives (Σ clip(g_i) + N(0, z²C² I)) / b, where each of a client's n samples is taken with the probability b/n.

    A client's samples and noise come from streams of its own, so no two gradients share either. ``expected`` has
    each client's b, and ``steps`` the gradients that it has taken.
    """

    def __init__(
        self, channel: PrivateChannel, runtime: Runtime, ids: Sequence[str], datasets: Sequence[Any], keys: list[Key]
    ) -> None:
        super().__init__(runtime, ids)
        self._scale = None  # Each sample's own pass scales its loss.
        self._runtime, self._datasets = runtime, datasets
        self._seeds = [derive_seed(*key, "private") for key in keys]
        self._channel, self._bound, self.steps = channel, channel.privacy.clip_norm, [0] * len(ids)
        self._sizes = [len(dataset) for dataset in datasets]
        self.expected = [expected_batch(runtime.loader.data, *own) for own in zip(ids, self._sizes, strict=True)]
        secret, noises = channel.secret, [(seed, "noise") for seed in self._seeds]
        self._streams = PublicStreams(self._seeds, noises) if secret is None else Streams(secret, keys)
        self._logged = defaultdict[str, Tensor](lambda: runtime.layout.initial.params.new_zeros(len(ids)))
        self._seen, self._weighted = [0] * len(ids), WeightedMeans()
        self._may_be_dense = runtime.model.precision.name.endswith("true") and runtime.selector.requested != "loop"
        self._may_group = self._may_be_dense

    def groups(self, batch: Batch) -> Iterator[Batch]:
        yield batch

    def totals(self, kept: Sequence[bool]) -> dict[str, tuple[float, int]]:
        count = sum(compress(self._seen, kept))
        logged = {name: (sum(compress(sums.tolist(), kept)), count) for name, sums in self._logged.items()}
        return super().totals(kept) | logged

    def _run(self, request: Request) -> Result:
        """The result holds no loss, as an algorithm or an optimizer could act on it."""
        turn, part = request.batch, request.part
        if not isinstance(turn, Turn):
            raise self._channel.refusal("it makes batches of its own", "Take them from `cohort.batches`")
        if turn.source.holds_features and part is not part.resolve("head"):
            raise ValueError('Feature batches can train the head alone. Pass `part="head"`, or use `cohort.batches`.')
        rows = range(turn.rows.start, turn.rows.stop)
        for row in rows:
            self.steps[row] += 1
        if self._channel.rehearsing:
            return Result({}, {})
        drawn, totals = [self._draw(row) for row in rows], part.split(self._noise(rows, part.size))
        if any(map(len, drawn)):
            sharing = self._runtime.model.sharing
            apart = sharing.apart(totals, self._logged) if sharing else nullcontext(slice(None))
            with apart as mine, nullcontext() if self._logged else self._weighted:  # The first step shows enough.
                self._add_gradients(request, turn.source, [own[mine] for own in drawn], totals)
        if self._weighted.found:
            reason = "each sample has a loss of its own, and the weighted mean of one sample cancels its weight"
            hint = "Leave the weights out, or use a loss of your own that multiplies by them with `reduction='sum'`"
            raise self._channel.refusal(reason, hint, "Cross-entropy with `class_weights`")
        return Result(dict(totals), {})

    def _add_gradients(self, request: Request, samples: Samples, drawn: Drawn, totals: Sums) -> None:
        if self._may_be_dense and self._add_dense(request, samples, drawn, totals):
            return
        start, most = 0, max(1, GRADIENT_BYTES // self._runtime.layout.initial.nbytes)
        while self._may_group and (count := int(np.cumsum(list(map(len, drawn[start:]))).searchsorted(most, "right"))):
            start += count * self._add_together(request, samples, start, drawn[start : start + count], totals)
        for position, own in list(enumerate(drawn))[start:]:
            total = {name: tensor[position : position + 1] for name, tensor in totals.items()}
            for start in range(0, len(own), most):
                self._add_apart(request, samples, position, own[start : start + most], total)

    def _draw(self, row: int) -> np.ndarray:
        """A Poisson sample. Among many, choosing a binomial number is quicker than tossing a coin for each."""
        samples, sampler = self._sizes[row], self._streams.samplers[row]
        rate = self.expected[row] / samples
        if samples <= MOST_TOSSED:
            (drawn,) = (sampler.random(samples) < rate).nonzero()
        else:
            drawn = sampler.choice(samples, sampler.binomial(samples, rate), replace=False, shuffle=False)
        self._seen[row] += len(drawn)
        return drawn

    def _noise(self, rows: range, size: int) -> Tensor:
        """The start of each client's gradient."""
        noise = self._streams.normal(rows, size, self._runtime.layout.initial.params)
        deviation = self._channel.noise_multiplier * self._bound
        scales = torch.tensor([[deviation / self.expected[row]] for row in rows], dtype=noise.dtype)
        return noise.mul_(self._runtime.loader.upload(scales))

    def _add_dense(self, request: Request, samples: Samples, drawn: Drawn, totals: Sums) -> bool:
        """Add all clients' gradients in one pass, if the model is a stack of linear layers. Padding has no share."""
        runtime, rows = self._runtime, request.batch.rows
        plain = samples.holds_features or (runtime.loader.data.augment is None and self.reads_apart(samples))
        if not plain or request.loss is not None:
            return False
        positions = np.zeros((len(drawn), max(map(len, drawn))), dtype=np.int64)
        shares = np.zeros(positions.shape)
        for position, own in enumerate(drawn):
            positions[position, : len(own)] = own
            shares[position, : len(own)] = 1 / self.expected[rows.start + position]
        batch = Batch(rows, positions.shape[1], 0, 0, self._seeds, holds_features=samples.holds_features)
        samples.fill(batch, torch.from_numpy(positions))
        executor = runtime.selector.executor(batch)
        if not isinstance(executor, DenseExecutor) or not _suits(executor.stages, request, totals):
            return False
        dense = Request(request.weights, batch, request.part)
        dense.memo = request.memo
        try:
            result = PerSampleDense(runtime.model, executor.stages).per_sample(dense)
        except Exception:  # The loss cannot be batched. If it is at fault, it fails again on single samples.
            self._may_be_dense = False
            return False
        weights = runtime.loader.upload(torch.from_numpy(shares).to(request.weights.params.dtype))
        add_clipped(totals, result.gradients, weights, self._bound)
        for name, values in result.logged.items():
            self._logged[name][rows] += torch.where(weights > 0, values.view_as(weights), 0).sum(1)
        return True

    def _add_together(self, request: Request, samples: Samples, start: int, drawn: Drawn, totals: Sums) -> bool:
        """As :meth:`_add_apart`, in one pass for the samples of several clients, from the position ``start`` on."""
        runtime, turn, counts = self._runtime, request.batch, np.array(list(map(len, drawn)))
        executor = runtime.selector.executor_of_many(samples.holds_features)
        self._may_group = type(executor) is VmapExecutor and self.reads_apart(samples) and request.loss is None
        if not (self._may_group and counts.any()):
            return self._may_group
        own, rows = slice(start, start + len(drawn)), np.arange(len(drawn)) + turn.rows.start + start
        owners, width = np.repeat(np.arange(len(drawn)), counts), int(counts.max())
        batch = self._singles(turn, samples, rows[owners].tolist(), np.concatenate(drawn))
        slots = owners * width + np.concatenate(list(map(np.arange, counts)))
        index, places = runtime.loader.upload(torch.from_numpy(np.stack([owners, slots])))
        try:
            singles = replace(request, weights=request.weights[own], batch=batch)
            grouped, result = per_sample(executor, singles, index, places, width)
        except Exception:  # One client at a time, it works or shows its fault.
            self._may_group = False
            return False
        shares = torch.tensor([[1 / self.expected[row]] * width for row in rows], dtype=request.weights.params.dtype)
        gradients = tree_map(lambda leaf: grouped.spread(leaf, len(drawn)), result.gradients)
        sums = {name: total[own] for name, total in totals.items()}
        add_clipped(sums, gradients, runtime.loader.upload(shares), self._bound)
        for name, values in result.logged.items():
            self._logged[name][int(rows[0]) :].index_add_(0, index, values.to(shares.dtype))
        return True

    def _add_apart(self, request: Request, samples: Samples, position: int, drawn: np.ndarray, totals: Sums) -> None:
        """Add some of one client's gradients."""
        turn, count = request.batch, len(drawn)
        row = turn.rows.start + position
        batch = self._singles(turn, samples, [row] * count, drawn)
        batch.extras = {name: value[position].expand(count, *value.shape[1:]) for name, value in turn.extras.items()}
        if batch.holds_features and isinstance(request.loss, Objective):
            batch.data = Features(*batch.data)
        own = request.weights[position]
        buffers = {name: buffer.expand(count, *buffer.shape).clone() for name, buffer in own.buffers.items()}
        weights = Weights(own.part, own.params.expand(count, -1), buffers)
        differentiate = Differentiator(self._runtime, [self.ids[row]] * count)
        requests = (Request(weights[own.rows], own, request.part, request.loss) for own in differentiate.groups(batch))
        found = [differentiate(own, clip=False).gradients for own in requests]
        for name, buffer in own.buffers.items():
            if not torch.equal(buffers[name], buffer.expand_as(buffers[name])):
                layer = own.part.slots[name].traits["class"]
                raise self._channel.refusal(f"`{name}` follows the data without noise", "Replace the layer", layer)
        shares = own.params.new_full((1, count), 1 / self.expected[row])
        add_clipped(totals, found[0] if len(found) == 1 else _join_rows(found), shares, self._bound)
        for name, (total, _) in differentiate.totals([True] * count).items():
            self._logged[name][row] += total

    def _singles(self, turn: Batch, samples: Samples, rows: list[int], drawn: np.ndarray) -> Batch:
        """Samples of the clients in ``rows``. Each is a batch of one, and stands where a client usually does."""
        pairs, positions = zip(rows, drawn.tolist(), strict=True), torch.from_numpy(drawn)
        seeds = [derive_seed(self._seeds[row], self.steps[row], index) for row, index in pairs]
        batch = Batch(slice(0, len(rows)), 1, turn.epoch, turn.index, seeds, holds_features=samples.holds_features)
        if isinstance(samples, TensorSamples) and self.reads_apart(samples):
            index = positions + torch.as_tensor(np.cumsum([0, *samples.sizes])[rows])
            index = index if samples.index is None else samples.index[index]
            apart = TensorSamples(samples.columns, index, [1] * len(index), samples.arrange, samples.loader)
            apart.fill(batch, torch.zeros_like(index).unsqueeze(1))
        else:
            LazySamples([self._datasets[row] for row in rows], self._runtime.loader).fill(batch, positions.unsqueeze(1))
        return batch

    def reads_apart(self, samples: Samples) -> bool:
        """Whether a sample is known to be read the same whatever is beside it. A user's transform may mix them."""
        transform = self._runtime.loader.data.transform
        return isinstance(samples, TensorSamples) and (transform is None or type(transform) is Normalize)


def _join_rows(rows: Sequence[dict[str, Any]]) -> dict[str, Any]:
    """Samples' gradients as one, with zeros for a sample whose step left a parameter unused."""
    like = {name: tensor for row in rows for name, tensor in row.items()}
    return {name: torch.cat([row.get(name, torch.zeros_like(t)) for row in rows]) for name, t in like.items()}


def _suits(stages: Sequence[Any], request: Request, totals: Sums) -> bool:
    """Whether the stack draws no random numbers, and each trained bias has a trained weight to be found from."""
    layers = [stage for stage in stages if isinstance(stage, tuple) and stage[0] in request.part.names]
    found = {name for layer in layers for name in layer}
    return totals.keys() <= found and not any(isinstance(stage, nn.Dropout) for stage in stages)


class PrivateCohort(Cohort):
    """A cohort that reaches its data through private gradients alone."""

    def __init__(self, channel: PrivateChannel, *arguments: Any) -> None:
        super().__init__(*arguments)
        self._channel = channel
        self.private = PrivateDifferentiator(channel, self._runtime, self.ids, self._datasets, list(self._keys))
        self._differentiate = self._unlogged = self.private

    def resolve(self, work: Work) -> list[Work]:
        """A rehearsal takes the most that a range allows."""
        amount = work.epochs if work.steps is None else work.steps
        if self._channel.rehearsing and isinstance(amount, tuple | list | range):
            work = Work(epochs=amount[-1]) if work.steps is None else Work(steps=amount[-1])
        return super().resolve(work)

    def count_steps(self, work: Work) -> Tensor:
        return self._column([epochs * steps for epochs, steps in self._plans(work)])

    def feature_batches(self, weights: Weights, work: Work, purpose: str = "train") -> Iterator[Batch]:
        """Features are cached only where the body's structure shows that it treats each sample by itself."""
        model, samples = self._runtime.model, self._training_samples
        cached = self._runtime.selector.splits("training_step") and find_stages(model, [model.module.body]) is not None
        if cached and self.private.reads_apart(samples) and not self._channel.rehearsing:
            return super().feature_batches(weights, work, purpose)
        return self.batches(work, purpose)

    def _batches(self, samples: Samples, work: Work, purpose: str, whole: bool = False) -> Iterator[Batch]:
        """As many turns as ``work`` has steps without privacy."""
        plans, seeds = self._plans(work), self._seeds(purpose)
        for epoch in range(max(epochs for epochs, _ in plans)):
            for index in range(max(steps for _, steps in plans)):
                start = 0
                for active, run in groupby(epoch < epochs and index < steps for epochs, steps in plans):
                    rows = slice(start, start := start + len(list(run)))
                    if active:
                        self._check_interrupt()
                        yield Turn(rows, self.private.expected[rows.start], epoch, index, seeds, source=samples)

    def _plans(self, work: Work) -> list[tuple[int, int]]:
        """Each client's epochs, and the steps in each."""
        clients = zip(self.resolve(work), map(len, self._datasets), self.private.expected, strict=True)
        return [(1, own.steps) if own.epochs is None else (own.epochs, math.ceil(n / b)) for own, n, b in clients]


def _refused(name: str) -> property:
    def refuse(cohort: PrivateCohort) -> NoReturn:
        hint = "Learn from the data through `cohort.fit` and `cohort.grad` alone"
        raise cohort._channel.refusal(f"`cohort.{name}` reads the data without noise", hint)

    return property(refuse)


# Whatever else a cohort offers, today or later, is refused.
_PRIVATE = {
    *("lr", "sizes", "task", "resolve", "count_steps", "model", "noise", "log"),
    *("batches", "feature_batches", "grad", "fit", "fit_part", "stepping"),
}
for _name in {name for name in dir(Cohort) if not name.startswith("_")} - _PRIVATE:
    setattr(PrivateCohort, _name, _refused(_name))


class PerSampleDense(DenseExecutor):
    """The batched pass through a stack of linear layers, in which each sample has a loss of its own.

    A sample's weight gradient is the outer product of two vectors, so it is never written out.
    """

    def per_sample(self, request: Request) -> Result:
        """Gradients and losses with a row for each sample of each client."""
        result, gradients = self.differentiate(request), dict[str, Gradient]()
        samples = len(request.batch) * request.batch.size
        for weight, bias in (stage for stage in self.stages if isinstance(stage, tuple)):
            if isinstance(outer := result.gradients.get(weight), Outer):
                delta, inputs = (factor.reshape(samples, -1, factor.shape[2]) for factor in outer)
                shift = delta[:, 0] if delta.shape[1] == 1 else delta.sum(1)
                gradients |= {weight: Outer(delta, inputs)} | ({} if bias is None else {bias: shift})
        return Result({name: g for name, g in gradients.items() if name in request.part.names}, result.logged)

    def _loss(self, request: Request, output: Tensor, target: Any) -> tuple[dict[str, Tensor], Any, dict[str, Tensor]]:
        model, shape = self.model, (len(request.batch), request.batch.size)
        if model.module._loss_is_cross_entropy and output.dim() == target.dim() == 2 and not target.is_floating_point():
            samples = replace(request.batch, rows=slice(0, len(output)), size=1)
            return super()._loss(replace(request, batch=samples), output, target.reshape(-1, 1))

        def loss(output: Tensor, target: Tensor) -> dict[str, Tensor]:
            model.context.logged = {}
            return logged_means(model, 1, model.module.loss(output.unsqueeze(0), target.unsqueeze(0)))

        def losses(tensors: dict[str, Tensor], outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
            model.bind(tensors)
            return torch.vmap(loss)(outputs, targets)

        leaves, leaf = leaves_of(request.tensors(), request.part), output.unflatten(0, shape).detach().requires_grad_()
        model.train(request.part)
        with torch.enable_grad(), stacked(model):
            logged = torch.vmap(losses)(request.tensors() | leaves | request.weights.buffers, leaf, target)
        found = backward(request, logged, leaves | {"": leaf})
        if found.keys() != {""}:
            raise NotImplementedError("The loss depends on the weights other than through the output.")
        return logged, found[""].reshape(output.shape), {}


def per_sample(
    executor: Executor, request: Request, owners: Tensor, slots: Tensor, width: int
) -> tuple[Grouped, Result]:
    """Differentiate a batch whose rows are single samples, each with the weights of its client among ``owners``."""
    weights, tensors, kinds = request.weights, request.tensors(), request.weights.part.slots
    linear = {name: own for name, own in tensors.items() if own.dim() == 3 and kinds[name].traits["class"] == "Linear"}
    buffers = {name: buffer.index_select(0, owners) for name, buffer in weights.buffers.items()}
    apart = replace(request, weights=Weights(weights.part, weights.params, {n: b.clone() for n, b in buffers.items()}))
    apart.memo["grouped"] = grouped = Grouped(linear, slots, width)
    apart.memo["tensors"] = {
        name: own[:1].expand(len(owners), -1, -1) if name in linear else own.index_select(0, owners)
        for name, own in tensors.items()
    }
    result = executor.differentiate(apart)
    if not all(torch.equal(buffer, apart.weights.buffers[name]) for name, buffer in buffers.items()):
        raise NotImplementedError("A buffer follows the data.")
    return grouped, result


class WeightedMeans(TorchFunctionMode):
    """Notices a loss that divides by its class weights' sum. For a single sample, that cancels the weight."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss) and kwargs.get("weight") is not None:
            self.found |= kwargs.get("reduction") == "mean" and args[1].numel() == 1
        return func(*args, **kwargs)


def add_clipped(totals: Sums, gradients: Mapping[str, Gradient], shares: Tensor, clip_norm: float) -> None:
    """Add Σ_i share_i g_i min(1, C / ‖g_i‖) to each client's row of ``totals``. What is not finite counts as zero.

    ``shares`` is ``[clients, samples]``, and ``gradients`` have a row for each of its entries.
    """
    if not gradients:
        return
    gradients = {n: g if isinstance(g, Outer) and g.delta.shape[1] == 1 else as_tensor(g) for n, g in gradients.items()}
    norms = torch.stack([_norms(gradient) for gradient in gradients.values()]).norm(dim=0)
    factors = (clip_norm / norms.clamp(min=clip_norm)).nan_to_num_(0).view_as(shares).mul_(shares)
    for name, gradient in gradients.items():
        if isinstance(gradient, Outer):
            delta, inputs = (factor.reshape(*shares.shape, -1).nan_to_num(0, 0, 0) for factor in gradient)
            totals[name].baddbmm_(delta.mul_(factors.unsqueeze(2)).mT, inputs)
        else:
            rows = gradient.reshape(*shares.shape, -1).nan_to_num(0, 0, 0)
            totals[name].add_(torch.bmm(factors.unsqueeze(1), rows).view_as(totals[name]))


def _norms(gradient: Gradient) -> Tensor:
    if isinstance(gradient, Outer):
        return _norms(gradient.delta) * _norms(gradient.inputs)
    return gradient.reshape(len(gradient), -1).norm(dim=1)
