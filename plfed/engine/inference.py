"""Hands out the clients' models, and their predictions."""

import difflib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_map

from plfed.engine.cohort import Cohort
from plfed.engine.simulation import Simulation
from plfed.engine.weights import State, Weights
from plfed.seeding import derive_seed

Rule = Callable[[Cohort, State], Weights] | None


def client_indices(simulation: Simulation, clients: Sequence[str]) -> list[int]:
    index = {client: position for position, client in enumerate(simulation.ids)}
    if unknown := [client for client in clients if client not in index]:
        close = difflib.get_close_matches(str(unknown[0]), simulation.ids, n=1, cutoff=0.8)
        hint = f"Did you mean {close[0]!r}?" if close else f"The ids are text, and begin {simulation.ids[:5]}."
        raise KeyError(f"There is no client {unknown[0]!r}. {hint} A new client needs `adapt`.")
    return [index[client] for client in clients]


def client_models(simulation: Simulation, clients: Sequence[str], rule: Rule = None) -> Iterator[tuple[str, Weights]]:
    """The models of this rank's share of ``clients``. The module is the user's own again whenever one is yielded."""
    cohorts = simulation.personal_models(simulation.population.share_scoring(client_indices(simulation, clients)), rule)
    while True:
        with simulation.model.attached():
            members, weights = next(cohorts, ([], None))
        if weights is None:
            return
        yield from ((simulation.ids[client], weights[row]) for row, client in enumerate(members))


def shared_state_dict(simulation: Simulation) -> dict[str, Tensor]:
    """What no client needs a copy of: the server's tensors and the frozen ones, under the model's own keys."""
    layout = simulation.model.layout
    held = simulation.global_model or layout.initial.select(layout.whole.of(()))
    part = layout.whole.of(held.part.names | layout.constants.keys())
    return layout.state_dict(Weights(part, held.params, held.buffers))


def for_client(simulation: Simulation, client: str, rule: Rule, use: Callable[[Weights], Any]) -> Any:
    """Run ``use`` on a client's model on the rank that holds it, and give every rank the result."""
    results = simulation.ranks.on_each(lambda: [use(model) for _, model in client_models(simulation, [client], rule)])
    return next(own[0] for own in results if own)


def predict_each(simulation: Simulation, datasets: Mapping[str, Any], rule: Rule) -> dict[str, Any]:
    """Each client's outputs on its own dataset, on every rank."""

    def own() -> dict[str, Any]:
        models = client_models(simulation, list(datasets), rule)
        return {client: predict(simulation, client, weights, datasets[client]) for client, weights in models}

    outputs = {client: output for share in simulation.ranks.on_each(own) for client, output in share.items()}
    return {client: outputs[client] for client in datasets}


def predict(simulation: Simulation, client: str, weights: Weights, dataset: Any) -> Any:
    """The outputs of ``predict_step`` on ``dataset``, prepared as scored data is, joined on the CPU."""
    model, outputs = simulation.model, []
    if not len(dataset):
        raise ValueError("There is nothing to predict. Give at least one input.")
    with model.attached():
        model.bind(weights.named())
        model.eval()
        model.seed(derive_seed(simulation.options.seed, simulation.round, client, "test_step"))
        model.context.client = client
        for index, batch in enumerate(prepared_batches(simulation, dataset)):
            with model.precision.autocast(model.device):
                outputs.append(model.module.predict_step(batch, index))
    return tree_map(lambda *pieces: simulation.plan.feed.cast(torch.cat(pieces)).cpu(), *outputs)


def prepared_batches(simulation: Simulation, dataset: Any) -> Iterator[Any]:
    """``dataset`` in order, as the batches that a scoring step gets."""
    feed = simulation.plan.feed
    for _, data in feed.pool([dataset]).in_order(slice(0, 1), feed.data.eval_batch_size):
        yield simulation.plan.loop.arrange(data)
