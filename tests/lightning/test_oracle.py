"""With one client, R rounds give the weights and the logged scores of Lightning's own trainer after R epochs."""

import random

import lightning
import numpy as np
import pytest
import pytorch_lightning
import torch
from torch.utils.data import DataLoader

from plfed import FederatedDataModule, FederatedTrainer
from plfed.algorithms import Local
from plfed.models import SplitModel
from plfed.utils.seeding import derive_seed
from tests.lightning.corpus import CORPUS, GradientHooks, OneCycle, PlateauAndDecay, WarmUpByStep

EPOCHS = 4
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(autouse=True)
def in_float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


def make(kind):
    torch.manual_seed(0)
    module = kind()
    collate = getattr(module, "collate", None)
    return module, *(DataLoader(module.samples(count), 5, collate_fn=collate) for count in (23, 12))


def by_lightning(kind, clip=None):
    """Only the seed of each step is plfed's, so that both draw the same numbers."""
    module, train, val = make(kind)
    package = lightning if isinstance(module, lightning.LightningModule) else pytorch_lightning

    class SeedsEachStep(package.Callback):
        def on_train_batch_start(self, trainer, module, batch, index):
            seed = derive_seed(derive_seed(0, trainer.current_epoch + 1, "only", 0, "train"), 0, index, "step")
            torch.manual_seed(seed)
            np.random.seed(seed % 2**32)
            random.seed(seed)

    options = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "num_sanity_val_steps": 0}
    options |= {"enable_model_summary": False, "accelerator": "cpu", "gradient_clip_val": clip}
    trainer = package.Trainer(max_epochs=EPOCHS, callbacks=SeedsEachStep(), **options)
    trainer.fit(module, train, val)
    return module.state_dict(), trainer.callback_metrics


def by_plfed(kind, rounds=EPOCHS, ckpt_path=None, **options):
    module, train, val = make(kind)
    trainer = FederatedTrainer(rounds, accelerator="cpu", keep_optimizer_state=True, **options)
    data = FederatedDataModule.from_clients({"only": train}, {"only": val})
    trainer.fit(SplitModel(module), data, Local(), ckpt_path=ckpt_path)
    return trainer


def assert_same(trainer, expected):
    weights, scores = expected
    torch.testing.assert_close(trainer.client_state_dict("only"), dict(weights), rtol=0, atol=1e-9)
    for name, value in scores.items():
        found = trainer.history[-1][("val/personal/" if name.startswith("val") else "train/") + name]
        assert found == pytest.approx(float(value), rel=0, abs=1e-9), name


def test_the_corpus_is_large():
    assert len(CORPUS) >= 25


@pytest.mark.parametrize("kind", CORPUS)
def test_a_module_trains_and_logs_as_in_lightning(kind):
    expected = by_lightning(kind)
    for executor in ("auto", "loop"):
        assert_same(by_plfed(kind, executor=executor, barebones=True), expected)


@pytest.mark.parametrize("kind", [CORPUS[0], OneCycle])
def test_the_trainers_clipping_is_lightnings(kind):
    assert_same(by_plfed(kind, gradient_clip_val=0.1, barebones=True), by_lightning(kind, clip=0.1))


@pytest.mark.parametrize("kind", [WarmUpByStep, PlateauAndDecay, GradientHooks])
def test_a_resumed_run_goes_on_with_each_clients_schedule(kind):
    by_plfed(kind, 2, run_dir="run", enable_progress_bar=False)
    assert_same(by_plfed(kind, ckpt_path="last", run_dir="run", enable_progress_bar=False), by_lightning(kind))
