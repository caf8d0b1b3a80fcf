"""Privacy for a client's whole data: the server clips each update, and adds noise to their sum."""

import math
from typing import Any, NoReturn

import numpy as np
import torch
from torch import Tensor

from plfed.backends.simulation import Simulation
from plfed.core.channels import Channel, Transfer
from plfed.core.uploads import Uploads
from plfed.core.weights import State, Weights
from plfed.privacy.accounting import Schedule
from plfed.privacy.base import Privacy, PrivateChannel, PublicStreams, Streams, stream
from plfed.utils.checks import check_positive, check_range
from plfed.utils.configured import describe

UNCLIPPED = "_unclipped"


class ClientPrivacy(Privacy):
    """Hides any one client's whole data from those who see the shared models. The server is trusted.

    Each of the K clients joins a round with the probability q, which is the trainer's ``participation``::

        c_k = Δ_k min(1, C / ‖Δ_k‖)
        w ← w + (Σ c_k + N(0, z² C² I)) / (qK)

    Personal parts get neither clipping nor noise. McMahan et al., "Learning Differentially Private Recurrent Language
    Models", 2018; adaptive clipping is from Andrew et al., 2021.

    Args:
        clip_norm: The bound C on an update's norm. The default is 1, or 0.1 as the start of adaptive clipping.
        delta: The δ of (ε, δ). The default is 10⁻⁵, or the largest power of ten up to 1/(10K) if that is less.
        noise_multiplier: The noise z, in units of C. The run reports its ε.
        epsilon: A budget for the whole run, in place of ``noise_multiplier``.
        adaptive_clipping: Move C towards a quantile of the updates' norms, by a noisy count that ε includes.
        clip_quantile: The share of the updates that adaptive clipping aims to leave whole.
        clip_lr: How fast it moves: C ← C exp(−clip_lr (share − clip_quantile)).
        count_noise: The deviation of the count's noise, which must exceed z/2. The default is qK/20.
        noise_seed: Makes noise and sampling repeatable, for experiments. An export then states no ε.
    """

    poisson_sampling = hides_clients = True

    def __init__(
        self,
        clip_norm: float | None = None,
        delta: float | None = None,
        noise_multiplier: float | None = None,
        epsilon: float | None = None,
        adaptive_clipping: bool = False,
        clip_quantile: float = 0.5,
        clip_lr: float = 0.2,
        count_noise: float | None = None,
        noise_seed: int | None = None,
    ) -> None:
        if clip_norm is None:
            clip_norm = 0.1 if adaptive_clipping else 1.0
        super().__init__(clip_norm, delta, noise_multiplier, epsilon, noise_seed)
        if not adaptive_clipping and (clip_quantile, clip_lr, count_noise) != (0.5, 0.2, None):
            raise ValueError("`clip_quantile`, `clip_lr` and `count_noise` need `adaptive_clipping`. Set it too.")
        self.adaptive_clipping, self.clip_lr = adaptive_clipping, check_positive("clip_lr", clip_lr)
        self.clip_quantile = check_range("clip_quantile", clip_quantile, 0, 1, "()")
        self.count_noise = None if count_noise is None else check_range("count_noise", count_noise)

    def open(self, simulation: Simulation) -> Channel:
        return NoisyMean(self, simulation)


