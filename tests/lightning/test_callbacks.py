"""Lightning's callbacks: a copy for each client where they act on training, and one for the run where they watch."""

import lightning
import pytest
import pytorch_lightning
import torch
from lightning.pytorch import callbacks

from plfed import FederatedDataModule
from plfed.algorithms import FedAvg, Local
from plfed.cli import FederatedCLI
from tests.engine.support import assert_close, datasets, federation, fit, models
from tests.lightning import corpus
from tests.lightning.oracle import assert_as_in_lightning, by_plfed

pytestmark = [pytest.mark.filterwarnings("ignore"), pytest.mark.usefixtures("in_float64")]


class HasBackbone(corpus.Plain):
    backbone = property(lambda self: self.encoder)

    def configure_optimizers(self):
        return torch.optim.Adam([own for own in self.parameters() if own.requires_grad], 0.05)


class ScheduledBackbone(HasBackbone):
    def configure_optimizers(self):
        return [optimizer := super().configure_optimizers()], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


class Thaws(callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.encoder)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.encoder, optimizer)


class NormalizesGradients(lightning.Callback):
    def __init__(self):
        self.norms = []

    def on_before_optimizer_step(self, trainer, module, optimizer):
        self.norms.append(float(module.out.weight.grad.norm()))
        module.out.weight.grad /= sum(self.norms) / len(self.norms)

    def on_validation_epoch_end(self, trainer, module):
        module.log("val_norm", max(self.norms))


def pruning(rewinds=False, **options):
    return callbacks.ModelPruning("l1_unstructured", amount=0.2, use_lottery_ticket_hypothesis=rewinds, **options)


ACTING = {
    "own": (corpus.Plain, lambda: [NormalizesGradients()]),
    "average": (corpus.KeepsStatisticsFrozen, lambda: [callbacks.WeightAveraging()]),
    "moving average": (corpus.Plain, lambda: [callbacks.EMAWeightAveraging(decay=0.8)]),
    "pruning": (corpus.Plain, lambda: [pruning(prune_on_train_epoch_end=False)]),
    "lottery": (corpus.Plain, lambda: [pruning(True, apply_pruning=(1).__eq__, prune_on_train_epoch_end=False)]),
    "thawing": (ScheduledBackbone, lambda: [Thaws()]),
    "backbone": (HasBackbone, lambda: [callbacks.BackboneFinetuning(1)]),
}


@pytest.mark.parametrize(("kind", "make"), ACTING.values(), ids=ACTING)
def test_each_client_has_its_own_callback_across_a_resume(kind, make):
    assert_as_in_lightning(by_plfed(kind, make, resumed=True), kind, make)


@pytest.mark.parametrize("permanent", [True, False])
def test_pruning_when_an_epoch_ends_is_lightnings(permanent):
    """Without validation, which Lightning runs before that hook, and plfed after the round."""

    def make():
        return [pruning(make_pruning_permanent=permanent)]

    trainer = by_plfed(corpus.Plain, make, resumed=True, limit_val_batches=0)
    assert_as_in_lightning(trainer, corpus.Plain, make, limit_val_batches=0)


@pytest.mark.parametrize("name", ["moving average", "pruning", "backbone"])
def test_one_client_that_shares_its_model_with_no_other_trains_as_alone(name):
    module, make = ACTING[name][0](), ACTING[name][1]
    found = [models(fit(module, federation((13,), (5,)), kind(), 3, callbacks=make())) for kind in (FedAvg, Local)]
    assert_close(*found)


class Scripted(corpus.Plain):
    """Over two clients of like size, its score in each round is that of ``SCORES``. No client's own is."""

    SCORES = (5, 3, 4, 2.9, 6, 1, 1)

    def validation_step(self, batch, batch_idx):
        offset = self.current_epoch * (10 if batch[0].mean() > 50 else -10)
        self.log("my/error", self.SCORES[self.current_epoch] + offset)


def scripted(module=None, **options):
    val = {client: [(torch.full((5,), level), 0)] for client, level in (("c0", 0.0), ("c1", 99.0))}
    data = FederatedDataModule.from_clients(datasets((5, 5), (5,)), val, val)
    return fit(module or Scripted(), data, FedAvg(), 7, **options)


@pytest.mark.parametrize("package", [callbacks, pytorch_lightning.callbacks])
@pytest.mark.parametrize(
    ("options", "rounds"),
    [
        ({"patience": 1}, 3),
        ({"patience": 2}, 7),
        ({"patience": 2, "min_delta": 0.5}, 4),
        ({"patience": 2, "mode": "max"}, 3),
    ],
)
def test_early_stopping_watches_the_logged_name_over_the_federation(package, options, rounds):
    assert scripted(callbacks=package.EarlyStopping("my/error", **options), barebones=True).current_round == rounds


def test_a_modules_own_checkpoint_keeps_the_federations_best_round():
    class Configures(Scripted):
        def configure_callbacks(self):
            return [callbacks.ModelCheckpoint(), callbacks.ModelCheckpoint(monitor="my/error", mode="max")]

    trainer = scripted(Configures(), enable_checkpointing=True)
    trainer.test(ckpt_path="best", verbose=False)
    assert trainer.current_round == 5


def test_the_command_line_takes_lightnings_callbacks_beside_plfeds():
    stop = (
        "{class_path: lightning.pytorch.callbacks.EarlyStopping, init_args: {monitor: loss, min_delta: 9, patience: 1}}"
    )
    options = [f"--trainer.callbacks+={stop}", "--trainer.callbacks+=EarlyStopping", "--data.val_fraction=0.2"]
    assert FederatedCLI(["fit", *options, "--algorithm=FedAvg"]).trainer.current_round == 2


def test_those_that_only_show_or_time_change_nothing():
    kinds = "TQDMProgressBar RichProgressBar ModelSummary LearningRateMonitor DeviceStatsMonitor Timer ModelCheckpoint"
    module, idle = Scripted(), [getattr(callbacks, name)() for name in kinds.split()]
    assert_close(models(scripted(module, callbacks=idle)), models(scripted(module)), 0)


class StopsOtherwise(callbacks.EarlyStopping):
    def on_validation_end(self, trainer, module):
        pass


@pytest.mark.parametrize(
    "callback",
    [
        callbacks.StochasticWeightAveraging(0.1),
        callbacks.GradientAccumulationScheduler({1: 2}),
        callbacks.LearningRateFinder(),
        callbacks.BatchSizeFinder(),
        callbacks.SpikeDetection(),
        callbacks.Timer("00:00:01:00"),
        callbacks.EarlyStopping("my/error", stopping_threshold=1),
        StopsOtherwise("my/error"),
    ],
    ids=lambda callback: type(callback).__name__,
)
def test_what_cannot_work_is_refused_by_name(callback):
    with pytest.raises((TypeError, ValueError), match=type(callback).__name__):
        scripted(callbacks=callback)
