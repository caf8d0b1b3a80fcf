"""Checks the user's objects, and gets the data and the model ready under the run's seed."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from plfed.client import ClientModule, context_of, overrides
from plfed.cluster.ranks import Ranks
from plfed.core.algorithm import Algorithm
from plfed.data import FederatedDataModule
from plfed.data.samples.batches import split_batch
from plfed.training.module.stand_in import TrainerStandIn
from plfed.utils.frozen_base import copy_module
from plfed.utils.seeding import derive_seed, preserved_rng, seed_globals


def check_arguments(model: Any, data: Any, algorithm: Any) -> None:
    if not isinstance(model, ClientModule):
        raise TypeError(
            f"The model is a {type(model).__name__}. Subclass ClientModule, or wrap it in `plfed.models.SplitModel`."
        )
    if not isinstance(data, FederatedDataModule):
        raise TypeError(f"The data is a {type(data).__name__}. Use `FederatedDataModule.from_clients`, or a subclass.")
    if not isinstance(algorithm, Algorithm):
        raise TypeError(f"The algorithm is {algorithm!r}. Pass an instance of a class from `plfed.algorithms`.")


def adopt_state(data: FederatedDataModule, source: str, state: dict[str, Any]) -> None:
    """Make ``data`` prepare inputs as the trained run's data module did, if it is of the same class, ``source``."""
    if state and type(data).__name__ == source:
        data.load_state_dict(state)


def prepare_data(data: FederatedDataModule, seed: int, ranks: Ranks) -> None:
    """Download on one rank, then on one rank of each other node, and set up on all."""
    data.seed = seed
    with preserved_rng():
        ranks.on_first(data.prepare_data)
        if data.prepare_data_per_node:
            ranks.on_each(lambda: data.prepare_data() if ranks.rank and not ranks.fabric.local_rank else None)
        seed_globals(derive_seed(seed, "data"))
        ranks.on_each(lambda: data.setup("fit"))
    if ranks.size > 1 and len(set(ranks.gather(data.fingerprint))) > 1:
        raise ValueError("The ranks hold different data. Make it from a fixed seed, or from the data module's `seed`.")


def build_model(model: ClientModule, data: FederatedDataModule, seed: int) -> None:
    data.split_with(model.split_batch if overrides(model, "split_batch") else split_batch)
    info = data.info if overrides(model, "build") else None
    with preserved_rng():
        seed_globals(derive_seed(seed, "model"))
        if info is not None:
            if info.targets is not None:
                info.targets.counted = False
            with TrainerStandIn(model, data).lent():
                model.build(info)
        blank = copy_module(model) if overrides(model, "setup") and getattr(data, "datamodules", None) else None
        set_up = partial(_set_up, data=data, state=torch.get_rng_state())
        is_personal = set_up(model, None)
    context_of(model).set_up_for = None
    if blank is not None and is_personal is not None:
        context_of(model).set_up_for = lambda client: set_up(copy_module(blank), client)


def _set_up(model: ClientModule, client: str | None, data: FederatedDataModule, state: Tensor) -> ClientModule | None:
    """Call the hooks that build the module. Returns it if they asked for a client's own data module."""
    context_of(model).client = client
    with preserved_rng(), (trainer := TrainerStandIn(model, data)).lent():
        torch.set_rng_state(state)
        model.setup("fit")
        model.configure_model()
    return model if trainer.read_data else None
