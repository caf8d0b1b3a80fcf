"""Everything that it takes to run one model on one device."""

from typing import Any

import torch
from torch import Tensor

from plfed.core.options import Options
from plfed.core.spec import Task
from plfed.data import FederatedDataModule
from plfed.data.samples.loaders import TRANSFER_HOOKS
from plfed.training.frozen_features import FrozenFeatures
from plfed.training.loader import BatchLoader
from plfed.training.module.binding import BoundModule
from plfed.training.module.threads import is_too_small_for_threads, keep_freed_memory
from plfed.training.optimization.optimizers import OptimizerFactory
from plfed.training.selection import ExecutorSelector
from plfed.utils.devices import is_host


class Runtime:
    """Owns a run's model, loader and optimizers. The model must be attached while this is made.

    The executors are tried on ``example``, which is one client's training data.

    Attributes:
        task: What a pass over a sample has shown, once it is asked for.
        class_counts: Each client's samples of each class, likewise.
        probes: What each scoring step's output has turned out to hold.
    """

    def __init__(
        self,
        model: BoundModule,
        data: FederatedDataModule,
        example: Any,
        options: Options,
        plain_steps: bool,
        strict: bool,
    ) -> None:
        model.prepare(lambda: model.hooks("setup", "fit"))
        self.model, self.layout, self.clip_norm, executor = (
            model,
            model.layout,
            model.trainer.gradient_clip_val,
            options.executor,
        )
        self.optimizers = optimizers = OptimizerFactory(model, plain_steps, options.keep_optimizer_state, strict)
        self.task: Task | None = None
        self.class_counts: dict[str, Tensor] = {}
        self.probes: dict[str, Any] = {}
        self.loader = BatchLoader(data, model)
        obstacle = _obstacle(model, optimizers, executor)
        self.selector = ExecutorSelector(model, self.loader, example, executor, obstacle)
        self.frozen_features = FrozenFeatures(model, self.loader, self.selector)
        if is_host(model.device):
            keep_freed_memory()
            if self.selector.sample_bytes[0]:
                clients = (
                    1 if self.selector.loops else max(1, round(model.trainer.participation * len(data.clients.train)))
                )
                model.single_threaded = is_too_small_for_threads(clients * self.selector.step_bytes)


def _obstacle(model: BoundModule, optimizers: OptimizerFactory, executor: str) -> str | None:
    """Why the clients must be trained one at a time, as far as that can be told without running the module."""
    layers = list(model.module.modules())
    hooks = optimizers.hooks + model.hooks.among(TRANSFER_HOOKS)
    if len(hooks) > optimizers.stacks_schedule:
        return f"it uses {hooks[0]}"
    found = {
        "several ranks share each batch": model.sharing,
        "its optimizer evaluates the loss by itself": optimizers.needs_closure,
        "it is compiled by TorchScript": any(isinstance(layer, torch.jit.ScriptModule) for layer in layers),
        "a pretrained model gains nothing from batching": executor == "auto"
        and (model.layout.adapted or model.module.reads_text),
    }
    return next((reason for reason, holds in found.items() if holds), None)
