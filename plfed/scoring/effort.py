"""What it costs to make every client's model from the trained state, as by fine-tuning."""

import time

from plfed.backends.simulation import Simulation
from plfed.core.algorithm import ClientCallback
from plfed.site.visits import Visit


def personalization_cost(simulation: Simulation) -> tuple[float, int]:
    """The seconds that it takes, and the samples that a gradient is taken on. Nothing is changed."""
    callback, aggregator = simulation.algorithm.callback, simulation.algorithm.aggregator
    if type(callback).personalize is ClientCallback.personalize:
        return 0.0, 0
    if simulation.members:
        costs = list(map(personalization_cost, simulation.each))
        return sum(cost[0] for cost in costs), sum(cost[1] for cost in costs)

    def own_share() -> tuple[float, int]:
        start, samples, visits = time.perf_counter(), 0, simulation.site.visits
        message = simulation.site.in_own_terms(aggregator.message(simulation.server))

        def personalize(visit: Visit) -> None:
            callback.personalize(visit.cohort, message | aggregator.scoring_message(simulation.server, visit.members))

        for visit, _ in visits.each(visits.share_scoring(range(len(simulation.ids))), None, personalize):
            samples += visit.totals().get("loss", (0, 0))[1]
        return time.perf_counter() - start, samples

    with simulation.model.attached():
        seconds, samples = zip(*simulation.ranks.on_each(own_share), strict=True)
    return max(seconds), sum(samples)
