"""Checks the user's objects, and gets the data and the model ready under the run's seed."""

from typing import Any

from plfed.client import ClientModule, overrides
from plfed.cluster.ranks import Ranks
from plfed.core.algorithm import Algorithm
from plfed.data import FederatedDataModule
from plfed.data.samples.batches import split_batch
from plfed.training.module.hooks import warn_of_uncalled_hooks
from plfed.training.module.stand_in import TrainerStandIn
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
    if not model.automatic_optimization:
        raise ValueError(
            "Manual optimization is not supported. Return the loss, or put the local loop in a ClientCallback."
        )
    warn_of_uncalled_hooks(model)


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
    with preserved_rng(), TrainerStandIn(model, data).lent():
        seed_globals(derive_seed(seed, "model"))
        if info is not None:
            if info.targets is not None:
                info.targets.counted = False
            model.build(info)
        model.setup("fit")
        model.configure_model()
