"""A simulation whose clients have unlike models: one server, and a site for each member."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import Tensor

from plfed.backends.ranks import RanksBackend
from plfed.backends.simulation import Simulation
from plfed.client import ClientModule
from plfed.cluster.ranks import Ranks
from plfed.core.algorithm import Algorithm
from plfed.core.messages import Reply, Request
from plfed.core.options import Options
from plfed.core.weights import take_rows
from plfed.data import Clients, FederatedDataModule
from plfed.data.clients import only, outside_sites
from plfed.models.paired import PairedModel
from plfed.server.sampling import make_sampler
from plfed.server.server import Server
from plfed.site.members import Member, as_group, check_alike, module_of, seen_by, sort_clients
from plfed.site.preparation import build_model
from plfed.site.records import fields
from plfed.site.site import Site


class GroupBackend:
    """Every site knows all clients by the same indices, and holds no samples of another member's."""

    def __init__(self, sites: list[Site]) -> None:
        self._sites, self._backends, self._requests = sites, list(map(RanksBackend, sites)), list[Request]()
        self.ids, self.sizes = sites[0].ids, list(map(sum, zip(*(site.sizes for site in sites), strict=True)))
        self.specs = [backend.spec for backend in self._backends]
        self.spec, self.submit = self.specs[0], self._requests.append

    def ask(self, question: str, *arguments: Any) -> Any:
        answers = (backend.ask(question, *arguments) for backend in self._backends)
        if question in ("lr", "momentum", "fit_pooled"):
            raise ValueError(f"Clients with unlike models have no one `server.{question}`.")
        return sum(answers) if question == "batches" else next(answers)

    def start(self, shared: list[str] | None) -> None:
        for site in self._sites:
            site.start(shared)

    def begin(self, round: int, history: list[dict[str, Any]]) -> None:
        for site in self._sites:
            site.begin(round, history)

    def collect(self) -> list[Reply]:
        requests, self._requests[:], replies = list(self._requests), [], []
        for request in requests:
            for site, backend in zip(self._sites, self._backends, strict=True):
                if rows := [row for row, client in enumerate(request.clients) if site.sizes[client]]:
                    message, personal = map(site.in_own_terms, (request.message, take_rows(request.personal, rows)))
                    clients = [request.clients[row] for row in rows]
                    backend.submit(replace(request, clients=clients, message=message, personal=personal))
                    site.interruption.deferred = request.exchange > 0
                    with site.model.attached():
                        replies += backend.collect()
        return replies

    def commit(self, clients: list[int]) -> None:
        for site in self._sites:
            site.commit([client for client in clients if site.sizes[client]])

    def abort(self) -> None:
        for site in self._sites:
            site.abort()


class MemberSimulation(Simulation):
    """One member's site and clients, with the server of its group."""

    _clients: Clients

    def __init__(self, group: Simulation, member: Member, site: Site) -> None:
        vars(self).update(vars(group), members={}, member=member, group=group.module, _clients=group.clients)
        self.site, self.model, self.runtime, self.sizes = site, site.model, site.runtime, site.sizes
        self.module, self.data = site.model.module, site.runtime.loader.data

    @property
    def clients(self) -> Clients:  # type: ignore[override]
        return only(self._clients, self.member.ids)


class GroupSimulation(Simulation):
    """Its own ``site`` and ``model`` are the first member's. New clients must fit the ``trained`` simulation."""

    def __init__(
        self,
        module: ClientModule,
        data: FederatedDataModule,
        clients: Clients,
        algorithm: Algorithm,
        options: Options,
        ranks: Ranks,
        folder: Path | None = None,
        initial: dict[str, Tensor] | None = None,
        trained: Simulation | None = None,
        chosen: Member | None = None,
    ) -> None:
        self.data, self.clients, self.algorithm, self.options, self.ranks = data, clients, algorithm, options, ranks
        self.module = module
        self._refuse(named := (trained or self).algorithm)
        kinds = [need for need in named.callback.needs if isinstance(need, type)] or [PairedModel]
        paired = kinds[0] if "shared" in (named.alike or ()) else None
        rate, sites = make_sampler(options, len(clients.train)).rate, list[tuple[str, Member, Site]]()
        before = [] if trained is None else [(f"{n} of the run", m.member, m.site) for n, m in trained.members.items()]
        info = vars(before[0][2].runtime.loader.data).get("info") if before else None
        for name, member in sort_clients(as_group(module), data, list(clients.train), chosen).items():
            own = module_of(module, member.position, member.rank, paired)
            view = seen_by(member, data, clients, info and info.num_classes)
            with ranks.without_timeout():
                ranks.on_first(own.prepare_data)
                ranks.on_each(lambda: build_model(own, view, options.seed))  # noqa: B023
            info, view.clients = info or vars(view).get("info"), only(clients, member.ids)
            held = Clients(dict.fromkeys(clients.train, ()) | dict(view.clients.train))
            site = Site(own, view, held, algorithm, options, ranks, rate, folder, fields(initial or {}, f"{name}/"))
            sites.append((name, member, site))
        check_alike(named, before[:1] + sites)
        self.site = first = sites[0][2]
        for _, _, site in sites:
            site.visits.store, site.interruption = first.visits.store, first.interruption
            site.visits.interruption = first.interruption
        self.server = Server(algorithm, GroupBackend([site for _, _, site in sites]), options)
        self.model, self.runtime, self.channels = first.model, first.runtime, self.server.channels
        self.ids, self.sizes = self.server.ids, self.server.sizes
        self.members = {name: MemberSimulation(self, member, site) for name, member, site in sites}

    def _refuse(self, algorithm: Algorithm) -> None:
        unlike = "clients with unlike models, ranks or columns"
        if algorithm.alike is None:
            raise ValueError(
                f"{type(algorithm).__name__} needs one model for all, and cannot train {unlike}. Choose among: Local, "
                "FD, FedProto, FedTGP, FedGH, LGFedAvg, FedPer, FedRep, FML, FedKD, FedMRL, FlexLoRA."
            )
        if option := next((name for name in ("privacy", "corruption") if getattr(self.options, name)), None):
            raise ValueError(f"`{option}` does not cover {unlike}. Remove it, or give all clients one model.")
        if outside := outside_sites(self.clients):
            raise ValueError(f"Client {outside[0]!r} only tests, and {unlike} leave it no model. Leave it out.")
