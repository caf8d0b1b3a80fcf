"""Everything that it takes to run one model on one device."""

import os
from typing import Any

import torch
from torch import Tensor

from plfed.core.algorithm import Algorithm
from plfed.core.messages import Task
from plfed.core.options import Options
from plfed.data import FederatedDataModule
from plfed.data.samples.loaders import TRANSFER_HOOKS
from plfed.training.frozen_features import FrozenFeatures
from plfed.training.loader import BatchLoader
from plfed.training.module.binding import BoundModule
from plfed.training.optimization.optimizers import OptimizerFactory
from plfed.training.selection import ExecutorSelector
from plfed.utils.devices import is_host

# Of weights and activations in one step. Smaller ones gain nothing from threads, and wait for any that is kept busy.
LEAST_BYTES_FOR_THREADS = 4_000_000


class Runtime:
    """Owns a run's model, loader and optimizers. The model must be attached while this is made.

    The executors are tried on ``example``, which is one client's training data.

    Attributes:
        task: What a pass over a sample has shown, once it is asked for.
        class_counts: Each client's samples of each class, likewise.
        probes: What each scoring step's output has turned out to hold.
        directions: Whether higher is better, for each score so far. A metric that a step logs declares that only then.
    """

    def __init__(
        self, model: BoundModule, data: FederatedDataModule, example: Any, options: Options, algorithm: Algorithm
    ) -> None:
        model.prepare(lambda: model.hooks("setup", "fit"))
        self.model, self.layout, self.clip_norm = model, model.layout, model.trainer.gradient_clip_val
        self.optimizers = OptimizerFactory(model, algorithm, options.keep_optimizer_state)
        self.task: Task | None = None
        self.class_counts: dict[str, Tensor] = {}
        self.probes: dict[str, Any] = {}
        self.directions: dict[str, bool | None] = {}
        self.stacks_scoring, self.warned = True, set[Any]()
        self.loader = BatchLoader(data, model)
        obstacle = _obstacle(model, self.optimizers, options.executor)
        self.selector = selector = ExecutorSelector(model, self.loader, example, options.executor, obstacle)
        self.frozen_features = FrozenFeatures(model, self.loader, selector)
        if is_host(model.device):
            # glibc keeps freed blocks up to the largest that it has seen, under 32 MiB. That spares steps page faults.
            torch.empty(31 * 2**20, dtype=torch.uint8)
            clients = 1 if selector.loops else max(1, round(model.trainer.participation * len(data.clients.train)))
            is_small = clients * selector.step_bytes < LEAST_BYTES_FOR_THREADS
            cores, is_chosen = os.cpu_count() or 1, {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys()
            is_default = not is_chosen and torch.get_num_threads() in (cores, cores // 2)  # torch takes one a core.
            model.single_threaded = is_small and is_default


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
