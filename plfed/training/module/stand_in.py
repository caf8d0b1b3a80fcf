"""What a module finds as ``self.trainer``."""

import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import torch
from lightning.pytorch.loggers.logger import DummyLogger
from torch.nn.utils import clip_grad_norm_, clip_grad_value_

from plfed.client import ClientModule, LocalProgress, context_of, is_lightning_module
from plfed.data import FederatedDataModule
from plfed.utils.internals import attached_trainer


class TrainerStandIn:
    """Answers as Lightning's ``Trainer`` would if it trained the current client alone, an epoch for each round.

    Attributes:
        counts_steps: Whether the module asks how many steps there will be.
        refuse_scores: Under privacy, makes the error for a module that reads the run's scores.
    """

    is_global_zero, global_rank, local_rank, node_rank = True, 0, 0, 0
    world_size = num_devices = num_nodes = accumulate_grad_batches = 1
    max_steps, sanity_checking, fast_dev_run = -1, False, False
    progress_bar_callback = gradient_clip_algorithm = None
    strategy = SimpleNamespace(all_gather=lambda tensor, **_: tensor, barrier=lambda *_: None)

    def __init__(
        self,
        module: ClientModule,
        data: FederatedDataModule,
        max_rounds: int | None = None,
        participation: float = 1.0,
        clip_norm: float | None = None,
    ) -> None:
        self.lightning_module, self._context, self._data = module, context_of(module), data
        self.max_rounds, self.participation, self.gradient_clip_val = max_rounds, participation, clip_norm
        self.logger = DummyLogger()
        self.loggers = [self.logger]
        self.counts_steps = False
        self.refuse_scores: Callable[[str, str, str], Exception] | None = None
        self.last_round: Mapping[str, Any] = {}

    @contextmanager
    def lent(self) -> Iterator[None]:
        """Be the trainer of the module and of the ``LightningModule`` objects inside it, which log through it."""
        root = self.lightning_module
        with ExitStack() as stack:
            for layer in filter(is_lightning_module, root.modules()):
                stack.callback(setattr, layer, "trainer", attached_trainer(layer))
            for layer in filter(is_lightning_module, root.modules()):
                layer.trainer = self  # type: ignore[assignment]
                lent = {"optimizers": self._optimizer, "clip_gradients": _clip_gradients}
                for name, method in (lent | ({} if layer is root else {"log": root.log})).items():
                    if name not in vars(layer):
                        vars(layer)[name] = method
                        stack.callback(vars(layer).pop, name)
            yield

    @property
    def datamodule(self) -> Any:
        """The client's own data module, where each has one."""
        own = getattr(self._data, "datamodules", {})
        return own.get(self._context.client) or next(iter(own.values()), self._data)

    @property
    def train_dataloader(self) -> Any:
        return self.datamodule.train_dataloader()

    @property
    def current_epoch(self) -> int:
        return max(self._context.rounds.current - 1, 0)

    @property
    def max_epochs(self) -> int:
        if self.max_rounds is None:
            raise RuntimeError("The run's length is not known in `setup`. Read it in `configure_optimizers`.")
        return self.max_rounds

    @property
    def global_step(self) -> int:
        """The client's own steps. While scoring, those that an average client has taken."""
        if not self.training:
            return self.steps_in(self._context.rounds.current, self.steps_an_epoch)
        return self._progress("global_step").step

    @property
    def num_training_batches(self) -> int:
        """The steps of the current visit, or else of an epoch of the average client."""
        if self._context.progress is not None:
            return self._context.progress.steps_a_visit
        return self.steps_an_epoch

    @cached_property
    def steps_an_epoch(self) -> int:
        sizes = [len(dataset) for dataset in self._data.clients.train.values()]
        return round(sum(math.ceil(size / (self._data.batch_size or size)) for size in sizes) / len(sizes))

    @property
    def estimated_stepping_batches(self) -> int:
        """The steps that the client can expect to take in the whole run."""
        steps, self.counts_steps = self.num_training_batches, True
        if self._context.progress is not None and self._context.progress.only_visit:
            return steps
        return self.steps_in(self.max_epochs, steps)

    def steps_in(self, rounds: int, steps_a_visit: int) -> int:
        return math.ceil(rounds * self.participation - 1e-9) * steps_a_visit

    @property
    def optimizers(self) -> list[Any]:
        return [self._optimizer()]

    @property
    def lr_scheduler_configs(self) -> list[Any]:
        return self._progress("lr_schedulers").schedules

    @property
    def is_last_batch(self) -> bool:
        return self._progress("trainer.is_last_batch").is_last_batch

    @property
    def callback_metrics(self) -> dict[str, Any]:
        """The last round's training and validation figures, and this client's latest, by the names that were logged."""
        if self.refuse_scores is not None:
            reason = "they hold all clients' scores, which have no noise"
            raise self.refuse_scores(reason, "Read them in a `plfed.callbacks.Callback`", "`trainer.callback_metrics`")
        latest = {} if self._context.progress is None else self._context.progress.latest
        return {
            name.removeprefix(prefix): torch.as_tensor(value)
            for name, value in {**self.last_round, **latest}.items()
            for prefix in ("train/", "val/personal/")
            if name.startswith(prefix)
        }

    logged_metrics = callback_metrics

    @property
    def should_stop(self) -> bool:
        return False

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        warnings.warn("A client cannot set `should_stop` for a run. Use `plfed.callbacks.EarlyStopping`.", stacklevel=2)

    training = property(lambda self: self._context.stage == "train")
    validating = property(lambda self: self._context.stage == "val")
    testing = property(lambda self: self._context.stage == "test")
    predicting = property(lambda self: self._context.stage == "predict")
    evaluating = property(lambda self: self._context.stage in ("val", "test"))

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"`self.trainer.{name}` has no meaning for one client of a federation. Use a `plfed.callbacks.Callback` "
            "for what concerns the whole run."
        )

    def _optimizer(self, use_pl_optimizer: bool = True) -> Any:
        return self._progress("optimizers").optimizer

    def _progress(self, asked: str) -> LocalProgress:
        if self._context.progress is None or (asked == "optimizers" and self._context.progress.optimizer is None):
            raise RuntimeError(
                f"The module reads `{asked}` where no client's optimizer is at work. Read it in `training_step` or a "
                "training hook, in a method of the module itself, so that plfed can see this before it trains."
            )
        return self._context.progress


def _clip_gradients(
    optimizer: Any, gradient_clip_val: float | None = None, gradient_clip_algorithm: Any = None
) -> None:
    """``LightningModule.clip_gradients``, which needs Lightning's precision plugin."""
    parameters = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    if gradient_clip_val:
        (clip_grad_value_ if gradient_clip_algorithm == "value" else clip_grad_norm_)(parameters, gradient_clip_val)
