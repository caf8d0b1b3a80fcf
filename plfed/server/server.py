"""The server, which runs the aggregator and turns its exchanges into requests. It holds no data and no module."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from plfed.core.algorithm import Algorithm
from plfed.core.batches import Work
from plfed.core.channels import Channel
from plfed.core.messages import Backend, DivergenceError, Request, Task
from plfed.core.options import Options
from plfed.core.uploads import Uploads, join_replies
from plfed.core.weights import PartLike, State, Weights, count_bytes, finite_rows, take_rows
from plfed.utils.checks import check_choice
from plfed.utils.devices import total_memory
from plfed.utils.seeding import derive_seed, numpy_generator

DIVERGED_GROWTH = 100


class Sampler:
    """Draws a fixed number of ``total`` clients, uniformly without replacement.

    Attributes:
        rate: The share of the clients that was asked for.
        count: That share as a whole number of clients, and at least one.
        poisson: Whether it takes each independently with the probability ``rate`` instead, as client privacy needs.
    """

    def __init__(self, options: Options, total: int) -> None:
        wanted, self.total = options.clients_per_round, total
        if wanted is not None and wanted > total:
            raise ValueError(f"`clients_per_round` is {wanted}, but there are {total} clients. Lower it.")
        self.rate = options.participation if wanted is None else wanted / total
        self.count = wanted or max(1, int(self.rate * total + 0.5))
        self.poisson = options.privacy is not None and options.privacy.poisson_sampling

    def __call__(self, random: np.random.RandomState) -> list[int]:
        """The clients' indices in order."""
        if self.poisson:
            return np.flatnonzero(random.random_sample(self.total) < self.rate).tolist()
        if self.count == self.total:
            return list(range(self.total))
        chosen: set[int] = set()  # Floyd's algorithm, whose time follows the number that is drawn.
        for last, draw in enumerate(random.random_sample(self.count), start=self.total - self.count):
            pick = int(draw * (last + 1))
            chosen.add(last if pick in chosen else pick)
        return sorted(chosen)


@dataclass
class _Round:
    """What the exchanges of a round have come to."""

    exchanges: int = 0
    figures: Counter[str] = field(default_factory=Counter)
    visits: Counter[int] = field(default_factory=Counter)
    stopped: set[int] = field(default_factory=set)
    sums: Counter[str] = field(default_factory=Counter)
    counts: Counter[str] = field(default_factory=Counter)


