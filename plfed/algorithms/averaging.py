"""FedAvg's round, on which most algorithms build: clients train the server's model, and the server averages."""

from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from plfed.algorithms.api import Aggregator, ClientCallback, Cohort, PartLike, Server, State, Uploads, Weights, Work
from plfed.algorithms.reducers import Mean, Reducer, Updates
from plfed.utils.checks import check_positive

ServerOptimizer = Callable[[Iterable], Optimizer]


def shared_part(server: Server, part: PartLike) -> Weights:
    """A copy of the initial weights of ``part``, which must hold something."""
    weights = server.initial.select(part).clone()
    if not weights.part.size:
        raise ValueError(
            f"The model has nothing to share: its {part if isinstance(part, str) else 'shared part'} has no trainable "
            "weights. Move the split, unfreeze that part, or choose an algorithm that shares the rest."
        )
    return weights


def without_buffers(weights: Weights) -> Weights:
    """The trainable values alone, for a rule whose buffers stay with each client."""
    return weights.select(weights.part.of(weights.part.params))


def stack_models(models: Sequence[Weights]) -> Weights:
    """Single models as the rows of one."""
    buffers = {name: torch.stack([model.buffers[name] for model in models]) for name in models[0].buffers}
    return Weights(models[0].part, torch.stack([model.params for model in models]), buffers)


def put_rows(table: Weights, rows: Sequence[int], models: Weights) -> None:
    """Overwrite these ``rows`` of ``table`` with ``models``, buffers too."""
    table.params[list(rows)] = models.params
    for name, buffer in models.buffers.items():
        table.buffers[name][list(rows)] = buffer


def apply_optimizer(
    make: ServerOptimizer, tensors: Iterable[Tensor], gradients: Iterable[Tensor], state: State
) -> State:
    """Step ``tensors`` in place with a torch optimizer. Returns its next ``state``, which starts empty."""
    params = [nn.Parameter(tensor) for tensor in tensors]
    for param, gradient in zip(params, gradients, strict=True):
        param.grad = gradient
    optimizer = make(params)
    optimizer.load_state_dict({**optimizer.state_dict(), "state": state})
    optimizer.step()
    return optimizer.state_dict()["state"]


class FedAvgClient(ClientCallback):
    privacy_levels: Collection[str] = ("client", "sample")

    def __init__(self, work: Work) -> None:
        self.work = work

    def local_update(self, cohort: Cohort, message: State) -> State:
        return {"model": cohort.fit(cohort.model(message["model"]), cohort.batches(self.work))}


class Averaging(Aggregator):
    """Holds ``part`` of the model and moves it by the reduced update: w ← w + β · reduce({w_k − w}).

    Buffers are averaged, whatever the reducer and the optimizer.

    Args:
        part: What is shared: ``all``, ``body``, ``head``, or a test on each layer.
        reducer: Combines the updates. The default is their mean, weighted by samples.
        server_optimizer: Applies the reduced update, as a negative gradient, with a torch optimizer.
        server_lr: β.
    """

    privacy_levels: Collection[str] = ("client", "sample")

    def __init__(
        self,
        part: str | Callable[[nn.Module], bool] = "all",
        reducer: Reducer | None = None,
        server_optimizer: ServerOptimizer | None = None,
        server_lr: float = 1.0,
    ) -> None:
        if reducer is not None and not isinstance(reducer, Reducer):
            raise TypeError(f"`reducer` is {reducer!r}. Pass an instance, such as `Median()`.")
        if server_optimizer is not None and not callable(server_optimizer):
            raise TypeError("`server_optimizer` must make an optimizer, as `partial(torch.optim.Adam, lr=0.01)` does.")
        self.part, self.reducer, self.server_optimizer = part, reducer or Mean(), server_optimizer
        self.server_lr = check_positive("server_lr", server_lr)
        self.weighting = self.reducer.weighting if isinstance(self.reducer, Mean) else "uniform"
        if type(self.reducer) is not Mean:
            self.stacked = (*self.stacked, "model")

    def initial_state(self, server: Server) -> State:
        self.reducer.check(server.num_sampled, server.corrupt_share)
        state: State = {"model": shared_part(server, self.part)}
        return state if self.server_optimizer is None else state | {"optimizer": {}}

    def select(self, server: Server) -> Sequence[int]:
        if self.part == "body" and not ~server.state["model"].part:
            raise ValueError(
                "This algorithm keeps the head private, and the model has none, so it would be FedAvg. Use that; or "
                "give a language model a `lora_rank`, with `personal` set to lora_b or adapter."
            )
        return super().select(server)

    def aggregate(self, server: Server, uploads: Uploads) -> None:
        self.move_towards(server, self.reduce(server, server.state["model"], uploads))

    def reduce(self, server: Server, start: Weights, uploads: Uploads) -> Weights:
        """``start`` plus the reduced update, with the mean of the buffers."""
        mean = uploads.mean("model")
        if "model" not in self.stacked:
            return mean
        update = self.reducer(Updates(uploads.stack("model") - start, uploads.sizes, server.corrupt_share))
        return mean.with_params(start.params + update)

    def move_towards(self, server: Server, target: Weights) -> None:
        """Take the server's step from its model to ``target``, whose buffers it adopts."""
        state, start = server.state, server.state["model"]
        if self.server_optimizer is not None:
            params, gradient = start.params.clone(), self.server_lr * (start - target)
            tensors, gradients = (start.part.split(values).values() for values in (params, gradient))
            state["optimizer"] = apply_optimizer(self.server_optimizer, tensors, gradients, state["optimizer"])
            target = target.with_params(params)
        elif self.server_lr != 1:
            target = target.with_params(start.params + self.server_lr * (target - start))
        state["model"] = target
