"""The model of a site that only tests: a new client's, which has no data to adapt it to."""

from collections.abc import Callable, Iterable

import torch

from plfed.backends.simulation import Simulation
from plfed.core.weights import Weights
from plfed.training.module.rules import RuledWeights
from plfed.utils.devices import HOST


def outside_model(
    simulation: Simulation, name: str, trained: Callable[[], Iterable[tuple[list[int], Weights]]]
) -> Weights:
    """The server's model; and for what it lacks, the mean by samples of the ``trained`` ones. Every rank calls it."""
    shared, initial = simulation.server.global_model, simulation.model.layout.initial
    if shared is not None and not ~shared.part:
        return shared
    refusal = f"Client {name!r} only tests, so it needs the mean of the others' personal parts, and "
    advice = "Give it training data, or use an algorithm with a whole global model, such as FedAvgFT or Ditto."
    if simulation.options.privacy:
        raise ValueError(f"{refusal}privacy keeps those from it. {advice}")

    def add_up() -> dict[str, torch.Tensor]:
        sums = {key: torch.zeros(own.shape, dtype=torch.float64) for key, own in initial.named().items()}
        for members, weights in trained():
            if isinstance(weights, RuledWeights):
                raise ValueError(f"{refusal}{type(simulation.algorithm).__name__}'s have none. {advice}")
            sizes = torch.tensor([simulation.sizes[client] for client in members], dtype=torch.float64)
            for key, rows in weights.named().items():
                sums[key] += torch.tensordot(sizes, rows.to(HOST, torch.float64), 1)
        return sums

    mean, shares, total = initial.clone(), simulation.ranks.on_each(add_up), sum(simulation.sizes)
    for key, tensor in mean.named().items():
        value = torch.stack([share[key] for share in shares]).sum(0) / total
        tensor.copy_(value if tensor.is_floating_point() else value.round())
    return mean if shared is None else mean.load(shared)
