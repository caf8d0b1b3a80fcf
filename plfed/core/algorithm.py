"""The two halves of an algorithm: what a client does, and what the server does."""

from __future__ import annotations

import difflib
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from plfed.core.batches import Work
from plfed.core.uploads import Uploads
from plfed.core.weights import State, Weights
from plfed.utils.configured import Configured

if TYPE_CHECKING:
    from plfed.server.server import Server
    from plfed.site.cohort import Cohort


def refuse_misspelt_hooks(cls: type, base: type) -> None:
    """Raise if ``cls`` has a method whose name resembles that of a hook of ``base``, as it would never be called."""
    hooks = [name for name in dir(base) if not name.startswith("_") and callable(getattr(base, name))]
    for name, value in vars(cls).items():
        if callable(value) and not name.startswith("_") and not hasattr(base, name):
            for hook in difflib.get_close_matches(name, hooks, n=1, cutoff=0 if name.startswith("on_") else 0.8):
                if name.startswith("on_") or hook not in vars(cls):
                    raise TypeError(
                        f"{cls.__name__}.{name} is not a hook of {base.__name__}. Did you mean `{hook}`? If it is a "
                        "helper, begin its name with an underscore."
                    )


class ClientCallback(Configured, ABC):
    """What a client does. Each method works on a :class:`Cohort`, and keeps nothing on ``self``.

    By convention a message's ``"model"`` is the server's weights, and a state's ``"model"`` is the client's own.

    Attributes:
        plain_steps: Whether the rule assumes plain gradient steps. Any other optimizer than plain SGD is then refused.
        needs: What the model and its data must offer, or be refused before training: ``"classes"``, ``"features"``
            (the head's input is one tensor), ``"one head"`` (the head is one module, which can run by itself), or a
            class of which the model must be an instance.
        privacy_levels: The kinds of privacy that the rule keeps intact, of ``"client"`` and ``"sample"``. Each class
            declares its own, as a subclass does not inherit them.
        tasks: The methods that the server may ask a real site to run.
    """

    plain_steps = False
    tasks: Collection[str] = ("local_update",)
    needs: Collection[str | type] = ()
    privacy_levels: Collection[str] = ()

    def __init_subclass__(cls) -> None:
        refuse_misspelt_hooks(cls, ClientCallback)

    def initial_state(self, model: Weights) -> State:
        """What one client keeps, before its first visit, given the initial weights. The default is nothing."""
        return {}

    @abstractmethod
    def local_update(self, cohort: Cohort, message: State) -> State:
        """Do a round's local work, update ``cohort.state`` and return the upload, with a row a client."""

    def personalize(self, cohort: Cohort, message: State) -> Weights:
        """The whole models that the clients would use. Nothing that is changed here is kept.

        The default is the server's model, with whatever the client holds itself in its place.
        """
        return cohort.model(*(source["model"] for source in (message, cohort.state) if "model" in source))

    def adapt(self, cohort: Cohort, message: State, work: Work | None) -> Weights:
        """The models of clients that took no part in training. ``work`` is ``None`` unless the user chose it.

        Those include a client that was never sampled, if clients keep a state or get a ``scoring_message``.
        The default fits whatever the server does not hold, for ten epochs.
        """
        weights = self.personalize(cohort, message)
        private = ~message["model"].part if "model" in message else weights.part
        return cohort.fit_part(weights, work or Work(epochs=10), private)


class Aggregator(Configured, ABC):
    """What the server does. It runs identically on every rank, and keeps what it needs in ``server.state``.

    The state's ``"model"``, if there is one, is the global model.

    Attributes:
        weighting: How ``uploads.mean`` weights the clients: by ``"samples"`` or ``"uniform"``.
        stacked: The uploads that the rule needs client by client. The others are summed as they arrive.
        summed: The uploads of which the rule needs ``uploads.sum``, which is not weighted.
        sparse: The uploads, ``[C, rows, ...]``, whose rows of zeros are not sent, as for classes that a client lacks.
        needs_everyone: Whether the rule is valid only if every client takes part in every round.
        privacy_levels: As for :class:`ClientCallback`. Both halves must declare a level.
    """

    weighting = "uniform"
    stacked: Collection[str] = ()
    summed: Collection[str] = ()
    sparse: Collection[str] = ()
    needs_everyone = False
    privacy_levels: Collection[str] = ()
    _trains_clients = True

    def __init_subclass__(cls) -> None:
        refuse_misspelt_hooks(cls, Aggregator)

    def initial_state(self, server: Server) -> State:
        """What the server keeps. The place to refuse settings that cannot work. The default is the whole model."""
        return {"model": server.initial.clone()}

    def select(self, server: Server) -> Sequence[int]:
        """The indices of the clients that take part in this round."""
        return server.sample()

    def message(self, server: Server) -> State:
        """What every client is sent, for training and for scoring. Plain numbers in it do not count as traffic."""
        return {"model": server.state["model"]} if "model" in server.state else {}

    def personal_message(self, server: Server, clients: Sequence[int]) -> State:
        """What this round's ``clients`` are sent beside :meth:`message`, with a row for each."""
        return {}

    def scoring_message(self, server: Server, clients: Sequence[int]) -> State:
        """What ``personalize`` gets beside :meth:`message`, with a row for each of ``clients``."""
        return {}

    def newcomer_message(self, server: Server) -> State:
        """What ``adapt`` gets, for clients that the server does not know. The default is :meth:`message`."""
        return self.message(server)

    @abstractmethod
    def aggregate(self, server: Server, uploads: Uploads) -> None:
        """Update ``server.state`` from the uploads of at least one client."""

    def run_round(self, server: Server) -> None:
        """One round. Override it for a rule that talks to its clients more than once."""
        clients = self.select(server)
        if uploads := server.exchange(clients, self.message(server), self.personal_message(server, clients)):
            self.aggregate(server, uploads)

    def describe_clients(self, server: Server) -> Mapping[str, Sequence[Any]]:
        """Further columns for ``clients.csv``, each with a value for every client."""
        return {}


class Algorithm(Configured):
    """A federated algorithm: a pair of what a client does and what the server does.

    Args:
        callback: What a client does.
        aggregator: What the server does.

    Attributes:
        moves_frozen: Patterns of the names of frozen parameters that the server changes. They count as buffers.
        alike: What must agree between clients whose models differ: ``"classes"``, ``"features"`` (their number),
            ``"head"``, ``"body"``, ``"shared"`` (a group's small model) or ``"base"`` (all but the adapters' ranks).
            The default, ``None``, refuses such clients.
        reveals: What a real site sends beyond shared weights, of ``"personal"`` parts and ``"statistics"``. A class of
            your own counts as revealing both, until it declares this itself.
    """

    moves_frozen: Collection[str] = ()
    alike: Collection[str] | None = None
    reveals: Collection[str] | None = None
    _adapts_unvisited = _refuses_idle_settings = True

    def __init__(self, callback: ClientCallback, aggregator: Aggregator) -> None:
        if not isinstance(callback, ClientCallback) or not isinstance(aggregator, Aggregator):
            raise TypeError("An algorithm is a ClientCallback and an Aggregator. Pass instances, in that order.")
        self.callback, self.aggregator = callback, aggregator

    def _check_effect(self, model: Weights) -> None:
        """Refuse a model on which the algorithm would be another one."""