class Server:
    """What an aggregator can know and do. Clients are known by their index in :attr:`ids`.

    Attributes:
        state: What the server keeps between rounds: tensors, weights, and numbers, lists and dicts of them.
        round: The round that is running, from 1, or else the last that was completed.
        ids: Every client's id.
        sizes: Every client's number of training samples.
        logged: The figures recorded in this round.
        channels: The server's halves of what the uploads pass through, in order.
        diverged: The ids of the clients that were skipped in the last round.
        stopped: The clients that have ended their own training.
        intact: Whether the state is that of a completed round. A round that fails late cannot be undone.
        sound_loss: Up to this, a loss needs no second look.
    """

    round = 0
    sound_loss: float = DIVERGED_GROWTH

    def __init__(self, algorithm: Algorithm, backend: Backend, options: Options) -> None:
        self._aggregator, self._backend, self._options = algorithm.aggregator, backend, options
        self.ids, self.sizes, self._round, self.diverged = backend.ids, backend.sizes, _Round(), list[str]()
        self.sampler, self.intact, self.stopped = Sampler(options, len(self.ids)), True, set[int]()
        self.sampling: Callable[[], np.random.RandomState] = lambda: self.random("sample")
        check_choice("weighting", self._aggregator.weighting, ("samples", "uniform"))
        loses_clients = self.sampler.rate < 1 or options.dropout_rate or options.on_divergence == "skip"
        if self._aggregator.needs_everyone and loses_clients:
            raise ValueError(
                f"{type(algorithm).__name__} is valid only if every client takes part in every round. Use "
                "`participation=1`, `dropout_rate=0` and `on_divergence='stop'`."
            )
        self.channels: list[Channel] = []
        self.logged: dict[str, float] = {}
        self.state: State = {}
        self.state = self._aggregator.initial_state(self)
        backend.start(None if self.global_model is None else sorted(self.global_model.part.names))

    def run_round(self, history: list[dict[str, Any]]) -> dict[str, Any]:
        """Run the round after those of ``history``, and return its figures. All its changes last, or none does."""
        self._round, self.logged, self.diverged = _Round(), {}, []
        done, before, kept = self._round, dict(self.state), [dict(channel.state) for channel in self.channels]
        self.round += 1
        try:
            self._backend.begin(self.round, history)
            with torch.no_grad():
                self._aggregator.run_round(self)
            if not finite_rows({key: value for key, value in self.state.items() if key == "model"}, 1)[0]:
                raise DivergenceError(f"The global model is not finite after round {self.round}. Lower its step size.")
        except BaseException:
            self.state, self.round, self.intact = before, self.round - 1, not done.exchanges
            for channel, state in zip(self.channels, kept, strict=True):
                channel.state = state
            self._backend.abort()
            raise
        self._backend.commit(list(done.visits))
        self.stopped |= done.stopped
        figures: dict[str, Any] = {name: done.figures[name] for name in ("bytes_up", "bytes_down")}
        figures |= {f"train/{name}": done.sums[name] / count for name, count in done.counts.items() if count}
        figures["trained_samples"] = done.counts["loss"]
        figures |= {"dropped_clients": done.figures["dropped"]} if self._options.dropout_rate else {}
        figures |= {"skipped_clients": len(self.diverged)} if self._skips_divergence else {}
        return figures | self.logged

    def exchange(
        self, clients: Sequence[int], message: State, personal: State | None = None, task: str = "local_update"
    ) -> Uploads:
        """Send ``message`` to ``clients``, and each its row of ``personal``; run the callback's method ``task``.

        Some of them may not answer, where drop-outs are simulated or a client diverged and is skipped.
        """
        request, done = self._request([int(client) for client in clients], message, personal or {}, task), self._round
        self._backend.submit(request)
        replies = self._backend.collect()
        diverged = [self.ids[client] for client in sorted(client for reply in replies for client in reply.diverged)]
        if diverged and not self._skips_divergence:
            names = ", ".join(map(repr, diverged[:5]))
            raise DivergenceError(
                f"In round {self.round}, the update of client {names} is not finite. Lower the learning rate, set "
                "`gradient_clip_val`, check that client's data, or set `on_divergence='skip'`."
            )
        uploads = join_replies(request, replies, self.sizes, self.initial)
        done.visits.update(uploads.clients)
        for channel in self.channels:
            uploads = channel.receive(uploads, message)
        done.exchanges, self.diverged = done.exchanges + 1, self.diverged + diverged
        for reply in replies:
            done.figures["bytes_up"] += reply.nbytes
            done.stopped.update(reply.stopped)
            done.sums.update(reply.sums)
            done.counts.update(reply.counts)
        return uploads

    def _request(self, clients: list[int], message: State, personal: State, task: str) -> Request:
        """The request to those of ``clients`` that the channels reach, and that do not drop out."""
        done, aggregator = self._round, self._aggregator
        if len(set(clients)) < len(clients) or not all(0 <= client < len(self.ids) for client in clients):
            raise ValueError(f"An exchange needs distinct client indices below {len(self.ids)}, not {clients[:10]}.")
        present, weighting = clients, aggregator.weighting
        for channel in reversed(self.channels):
            present, weighting = channel.deliver(present, message, personal, task), channel.weighting or weighting
        if rate := self._options.dropout_rate:
            key = self._options.seed, self.round
            present = [client for client in present if derive_seed(*key, self.ids[client], "drop") >= rate * 2**63]
        nbytes = len(clients) * count_bytes(message) + count_bytes(personal)
        done.figures.update(bytes_down=nbytes, dropped=len(clients) - len(present))
        if personal and present != clients:
            rows = {client: row for row, client in enumerate(clients)}
            personal = take_rows(personal, [rows[client] for client in present])
        asked = self.sampler.count if self.sampler.poisson else len(clients)
        uploads = list(aggregator.stacked), list(aggregator.summed), list(aggregator.sparse)
        visits = dict(done.visits)
        return Request(self.round, done.exchanges, task, present, visits, message, personal, asked, weighting, *uploads)

    def channel_figures(self) -> dict[str, float]:
        """What the channels add to the last round's figures, such as ε. Like a score, it may take a while."""
        return {name: value for channel in self.channels for name, value in channel.figures().items()}

    def suspect_losses(self, figures: Mapping[str, float]) -> list[float]:
        """The losses among ``figures`` that may mean divergence. Simulated attacks and privacy's noise are none."""
        suspect = [x for name, x in figures.items() if name.endswith("/loss") and not x <= self.sound_loss]
        return [] if self._options.corruption or self._options.privacy else suspect

    @property
    def _skips_divergence(self) -> bool:
        return self._options.on_divergence == "skip" or any(channel.skips_divergence for channel in self.channels)

    @property
    def global_model(self) -> Weights | None:
        model = self.state.get("model")
        return model if isinstance(model, Weights) else None

    @property
    def num_clients(self) -> int:
        return len(self.ids)

    @property
    def num_sampled(self) -> int:
        """How many clients :meth:`sample` gives; under Poisson sampling, about how many it gives on average."""
        return self.sampler.count

    @property
    def corrupt_share(self) -> float | None:
        """The share of all clients that are simulated as corrupt, or ``None`` if that is not simulated."""
        return None if (count := self._backend.ask("corrupt")) is None else count / self.num_clients

    @property
    def initial(self) -> Weights:
        """The weights that everyone starts from. Clone them before changing them."""
        return self._backend.specs[0].initial

    @property
    def members(self) -> list[Weights]:
        """The initial weights of each member of a group, of which :attr:`initial` is the first; or those alone."""
        return [spec.initial for spec in self._backend.specs]

    @property
    def lr(self) -> Tensor:
        """The clients' step size η in this round."""
        return self._backend.ask("lr")

    @property
    def momentum(self) -> float | None:
        """The clients' momentum in this round; ``None`` unless they run plain SGD whose one momentum starts at rest."""
        return self._backend.ask("momentum")

    @cached_property
    def epoch_steps(self) -> int:
        """The steps that an epoch takes, on average over the clients."""
        is_secret = self._options.privacy is not None and self._options.privacy.hides_clients
        return 1 if is_secret else round(self._backend.ask("batches") / self.num_clients)

    @cached_property
    def task(self) -> Task:
        """The numbers of classes and of features."""
        return self._backend.ask("task")

    def draw_weights(self, purpose: str, part: PartLike = "all") -> Weights:
        """Other initial weights, in which each layer of ``part`` that has ``reset_parameters`` is drawn anew."""
        seed = derive_seed(self._options.seed, "weights", purpose)
        return self._backend.ask("draw_weights", sorted(self.initial.part.resolve(part).names), seed)

    def head_grad(self, head: Weights, features: Tensor, target: Tensor) -> Tensor:
        """The gradient of the module's ``loss`` for one ``head``, in eval mode, on ``[size, D]`` features."""
        return self._backend.ask("head_grad", head, features, target)

    def random(self, purpose: str) -> np.random.RandomState:
        """A generator that depends on the seed, the round and ``purpose`` alone."""
        return numpy_generator(self._options.seed, self.round, purpose)

    def sample(self) -> list[int]:
        """This round's clients, drawn uniformly without replacement, or independently under ``ClientPrivacy``."""
        return self.sampler(self.sampling())

    def fit_pooled(self, start: Weights, work: Work) -> Weights:
        """A copy of ``start`` trained on all clients' samples together. For baselines: no federation can do this."""
        trained, figures, record = self._backend.ask("fit_pooled", start, work, self.state.get("pooled_record", {}))
        self.state |= {"pooled_record": record} if record else {}
        self.logged |= figures
        return trained

    def check_memory(self, needed: int, hint: str) -> None:
        """Refuse, with ``hint``, a state of ``needed`` bytes that would take more than half of the server's memory."""
        if needed > (available := total_memory(self.initial.params.device)) / 2:
            raise ValueError(
                f"The server's state would take {needed / 1e9:.1f} GB, more than half of the {available / 1e9:.1f} GB "
                f"of memory. {hint}."
            )

    def log(self, name: str, value: float | Tensor) -> None:
        """Record a figure in this round's row of ``metrics.csv``."""
        self.logged[name] = value.item() if isinstance(value, Tensor) else value
