"""Privacy for each sample: every client trains with DP-SGD, and keeps its own account."""

import math
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn

from plfed.backends.simulation import Simulation
from plfed.core.channels import Channel, Transfer
from plfed.core.uploads import Uploads
from plfed.core.weights import State
from plfed.privacy.accounting import Schedule, epsilon, largest_epsilon, renyi_epsilon
from plfed.privacy.base import Privacy, PrivateChannel
from plfed.privacy.dpsgd import PrivateCohort, expected_batch
from plfed.utils.internals import BatchNorm

MOST_TIGHT_ACCOUNTS = 200  # Each takes a tenth of a second or more.


class SamplePrivacy(Privacy):
    """Hides any one training sample from everyone, the server too. Every gradient that a client takes is::

        (Σ_i g_i min(1, C / ‖g_i‖) + N(0, z² C² I)) / b

    over a fresh batch, which holds each of its n samples with the probability b/n; b is the data's ``batch_size``.
    Abadi et al., "Deep Learning with Differential Privacy", 2016. A run reports the largest of its clients' ε.

    Args:
        clip_norm: The bound C on the norm of a sample's gradient.
        delta: The δ of (ε, δ). The default is 10⁻⁵, or less, so that δ times all samples is at most 0.1.
        noise_multiplier: The noise z, in units of C. The run reports its ε.
        epsilon: A budget that no client exceeds in the whole run, in place of ``noise_multiplier``.
        noise_seed: Makes noise and sampling repeatable, for experiments. An export then states no ε.
    """

    covers_new_clients = True

    def open(self, simulation: Simulation) -> Channel:
        return PrivateTraining(self, simulation)


