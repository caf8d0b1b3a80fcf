"""Checks the user's objects, and gets the data and the model ready under the run's seed."""

from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plfed.client import ClientModule, context_of, overrides
from plfed.cluster.ranks import Ranks
from plfed.core.algorithm import Algorithm
from plfed.core.batches import Work
from plfed.core.options import Options, Precision
from plfed.data import Clients, FederatedDataModule
from plfed.data.clients import split_batch
from plfed.metrics.outputs import tensors_in
from plfed.site.inference import task_of
from plfed.training.loader import BatchLoader
from plfed.training.module.binding import BoundModule, lent
from plfed.training.module.heads import head_layers
from plfed.training.module.stand_in import TrainerStandIn
from plfed.training.runtime import Runtime
from plfed.training.sharing import Sharing
from plfed.utils.frozen_base import check_same_base, copy_module
from plfed.utils.internals import weights_by_last_use
from plfed.utils.seeding import derive_seed, preserved_rng, seed_globals


class Setup(NamedTuple):
    """What a run, or a site of it, is made of. It starts from the ``initial`` tensors, and spills into ``folder``."""

    module: ClientModule
    data: FederatedDataModule
    clients: Clients
    algorithm: Algorithm
    options: Options
    ranks: Ranks
    folder: Path | None = None
    initial: dict[str, Tensor] | None = None


def check_arguments(data: Any, algorithm: Any) -> None:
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
    data.seed, ranks = seed, ranks.world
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
            with lent(TrainerStandIn(model, data)):
                model.build(info)
        blank = copy_module(model) if overrides(model, "setup") and getattr(data, "datamodules", None) else None
        set_up = partial(_set_up, data=data, state=torch.get_rng_state())
        is_personal = set_up(model, None)
        if callable(settle_head := getattr(model, "settle_head", None)):
            settle_head(partial(_prediction_weights, model, data))
    context_of(model).set_up_for = None
    if blank is not None and is_personal is not None:
        context_of(model).set_up_for = lambda client: set_up(copy_module(blank), client)


def _set_up(model: ClientModule, client: str | None, data: FederatedDataModule, state: Tensor) -> ClientModule | None:
    """Call the hooks that build the module. Returns it if they asked for a client's own data module."""
    context_of(model).client = client
    with preserved_rng(), lent(TrainerStandIn(model, data)) as trainer:
        torch.set_rng_state(state)
        model.setup("fit")
        model.configure_model()
    return model if trainer.read_data else None


def _prediction_weights(module: ClientModule, data: FederatedDataModule) -> list[Tensor]:
    """The weights behind what ``forward`` returns, from the last, after those that a training step passes that to."""
    model = BoundModule(TrainerStandIn(module, data, 1), next(module.parameters(), Tensor()).device, Precision())

    def watch(step: Callable[[Any], Any]) -> dict[Tensor, Any]:
        with model.rehearsal(), model.evaluating(None), torch.enable_grad(), suppress(Exception):
            _, batch = next(loader.samples([next(iter(data.clients.train.values()))]).in_order(slice(0, 1), 2))
            return weights_by_last_use(own.grad_fn for own in tensors_in(step(batch)))
        return {}  # A GAN's `forward` takes no samples, and its step needs its optimizers.

    with model.attached(), closing(loader := BatchLoader(data, model)):
        found = list(watch(lambda batch: module(module.split_batch(batch)[0])))
        trained = watch(lambda batch: module.training_step(batch, 0)) if overrides(module, "training_step") else {}
    return [own for own, use in trained.items() if set(found[:1]) <= weights_by_last_use([use]).keys()] + found


def bind_model(setup: Setup, participation: float) -> BoundModule:
    """The module for a run, which starts from ``initial`` if that fits, or else from the first rank's weights."""
    module, data, _, algorithm, options, ranks, _, initial = setup
    clip_norm, privacy = options.clip_norm, options.privacy
    if clip_norm is None and not (privacy and privacy.covers_new_clients):  # DP-SGD has its own.
        clip_norm = getattr(module, "_default_clip", None)
    trainer = TrainerStandIn(
        module, data, options.max_rounds, participation, clip_norm, options.accumulate_grad_batches, options.limits
    )
    if privacy and privacy.hides_clients:
        trainer.steps_an_epoch = 1  # A public number, in place of the average client's.
    if options.seat and "steps" in options.seat:
        trainer.steps_an_epoch = options.seat["steps"]
    shard = options.shard == "base" and ranks.replicas is not None
    model = BoundModule(trainer, ranks.device, options.precision, algorithm.moves_frozen, options.callbacks, shard)
    layout, replicas, ranks = model.layout, ranks.replicas, ranks.world
    model.sharing = replicas and Sharing(layout, model.context, replicas)
    for base in ranks.gather(layout.base_description) if ranks.size > 1 else ():  # Each rank loads its own.
        check_same_base(base, layout.base_description)
    if initial is not None and layout.fits(initial):  # The caller is the one to say how a misfit differs.
        layout.start_from(initial)
    elif ranks.size > 1:
        layout.start_from(ranks.broadcast(layout.values()))
    return model


def check_fit(algorithm: Algorithm, runtime: Runtime) -> None:
    """Refuse a model that lacks what the algorithm needs, and work by client that leaves out one who trains."""
    name = type(algorithm).__name__
    for need in algorithm.callback.needs:
        _check_need(name, need, runtime)
    if algorithm._refuses_idle_settings:
        algorithm._check_effect(runtime.layout.initial)
        if algorithm.callback.plain_steps and not runtime.optimizers.is_plain:
            raise ValueError(
                f"{name} is defined by plain gradient steps, and the model's "
                f"{type(runtime.optimizers.template).__name__} does more. Use SGD without momentum or weight "
                "decay, at a rate that suits plain SGD, such as `torch.optim.SGD(self.parameters(), lr=0.05)`."
            )
    for work in vars(algorithm.callback).values() if algorithm.aggregator._trains_clients else ():
        if isinstance(work, Work) and work.varies:
            for client in runtime.loader.data.clients.train:
                work.for_client(client, 0)


def _check_need(name: str, need: str | type, runtime: Runtime) -> None:
    model = type(module := runtime.model.module).__name__
    if isinstance(need, type) and not isinstance(module, need):
        raise TypeError(
            f"{name} needs a {need.__name__}, and got a {model}. Wrap it, as in "
            f"`{need.__name__}({model}(...))` or `--model {need.__name__} --model.body {model}`."
        )
    if not isinstance(need, type) and need not in ("classes", "features", "one head"):
        raise ValueError(f"{name} needs {need!r}. Choose among: classes, features, one head.")
    if need == "classes" and not task_of(runtime).classes:
        raise ValueError(
            f"{name} needs classes: one class index a sample, and a head that ends in a logit for each class, "
            "before any softmax. For regression or other targets choose another algorithm, such as FedPer or Ditto."
        )
    if need == "features" and not task_of(runtime).features:
        raise ValueError(
            f"{name} works on what enters the head, which in {model} is not one tensor with a row a sample. Move "
            "the split to the last linear layer."
        )
    if need == "one head" and len(head_layers(module)) > 1:
        raise ValueError(f"{name} runs the head by itself, and that of {model} is several modules. Name one.")
