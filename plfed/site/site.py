"""A site: some clients' data and records, their module, and the work that the server asks of them."""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from plfed.client import ClientModule, Fallback
from plfed.cluster.interruption import Interruption
from plfed.cluster.ranks import Ranks
from plfed.core.algorithm import Aggregator, Algorithm
from plfed.core.channels import SiteChannel, Transfer
from plfed.core.messages import Reply, Request
from plfed.core.options import Options
from plfed.core.uploads import Collector, count_upload
from plfed.core.weights import State, Weights, finite_rows, flatten_state, take_rows
from plfed.data import Clients, FederatedDataModule
from plfed.site.corruption import Attackers
from plfed.site.preparation import bind_model, check_fit
from plfed.site.services import Services
from plfed.site.visits import Visit, Visits
from plfed.training.runtime import Runtime


class Site:
    """Trains ``clients``, which it knows by their positions in :attr:`ids`. It never sees the server's state.

    Attributes:
        algorithm: The algorithm's name. Of its halves, the site keeps the ``callback`` alone.
        channels: What an upload passes through before it leaves, in order.
        adapts_unvisited: Whether a client that has had no visit gets its model as a new client does.
    """

    def __init__(
        self,
        module: ClientModule,
        data: FederatedDataModule,
        clients: Clients,
        algorithm: Algorithm,
        options: Options,
        ranks: Ranks,
        participation: float = 1.0,
        folder: Path | None = None,
        initial: dict[str, Tensor] | None = None,
    ) -> None:
        self.callback, self.options, self.ranks = algorithm.callback, options, ranks
        self.interruption, seat = Interruption(ranks), options.seat or {}
        self.model = bind_model(module, data, options, ranks, participation, algorithm.moves_frozen, initial)
        if "steps" in seat:
            self.model.trainer.steps_an_epoch = seat["steps"]
        self.algorithm, layout = type(algorithm).__name__, self.model.layout
        self.attackers = options.corruption and Attackers(options.corruption, data, options.seed, layout.initial)
        with self.model.attached():
            self.runtime = Runtime(self.model, data, max(clients.train.values(), key=len), options, algorithm)
            check_fit(algorithm, self.runtime)
            template = self.callback.initial_state(layout.initial.clone())
        self.visits = Visits(
            clients.train, template, self.runtime, ranks, self.interruption, options, self.attackers, folder
        )
        self.ids, self.sizes = self.visits.ids, self.visits.sizes
        self._services, self._round = Services(self.visits), ExitStack()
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
        if self.model.context.set_up_for is not None:
            with self.model.attached():
                self.visits.set_up_clients()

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
        """Do the work of ``mine`` among the request's clients, a cohort at a time, and stage their records."""
        with self.model.attached():
            return self._handle(request, mine)

    def _handle(self, request: Request, mine: Sequence[int]) -> Reply:
        rows, reply = {client: row for row, client in enumerate(request.clients)}, Reply(request.clients)
        collector, sums, counts = Collector(request, self.sizes, reply), defaultdict[str, float](float), Counter[str]()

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
                collector.add([members[row] for row in good], upload if all(kept) else take_rows(upload, good))
            reply.nbytes += transfer.nbytes
            reply.diverged += [client for client, keep in zip(members, kept, strict=True) if not keep]
            reply.stopped += members if visit.stopped else []
            for name, (total, count) in visit.totals(kept).items():
                sums[name] += total
                counts[name] += count
        reply.sums, reply.counts = dict(sums), dict(counts)
        return reply

    def answer(self, question: str, *arguments: Any) -> Any:
        with self.model.attached():
            return getattr(self._services, question)(*arguments)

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
