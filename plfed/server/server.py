"""The federation as an aggregator sees it."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from plfed.backends.central import CentralTraining
from plfed.core.batches import Work
from plfed.core.uploads import Uploads
from plfed.core.weights import PartLike, State, Weights
from plfed.server.sampling import make_sampler
from plfed.site.population import Population
from plfed.site.task import Task, task_of
from plfed.training.module.drawing import draw_weights
from plfed.training.module.heads import run_head
from plfed.utils.devices import total_memory
from plfed.utils.seeding import derive_seed, numpy_generator


class Server:
    """What an aggregator can know and do. Clients are known by their index in :attr:`ids`.

    Attributes:
        state: What the server keeps between rounds: tensors, weights, and numbers, lists and dicts of them.
        ids: Every client's id.
        sizes: Every client's number of training samples.
        logged: The figures recorded in this round.
    """

    def __init__(self, population: Population, exchange: Callable[..., Uploads]) -> None:
        self._runtime, self._options, self._attackers = population.runtime, population.options, population.attackers
        self.ids, self.sizes, self._exchange = population.ids, population.sizes, exchange
        self._central = CentralTraining(population)
        self._sampler = make_sampler(self._options, len(self.ids))
        self.sampling: Callable[[], np.random.RandomState] = lambda: self.random("sample")
        self.state: State = {}
        self.logged: dict[str, float] = {}

    @property
    def round(self) -> int:
        """The round, from 1."""
        return self._runtime.model.rounds.current

    @property
    def num_clients(self) -> int:
        return len(self.ids)

    @property
    def num_sampled(self) -> int:
        """How many clients :meth:`sample` gives; under Poisson sampling, about how many it gives on average."""
        return self._sampler.count

    @property
    def corrupt_share(self) -> float | None:
        """The share of all clients that are simulated as corrupt, or ``None`` if that is not simulated."""
        return None if self._attackers is None else len(self._attackers.clients) / self.num_clients

    @property
    def initial(self) -> Weights:
        """The weights that everyone starts from. Clone them before changing them."""
        return self._runtime.layout.initial

    @property
    def lr(self) -> Tensor:
        """The clients' step size η in this round."""
        return self._runtime.optimizers.lr

    @property
    def momentum(self) -> float | None:
        """The clients' momentum in this round; ``None`` unless they run plain SGD whose one momentum starts at rest."""
        optimizers = self._runtime.optimizers
        groups = optimizers.template.param_groups
        if type(optimizers.template) is not torch.optim.SGD or any(g["nesterov"] or g["dampening"] for g in groups):
            return None
        momentum, *others = {float(group["momentum"]) for group in groups}
        return None if others or (momentum and self._options.keep_optimizer_state) else momentum

    @property
    def epoch_steps(self) -> int:
        """The steps that an epoch takes, on average over the clients."""
        return self._runtime.model.trainer.steps_an_epoch

    @property
    def task(self) -> Task:
        """The numbers of classes and of features."""
        return task_of(self._runtime)

    def draw_weights(self, purpose: str, part: PartLike = "all") -> Weights:
        """Other initial weights, in which each layer of ``part`` that has ``reset_parameters`` is drawn anew."""
        seed = derive_seed(self._options.seed, "weights", purpose)
        return draw_weights(self._runtime.model, self.initial.part.resolve(part), seed)

    def head_grad(self, head: Weights, features: Tensor, target: Tensor) -> Tensor:
        """The gradient of the module's ``loss`` for one ``head``, in eval mode, on ``[size, D]`` features."""
        model, params = self._runtime.model, head.params.detach().requires_grad_()
        features = features.unflatten(1, self.task.feature_shape)
        with torch.enable_grad(), model.rehearsal(), model.evaluating(head):
            model.bind(head.part.split(params))
            return torch.autograd.grad(model.module.loss(run_head(model.module, features), target), params)[0]

    def random(self, purpose: str) -> np.random.RandomState:
        """A generator that depends on the seed, the round and ``purpose`` alone."""
        return numpy_generator(self._options.seed, self.round, purpose)

    def sample(self) -> list[int]:
        """This round's clients, drawn uniformly without replacement, or independently under ``ClientPrivacy``."""
        return self._sampler(self.sampling())

    def exchange(
        self, clients: Sequence[int], message: State, personal: State | None = None, task: str = "local_update"
    ) -> Uploads:
        """Send ``message`` to ``clients``, and each its row of ``personal``; run the callback's method ``task``.

        Some of them may not answer, where drop-outs are simulated or a client diverged and is skipped.
        """
        return self._exchange([int(client) for client in clients], message, personal or {}, task)

    def fit_pooled(self, start: Weights, work: Work) -> Weights:
        """A copy of ``start`` trained on all clients' samples together. For baselines: no federation can do this."""
        trained, figures = self._central.fit(start, work, self.state)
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
