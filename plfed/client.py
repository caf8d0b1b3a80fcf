"""The model that every client holds a copy of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lightning.pytorch import LightningModule
from torch import Tensor, nn
from torch.nn import functional as F
from torchmetrics import Metric, MetricCollection

from plfed.data.batches import split_batch
from plfed.data.info import DataInfo
from plfed.metrics import Accuracy

Metrics = Mapping[str, Metric] | Sequence[Metric] | MetricCollection | Metric | None


@dataclass
class RoundCounter:
    """The one record of how far a run has come."""

    completed: int = 0
    running: bool = False

    @property
    def current(self) -> int:
        """The round that is running, from 1, or else the last that was completed."""
        return self.completed + self.running


@dataclass
class StepContext:
    """What the engine tells a module about the step that it runs, and what the step logged."""

    rounds: RoundCounter = field(default_factory=RoundCounter)
    client: str | None = None
    stacked: bool = False
    logged: dict[str, Any] = field(default_factory=dict)


class ClientModule(LightningModule):
    """A client's model: a ``body`` that extracts features and a ``head`` that predicts from them.

    Setting ``body`` and ``head`` is enough for a classifier. Override :meth:`loss` and :meth:`configure_metrics` for
    another task, or ``forward`` and the ``*_step`` methods as in Lightning. The weights that the module has when it is
    given to ``fit`` are every client's starting point; training never changes them.
    """

    body: nn.Module
    head: nn.Module

    def __init__(self) -> None:
        super().__init__()
        self._context = StepContext()

    def build(self, info: DataInfo) -> None:
        """Create the layers that depend on the data. Called before each run, under the trainer's seed.

        Only a module that overrides this makes the trainer look at the data's shape.
        """

    def parts(self) -> dict[str, list[nn.Module]]:
        """The modules that make up the ``"body"`` and the ``"head"``."""
        found = {name: getattr(self, name, None) for name in ("body", "head")}
        missing = [name for name, module in found.items() if not isinstance(module, nn.Module)]
        if missing:
            raise TypeError(
                f"{type(self).__name__} has no {' and no '.join(missing)}. Set `self.body` and `self.head` to modules "
                "in `__init__` (`nn.Identity()` will do for either), or wrap a network in `plfed.models.SplitModel`."
            )
        return {"body": [self.body], "head": [self.head]}

    def forward(self, inputs: Any) -> Any:
        return self.head(self.body(inputs))

    def loss(self, output: Any, target: Any) -> Tensor:
        """The mean loss of a batch. The default is cross-entropy."""
        return F.cross_entropy(output, target)

    def configure_metrics(self) -> Metrics:
        """The torchmetrics to score with, by name. Each is updated with ``(output, target)``."""
        return {"accuracy": Accuracy()}

    def configure_optimizers(self) -> Any:
        """A client's optimizer, with a scheduler if wanted. The default is SGD with a step of 0.05."""
        return torch.optim.SGD(self.parameters(), lr=0.05)

    def split_batch(self, batch: Any) -> tuple[Any, Any]:
        """Take a batch apart into ``(inputs, target)``.

        A tuple's last item is the target. A dict's target is under ``target(s)``, ``label(s)`` or ``y``, and its
        inputs are under ``x``, ``input(s)``, ``image`` or ``features``, or else are all that remains.
        """
        return split_batch(batch)

    def training_step(self, batch: Any, batch_idx: int) -> Any:
        """Return the batch's mean loss, or a dict that holds it under ``"loss"``."""
        inputs, target = self.split_batch(batch)
        return self.loss(self(inputs), target)

    def validation_step(self, batch: Any, batch_idx: int) -> Any:
        """Return ``loss``, ``output`` and ``target`` for the metrics. Whatever is logged becomes a score too."""
        return self._scoring_step(batch)

    def test_step(self, batch: Any, batch_idx: int) -> Any:
        """As :meth:`validation_step`, on test data."""
        return self._scoring_step(batch)

    def predict_step(self, batch: Any, batch_idx: int = 0) -> Any:
        """Return the output for a batch, which may be inputs alone."""
        if isinstance(batch, tuple | list) and len(batch) == 1:
            return self(batch[0])
        return self(batch if isinstance(batch, Tensor) else self.split_batch(batch)[0])

    @property
    def _loss_is_cross_entropy(self) -> bool:
        """Whether :meth:`loss` is known to be plain cross-entropy, whose gradient the engine can write down."""
        return not overrides(self, "loss")

    def _scoring_step(self, batch: Any) -> dict[str, Any]:
        inputs, target = self.split_batch(batch)
        output = self(inputs)
        return {"loss": self.loss(output, target), "output": output, "target": target}

    def log(self, name: str, value: Any, *args: Any, **kwargs: Any) -> None:
        """Record a scalar. It is averaged over samples; Lightning's other options are accepted and have no effect."""
        self._context.logged[name] = value.detach() if isinstance(value, Tensor) else value

    def log_dict(self, dictionary: Any, *args: Any, **kwargs: Any) -> None:
        """Record several scalars, as :meth:`log` does."""
        for name, value in dictionary.items():
            self.log(name, value)

    @property
    def current_round(self) -> int:
        """The round that is running, counted from 1."""
        return self._context.rounds.current

    @property
    def client_id(self) -> str | None:
        """The client whose step is running. A step that reads this runs one client at a time."""
        if self._context.stacked:
            raise RuntimeError("it reads `client_id`")
        return self._context.client


def context_of(module: ClientModule) -> StepContext:
    return module._context


def loss_is_cross_entropy(module: ClientModule) -> bool:
    return module._loss_is_cross_entropy


def overrides(module: nn.Module, *methods: str) -> list[str]:
    """Those of ``methods`` that ``module`` does not take from :class:`ClientModule`."""
    return [
        name for name in methods if getattr(getattr(module, name), "__func__", None) is not getattr(ClientModule, name)
    ]
