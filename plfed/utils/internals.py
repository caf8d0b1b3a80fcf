"""Every private name of torch, Lightning and their kin that plfed relies on. Each has a test of its own."""

import sys
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import FunctionType, MethodType
from typing import Any
from unittest.mock import patch

import torch
from jsonargparse._common import parsing_settings
from jsonargparse._deprecated import JsonargparseDeprecationWarning as ParserNotice
from lightning.pytorch import LightningModule
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger
from torch import Tensor, nn
from torch._C import _functorch as functorch
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.conv import _ConvNd as Convolution
from torch.optim.optimizer import _global_optimizer_post_hooks, _global_optimizer_pre_hooks
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map, tree_map_only
from torchmetrics import Metric, MetricCollection
from torchmetrics.utilities import dim_zero_cat

__all__ = ["BatchNorm", "Convolution", "ParserNotice", "tree_flatten", "tree_leaves", "tree_map", "tree_map_only"]


BOOKKEEPING = frozenset(vars(LightningModule())) - frozenset(vars(nn.Module())) | {
    *("training", "_is_full_backward_hook", "_flat_weights", "_flat_weight_refs", "_context", "_hparams_initial")
}
"""The attributes that torch, Lightning and plfed keep on a layer for themselves."""


def weights_by_last_use(nodes: Iterable[Any]) -> dict[Tensor, Any]:
    """The leaves of the autograd graph behind ``nodes``, each with the last node that takes it, from the latest."""
    waiting = list(seen := set(filter(None, nodes)))
    for node in waiting:
        waiting += (new := {child for child, _ in node.next_functions if child is not None} - seen)
        seen |= new
    found: dict[Tensor, Any] = {}
    for node in sorted(seen, key=lambda node: -node._sequence_nr()):
        for child, _ in node.next_functions:
            leaf = child.next_functions[0][0] if type(child).__name__ == "TBackward0" else child  # As in `F.linear`.
            if hasattr(leaf, "variable"):
                found.setdefault(leaf.variable, node)
    return found


def parameter_table(layer: nn.Module) -> dict[str, Any]:
    """The dict that ``layer`` reads its own parameters from. Any tensor may be put in it."""
    return layer._parameters


def buffer_table(layer: nn.Module) -> dict[str, Any]:
    return layer._buffers


def child_table(layer: nn.Module) -> dict[str, Any]:
    """The children by name. Unlike ``named_children``, it lists a layer that is used twice under both names."""
    return layer._modules


def set_child_table(layer: nn.Module, children: dict[str, Any]) -> None:
    layer._modules = children


def has_hooks(layer: nn.Module) -> bool:
    """Whether calling ``layer`` may do more than its class's ``forward``."""
    hooks = layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or layer._backward_pre_hooks
    return bool(hooks) or "forward" in vars(layer)


def has_backward_hooks(layer: nn.Module) -> bool:
    return bool(layer._backward_hooks or layer._backward_pre_hooks)


def refresh_flat_weights(layer: nn.RNNBase) -> None:
    """Make a recurrent layer's list of weights follow its parameter table."""
    layer._update_flat_weights()


def report_placement(module: Any, device: torch.device, dtype: Any) -> None:
    """Set what ``module.device`` and ``module.dtype`` answer, without moving a tensor."""
    module._device, module._dtype = device, dtype


def attached_trainer(module: Any) -> Any:
    """``module.trainer``, or ``None`` where that would raise."""
    return module._trainer


def has_tensor_hooks(tensor: Tensor) -> bool:
    """Whether ``register_hook`` or ``register_post_accumulate_grad_hook`` was called."""
    return bool(tensor._backward_hooks or tensor._post_accumulate_grad_hooks)


def as_lightning_optimizer(optimizer: Any, strategy: Any, module: nn.Module) -> Any:
    """What ``module.optimizers()`` gives, in the module's own package. Its steps go to ``strategy.optimizer_step``."""
    base = next(kind for kind in reversed(type(module).__mro__) if kind.__name__ == "LightningModule")
    return sys.modules[base.__module__].LightningOptimizer._to_lightning_optimizer(optimizer, strategy)


def version_of(tensor: Tensor) -> int:
    """A number that grows whenever ``tensor`` is changed in place."""
    return tensor._version


def is_stacked(tensor: Tensor) -> bool:
    """Whether ``tensor`` is one that ``vmap`` made, which stands for a row of each client."""
    return functorch.is_batchedtensor(tensor)


def vmap_level() -> int:
    """How many transforms of ``torch.func`` are at work."""
    return functorch.maybe_current_level() or 0


def vmap_size() -> int:
    return functorch.CVmapInterpreterPtr(functorch.peek_interpreter_stack()).batchSize()


def remove_client_dimension(tensor: Tensor, level: int, size: int) -> Tensor:
    """The rows that a tensor of ``vmap`` stands for. Any other tensor is repeated."""
    return functorch._remove_batch_dim(tensor, level, size, 0)


def add_client_dimension(rows: Tensor, level: int) -> Tensor:
    return functorch._add_batch_dim(rows, 0, level)


