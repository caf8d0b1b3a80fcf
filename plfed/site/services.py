"""What the server can ask of a site, as it holds neither a module nor data. See ``Server`` for their meanings."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from plfed.core.batches import Work
from plfed.core.messages import Task
from plfed.core.weights import Weights
from plfed.data.splits import join
from plfed.site.inference import task_of
from plfed.site.store import Record
from plfed.site.visits import Visit, Visits
from plfed.training.module.heads import run_head
from plfed.utils.seeding import preserved_rng, seed_globals

EVERYONE = "everyone"


class Services:
    """Each public method is a question. The module must be attached."""

    def __init__(self, visits: Visits) -> None:
        self._visits, self._runtime, self._model = visits, visits.runtime, visits.runtime.model

    def lr(self) -> Tensor:
        return self._runtime.optimizers.lr

    def momentum(self) -> float | None:
        optimizers = self._runtime.optimizers
        groups = optimizers.template.param_groups
        if type(optimizers.template) is not torch.optim.SGD or any(g["nesterov"] or g["dampening"] for g in groups):
            return None
        momentum, *others = {float(group["momentum"]) for group in groups}
        return None if others or (momentum and optimizers.keep_state) else momentum

    def batches(self) -> int:
        """The batches in an epoch of all the site's clients."""
        return sum(-(-size // (self._runtime.loader.data.batch_size or size)) for size in self._visits.sizes if size)

    def task(self) -> Task:
        return task_of(self._runtime)

    def corrupt(self) -> int | None:
        return None if self._visits.attackers is None else len(self._visits.attackers.clients)

    def draw_weights(self, names: list[str], seed: int) -> Weights:
        model, layout = self._model, self._model.layout
        layers = dict.fromkeys(layout.slots[name].layer for name in layout.whole.of(names).params)
        inside, values = {inner for layer in layers for inner in layer.modules()}, layout.values()
        drawn = {name: values[name].to("cpu", copy=True) for name, slot in layout.slots.items() if slot.layer in inside}
        with model.rehearsal(), preserved_rng():
            model.bind(drawn)  # Copies on the host, so that every device draws the same.
            seed_globals(seed)
            for layer in layers:
                if hasattr(layer, "reset_parameters"):
                    layer.reset_parameters()  # type: ignore[operator]
        weights = layout.initial.clone()
        for name, view in weights.named().items():
            if name in names and name in drawn:
                view.copy_(drawn[name])
        return weights

    def head_grad(self, head: Weights, features: Tensor, target: Tensor) -> Tensor:
        model, params = self._model, head.params.detach().requires_grad_()
        features = features.unflatten(1, self.task().feature_shape)
        with model.carrying(), model.evaluating(head), torch.enable_grad():
            model.bind(head.part.split(params))
            return torch.autograd.grad(model.module.loss(run_head(model.module, features), target), params)[0]

    def fit_pooled(self, start: Weights, work: Work, record: Record) -> tuple[Weights, dict[str, Any], Record]:
        """The trained copy of ``start``, the figures of its steps, and the new ``record`` of the pooled client."""
        pooled = self._pooled
        pooled.store.put(0, {name: tensor.cpu() for name, tensor in record.items()})

        def train(visit: Visit) -> Weights:
            return visit.cohort.fit(visit.cohort.model(start), visit.cohort.batches(work))[0]

        ((visit, trained),) = pooled.each([0], {}, train)
        pooled.stage(visit, [True])
        if pooled.ranks.world.size > 1:  # Each rank has done the same work, up to rounding.
            buffers = pooled.ranks.broadcast({"": trained.params, **trained.buffers})
            trained = Weights(trained.part, buffers.pop(""), buffers)
        figures = visit.figures() | {"trained_samples": visit.totals().get("loss", (0, 0))[1]}
        return trained, figures, pooled.store.get(0) or {}

    @cached_property
    def _pooled(self) -> Visits:
        """A single client, named ``everyone``, who holds all training samples."""
        visits = self._visits
        if visits.options.privacy is not None:
            raise ValueError("Training on the pooled data has neither clipping nor noise. Remove `privacy`.")
        union = {EVERYONE: join([visits.training_data(client) for client in range(len(visits.ids))])}
        return Visits(union, {}, self._runtime, visits.ranks, visits.interruption, visits.options, None, None)