class PrivateTraining(PrivateChannel):
    """Makes every cohort of a run a private one, and counts the clients' steps.

    Its state has, for each client, the ``steps`` so far, the ``finishing`` steps that its personal model takes on top
    of those, the ``adapting`` steps that it takes instead while it has had no visit, and under a budget the steps that
    were ``planned``.
    """

    level, coverage = "sample", "ε covers what the uploads and the models tell of any one training sample."

    def __init__(self, privacy: SamplePrivacy, simulation: Simulation) -> None:
        super().__init__(privacy, simulation)
        self._check_module()
        self._batch_sizes = list(map(partial(expected_batch, simulation.data), simulation.ids, simulation.sizes))
        self._rates = [batch / size for batch, size in zip(self._batch_sizes, simulation.sizes, strict=True)]
        for client, batching in simulation.data.batchings.items():
            if batching.sampler is not None:
                culprit = f"The sampler of client {client!r}"
                raise self.refusal("ε holds for Poisson batches alone", "Give its loader `shuffle=True`", culprit)
        self.state |= {name: self._by_client({}) for name in ("steps", "finishing", "adapting", "planned")}
        self._taken: dict[int, int] = {}
        simulation.site.visits.make_cohort = partial(PrivateCohort, self)
        simulation.site.visits.check_changes = self._refuse_state

    def _refuse_state(self, what: str) -> None:
        reason, module = f"{what}, which could carry data past the noise", self.simulation.model.hooks.target
        raise self.refusal(reason, "Keep nothing on `self` during a step", type(module).__name__)

    def _check_module(self) -> None:
        model, optimizers = self.simulation.model, self.simulation.runtime.optimizers
        frozen = {inner for layer in model.layout.frozen_layers for inner in layer.modules()}
        for layer in model.module.modules():
            name, tracks = type(layer).__name__, getattr(layer, "track_running_stats", False)
            if (isinstance(layer, BatchNorm) or tracks) and not (tracks and layer in frozen):
                hint = "Use GroupNorm or LayerNorm in its place, or freeze it"
                raise self.refusal("its statistics mix the samples, and have no noise", hint, name)
            if isinstance(layer, nn.Embedding | nn.EmbeddingBag) and layer.max_norm is not None:
                raise self.refusal("`max_norm` changes the rows that the samples use", "Remove it", name)
        if optimizers.hooks:
            reason = f"it uses {', '.join(optimizers.hooks)}, which needs Lightning's own loop, and that has no noise"
            name = type(getattr(model.module, "network", model.module)).__name__
            raise self.refusal(reason, "Remove that; a scheduler may step once a round", name)
        if "train" in model.trainer.limits:
            raise self.refusal("ε holds for Poisson batches alone", "Count work in `steps`", "`limit_train_batches`")
        if optimizers.needs_closure:
            name = type(optimizers.template).__name__
            raise self.refusal("it reads the loss, which has no noise", "Use SGD or Adam", name)

    def _by_client(self, counts: dict[int, int]) -> Tensor:
        return torch.tensor([counts.get(client, 0) for client in range(len(self.simulation.ids))])

    def _schedules(self, steps: Tensor) -> list[Schedule]:
        return list(zip(self._rates, (steps + self.state["finishing"]).tolist(), strict=True))

    def schedules(self) -> list[Schedule]:
        simulation, state = self.simulation, self.state
        if not (simulation.site.adapts_unvisited and simulation.round):
            return self._schedules(state["steps"])
        visited = self._by_client(dict.fromkeys(simulation.site.visits.store.owners, 1)).bool()
        return self._schedules(state["steps"] + (state["adapting"] - state["finishing"]) * ~visited)

    def planned_schedules(self, rounds: int) -> list[Schedule]:
        """The sampled clients follow from the seed, so each client's visits are known beforehand."""
        algorithm, state, visits = self.simulation.algorithm, self.state, Counter[int]()
        for round in range(1, rounds + 1):
            with self._rehearsal(round):
                visits.update(map(int, algorithm.aggregator.select(self.simulation.server)))
        steps = self._rehearse(algorithm.callback.local_update, algorithm.aggregator.personal_message)
        state["planned"] = self._by_client(visits) * steps
        return self._schedules(state["planned"]) + self._schedules(state["adapting"] - state["finishing"])

    def plan(self, rounds: int) -> str:
        simulation, algorithm, options = self.simulation, self.simulation.algorithm, self.simulation.options
        self.state["finishing"] = self._rehearse(algorithm.callback.personalize, algorithm.aggregator.scoring_message)
        may_miss = simulation.server.sampler.rate < 1 or options.dropout_rate or options.on_divergence == "skip"
        if simulation.site.adapts_unvisited and may_miss:
            adapt, message = algorithm.callback.adapt, algorithm.aggregator.newcomer_message(simulation.server)
            self.state["adapting"] = self._rehearse(lambda cohort, _: adapt(cohort, message, None), lambda *_: {})
        return super().plan(rounds)

    def plan_adaptation(self, rule: Callable[..., Any], trained: "PrivateTraining") -> None:
        """New clients have a secret and an account of their own, and may spend the whole budget on their models."""
        if trained.secret is not None:
            own, old = (channel.simulation.model.layout.whole.size for channel in (self, trained))
            self.check_data(known_head=own == old)
        steps = self._rehearse(rule, self.simulation.algorithm.aggregator.scoring_message)
        self.state |= {"finishing": steps, "adapting": steps, "rounds": self.simulation.round}
        self.calibrate(self.schedules())

    def _rehearse(self, run: Callable[..., Any], own: Callable[..., State]) -> Tensor:
        """The steps that each client takes in ``run``, where ``own`` gives its part of the message. Nothing is kept."""
        simulation, server, steps = self.simulation, self.simulation.server, dict[int, int]()

        def work(visit: Any) -> Any:
            return run(visit.cohort, simulation.algorithm.aggregator.message(server) | own(server, visit.members))

        with simulation.model.attached(), self._rehearsal(simulation.round + 1):
            for visit, _ in simulation.site.visits.each(range(len(simulation.ids)), None, work):
                steps.update(zip(visit.members, cast(PrivateCohort, visit.cohort).private.steps, strict=True))
        return self._by_client(steps)

    @contextmanager
    def _rehearsal(self, round: int) -> Iterator[None]:
        completed = self.simulation.round
        self.simulation.go_to(round - 1, running=True)
        self.rehearsing = True
        try:
            yield
        finally:
            self.rehearsing = False
            self.simulation.go_to(completed)

    def depends_on(self) -> dict[str, Any]:
        data = self.simulation.data
        return super().depends_on() | {"batch_size": self._batch_sizes if data.batchings else data.batch_size}

    def deliver(self, clients: list[int], message: State, personal: State, task: str) -> list[int]:
        self.check_rounds(self.simulation.server.round)
        self._taken = {}
        return clients

    def send(self, transfer: Transfer) -> None:
        self._taken.update(zip(transfer.members, transfer.cohort.private.steps, strict=True))

    def receive(self, uploads: Uploads, message: State) -> Uploads:
        """Count the steps of all ranks. A round that would break the budget is refused before the server sees it."""
        taken = {client: count for own in self.simulation.ranks.gather(self._taken) for client, count in own.items()}
        steps, budget = self.state["steps"] + self._by_client(taken), self.privacy.epsilon or math.inf
        unplanned = budget < math.inf and bool((steps > self.state["planned"]).any())
        if unplanned and largest_epsilon(self._schedules(steps), self.noise_multiplier, self.delta) > budget:
            excess = f"round {self.simulation.server.round} would exceed the budget of ε = {budget:g}"
            reason = f"its clients take more steps than could be foreseen, and {excess}"
            raise self.refusal(reason, "Give `noise_multiplier` in place of `epsilon`")
        self.state["steps"] = steps
        return uploads

    def describe_clients(self) -> dict[str, Sequence[Any]]:
        schedules, largest = self.schedules(), self.epsilon
        account = epsilon if len(set(schedules)) <= MOST_TIGHT_ACCOUNTS else renyi_epsilon
        spent = {own: account(own[0], self.noise_multiplier, own[1], self.delta) for own in sorted(set(schedules))}
        return {
            "epsilon": [min(spent[own], largest) if self.secret else None for own in schedules],
            "private_steps": [steps for _, steps in schedules],
        }
