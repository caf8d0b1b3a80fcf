"""A LightningModule goes straight into every command, and its head is the layer that makes its prediction."""

import logging

import lightning
import pytest
import torch
from torch import nn
from torch.nn import functional as F

from plfed import FederatedTrainer
from plfed.algorithms import FedAvg, FedPer, KNNPer, Local
from plfed.cli import FederatedCLI
from plfed.export import export_models, load_export
from plfed.models import SplitModel
from plfed.study import compare
from tests.cli.test_docs import follow
from tests.engine.support import assert_close, federation, fit, models
from tests.lightning import corpus, stateful

pytestmark = pytest.mark.filterwarnings("ignore")


class SpareLayer(corpus.Plain):
    def __init__(self):
        super().__init__()
        self.spare = nn.Linear(8, 2)


class DefinedBackwards(corpus.Plain):
    def __init__(self):
        super().__init__()
        encoder = self.encoder
        del self.encoder
        self.encoder = encoder


class AuxiliaryLoss(SpareLayer):
    def compute_loss(self, batch):
        return super().compute_loss(batch) + self.spare(self.encoder(batch[0])).square().mean()


class PenalizesItsBody(SpareLayer):
    def compute_loss(self, batch):
        return super().compute_loss(batch) + self.encoder[0].weight.square().sum() + self.spare.weight.sum()


class ForwardGivesFeatures(SpareLayer):
    def forward(self, x):
        return self.encoder(x)

    def compute_loss(self, batch):
        return F.cross_entropy(F.linear(self(batch[0]), self.out.weight), batch[1])


class WithoutForward(SpareLayer):
    forward = lightning.LightningModule.forward

    def compute_loss(self, batch):
        return F.cross_entropy(self.out(self.encoder(batch[0])), batch[1])


class BuildsLate(corpus.Plain):
    def __init__(self):
        super().__init__()
        del self.encoder, self.out

    def setup(self, stage):
        self.out, self.encoder = nn.Linear(8, 3), nn.Linear(5, 8)


class Tied(corpus.Plain):
    def __init__(self):
        super().__init__()
        self.encoder, self.out = nn.Linear(5, 5), nn.Linear(5, 5)
        self.out.weight = self.encoder.weight


class ForDigits(corpus.OtherPackage):
    def __init__(self, width: int = 4):
        super().__init__()
        self.out, self.encoder = nn.Linear(width, 10), nn.Sequential(nn.Flatten(), nn.Linear(64, width))


def data(**options):
    return federation((6, 9, 7), (5,), **options)


@pytest.mark.parametrize(
    "kind",
    [SpareLayer, DefinedBackwards, AuxiliaryLoss, PenalizesItsBody, ForwardGivesFeatures, WithoutForward, BuildsLate],
)
def test_the_head_is_the_layer_that_makes_the_prediction(kind):
    shared = fit(module := kind(), data(), FedPer(), 1, barebones=True).global_state_dict()
    assert module.state_dict().keys() - shared.keys() == {"out.weight", "out.bias"}


def test_a_frozen_body_is_all_but_that_layer():
    found = models(fit(SplitModel(module := SpareLayer(), freeze_body=True), data(), Local(), 1))["c0"]
    assert {key for key, own in module.state_dict().items() if not own.equal(found[key])} == {"out.weight", "out.bias"}


def test_a_tied_layer_is_no_head():
    assert fit(Tied(), data(), FedAvg(), 1).current_round == 1
    with pytest.raises(ValueError, match="head"):
        fit(Tied(), data(), FedPer(), 1)


def test_the_run_says_which_layers_are_shared(caplog):
    with caplog.at_level(logging.INFO, "plfed"):
        fit(stateful.GAN(), data(batch_size=20), FedPer(), 1)
        fit(SpareLayer(), data(), FedPer(), 1)
    assert "Shared layers: encoder, generator. Never shared: out." in caplog.messages
    assert "Shared layers: encoder, spare. Never shared: out." in caplog.messages


def test_a_stored_run_keeps_the_head_that_it_was_trained_with(monkeypatch):
    with monkeypatch.context() as earlier:
        earlier.setattr("plfed.runs.migration.REVISION", 1)
        stored = fit(SpareLayer(), data(), FedPer(), enable_checkpointing=True)
    assert "spare.weight" not in stored.global_state_dict()
    (reopened := FederatedTrainer(accelerator="cpu")).load(SpareLayer(), data(), FedPer(), stored.run_dir)
    assert_close(models(reopened), models(stored), 0)


def test_it_is_tested_adapted_and_exported():
    module, inputs = SpareLayer(), torch.randn(4, 5)
    trainer = fit(module, data(), KNNPer())
    assert trainer.test(module, verbose=False) == trainer.test(SpareLayer(), verbose=False)
    assert trainer.adapt(module, federation((8,), (5,)), verbose=False)["new/personal/val_loss"] > 0
    export_models(trainer, "export", include_samples=True)
    assert_close(load_export("export", SpareLayer()).outputs("c1", inputs), trainer.predict("c1", inputs), 1e-6)


def test_it_is_compared():
    options = {"seeds": 1, "output": "study", "max_rounds": 1, "metric": "val_loss", "mode": "min"}
    assert len(compare(SpareLayer(), data(), [Local(), FedPer()], **options).table) == 2


def test_it_is_named_on_the_command_line():
    options = [f"--model={__name__}.ForDigits", "--model.width=3", "--trainer.max_rounds=1", "--trainer.run_dir=run"]
    trainer = FederatedCLI(["fit", *options, "--algorithm=FedPer", "--lr_scheduler=ConstantLR"]).trainer
    assert list(trainer.global_state_dict()) == ["encoder.1.weight", "encoder.1.bias"]
    export_models(trainer, "export", [client := trainer.client_models().ids[0]])
    assert_close(load_export("export", trust_code=True).model(client).state_dict(), trainer.client_state_dict(client))


def test_the_page():
    follow("your-own-model.md")
