"""Scores say which model, split and clients they describe, and scoring changes nothing."""

import csv

import pytest
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset, TensorDataset

from plfed import FederatedDataModule
from plfed.algorithms import Ditto, FedAvg, FedAvgFT, FedPer, FedRep, Local
from tests.engine.support import Net, assert_close, datasets, federation, fit, models, normed, summary


def test_pooled_and_mean_scores_differ_and_skipped_ones_are_absent():
    model = Net(nn.Identity(), nn.Linear(2, 2, bias=False), lambda params: torch.optim.SGD(params, lr=0))
    model.head.weight.data = torch.eye(2, dtype=torch.float64)
    test = {
        name: TensorDataset(torch.tensor([[1.0, 0.0]]).repeat(size, 1), (torch.arange(size) >= right).long())
        for name, right, size in (("a", 9, 10), ("b", 45, 90))
    }
    trainer = fit(model, FederatedDataModule.from_clients(test | {"untested": test["a"]}, test=test), Ditto(), 1)
    scores = trainer.test(verbose=False)
    for kind in ("personal", "global"):
        found = [scores[f"test/{kind}/accuracy{end}"] for end in ("", "_mean", "_std", "_worst10")]
        assert found == pytest.approx([0.54, 0.70, 0.20, 0.50])
    assert scores["test/personal/loss_worst10"] > scores["test/personal/loss_mean"]
    assert not any(name.startswith(("val/", "test_last/")) for name in summary(trainer))
    with (trainer.run_dir / "clients.csv").open() as file:
        assert [row["test/personal/accuracy"] for row in csv.DictReader(file)] == ["0.9", "0.5", ""]


@pytest.mark.parametrize(
    ("algorithm", "has_global"), [(Local, False), (FedAvg, True), (FedPer, False), (FedRep, False), (Ditto, True)]
)
def test_every_client_is_scored_as_plain_pytorch_scores_it(algorithm, has_global):
    data = federation([10] * 20, eval_batch_size=3)
    trainer = fit(Net(normed()), data, algorithm(), participation=0.1)
    scores, plain = trainer.test(verbose=False), Net(normed()).eval()
    kinds = {"personal": trainer.client_state_dict} | (
        {"global": lambda _: trainer.global_state_dict()} if has_global else {}
    )
    assert {name.split("/")[1] for name in scores} == set(kinds)
    for kind, state_of in kinds.items():
        outputs = []
        for client, dataset in data.clients.test.items():
            plain.load_state_dict(state_of(client))
            outputs.append(plain(dataset.tensors[0]))
        outputs, labels = torch.cat(outputs), torch.cat([dataset.tensors[1] for dataset in data.clients.test.values()])
        assert scores[f"test/{kind}/accuracy"] == pytest.approx((outputs.argmax(1) == labels).sum().item() / 140)
        assert scores[f"test/{kind}/loss"] == pytest.approx(F.cross_entropy(outputs, labels).item(), abs=1e-12)


class Untouchable(Dataset):
    def __len__(self):
        raise AssertionError("test data was touched")

    def __getitem__(self, index):
        raise AssertionError("test data was touched")


@pytest.mark.parametrize("algorithm", [Local, FedAvg, FedPer, FedRep])
def test_fit_does_not_touch_test_data(algorithm):
    data = FederatedDataModule.from_clients(datasets(), test=dict.fromkeys(datasets(), Untouchable()), val_fraction=0.3)
    trainer = fit(Net(), data, algorithm(), enable_checkpointing=True)
    assert "val/personal/accuracy" in summary(trainer)
    with pytest.raises(AssertionError, match="touched"):
        trainer.test()


def test_the_papers_protocol_is_the_mean_of_the_last_rounds():
    model = Net()
    ends = [fit(model, federation(), FedAvg(), rounds).test(verbose=False)["test/personal/loss"] for rounds in (3, 4)]
    trainer = fit(model, federation(), FedAvg(), 4, test_last_n_rounds=2)
    assert summary(trainer)["test_last/personal/loss"] == pytest.approx(sum(ends) / 2)
    assert ["test/personal/loss" in row for row in trainer.history] == [False, False, True, True]


@pytest.mark.parametrize("algorithm", [Local, FedAvg, FedPer, FedRep, FedAvgFT])
def test_a_seed_fixes_a_run_however_often_it_is_scored(algorithm):
    model = Net(nn.Sequential(normed(), nn.Dropout(0.5)))

    def run(**options):
        torch.rand(3)
        data = FederatedDataModule.from_clients(datasets((8, 12, 20)), val=datasets((4, 4, 4), seed=2), batch_size=4)
        return models(fit(model, data, algorithm(), 3, participation=0.7, **options))

    first = run(check_val_every_n_rounds=1)
    assert_close(run(check_val_every_n_rounds=None), first, 0)
    with pytest.raises(AssertionError):
        assert_close(run(seed=1), first)


def test_regression_metrics_are_pooled_over_samples_not_averaged_over_clients():
    class Regressor(Net):
        def loss(self, output, target):
            return F.mse_loss(output, target)

        def configure_metrics(self):
            return [torchmetrics.MeanAbsoluteError(), torchmetrics.R2Score()]

    clients = {
        name: TensorDataset(torch.randn(n, 4).double(), torch.randn(n, 1).double() + n)
        for name, n in (("a", 1), ("b", 9))
    }
    model = Regressor(head=nn.Linear(6, 1))
    trainer = fit(model, FederatedDataModule.from_clients(clients, test=clients), FedAvg())
    scores = trainer.test(verbose=False)
    model.load_state_dict(trainer.global_state_dict())
    inputs, targets = map(torch.cat, zip(*(dataset.tensors for dataset in clients.values()), strict=True))
    errors = (model(inputs) - targets).detach()
    assert scores["test/personal/mean_absolute_error"] == pytest.approx(errors.abs().mean().item())
    assert scores["test/personal/r2_score"] == pytest.approx(
        1 - errors.square().mean().item() / targets.var(correction=0).item()
    )


def test_accuracy_is_absent_where_targets_are_not_classes():
    class Regressor(Net):
        def loss(self, output, target):
            return F.mse_loss(output, target)

    clients = {"a": TensorDataset(torch.randn(5, 4), torch.randn(5, 3))}
    scores = fit(Regressor(), FederatedDataModule.from_clients(clients, test=clients), FedAvg()).test(verbose=False)
    assert {name.split("/")[2].split("_")[0] for name in scores} == {"loss"}


def test_what_steps_log_is_averaged_over_samples():
    class Logging(Net):
        def __init__(self):
            super().__init__()
            self.largest = torchmetrics.MaxMetric()

        def training_step(self, batch, batch_idx):
            self.log("label", batch[1].double().mean(), prog_bar=True)
            return super().training_step(batch, batch_idx)

        def test_step(self, batch, batch_idx):
            self.largest.update(batch[0].max())
            self.log_dict({"test/label": batch[1].double().mean(), "largest": self.largest})

    data = federation(eval_batch_size=3)
    trainer = fit(Logging(), data, FedPer())
    scores = trainer.test(verbose=False)
    train, test = (
        torch.cat([d.tensors[1] for d in split.values()]).double() for split in (data.clients.train, data.clients.test)
    )
    assert trainer.history[0]["train/label"] == pytest.approx(train.mean().item())
    assert scores["test/personal/label"] == pytest.approx(test.mean().item())
    largest = [d.tensors[0].max().item() for d in data.clients.test.values()]
    assert scores["test/personal/largest_worst10"] == pytest.approx(min(largest))
