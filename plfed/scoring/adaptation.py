"""Personalizes clients that took no part in training, from what the trained server would send them."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch.utils.data import Subset

from plfed.backends.group import GroupSimulation, is_group
from plfed.backends.simulation import Simulation
from plfed.client import ClientModule, overrides
from plfed.core.algorithm import Aggregator, Algorithm, ClientCallback
from plfed.core.batches import Work
from plfed.core.uploads import Uploads
from plfed.core.weights import State, Weights
from plfed.data import FederatedDataModule
from plfed.scoring.client_models import ClientModels
from plfed.server.server import Server
from plfed.site.cohort import Cohort
from plfed.site.preparation import Setup, adopt_state, build_model, prepare_data
from plfed.training.module.layout import Layout
from plfed.utils.checks import check_count
from plfed.utils.frozen_base import check_same_base, copy_module
from plfed.utils.seeding import numpy_generator


class _Replay(Aggregator):
    """Repeats a trained server's message, without the tensors that the new model does not take over."""

    _trains_clients = False
    privacy_levels = ("sample",)

    def __init__(self, trained: Simulation, names: frozenset[str]) -> None:
        self._message, self._names = trained.algorithm.aggregator.newcomer_message(trained.server), names

    def initial_state(self, server: Server) -> State:
        def convert(weights: Weights) -> Weights:
            own = weights.select(weights.part.of(weights.part.names & self._names)).clone()
            return Weights(server.initial.part.of(own.part.names), own.params, own.buffers)

        return {key: convert(value) if isinstance(value, Weights) else value for key, value in self._message.items()}

    def message(self, server: Server) -> State:
        return server.state

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        raise RuntimeError("New clients never change the server.")


class _NewHead(ClientCallback):
    """Keeps the default rule, which fits whatever the server does not supply."""

    privacy_levels = ("sample",)

    def local_update(self, cohort: Cohort, message: State) -> State:
        raise RuntimeError("New clients never change the server.")


def prepare_new_clients(
    trained: Simulation,
    module: ClientModule,
    data: FederatedDataModule,
    work: Work | None,
    samples: int | None,
    new_labels: bool | None,
    member: str | int | None = None,
) -> ClientModels:
    """Set up the held-out clients of ``data``, or all its clients if it holds none out and is not the run's own."""
    seed, options = trained.options.seed, trained.options.for_new_clients(trained.model.precision)
    if data is not trained.data:
        adopt_state(data, type(trained.data).__name__, trained.data.state_dict())
    data.keep_text(module.reads_text)
    prepare_data(data, seed, trained.ranks)
    clients = data.newcomers or data.clients
    if data.newcomers is None and (data is trained.data or data.fingerprint == trained.data.fingerprint):
        raise ValueError(
            "These are the clients that were trained. Hold some out with `new_clients`, or pass other data."
        )
    if samples is not None:  # A larger number includes a smaller one's samples.
        count, train = check_count("samples", samples), clients.train
        orders = {client: numpy_generator(seed, client, "adapt").permutation(len(train[client])) for client in train}
        clients = replace(clients, train={c: Subset(train[c], order[:count].tolist()) for c, order in orders.items()})
    relabelled = (data.class_names or None) != (trained.data.class_names or None)
    if trained.members or member is not None or is_group(module, data):  # Each starts as its member did.
        known = {key: own.member for name, own in trained.members.items() for key in (name, str(own.member.position))}
        if not known:
            raise ValueError("This run has one model for all, which new clients get too. Give that, and no `member`.")
        if member is not None and str(member) not in known:
            raise ValueError(f"The run has no member {member!r}. Choose among: {', '.join(trained.members)}.")
        if new_labels or relabelled:
            raise ValueError("New clients of a run with unlike models need its labels. Use the same classes.")
        algorithm = Algorithm(trained.algorithm.callback, _Replay(trained, frozenset(trained.model.layout.slots)))
        kind: Callable[..., Simulation] = partial(GroupSimulation, trained=trained, chosen=known.get(str(member)))
        initial = trained.initial_values()
    else:
        kind, module = Simulation, copy_module(module)
        algorithm, initial = _take_over(trained, module, data, new_labels, relabelled)
    new = kind(Setup(module, data, clients, algorithm, options, trained.ranks, initial=initial))
    new.go_to(trained.round)

    def rule(cohort: Cohort, message: State) -> Weights:
        return algorithm.callback.adapt(cohort, message, work)

    for channel in new.channels:
        channel.plan_adaptation(rule, next((own for own in trained.channels if own.name == channel.name), None))
    return ClientModels(new, rule)


def _take_over(
    trained: Simulation, module: ClientModule, data: FederatedDataModule, new_labels: bool | None, relabelled: bool
) -> tuple[Algorithm, State]:
    """Build ``module``, and give its algorithm and initial tensors: the run's, but for the head if labels are new."""
    fewer = not new_labels and bool(overrides(module, "build")) and _lacks_classes(data, trained.data)
    build_model(module, trained.data if fewer else data, trained.options.seed)
    old, moves = trained.model.layout, trained.algorithm.moves_frozen
    fresh = Layout(module, torch.device("cpu"), torch.float64 if old.dtype == torch.float64 else None, moves)
    check_same_base(old.base_description, fresh.base_description)
    shapes = [{name: slot.shape for name, slot in layout.slots.items()} for layout in (old, fresh)]
    changed = {name for name in shapes[0].keys() | shapes[1].keys() if shapes[0].get(name) != shapes[1].get(name)}
    if new_labels is None:
        new_labels = bool(changed) or relabelled
    head = {name for layout in (old, fresh) for name, slot in layout.slots.items() if slot.side != "body"}
    if wrong := sorted(changed - head if new_labels else changed):
        raise ValueError(f"The model differs from the trained one in {wrong[:3]}. Only its head may, for new labels.")
    names = frozenset(old.slots.keys() - head if new_labels else old.slots)
    algorithm = Algorithm(_NewHead() if new_labels else trained.algorithm.callback, _Replay(trained, names))
    algorithm.moves_frozen = moves
    return algorithm, fresh.values() | {name: value for name, value in old.values().items() if name in names}


def _lacks_classes(new: FederatedDataModule, old: FederatedDataModule) -> bool:
    """Whether the new data differs only in having no sample of the last numbered classes, which is no new label set."""
    ours, theirs = old.info, new.info
    fewer = 0 < (theirs.num_classes or 0) < (ours.num_classes or 0)
    return fewer and replace(theirs, num_classes=ours.num_classes) == ours
