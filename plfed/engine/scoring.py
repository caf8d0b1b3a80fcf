"""Scores every client's personal model, and the global one, without changing any state."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only
from torchmetrics import Metric

from plfed.engine.cohort import Cohort
from plfed.engine.features import extract_features, rows_equal
from plfed.engine.plan import Plan
from plfed.engine.simulation import Simulation
from plfed.engine.tally import Tally, named_metrics
from plfed.engine.weights import State, Weights
from plfed.seeding import derive_seed


@dataclass
class Scores:
    """Scores by full name: over everyone, and for each client id."""

    overall: dict[str, float] = field(default_factory=dict)
    clients: dict[str, dict[str, float]] = field(default_factory=dict)


def score(
    simulation: Simulation,
    split: str,
    label: str | None = None,
    rule: Callable[[Cohort, State], Weights] | None = None,
) -> Scores:
    """Score the benign clients that have ``split`` data, under names that start with ``label``."""
    datasets, ids, model = getattr(simulation.clients, split), simulation.ids, simulation.model
    corrupt = simulation.attackers.clients if simulation.attackers else ()
    clients = [c for c, name in enumerate(ids) if c not in corrupt and name in datasets and len(datasets[name])]
    shared = simulation.global_model
    if shared is not None and ~shared.part:
        shared = None
    metrics = named_metrics(model.module.configure_metrics())
    kinds = ("personal",) if shared is None else ("personal", "global")
    tallies = {kind: Tally(metrics, model.device, model.layout.dtype) for kind in kinds}
    step = "validation_step" if split == "val" else "test_step"

    def work() -> bool:
        for members, weights in simulation.personal_models(simulation.population.share_scoring(clients), rule):
            own = {client: (ids[client], datasets[ids[client]]) for client in members}
            same = shared is not None and rows_equal(weights, shared)
            _score_cohort(
                simulation.plan, step, own, weights, [tallies[kind] for kind in (kinds if same else kinds[:1])]
            )
            if shared is not None and not same:
                copies = shared.clone().map(lambda tensor: tensor.expand(len(own), *tensor.shape))  # noqa: B023
                _score_cohort(simulation.plan, step, own, copies, [tallies["global"]])
        return True

    with model.attached():
        simulation.together(work)
    scores = Scores()
    for kind, tally in tallies.items():
        prefix = f"{label or split}/{kind}/"
        scores.overall |= {prefix + name: value for name, value in tally.summarize(simulation.ranks).items()}
        for client, own in tally.clients.items():
            scores.clients.setdefault(ids[client], {}).update({prefix + name: value for name, value in own.items()})
    return scores


def _score_cohort(
    plan: Plan, step: str, clients: Mapping[int, tuple[str, Any]], weights: Weights, tallies: Sequence[Tally]
) -> None:
    model, module = plan.model, plan.model.module
    pool = plan.feed.pool([dataset for _, dataset in clients.values()])
    features = extract_features(plan, weights, pool) if plan.splits(step) else None
    model.eval()
    for row, (client, (name, _)) in enumerate(clients.items()):
        model.bind(weights[row].named())
        model.seed(derive_seed(plan.feed.data.seed, model.context.round, name, step))
        model.context.client = name
        logged_metrics: list[Metric] = []
        batches: Iterator[tuple[int, Any]] = (features or pool).in_order(
            slice(row, row + 1), plan.feed.data.eval_batch_size
        )
        for index, (size, data) in enumerate(batches):
            model.context.logged = {}
            with model.precision.autocast(model.device):
                if features is None:
                    returned = getattr(module, step)(plan.loop.arrange(data), index)
                else:
                    output = module.head(data[0])
                    returned = {"loss": module.loss(output, data[1]), "output": output, "target": data[1]}
            values, prediction = _read_step(returned, model.context.logged, plan.feed.cast)
            logged_metrics += [value for value in values.values() if isinstance(value, Metric)]
            for tally in tallies:
                tally.add(size, values, prediction)
        for tally in tallies:
            tally.close(client)
        for metric in logged_metrics:
            metric.reset()


def _read_step(
    returned: Any, logged: Mapping[str, Any], cast: Callable[[Tensor], Tensor]
) -> tuple[dict[str, Any], tuple[Any, Any] | None]:
    """A step's scalars by name, and its output and target if it returned them."""
    returned = returned if isinstance(returned, Mapping) else {"loss": returned}
    values = {name.removeprefix("val/").removeprefix("test/"): value for name, value in logged.items()}
    if isinstance(loss := returned.get("loss"), Tensor) and loss.numel() == 1:
        values.setdefault("loss", loss)
    values = tree_map_only(torch.Tensor, cast, values)
    if "output" in returned and "target" in returned:
        return values, (tree_map_only(torch.Tensor, cast, returned["output"]), returned["target"])
    return values, None
