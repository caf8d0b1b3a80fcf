"""What makes a run the run that it is, so that a checkpoint is never continued as something else."""

import inspect
import warnings
from typing import Any

from torch import nn

from plfed.backends.simulation import Simulation
from plfed.runs.migration import migrate_identity
from plfed.utils.configured import describe, differences
from plfed.utils.devices import determinism
from plfed.utils.frozen_base import check_same_base


def identify(simulation: Simulation) -> dict[str, Any]:
    """A description in two parts: what must stay ``fixed``, and what is ``advisory`` and may change with a warning."""
    return describe(_settings(simulation))


def _settings(simulation: Simulation) -> dict[str, Any]:
    settings, members = _of_module(simulation), {name: _of_module(own) for name, own in simulation.members.items()}
    if members:
        assigned = [f"{client} in member {name}" for client, name in sorted(simulation.member_names().items())]
        models = {n: own["fixed"]["model"] | {"base": (own["base"] or {}).get("sha256")} for n, own in members.items()}
        settings["fixed"]["model"] = {"tensors": ["those of a group"], "clients": assigned, "members": models}
        for key in ("hyperparameters", "optimizer", "lr_scheduler"):
            settings["advisory"][key] = {name: own["advisory"][key] for name, own in members.items()}
    return settings


def _of_module(simulation: Simulation) -> dict[str, Any]:
    layout, options, data = simulation.model.layout, simulation.options, simulation.data
    layers = (layer for layer in simulation.model.module.modules() if type(layer).__module__.startswith("torch.nn"))
    leaves = (layer for layer in layers if not list(layer.children()))
    kinds = [type(own).__name__ + (f"({own.p})" if isinstance(own, nn.Dropout) else "") for own in leaves]
    partition = {"clients": len(simulation.ids), "samples": sum(simulation.sizes), "fingerprint": data.fingerprint}
    return {
        "data_class": type(data).__name__,
        **({"seat": options.seat} if options.seat else {}),
        "base": layout.base_description,
        "fixed": {
            "seed": options.seed,
            "algorithm": simulation.algorithm,
            "corruption": options.corruption,
            "privacy": options.privacy,
            "compression": options.compression,
            **{name: value for channel in simulation.channels for name, value in channel.depends_on().items()},
            "partition": partition,
            "model": {
                "dtype": str(layout.dtype).removeprefix("torch."),
                "tensors": [f"{s.name}: {s.kind} {list(s.shape)} in {s.side}" for s in layout.slots.values()],
                "layers": kinds,
            },
        },
        "advisory": {
            "participation": options.participation,
            "clients_per_round": options.clients_per_round,
            "ranks_per_client": options.ranks_per_client,
            "dropout_rate": options.dropout_rate,
            "gradient_clip_val": options.clip_norm,
            "accumulate_grad_batches": options.accumulate_grad_batches,
            **{f"limit_{split}_batches": options.limits.get(split) for split in ("train", "val", "test")},
            "keep_optimizer_state": options.keep_optimizer_state,
            "precision": simulation.model.precision.name,
            "deterministic": determinism(),
            "batch_size": data.batch_size,
            "augment": data.augment,
            "hyperparameters": simulation.model.module.hparams,
            "optimizer": simulation.runtime.optimizers.template,
            "lr_scheduler": _scheduler(next(iter(simulation.runtime.optimizers.schedulers), None)),
        },
    }


def _scheduler(scheduler: Any) -> Any:
    """A scheduler's class, and the numbers that it was made with."""
    if scheduler is None:
        return None
    arguments = inspect.signature(type(scheduler)).parameters.keys() - {"last_epoch"}
    numbers = {k: v for k, v in vars(scheduler).items() if k in arguments and isinstance(v, int | float)}
    return {"class": type(scheduler).__name__, **numbers}


def check_same_run(saved: dict[str, Any], simulation: Simulation, training: bool) -> list[str]:
    """Refuse another run. Returns the settings that have changed, if it is ``training``."""
    settings = _settings(simulation)
    current, saved = describe(settings), migrate_identity(saved, settings)
    check_same_base(saved.get("base"), current["base"])
    if changes := differences(saved["fixed"], current["fixed"]):
        hint = "Use the run's own settings (its config.yaml), or start afresh in another `run_dir`"
        raise ValueError(f"The checkpoint is from a different run: {'; '.join(changes[:6])}. {hint}.")
    if training and (changes := differences(saved["advisory"], current["advisory"])):
        warnings.warn(f"The run continues with other settings: {'; '.join(changes)}.", stacklevel=1)
    return changes
