"""A site: some clients' data and records, their module, and the work that the server asks of them."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from plfed.client import Fallback
from plfed.core.algorithm import Aggregator
from plfed.core.batches import Work
from plfed.core.channels import SiteChannel, Transfer
from plfed.core.messages import Reply, Request, Task
from plfed.core.uploads import add_upload, count_upload, weights_of
from plfed.core.weights import State, Weights, finite_rows, flatten_state, take_rows
from plfed.data.splits import join
from plfed.site.corruption import Attackers
from plfed.site.inference import task_of
from plfed.site.preparation import Setup, bind_model, check_fit
from plfed.site.store import ClientStore, Record
from plfed.site.visits import Visit, Visits
from plfed.training.module.heads import run_head
from plfed.training.runtime import Runtime
from plfed.utils.devices import HOST, total_memory
from plfed.utils.seeding import preserved_rng, seed_globals

LEAST_STATE_BYTES = 64 * 2**20


class Site:
    """Trains ``clients``, which it knows by their positions in :attr:`ids`. It never sees the server's state.

    Attributes:
        algorithm: The algorithm's name. Of its halves, the site keeps the ``callback`` alone.
        channels: What an upload passes through before it leaves, in order.
        adapts_unvisited: Whether a client that has had no visit gets its model as a new client does.
    """

    def __init__(self, setup: Setup, participation: float) -> None:
        _, data, clients, algorithm, options, ranks, folder, _ = setup
        self.algorithm, self.callback = type(algorithm).__name__, algorithm.callback
        self.model, self.options, self.ranks = bind_model(setup, participation), options, ranks
        layout, budget = self.model.layout, options.state_memory
        self.attackers = options.corruption and Attackers(options.corruption, data, options.seed, layout.initial)
        with self.model.attached():
            self.runtime = Runtime(self.model, data, max(clients.train.values(), key=len), options, algorithm)
            check_fit(algorithm, self.runtime)
            template = self.callback.initial_state(layout.initial.clone())
        if budget is None:
            budget = total_memory(HOST) // (4 * getattr(ranks.fabric.strategy, "num_processes", 1))
            if base := sum(tensor.nbytes for tensor in layout.base.values()):
                budget = min(budget, max(base // 4, LEAST_STATE_BYTES))  # Beside its passes, the disk costs nothing.
        self.visits = Visits(clients.train, template, self.runtime, options, ClientStore(ranks, budget, folder))
        self.ids, self.sizes, self.interruption = self.visits.ids, self.visits.sizes, self.visits.interruption
        self.visits.attackers, self._round = self.attackers, ExitStack()
        is_personal = bool(template) or type(algorithm.aggregator).scoring_message is not Aggregator.scoring_message
        self.adapts_unvisited = algorithm._adapts_unvisited and is_personal
        if self.adapts_unvisited:
            self.visits.reserve(0)  # So that the store knows who has been visited.
        self.channels: list[SiteChannel] = [self.attackers] if self.attackers else []
        self.channels += [options.compression.at_site(self)] if options.compression else []

    def start(self, shared: list[str] | None) -> None:
        """Get ready for a run whose global model has the tensors ``shared``, if it has one."""
        self.model.shared, self.visits.trains_alone = frozenset(shared or ()), shared is None
        if shared is None and any(isinstance(own, ReduceLROnPlateau) for own in self.runtime.optimizers.schedulers):
            self.runtime.selector.give_up(Fallback("its scheduler follows each client's own scores"))
        if (set_up_for := self.model.context.set_up_for) is not None:
            with self.model.attached():
                self.visits.set_up_clients(set_up_for)

    def begin(self, round: int, history: Sequence[Mapping[str, Any]], attach: bool = False) -> None:
        """With ``attach``, the module is borrowed once for the whole round. No other site of the process may do so."""
        self.advance(history)
        self.model.rounds.current, self.model.rounds.running = round, True
        if attach:
            self._round.enter_context(self.model.attached())

    def in_own_terms(self, message: State) -> State:
        """``message`` with its weights as parts of this site's model, which need not be the server's."""
        of = self.model.layout.whole.of
        found = {key: w for key, w in message.items() if isinstance(w, Weights)}
        return message | {key: Weights(of(w.part.names), w.params, w.buffers) for key, w in found.items()}

    def advance(self, history: Sequence[Mapping[str, Any]]) -> None:
        """Step the schedulers past the rounds of ``history``."""
        for row in history[len(self.runtime.optimizers.history) :]:
            self.runtime.optimizers.advance(row)

    def handle(self, request: Request, mine: Sequence[int]) -> Reply:
        """With the module attached, do the work of ``mine`` among the request's clients, and stage their records."""
        rows, reply = {client: row for row, client in enumerate(request.clients)}, Reply(request.clients)
        weights = weights_of(request, request.clients, self.sizes)

        def work(visit: Visit) -> tuple[State, Any]:
            sent = request.message | take_rows(request.personal, [rows[client] for client in visit.members])
            return sent, getattr(self.callback, request.task)(visit.cohort, sent)

        for visit, (sent, returned) in self.visits.each(mine, request.visits, work):
            members, cohort, upload = visit.members, visit.cohort, _checked_upload(returned, len(visit.members))
            nbytes = count_upload(upload, request.sparse)
            transfer = Transfer(cohort, members, request.asked, request.exchange, sent, upload, nbytes, visit.memory)
            for channel in self.channels:
                channel.send(transfer)
            upload = transfer.upload
            kept = finite_rows(upload | {f"state {key}": value for key, value in cohort.state.items()}, len(members))
            self.visits.stage(visit, kept)
            if good := [row for row, keep in enumerate(kept) if keep]:
                places = [rows[members[row]] for row in good]
                add_upload(reply, request, upload if all(kept) else take_rows(upload, good), places, weights)
            reply.nbytes += transfer.nbytes
            reply.diverged += [client for client, keep in zip(members, kept, strict=True) if not keep]
            reply.stopped += members if visit.stopped else []
            for name, (total, count) in visit.totals(kept).items():
                reply.sums[name] = reply.sums.get(name, 0.0) + total
                reply.counts[name] = reply.counts.get(name, 0) + count
        return reply

    def commit(self, clients: list[int]) -> None:
        self._end_round()
        self.visits.store.commit(clients if self.visits.has_state else ())

    def abort(self) -> None:
        self.model.rounds.current -= self.model.rounds.running
        self._end_round()
        self.visits.store.roll_back()

    def _end_round(self) -> None:
        self._round.close()
        self.model.rounds.running = self.interruption.deferred = False

    def answer(self, question: str, *arguments: Any) -> Any:
        """Call one of the methods below, for a server that has no module and no data. ``Server`` explains them."""
        with self.model.attached():
            return getattr(self, question)(*arguments)

    def lr(self) -> Tensor:
        return self.runtime.optimizers.lr

    def momentum(self) -> float | None:
        optimizers = self.runtime.optimizers
        groups = optimizers.template.param_groups
        if type(optimizers.template) is not torch.optim.SGD or any(g["nesterov"] or g["dampening"] for g in groups):
            return None
        momentum, *others = {float(group["momentum"]) for group in groups}
        return None if others or (momentum and optimizers.keep_state) else momentum

    def batches(self) -> int:
        """The batches in an epoch of all the site's clients."""
        return sum(-(-size // (self.runtime.loader.data.batch_size or size)) for size in self.sizes if size)

    def task(self) -> Task:
        return task_of(self.runtime)

    def corrupt(self) -> int | None:
        return None if self.attackers is None else len(self.attackers.clients)

    def draw_weights(self, names: list[str], seed: int) -> Weights:
        model, layout = self.model, self.model.layout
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
        model, params = self.model, head.params.detach().requires_grad_()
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
        if self.ranks.world.size > 1:  # Each rank has done the same work, up to rounding.
            buffers = self.ranks.broadcast({"": trained.params, **trained.buffers})
            trained = Weights(trained.part, buffers.pop(""), buffers)
        figures = visit.figures() | {"trained_samples": visit.totals().get("loss", (0, 0))[1]}
        return trained, figures, pooled.store.get(0) or {}

    @cached_property
    def _pooled(self) -> Visits:
        """A single client, named ``everyone``, who holds all training samples."""
        if self.options.privacy is not None:
            raise ValueError("Training on the pooled data has neither clipping nor noise. Remove `privacy`.")
        union = {"everyone": join([self.visits.training_data(client) for client in range(len(self.ids))])}
        pooled = Visits(union, {}, self.runtime, self.options, ClientStore(self.ranks, self.visits.store.budget, None))
        pooled.interruption = self.interruption
        return pooled


def _checked_upload(upload: Any, clients: int) -> State:
    if upload is None:
        return {}
    if not isinstance(upload, dict) or not all(isinstance(value, Tensor | Weights) for value in upload.values()):
        raise TypeError('An upload is a dict of tensors and weights, such as `{"model": w}`.')
    for name, tensor in flatten_state(upload).items():
        if tensor.shape[:1] != (clients,):
            raise ValueError(
                f"The upload {name!r} has shape {list(tensor.shape)}. Give it a row for each of {clients} clients."
            )
    return dict(upload)
