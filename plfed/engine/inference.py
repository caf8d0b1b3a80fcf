"""Hands out the clients' models, and their predictions."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils._pytree import tree_map

from plfed.engine.cohort import Cohort
from plfed.engine.simulation import Simulation
from plfed.engine.weights import State, Weights
from plfed.seeding import derive_seed

Rule = Callable[[Cohort, State], Weights] | None


def client_models(simulation: Simulation, clients: Sequence[str], rule: Rule = None) -> Iterator[tuple[str, Weights]]:
    """The models of this rank's share of ``clients``. The module is the user's own again whenever one is yielded."""
    index = {client: position for position, client in enumerate(simulation.ids)}
    if unknown := [client for client in clients if client not in index]:
        raise KeyError(f"There is no client {unknown[0]!r}. The ids are text, and begin {simulation.ids[:5]}.")
    cohorts = simulation.personal_models(simulation.population.share_scoring([index[c] for c in clients]), rule)
    while True:
        with simulation.model.attached():
            members, weights = next(cohorts, ([], None))
        if weights is None:
            return
        yield from ((simulation.ids[client], weights[row]) for row, client in enumerate(members))


def for_client(simulation: Simulation, client: str, rule: Rule, use: Callable[[Weights], Any]) -> Any:
    """Run ``use`` on a client's model on the rank that holds it, and give every rank the result."""
    results = simulation.ranks.on_each(lambda: [use(model) for _, model in client_models(simulation, [client], rule)])
    return next(own[0] for own in results if own)


def predict(simulation: Simulation, client: str, weights: Weights, dataset: Any) -> Any:
    """The outputs of ``predict_step`` on ``dataset``, prepared as scored data is, joined on the CPU."""
    model, plan, outputs = simulation.model, simulation.plan, []
    if not len(dataset):
        raise ValueError("There is nothing to predict. Give at least one input.")
    with model.attached():
        model.bind(weights.named())
        model.eval()
        model.seed(derive_seed(simulation.options.seed, simulation.round, client, "test_step"))
        model.context.client = client
        for index, (_, data) in enumerate(
            plan.feed.pool([dataset]).in_order(slice(0, 1), plan.feed.data.eval_batch_size)
        ):
            with model.precision.autocast(model.device):
                outputs.append(model.module.predict_step(plan.loop.arrange(data), index))
    return tree_map(lambda *pieces: plan.feed.cast(torch.cat(pieces)).cpu(), *outputs)