class NoisyMean(PrivateChannel):
    """Gives the aggregator the noisy mean of the clipped updates, and nothing else."""

    level, weighting, skips_divergence = "client", "uniform", True
    coverage = "All clients weigh the same, and ε covers what the shared models tell of any one of them."
    privacy: ClientPrivacy

    def __init__(self, privacy: ClientPrivacy, simulation: Simulation) -> None:
        super().__init__(privacy, simulation)
        self.state |= {"clip_norm": privacy.clip_norm, "last_exchange": 0}
        self._expected = simulation.server.sampler.rate * len(simulation.ids)
        self._count_noise = self._expected / 20 if privacy.count_noise is None else privacy.count_noise
        self._publishes = bool(simulation.server.state)
        simulation.server.sampling = self._sampling
        self._check_reducer(shared := _weights_in(simulation.algorithm.aggregator.message(simulation.server)))
        for weights in shared.values():
            for name in weights.buffers:
                if weights.part.slots[name].traits["tracks"]:
                    raise self._buffer_refusal(weights, name)

    def _sampling(self) -> np.random.RandomState:
        """Sampling lowers ε only while nobody can tell who was sampled."""
        server = self.simulation.server
        if self.secret is None:
            return server.random("sample")
        return np.random.RandomState(stream(self.secret, (self.simulation.options.seed, server.round, "clients")))

    def check_data(self, known_head: bool = False) -> None:
        super().check_data(known_head)
        if self.simulation.model.trainer.counts_steps and self.simulation.algorithm.callback.plain_steps:
            why = "its clients share one schedule, and `estimated_stepping_batches` would follow from all their sizes"
            raise self.refusal(why, "Give the schedule a length in rounds, such as `self.trainer.max_epochs`")

    def _check_reducer(self, shared: dict[str, Weights]) -> None:
        """The default of ``Averaging`` becomes the uniform mean. A rule that someone chose is never replaced."""
        aggregator = self.simulation.algorithm.aggregator
        arguments = describe(aggregator)
        reducer, hint = (arguments.get("reducer") or {}).get("class"), "Use the default reducer, or the uniform mean"
        if shared.keys() & set(aggregator.stacked):
            raise self.refusal("it reads single clients' updates", hint, reducer)
        if aggregator.weighting != "uniform" and arguments.get("reducer", "absent") is not None:
            raise self.refusal("weighting by samples lets a large client stand out from the noise", hint, reducer)

    def _buffer_refusal(self, weights: Weights, name: str) -> ValueError:
        reason = f"`{name}` follows the clients' data, and would be shared without clipping or noise"
        hint = "Use GroupNorm or LayerNorm in place of BatchNorm, or keep the layer personal, as FedBN does"
        return self.refusal(reason, hint, weights.part.slots[name].traits["class"])

    def schedules(self) -> list[Schedule]:
        return self.planned_schedules(self.simulation.round)

    def planned_schedules(self, rounds: int) -> list[Schedule]:
        return [(self.simulation.server.sampler.rate, rounds if self._publishes else 0)]

    def plan(self, rounds: int) -> str:
        note = super().plan(rounds)
        self._update_noise()
        return note

    def _update_noise(self) -> float:
        """The multiplier for the updates. With the count's noise, it comes to the one that is accounted for."""
        z = self.noise_multiplier
        if not self.privacy.adaptive_clipping or not z:
            return z
        if z >= 2 * self._count_noise:
            why = f"Adaptive clipping needs a `count_noise` above half the noise multiplier of {z:g}"
            found = f"with {self._expected:g} clients a round it is {self._count_noise:g}"
            hint = "Sample more clients, raise `count_noise`, or use a fixed `clip_norm`"
            raise ValueError(f"{why}, and {found}. {hint}.")
        return (z**-2 - (2 * self._count_noise) ** -2) ** -0.5

    def deliver(self, clients: list[int], message: State, personal: State, task: str) -> list[int]:
        if not self._publishes:
            return clients
        server = self.simulation.server
        self.check_rounds(server.round)
        if self.state["last_exchange"] == server.round:
            raise self.refusal("it asks its clients twice in a round", "Make one exchange a round")
        if clients != server.sample():
            raise self.refusal("it chooses its own clients", "Ask exactly those of `server.sample()`")
        if personal:
            raise self.refusal("it sends each client a message of its own", "Send all the same")
        self.state["last_exchange"] = server.round
        return clients

    def send(self, transfer: Transfer) -> None:
        """Replace the uploads with their changes, clipped as one vector."""
        sent = _weights_in(transfer.sent) if self._publishes else {}
        parts = [{key: getattr(value, "part", None) for key, value in own.items()} for own in (transfer.upload, sent)]
        if parts[0] != parts[1]:
            reason = f"it uploads {list(transfer.upload)}, which are not the weights that the server sent, {list(sent)}"
            raise self.refusal(reason, "Upload those weights under the same names, and nothing else")
        if not sent:
            return
        for key, start in sent.items():
            for name, rows in transfer.upload[key].buffers.items():
                if not torch.equal(rows, start.buffers[name].expand_as(rows)):
                    raise self._buffer_refusal(start, name)
        changes = {key: transfer.upload[key] - start for key, start in sent.items()}
        norms = torch.stack([change.norm(dim=1) for change in changes.values()]).norm(dim=0).unsqueeze(1)
        bound = self.state["clip_norm"]
        transfer.upload = {key: change.mul_(bound / norms.clamp(min=bound)) for key, change in changes.items()}
        if self.privacy.adaptive_clipping:
            transfer.upload[UNCLIPPED] = (norms <= bound).to(norms.dtype) - 0.5

    def receive(self, uploads: Uploads, message: State) -> Uploads:
        """Every rank has the same sum and draws the same noise, so the noise is added once."""
        if not self._publishes:
            return uploads
        privacy, bound = self.privacy, self.state["clip_norm"]
        keys = [(self.simulation.options.seed, self.simulation.server.round, "privacy")]
        streams = PublicStreams([], keys) if self.secret is None else Streams(self.secret, keys)

        def noisy_mean(key: str, like: Tensor, deviation: float) -> Tensor:
            total = deviation * streams.normal(range(1), len(like), like)[0]
            return (total + len(uploads) * uploads.mean(key) if uploads else total) / self._expected

        deviation = self._update_noise() * bound
        means = {key: start + noisy_mean(key, start.params, deviation) for key, start in _weights_in(message).items()}
        if privacy.adaptive_clipping:
            like = self.simulation.model.layout.initial.params[:1]
            share = min(max(0.5 + float(noisy_mean(UNCLIPPED, like, self._count_noise)), 0), 1)
            self.state["clip_norm"] = bound * math.exp(-privacy.clip_lr * (share - privacy.clip_quantile))
        return PrivateUploads(means, self)

    def figures(self) -> dict[str, float]:
        return super().figures() | ({"clip_norm": self.state["clip_norm"]} if self.privacy.adaptive_clipping else {})


def _weights_in(message: State) -> dict[str, Weights]:
    return {key: value for key, value in message.items() if isinstance(value, Weights)}


class PrivateUploads(Uploads):
    """The noisy means alone. They are there even if nobody answered, and who did is not known."""

    def __init__(self, means: State, channel: PrivateChannel) -> None:
        self._noisy, self._channel = means, channel

    def __bool__(self) -> bool:
        return True

    def mean(self, key: str) -> Any:
        return self._noisy[key]

    def __getattr__(self, name: str) -> NoReturn:
        """Everything else that ``Uploads`` offers needs one of the fields that this object lacks."""
        if name.startswith("__"):
            raise AttributeError(name)
        reason = "it reads single uploads, their sum, or who sent them"
        raise self._channel.refusal(reason, "Use `uploads.mean` and nothing else")
