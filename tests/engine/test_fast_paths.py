"""Metric objects, schedulers of steps and private gradients are batched, and give what one client at a time gives."""

from collections import UserList

import pytest
import torch
import torchmetrics as tm
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adagrad, Adam, AdamW, RMSprop, lr_scheduler

from plfed import FederatedDataModule
from plfed.algorithms import Ditto, FedAvg, FedRep
from plfed.privacy import SamplePrivacy, dpsgd
from tests.engine.support import Net, assert_close, datasets, federation, fit, models, summary


def assert_as_eager(make, algorithm, executor="batched", **options):
    """Half the clients take part in a round, so that they stand at different steps."""
    found = []
    for asked in ("auto", "loop"):
        torch.manual_seed(0)
        trainer = fit(make(), federation(), algorithm, 4, executor=asked, run_dir=asked, participation=0.6, **options)
        rows = [{name: value for name, value in row.items() if name != "seconds"} for row in trainer.history]
        found.append((models(trainer), rows, summary(trainer)["executor"]))
    assert found[0][2] == executor
    assert_close(found[0][0], found[1][0], 1e-9)
    for row, expected in zip(found[0][1], found[1][1], strict=True):
        assert row == pytest.approx(expected, abs=1e-6, nan_ok=True)  # A metric's state is float32.


SCHEDULES = {
    "warm-up": lambda optimizer, _: lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 7)),
    "cycle": lambda optimizer, total: lr_scheduler.OneCycleLR(optimizer, [0.1, 0.02], total_steps=total + 3),
    "cosine": lambda optimizer, total: lr_scheduler.CosineAnnealingLR(optimizer, total),
}
OPTIMIZERS = {
    "sgd": lambda groups: SGD(groups, 0.1, momentum=0.9, weight_decay=0.01),
    "adam": lambda groups: Adam(groups, 0.01, weight_decay=0.01),
    "adamw": lambda groups: AdamW(groups, 0.01),
    "rmsprop": lambda groups: RMSprop(groups, 0.01, momentum=0.5),
    "nesterov": lambda groups: SGD(groups, 0.1, momentum=0.9, nesterov=True),
    "adagrad": lambda groups: Adagrad(groups, 0.05),
}


@pytest.mark.parametrize(
    ("schedule", "optimizer"),
    [*(("cycle", own) for own in list(OPTIMIZERS)[:5]), ("warm-up", "adamw"), ("cosine", "adagrad")],
)
def test_each_client_follows_its_own_schedule(schedule, optimizer):
    class Scheduled(Net):
        def configure_optimizers(self):
            made = OPTIMIZERS[optimizer]([{"params": self.body.parameters()}, {"params": self.head.parameters()}])
            scheduler = SCHEDULES[schedule](made, self.trainer.estimated_stepping_batches)
            return [made], [{"scheduler": scheduler, "interval": "step"}]

    algorithm = FedRep(head_epochs=2) if optimizer == "adam" else Ditto() if optimizer == "sgd" else FedAvg(epochs=2)
    assert_as_eager(Scheduled, algorithm, keep_optimizer_state=optimizer != "adamw")


def logs_objects(self, logits, labels, loss):
    self.accuracy(logits, labels)
    self.mean.update(loss, weight=len(labels))
    self.log_dict({"accuracy": self.accuracy, "mean": self.mean})


def logs_a_collection(self, logits, labels, loss):
    self.both(logits, labels)
    self.log_dict(self.both)


def logs_batch_values(self, logits, labels, loss):
    self.log_dict(self.both(logits, labels) | {"mean": self.mean(loss)})


def logs_what_depends_on_batches(self, logits, labels, loss):
    self.binary(2 * logits[:, 0] + 0.5, labels % 2)  # Some batches lie between 0 and 1, and so count as probabilities.
    self.running(loss)
    self.log_dict({"binary": self.binary, "running": self.running})


def logs_a_running_total(self, logits, labels, loss):
    self.mean.update(loss)
    self.log("mean", self.mean.compute())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "measure", [logs_objects, logs_a_collection, logs_batch_values, logs_what_depends_on_batches, logs_a_running_total]
)
def test_each_client_has_its_own_metrics(measure):
    class Measures(Net):
        def __init__(self):
            super().__init__()
            self.accuracy, self.mean = tm.Accuracy("multiclass", num_classes=3), tm.MeanMetric()
            self.both = tm.MetricCollection([kind("multiclass", num_classes=3) for kind in (tm.F1Score, tm.AUROC)])
            self.binary, self.running = tm.Accuracy("binary"), tm.RunningMean(2)

        def training_step(self, batch, batch_idx):
            loss = F.cross_entropy(logits := self(batch[0]), batch[1])
            measure(self, logits, batch[1], loss)
            return loss

    assert_as_eager(Measures, FedAvg(epochs=2), "loop" if measure is logs_a_running_total else "batched")


class Mixed(nn.Module):
    def __init__(self, reads_weight):
        super().__init__()
        self.first, self.norm, self.twice = nn.Linear(2, 3, bias=False), nn.LayerNorm(6), nn.Linear(6, 6)
        self.reads_weight = reads_weight

    def forward(self, x):
        x = F.dropout(self.norm(self.first(x.view(-1, 2, 2)).flatten(1)), 0.3, self.training)
        return self.twice(self.twice(x).tanh()) / (self.twice.weight.detach().norm() if self.reads_weight else 1)


@pytest.mark.parametrize("reads_weight", [False, True])
def test_a_cohorts_private_gradients_are_those_of_each_sample_alone(reads_weight, monkeypatch):
    passes, together = [], dpsgd.per_sample
    monkeypatch.setattr(dpsgd, "per_sample", lambda *given: passes.append(found := together(*given)) or found)
    privacy = SamplePrivacy(0.3, noise_multiplier=0.5, noise_seed=1)
    assert_as_eager(lambda: Net(Mixed(reads_weight)), FedAvg(), privacy=privacy)
    assert bool(passes) != reads_weight


@pytest.mark.parametrize("ragged", [False, True])
def test_a_list_of_samples_gives_the_batches_of_any_other_dataset(ragged):
    class Padded(Net):
        def training_step(self, batch, batch_idx):
            assert type(batch) is list  # As a DataLoader gives it.
            return super().training_step((batch[0][:, :4], batch[1]), batch_idx)

    def trained(kind):
        rows = {client: [(x, int(y)) for x, y in own] for client, own in datasets().items()}
        rows = {c: [(F.pad(x, (0, ragged * i)), y) for i, (x, y) in enumerate(own)] for c, own in rows.items()}
        data = FederatedDataModule.from_clients(
            {c: kind(own) for c, own in rows.items()}, batch_size=1 if ragged else 5
        )
        torch.manual_seed(0)
        return models(fit(Padded(), data, FedAvg()))

    assert_close(trained(list), trained(UserList))