class outside_vmap:
    """Within ``vmap``, a block whose operations run as they would outside it."""

    def __enter__(self) -> None:
        self._layer = functorch.pop_dynamic_layer_stack()

    def __exit__(self, *_: Any) -> None:
        functorch.push_dynamic_layer_stack(self._layer)


def seen_through(function: Any) -> Callable[..., Any]:
    """A function of ``torch.nn.functional`` that does not hand itself to a mode, which then sees the calls inside."""
    names = function.__globals__ | {"has_torch_function": lambda _: False}
    return FunctionType(function.__code__, names, function.__name__, function.__defaults__)


def note_step(optimizer: Any) -> None:
    """Spare a scheduler the warning that its optimizer has not stepped yet."""
    optimizer._opt_called = True


def unprofiled_step(optimizer: Any) -> Callable[..., Any]:
    """``optimizer.step``, without the wrapper that tells the profiler and the hooks, where it has none of those."""
    step, own = type(optimizer).step, vars(optimizer).get("step")
    is_changed = own and not (hasattr(own, "_wrapped_by_lr_sched") and own.__wrapped__ is step)
    is_hooked = has_step_hooks(optimizer) or _global_optimizer_pre_hooks or _global_optimizer_post_hooks
    if is_changed or is_hooked or not type(optimizer).__module__.startswith("torch.optim"):
        return optimizer.step
    note_step(optimizer)
    return MethodType(step.__wrapped__, optimizer)


def has_step_hooks(optimizer: Any) -> bool:
    return bool(optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks)


def suggest_run_id(logger: MLFlowLogger | WandbLogger, run_id: str) -> None:
    """Make ``logger`` continue that run, unless it has been given a run or has started one."""
    if isinstance(logger, MLFlowLogger):
        logger._run_id = logger._run_id or run_id
    elif logger._experiment is None and not logger._wandb_init.get("id"):
        logger._wandb_init["id"] = run_id


def leave_run(logger: MLFlowLogger | WandbLogger) -> None:
    """Make ``logger`` open a run anew when it is next used. W&B's keeps an id that it was made with."""
    if isinstance(logger, MLFlowLogger):
        logger._run_id, logger._initialized = None, False
    else:
        logger._experiment, logger._wandb_init["id"] = None, logger._id


def is_in_run(logger: MLFlowLogger | WandbLogger) -> bool:
    return (logger._run_id if isinstance(logger, MLFlowLogger) else logger._experiment) is not None


def mlflow_client(logger: MLFlowLogger) -> Any:
    """The logger's client. ``logger.experiment`` is the same, but starts a run."""
    return logger._mlflow_client


def keep_on_rank(metric: Metric) -> None:
    """Stop ``compute`` from syncing over ranks, which are busy with other clients."""
    metric.sync_on_compute = metric._to_sync = False


def ungroup(collection: MetricCollection) -> None:
    """Make ``collection`` update each of its metrics, and share no state among them."""
    collection._enable_compute_groups, collection._groups_checked, collection._groups = False, False, {}


def merge_states(metric: Metric, states: list[dict[str, Any]]) -> None:
    """Set ``metric`` to the combination of some ``metric_state``, as a sync over that many ranks would."""
    for name, reduce in metric._reductions.items():
        values = [state[name] for state in states]
        if isinstance(values[0], list):
            setattr(metric, name, [item for value in values for item in value])
        elif len(values) == 1 or reduce is dim_zero_cat:
            setattr(metric, name, values[0] if len(values) == 1 else dim_zero_cat(values))
        else:
            setattr(metric, name, reduce(torch.stack(values)) if callable(reduce) else torch.stack(values))
    metric._update_count, metric._computed = len(states), None


def saved_metric(metric: Metric) -> tuple[dict[str, Any], int]:
    return dict(metric.metric_state), metric._update_count


def load_metric(metric: Metric, saved: tuple[dict[str, Any], int]) -> None:
    """Undo :func:`saved_metric`."""
    for name, state in saved[0].items():
        setattr(metric, name, tree_map_only(Tensor, lambda tensor: tensor.to(metric.device), state))
    metric._update_count, metric._computed = saved[1], None


def relu_backward(gradient: Tensor, inputs: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward.default(gradient, inputs, 0)


def assert_later(condition: Tensor, message: str) -> None:
    """Fail when the device reaches a false ``condition``, so that the host need not wait for it."""
    torch._assert_async(condition, message)


def hyperparameter_entries(module: Any) -> dict[str, Any]:
    """What Lightning's checkpoints hold of ``save_hyperparameters``."""
    return {"hyper_parameters": dict(module.hparams), "hparams_name": getattr(module, "_hparams_name", None)}


def restored_parsing_settings() -> AbstractContextManager[Any]:
    """Undo whatever the block gives to jsonargparse's ``set_parsing_settings``."""
    return patch.dict(parsing_settings)


def stop_workers(loader: Any) -> None:
    """End a ``DataLoader``'s persistent workers, if it has any, although a traceback may still refer to it."""
    if loader is not None and loader._iterator is not None:
        loader._iterator._shutdown_workers()
