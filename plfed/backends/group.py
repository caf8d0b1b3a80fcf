"""Clients with unlike models, ranks or columns: one server, and a site for each member of the group."""

from collections import defaultdict
from copy import copy
from dataclasses import dataclass, replace
from types import MethodType
from typing import Any

from plfed.backends.ranks import RanksBackend
from plfed.backends.simulation import Simulation
from plfed.client import ClientModule
from plfed.core.algorithm import Algorithm
from plfed.core.messages import Reply, Request
from plfed.core.weights import take_rows
from plfed.data import Clients, FederatedDataModule
from plfed.data.clients import only, outside_sites
from plfed.data.sources.table_encoder import inputs_of
from plfed.models.group import ModelGroup, PairedModel, PooledModel
from plfed.server.server import Sampler, Server
from plfed.site.preparation import Setup, build_model
from plfed.site.site import Site
from plfed.site.store import fields
from plfed.utils.frozen_base import copy_module


@dataclass
class Member:
    """The clients ``ids``, which have the model at ``position`` in the group, with adapters of ``rank``."""

    position: int
    rank: int | None
    inputs: Any
    ids: list[str]


def is_group(model: ClientModule, data: FederatedDataModule) -> bool:
    """Whether the clients' models may differ."""
    return isinstance(model, ModelGroup) or hasattr(model, "_ranks_by_client") or getattr(data, "_own_columns", False)


def sort_clients(group: ModelGroup, data: Any, ids: list[str], chosen: Member | None) -> dict[str, Member]:
    """The members by name. If one is ``chosen``, every client gets its model."""

    def look_up(table: dict[str, int], option: str, client: str) -> int:
        if client not in table:
            raise ValueError(f"`{option}` lacks the client {client!r}. It has {list(table)[:5]}. Add every client.")
        return table[client]

    found, has_own = defaultdict(list), getattr(data, "_own_columns", False)
    for index, client in enumerate(ids):
        if chosen is not None:
            position, rank = chosen.position, chosen.rank
        else:
            position = index % len(group.members) if group.assign is None else look_up(group.assign, "assign", client)
            ranks = getattr(group.members[position], "_ranks_by_client", None)
            rank = None if ranks is None else look_up(ranks, "lora_rank", client)
        found[position, rank, inputs_of(data._rule, client) if has_own else None].append(client)
    members = {}
    for (position, rank, inputs), own in sorted(found.items(), key=lambda item: (item[0][0], item[0][1] or 0)):
        words = [str(position)] * (len(group.members) > 1) + [f"rank{rank}"] * bool(rank) + own[:has_own]
        members["-".join(words).replace("/", "%2F") or "0"] = Member(position, rank, inputs, own)
    return members


def module_of(model: ClientModule, position: int, rank: int | None, paired: type | None) -> ClientModule:
    """A new module for a member, which is still to be built. It is ``paired`` with the shared model by that class."""
    group = as_group(model)
    module: Any = copy_module(group.members[position])
    if rank is not None:
        module._set_rank(rank)
    if group.lr is not None:
        module._set_sgd(lr=group.lr)
    if paired and not isinstance(module, PairedModel):
        module = paired(module, group._shared[0], features=group.features)
    elif group.features is not None and not paired:
        module = PooledModel(module, group.features)
    if "configure_optimizers" in vars(model):  # The command line's.
        module.configure_optimizers = MethodType(vars(model)["configure_optimizers"].__func__, module)
    return module


def as_group(model: ClientModule) -> ModelGroup:
    return model if isinstance(model, ModelGroup) else ModelGroup([model])


def check_alike(algorithm: Algorithm, members: list[tuple[str, Member, Site]]) -> None:
    """Refuse members that differ in what the algorithm's ``alike`` lists."""
    (first, *_), advice = members[0], "Give the ModelGroup `features`, or choose FD or Local."
    for what in algorithm.alike or ():
        ours, *others = (_facts(what, member, site) for _, member, site in members)
        for (name, *_), theirs in zip(members[1:], others, strict=True):
            for key in (key for key in ours | theirs if ours.get(key) != theirs.get(key)):
                raise ValueError(
                    f"{type(algorithm).__name__} needs the same {'shared model' if what == 'shared' else what} at "
                    f"every client, but {key} is {ours.get(key, 'absent')} in member {first} and "
                    f"{theirs.get(key, 'absent')} in member {name}. "
                    + (advice if what in ("features", "head") else "Make them agree, or choose FD or Local.")
                )


