"""Scores every client's personal model, and the global one, without changing any state."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torchmetrics import Metric

from plfed.engine.evaluation.accumulation import ScoreAccumulator, named_metrics
from plfed.engine.evaluation.client_models import ClientModels
from plfed.engine.execution.forward import extract_features, forward_pass
from plfed.engine.model.weights import Weights, rows_equal
from plfed.internals import tree_map_only


@dataclass
class Scores:
    """Scores by full name: over everyone, and for each client id."""

    overall: dict[str, float] = field(default_factory=dict)
    clients: dict[str, dict[str, float]] = field(default_factory=dict)


def score(models: ClientModels, split: str, label: str | None = None) -> Scores:
    """Score the benign clients that have ``split`` data, under names that start with ``label``."""
    simulation = models.simulation
    datasets, ids, model = getattr(simulation.clients, split), simulation.ids, simulation.model
    corrupt = simulation.attackers.clients if simulation.attackers else ()
    clients = [c for c, name in enumerate(ids) if c not in corrupt and name in datasets and len(datasets[name])]
    shared = simulation.global_model
    if shared is not None and ~shared.part:
        shared = None
    metrics = named_metrics(model.module.configure_metrics())
    kinds = ("personal",) if shared is None else ("personal", "global")
    accumulators = {kind: ScoreAccumulator(metrics, model.device, model.layout.dtype) for kind in kinds}
    step = "validation_step" if split == "val" else "test_step"

    def work() -> None:
        for members, weights in models.cohorts(clients):
            own = {client: (ids[client], datasets[ids[client]]) for client in members}
            same = shared is not None and rows_equal(weights, shared)
            _score_cohort(models, step, own, weights, [accumulators[kind] for kind in (kinds if same else kinds[:1])])
            if shared is not None and not same:
                copies = shared.clone().map(lambda tensor: tensor.expand(len(own), *tensor.shape))  # noqa: B023
                _score_cohort(models, step, own, copies, [accumulators["global"]])

    with model.attached():
        simulation.interruption.on_each(work)
    scores = Scores()
    for kind, accumulator in accumulators.items():
        prefix = f"{label or split}/{kind}/"
        scores.overall |= {prefix + name: value for name, value in accumulator.summarize(simulation.ranks).items()}
        for client, own in accumulator.clients.items():
            scores.clients.setdefault(ids[client], {}).update({prefix + name: value for name, value in own.items()})
    return scores


def _score_cohort(
    models: ClientModels,
    step: str,
    clients: Mapping[int, tuple[str, Any]],
    weights: Weights,
    accumulators: Sequence[ScoreAccumulator],
) -> None:
    runtime = models.simulation.runtime
    module, samples = runtime.model.module, runtime.loader.samples([dataset for _, dataset in clients.values()])
    features = extract_features(runtime, weights, samples) if runtime.selector.splits(step) else None

    def head_step(data: Any, index: int) -> dict[str, Any]:
        output = module.head(data[0])
        return {"loss": module.loss(output, data[1]), "output": output, "target": data[1]}

    run = getattr(module, step) if features is None else head_step
    for row, (client, (name, _)) in enumerate(clients.items()):
        models.begin_client(name, step)
        logged_metrics: list[Metric] = []
        for size, returned in forward_pass(runtime, weights[row], features or samples, slice(row, row + 1), run):
            values, prediction = _read_step(returned, runtime.model.context.logged, runtime.loader.cast)
            logged_metrics += [value for value in values.values() if isinstance(value, Metric)]
            for accumulator in accumulators:
                accumulator.add(size, values, prediction)
        for accumulator in accumulators:
            accumulator.close(client)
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
