"""Several ranks share each batch of one client.

Every replica runs the whole step on the whole batch, but for the calls of layers that treat each sample by itself. A
replica runs those on its own rows, and all get the joined output. So the loss, whatever it weighs or couples, and all
that a step logs or keeps are those of one process. Within such a call a gradient is R times one replica's part, which
the mean over the replicas completes.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from torch.utils.module_tracker import ModuleTracker
from torchmetrics import Metric

from plfed.client import StepContext
from plfed.cluster.ranks import Replicas
from plfed.training.module.layout import Layout
from plfed.training.module.snapshot import Snapshot, is_same_glance
from plfed.utils.devices import forked_rng, rounding_slack, seed_device
from plfed.utils.internals import BatchNorm, has_hooks, has_tensor_hooks, tree_flatten, tree_leaves, tree_map_only
from plfed.utils.seeding import preserved_rng, rng_state

_CALL, _AUTOGRAD, _TRIAL = nn.Module.__call__, ModuleTracker(), -1
_ADVICE = "which ranks that share a batch cannot do exactly. Set `ranks_per_client` to 1."


class _Passage(torch.autograd.Function):
    """``apply(tensor, forward, backward)`` applies one function to a tensor, and the other to its gradient."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, forward: Any, backward: Any) -> Tensor:
        context.function = backward
        return forward(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Any:
        return context.function(gradient), None, None


class Sharing(TorchFunctionMode):
    """Of sharded matrices laid end to end a replica keeps one stretch, and reads no more of a file that is mapped."""

    def __init__(self, layout: Layout, context: StepContext, replicas: Replicas) -> None:
        self._device, self._context, self._replicas, layout.read = layout.device, context, replicas, self._joined
        self._pieces, total, start = dict[int, Any](), sum(own.numel() for own in layout.sharded), 0
        for own in layout.sharded:
            cuts = [max(total * rank // replicas.size - start, 0) for rank in range(1, replicas.size)]
            self._pieces[id(own)] = own.reshape(-1).tensor_split(cuts)[replicas.rank].to(layout.device), cuts
            start += own.numel()
        self._rows: int | None = None  # How many this replica has, while a shared call runs.
        self._last_rows: dict[int, int | None] = {}
        self._is_running = self._is_averaging = self._is_apart = False

    def attached(self) -> Any:
        self._tried: dict[Any, Snapshot | None] = {}  # Layers change, so they are tried again in every round.
        return patch.object(nn.Module, "__call__", lambda layer, /, *args, **kwargs: self._call(layer, args, kwargs))

    @contextmanager
    def averaging(self, tensors: dict[str, Tensor]) -> Iterator[None]:
        """Enter around a backward pass. Each of ``tensors`` gets a gradient if any replica has used it."""
        with patch.object(self, "_is_averaging", True):
            yield
        found = {name: own.grad for name, own in tensors.items() if own.grad is not None and not self._is_apart}
        for name, total in ({} if self._is_apart else self._replicas.totals(found)).items():
            mean = total / self._replicas.size
            tensors[name].grad = mean.to_sparse(1) if found.get(name, mean).is_sparse else mean

    @contextmanager
    def apart(self, *sums: dict[str, Tensor]) -> Iterator[slice]:
        """Gives the samples that this replica takes alone and adds to ``sums``. On a sharded base, all take all."""
        replicas, self._is_apart = self._replicas, not self._pieces
        for own in sums if self._is_apart and replicas.rank else ():
            own.update({name: torch.zeros_like(tensor) for name, tensor in own.items()})
        try:
            yield slice(replicas.rank, None, replicas.size) if self._is_apart else slice(None)
        finally:
            self._is_apart = False
        for own in () if self._pieces else sums:
            own.update(replicas.totals(own))

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """A sharded matrix is joined for one operation, and again for its backward pass."""
        if func is F.batch_norm and self._rows is not None and kwargs["training"]:
            return args[0] if self._rows == _TRIAL else self._batch_norm(*args, **kwargs)
        leaves = tree_leaves(given := (args, kwargs or {})) if self._pieces else ()
        if not any(id(leaf) in self._pieces for leaf in leaves):
            return func(*args, **kwargs or {})
        if func.__name__ == "__get__" and not isinstance(attribute := func(*args), Tensor):
            return attribute

        def call(*_: Tensor) -> Any:
            own, named = tree_map_only(Tensor, self._joined, given)
            return func(*own, **named)

        trained = [leaf for leaf in leaves if isinstance(leaf, Tensor) and leaf.requires_grad]
        return checkpoint(call, *trained, use_reentrant=False) if trained and torch.is_grad_enabled() else call()

    def _joined(self, tensor: Tensor) -> Tensor:
        piece, cuts = self._pieces.get(id(tensor), (None, []))
        return tensor if piece is None else self._replicas.join(piece, cuts, tensor.shape).to(tensor.dtype)

    def _call(self, layer: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self._is_running:  # Checkpointing calls a layer again in the backward pass, on the rows that it had.
            self._rows = self._last_rows.get(id(layer)) if _AUTOGRAD.is_bw else None
            with patch.object(self, "_is_running", True), self:
                return self._call(layer, args, kwargs)
        self._last_rows[id(layer)] = self._rows
        if self._rows is not None or self._is_apart or (torch.is_grad_enabled() and self._context.stage != "train"):
            return _CALL(layer, *args, **kwargs)
        leaves, structure = tree_flatten((args, kwargs))
        count = next((len(leaf) for leaf in leaves if isinstance(leaf, Tensor) and leaf.dim()), 0)
        by_row = [isinstance(leaf, Tensor) and leaf.shape[:1] == (count,) for leaf in leaves]

        def run(pick: Callable[[Tensor], Tensor]) -> Any:
            own, named = structure.unflatten([pick(x) if rows else x for x, rows in zip(leaves, by_row, strict=True)])
            return _CALL(layer, *own, **named)

        layers, weights = list(layer.modules()), list(layer.parameters())
        is_watched = any(has_hooks(own) or isinstance(own, Metric) for own in layers)  # Those must see the whole batch.
        if count > 1 and weights and not is_watched and not any(map(has_tensor_hooks, weights)):
            form = (x if isinstance(x, bool) else x.dim() if isinstance(x, Tensor) else type(x) for x in leaves)
            if (key := (layer, str(structure), *by_row, *form, *(own.training for own in layers))) not in self._tried:
                self._tried[key] = self._try(layer, run, list(range(min(count, 3))))
            if (state := self._tried[key]) is not None:
                return self._share(type(layer).__name__, run, count, state)
        return _CALL(layer, *args, **kwargs)

    def _try(self, layer: nn.Module, run: Callable[..., Any], rows: list[int]) -> Snapshot | None:
        """The state of ``layer``, if it changes none and each row of its output follows from one of its input."""
        modes, given, passed = {own: own.training for own in layer.modules()}, list[Any](), False
        norms = [own for own in modes if isinstance(own, BatchNorm)]
        state = Snapshot({"self": layer}, {*map(id, layer.parameters()), *(id(b) for n in norms for b in n.buffers())})

        def outputs(rows: list[int], training: bool) -> list[Tensor]:
            def pick(tensor: Tensor) -> Tensor:
                given.append([torch.stack([tensor[row] for row in rows]) for _ in range(2)])
                return given[-1][0]

            for own, mode in modes.items():
                own.training = training and mode and own not in norms
            with preserved_rng(self._device), torch.no_grad():
                return [leaf.view(len(rows), *leaf.shape[1:]) for leaf in tree_leaves(run(pick)) if leaf is not None]

        trained = {own: own.data for own in layer.parameters() if own.requires_grad}
        is_half = torch.is_autocast_enabled(self._device.type) or any(own.itemsize < 4 for own in layer.parameters())
        slack = 0.05 if is_half else 1e-4 * rounding_slack(self._device) ** 2  # Another size rounds otherwise.
        logs = patch.object(self._context, "on_log", lambda *_, **__: given.append(None))
        with patch.object(self, "_rows", _TRIAL), logs, forked_rng(self._device), suppress(Exception):
            for weight, value in trained.items():  # Weights that start at zero would hide what lies behind them.
                weight.data = value.where(value != 0, torch.randn_like(value) / 4)
            beside = zip(outputs(rows, True), outputs([0] * len(rows), True), strict=True)
            pairs = zip(outputs(rows, False), outputs(rows[-1:], False), strict=True)
            alone = (torch.stack([among[-1], own[0]]).float() for among, own in pairs)
            passed = all(a[0].equal(b[0]) for a, b in beside) and all(a.dist(b) <= slack * a.norm() for a, b in alone)
        for weight, value in trained.items():
            weight.data = value
        for own, mode in modes.items():
            own.training = mode
        passed = passed and not state.changes() and all(pair and torch.equal(*pair) for pair in given)
        state.restore()
        return None if self._replicas.agree(f"a trial of {type(layer).__name__}", not passed) else state

    def _share(self, name: str, run: Callable[..., Any], count: int, state: Snapshot) -> Any:
        replicas, glance = self._replicas, state.glance()
        start, stop = (count * rank // replicas.size for rank in (replicas.rank, replicas.rank + 1))

        def enter(rows: Tensor) -> Tensor:
            """A replica without a row runs its neighbour's first, which then counts for nothing."""
            rows = _Passage.apply(rows, torch.clone, lambda gradient: replicas.total(gradient) / replicas.size)
            return rows[start : max(stop, start + 1)]

        def leave(own: Tensor) -> Tensor:
            whole = F.pad(own[: stop - start], (0, 0) * (own.dim() - 1) + (start, count - stop))
            return _Passage.apply(whole, replicas.total, scale_up)

        def scale_up(gradient: Tensor) -> Tensor:
            if not self._is_averaging:
                raise ValueError(f"The step takes gradients through {name} by itself, {_ADVICE}")
            return gradient * replicas.size

        with forked_rng(self._device), patch.object(self, "_rows", stop - start):
            seed_device(self._device, int(torch.randint(2**62, ())) + replicas.rank)
            seeded, output = rng_state(self._device), run(enter)
            has_drawn = seeded != rng_state(self._device)
        if not is_same_glance(glance, state.glance()):
            raise ValueError(f"{name} has begun to change its own state as it runs, {_ADVICE}")
        if replicas.agree(f"the end of {name}", has_drawn):
            torch.rand(())  # So that the next call has another seed.
        return tree_map_only(Tensor, leave, output)

    def _batch_norm(self, x: Tensor, *running: Any, weight: Any, bias: Any, **options: Any) -> Tensor:
        """Normalise by the statistics of all replicas' rows."""
        replicas, wide = self._replicas, x.to(torch.promote_types(x.dtype, torch.float32))
        variance, mean = torch.var_mean(wide, [0, *range(2, x.dim())], correction=0)
        own = torch.stack([variance, mean, torch.full_like(mean, bool(self._rows) * x.numel() // len(mean))])
        table = F.pad(own[:, None], (0, 0, replicas.rank, replicas.size - replicas.rank - 1))
        variances, means, counts = _Passage.apply(table, replicas.total, replicas.total)
        mean = (means * counts).sum(0) / (count := counts.sum(0))
        variance = ((variances + (means - mean).square()) * counts).sum(0) / count
        for kept, new in zip(running, (mean, variance * count / (count - 1)), strict=True):
            if kept is not None:
                kept.data.lerp_(new.detach().to(kept.dtype), options["momentum"])
        scale, shape = (variance + options["eps"]).rsqrt() * (1 if weight is None else weight), [1] * (x.dim() - 2)
        shift = (0 if bias is None else bias) - mean * scale
        return torch.addcmul(shift.view(-1, *shape), wide, scale.view(-1, *shape)).to(x.dtype)