def _facts(what: str, member: Member, site: Site) -> dict[str, Any]:
    if what in ("classes", "features"):
        return {f"the number of {what}": getattr(site.answer("task"), what)}
    layout = site.model.layout
    part = layout.whole.resolve({"shared": "body", "base": "all"}.get(what, what))
    facts: dict[str, Any] = {}
    for slot in (slot for slot in part.slots.values() if slot.name in part.names):
        shape = "of any rank" if what == "base" and ".lora_" in slot.name else list(slot.shape)
        frozen = f" of sum {layout.constants[slot.name].sum():.6g}" if slot.name in layout.constants else ""
        facts[f"`{slot.name}`"] = f"a {slot.kind} {shape}{frozen}"
    facts |= {f"tensor {index}": f"`{name}`" for index, name in enumerate(part.params)}
    if what != "head":
        facts |= {f"input {index}": repr(name) for index, name in enumerate(member.inputs or ())}
        facts |= {"the frozen base": (layout.base_description or {}).get("sha256")} if what != "shared" else {}
    return facts


class GroupBackend(RanksBackend):
    """Every site knows all clients by the same indices, and holds no samples of another member's."""

    def ask(self, question: str, *arguments: Any) -> Any:
        answers = (site.answer(question, *arguments) for site in self._sites)
        if question in ("lr", "momentum", "fit_pooled"):
            raise ValueError(f"Clients with unlike models have no one `server.{question}`.")
        return sum(answers) if question == "batches" else next(answers)

    def _replies(self, site: Site, request: Request) -> list[Reply]:
        if not (rows := [row for row, client in enumerate(request.clients) if site.sizes[client]]):
            return []
        message, personal = map(site.in_own_terms, (request.message, take_rows(request.personal, rows)))
        own = replace(request, clients=[request.clients[row] for row in rows], message=message, personal=personal)
        site.interruption.deferred = request.exchange > 0
        with site.model.attached():
            return super()._replies(site, own)


class MemberSimulation(Simulation):
    """One member's site and clients, with the server of its group."""

    def __init__(self, group: Simulation, member: Member, site: Site) -> None:
        vars(self).update(vars(group), members={}, member=member, group=group.module)
        self.site, self.model, self.runtime, self.sizes = site, site.model, site.runtime, site.sizes
        self.module, self.data = site.model.module, site.runtime.loader.data
        self.clients = only(group.clients, member.ids)


class GroupSimulation(Simulation):
    """Its own ``site`` and ``model`` are the first member's. New clients must fit the ``trained`` simulation."""

    def __init__(self, setup: Setup, trained: Simulation | None = None, chosen: Member | None = None) -> None:
        self.module, self.data, self.clients, self.algorithm, self.options, self.ranks, *_ = setup
        module, data, clients, algorithm, options, ranks, folder, initial = setup
        self._refuse(named := (trained or self).algorithm)
        kinds = [need for need in named.callback.needs if isinstance(need, type)] or [PairedModel]
        paired = kinds[0] if "shared" in (named.alike or ()) else None
        rate, sites = Sampler(options, len(clients.train)).rate, list[tuple[str, Member, Site]]()
        before = [] if trained is None else [(f"{n} of the run", m.member, m.site) for n, m in trained.members.items()]
        info = vars(before[0][2].runtime.loader.data).get("info") if before else None
        for name, member in sort_clients(as_group(module), data, list(clients.train), chosen).items():
            own = module_of(module, member.position, member.rank, paired)
            view = copy(data)  # With the member's clients first, its `info` has their inputs and everyone's targets.
            view.clients = only(clients, list(dict.fromkeys([*member.ids, *clients.train])))
            view.num_classes = (info and info.num_classes) or data.num_classes
            vars(view).pop("info", None)
            with ranks.without_timeout():
                ranks.on_first(own.prepare_data)
                ranks.on_each(lambda: build_model(own, view, options.seed))  # noqa: B023
            info, view.clients = info or vars(view).get("info"), only(clients, member.ids)
            held = Clients(dict.fromkeys(clients.train, ()) | dict(view.clients.train))
            start = fields(initial or {}, f"{name}/")
            sites.append((name, member, Site(Setup(own, view, held, algorithm, options, ranks, folder, start), rate)))
        check_alike(named, before[:1] + sites)
        self.site = first = sites[0][2]
        for _, _, site in sites:
            site.visits.store = first.visits.store
            site.interruption = site.visits.interruption = first.interruption
        self.server = Server(algorithm, GroupBackend(*(site for _, _, site in sites)), options)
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
