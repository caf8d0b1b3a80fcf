"""Sorts clients by their model, adapters' rank and columns, and checks that an algorithm can join the members."""

from collections import defaultdict
from copy import copy
from dataclasses import dataclass
from types import MethodType
from typing import Any

from plfed.client import ClientModule
from plfed.core.algorithm import Algorithm
from plfed.data import Clients, FederatedDataModule
from plfed.data.clients import only
from plfed.data.sources.table_encoder import inputs_of
from plfed.models.group import ModelGroup
from plfed.models.paired import PairedModel, PooledModel
from plfed.site.site import Site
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


def seen_by(member: Member, data: FederatedDataModule, clients: Clients, classes: int | None) -> FederatedDataModule:
    """The data with the member's clients first, so that its ``info`` has their inputs and everyone's targets."""
    view = copy(data)
    view.clients = only(clients, list(dict.fromkeys([*member.ids, *clients.train])))
    view.num_classes = classes or data.num_classes
    vars(view).pop("info", None)
    return view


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
    slots = [slot for slot in part.slots.values() if slot.name in part.names]
    facts: dict[str, Any] = {}
    for slot in slots:
        shape = "of any rank" if what == "base" and ".lora_" in slot.name else list(slot.shape)
        frozen = f" of sum {layout.constants[slot.name].sum():.6g}" if slot.name in layout.constants else ""
        facts[f"`{slot.name}`"] = f"a {slot.kind} {shape}{frozen}"
    facts |= {f"tensor {index}": f"`{name}`" for index, name in enumerate(part.params)}
    if what != "head":
        facts |= {f"input {index}": repr(name) for index, name in enumerate(member.inputs or ())}
        facts |= {"the frozen base": (layout.base_description or {}).get("sha256")} if what != "shared" else {}
    return facts
