"""Three clients whose data differs, trained together by plfed and each on its own by Lightning."""

import csv
import random
from functools import cache

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader

from plfed import FederatedDataModule, FederatedTrainer
from plfed.algorithms import Local
from plfed.callbacks import Callback
from plfed.utils.seeding import derive_seed

EPOCHS = 4
SIZES = {"a": (23, 12), "b": (17, 7), "c": (17, 9)}


def make(kind):
    torch.default_generator.manual_seed(0)
    return kind()


def loaders(kind, client, seed=0):
    module = make(kind)
    torch.default_generator.manual_seed(derive_seed(client, seed))
    collate = getattr(module, "collate", None)
    return [DataLoader(module.samples(count), 5, collate_fn=collate) for count in SIZES[client]]


def federation(kind, **seeds):
    pairs = {client: loaders(kind, client, seeds.get(client, 0)) for client in SIZES}
    return FederatedDataModule.from_clients(*({c: pair[split] for c, pair in pairs.items()} for split in (0, 1)))


@cache
def by_lightning(kind, client, callbacks=list, **options):
    """Only the seed of each step is plfed's, so that both draw the same numbers."""
    data, module = loaders(kind, client), make(kind)
    package = lightning if isinstance(module, lightning.LightningModule) else pytorch_lightning

    class SeedsEachStep(package.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seed = derive_seed(derive_seed(0, trainer.current_epoch + 1, client, 0, "train"), 0, index, "step")
            torch.default_generator.manual_seed(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)

    options |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    options |= {"enable_model_summary": False, "accelerator": "cpu", "callbacks": [SeedsEachStep(), *callbacks()]}
    trainer = package.Trainer(max_epochs=EPOCHS, **options)
    trainer.fit(module, *data)
    return dict(module.state_dict()), {name: float(value) for name, value in trainer.callback_metrics.items()}


class Killed(Callback):
    def on_round_start(self, trainer):
        if trainer.current_round == 2:
            raise InterruptedError


def by_plfed(kind, callbacks=list, resumed=False, **options):
    options |= {"accelerator": "cpu", "keep_optimizer_state": True, "enable_progress_bar": False}
    if resumed:
        first = FederatedTrainer(EPOCHS, callbacks=[Killed(), *callbacks()], checkpoint_every_n_rounds=2, **options)
        with pytest.raises(InterruptedError):
            first.fit(make(kind), federation(kind), Local())
        options["run_dir"] = first.run_dir
    trainer = FederatedTrainer(EPOCHS, callbacks=callbacks(), enable_checkpointing=resumed, **options)
    trainer.fit(make(kind), federation(kind), Local(), ckpt_path="last" if resumed else None)
    return trainer


def assert_as_in_lightning(trainer, kind, callbacks=list, **options):
    """Validation scores are each client's. A figure of training is the mean over everyone's samples."""
    runs = {client: by_lightning(kind, client, callbacks, **options) for client in SIZES}
    rows = {row["client"]: row for row in csv.DictReader((trainer.run_dir / "clients.csv").read_text().splitlines())}
    torch.testing.assert_close(dict(trainer.client_state_dicts()), {c: runs[c][0] for c in runs}, rtol=0, atol=1e-9)
    for name in runs["a"][1]:
        expected = [scores[name] for _, scores in runs.values()]
        if name.startswith("val"):
            found = [float(rows[client][f"val/personal/{name}"]) for client in runs]
        else:
            found = trainer.history[-1][f"train/{name}"]
            limit, sizes = options.get("limit_train_batches", 1.0), [int(rows[c]["train_samples"]) for c in runs]
            seen = [min(n, 5 * (limit if isinstance(limit, int) else int(limit * -(-n // 5)))) for n in sizes]
            expected = np.average(expected, weights=seen)
        assert found == pytest.approx(expected, rel=0, abs=1e-9), name
