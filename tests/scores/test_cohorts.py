"""Scoring many clients at once, or on several ranks, gives the scores of one client at a time."""

import random
import warnings

import pytest
import torch
import torchmetrics as tm
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset
from torchmetrics.functional.classification import binary_auroc

from plfed import FederatedDataModule
from plfed.algorithms import Ditto, FedAvg, FedPer, Local
from plfed.metrics import metrics_by_name
from tests.cluster.forks import Job
from tests.engine.support import Net, convolutional, datasets, fit, normed
from tests.scores.modules import make
from tests.scores.support import Echo, scored, untrained

pytestmark = pytest.mark.filterwarnings("ignore:Some test scores are undefined")

SIZES = (3, 9, 4, 9, 1, 12, 4, 7)


class Scored(Net):
    def loss(self, output, target):
        self.log("largest", output.max(), reduce_fx="max")
        self.log("batches", 1, reduce_fx="sum")
        return super().loss(output, target)

    def configure_metrics(self):
        others = {
            "kappa": tm.CohenKappa("multiclass", num_classes=3),
            "hinge": tm.HingeLoss("multiclass", num_classes=3),
        }
        return metrics_by_name(["accuracy", "f1", "auroc", "ece"]) | others


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.inner, self.function = nn.Linear(4, 6), function

    def forward(self, inputs):
        return self.function(self.inner(inputs))


class Recurrent(nn.GRU):
    def forward(self, inputs):
        return super().forward(inputs)[0][:, -1]


BODIES = {
    "batch norm and dropout": (lambda: nn.Sequential(normed(), nn.Dropout()), (4,)),
    "convolution": (convolutional, (2, 4, 4)),
    "recurrent": (lambda: Recurrent(4, 6, batch_first=True), (3, 4)),
    "frozen": (lambda: nn.Linear(4, 6).requires_grad_(False), (4,)),
    "centred on its batch": (lambda: Function(lambda x: x - x.mean(0)), (4,)),
    "branches on its values": (lambda: Function(lambda x: x if x.sum() > 0 else -x), (4,)),
    "drops values when scored": (lambda: Function(F.dropout), (4,)),
    "draws from Python": (lambda: Function(lambda x: x * random.random()), (4,)),
}


def assert_same(found, expected):
    assert found[0] == pytest.approx(expected[0], abs=1e-10)
    for client, row in expected[1].items():
        assert found[1][client] == pytest.approx(row, abs=1e-10)


@pytest.mark.parametrize(
    ("name", "algorithm"), [*((name, Ditto) for name in BODIES), ("convolution", FedPer), ("recurrent", FedAvg)]
)
def test_a_cohort_is_scored_as_its_clients_are_one_by_one(name, algorithm):
    body, shape = BODIES[name]
    model, found = Scored(body()), []
    for executor in ("auto", "loop"):
        splits = datasets([4] * len(SIZES), shape), None, datasets(SIZES, shape, seed=1)
        trainer = fit(
            model, FederatedDataModule.from_clients(*splits, eval_batch_size=4), algorithm(), 1, executor=executor
        )
        found.append([scored(trainer, kind) for kind in ("personal", "global")])
    for kind in zip(*found, strict=True):
        assert_same(*kind)
    assert found[0][0][0]["batches"] == 15


def test_clients_whose_batches_are_of_one_size_take_one_call_between_them():
    calls = []
    trainer = untrained(Net(Function(lambda x: calls.append(len(x)) or x)), datasets([7, 4, 4, 3] * 9), Local)
    trainer.test(verbose=False)
    calls.clear()
    trainer.test(verbose=False)
    assert calls == [4, 3, 3]


def on_ranks(devices):
    """Several modules' scores. With a single client to test, one of two ranks has nothing to do."""
    found = {}
    for name in ("MetricObjects", "ComputedAtTheEnd", "BestSoFar", "OutputsInLists", "BatchHooks", "Counters"):
        module, model = make(name, wrapped=True)
        sites = {client: module.samples(size, size) for client, size in zip("abc", (12, 8, 5), strict=True)}
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            trainer = untrained(model, sites, Local, devices=devices)
            found[name] = [trainer.test(verbose=False) for _ in range(2)][-1]
    found["warnings"] = " ".join(str(warning.message) for warning in caught)
    for name, sizes in {"several": SIZES, "one": (9,)}.items():
        torch.manual_seed(0)
        data = FederatedDataModule.from_clients(datasets(SIZES), test=datasets(sizes, seed=1))
        found[name] = fit(Scored(), data, Ditto(), 1, devices=devices).test(verbose=False)
    return found


def test_two_ranks_give_the_scores_of_one_or_name_what_they_cannot_pool():
    job, expected = Job(on_ranks, 2, size=2), on_ranks(1)
    del expected["warnings"]
    expected["Counters"] = {name: value for name, value in expected["Counters"].items() if "_" in name}
    for found in job.results():
        assert "The steps change `self.meter." in found["warnings"]
        for name, scores in expected.items():
            assert found[name] == pytest.approx(scores, abs=1e-10), name


def test_a_hook_that_reads_personal_weights_has_no_pooled_score():
    class Reads(Net):
        def on_test_epoch_end(self):
            self.log("before", torch.ones((), device=self.head.weight.device))
            self.log("norm", self.head.weight.norm())

    data = FederatedDataModule.from_clients(datasets(), test=datasets())
    with pytest.warns(UserWarning, match="norm has no pooled score"):
        overall, rows = scored(trainer := fit(Reads(), data, Ditto()))
        shared, _ = scored(trainer, "global")
    assert overall["before"] == 1 and "norm" not in overall
    assert rows["c1"]["norm"] == pytest.approx(trainer.client_state_dict("c1")["head.weight"].norm().item())
    assert shared["norm"] == pytest.approx(trainer.global_state_dict()["head.weight"].norm().item())


def test_a_function_of_torchmetrics_in_a_hook_is_absent_without_both_classes():
    class Gathers(Echo):
        def __init__(self):
            super().__init__(1, {})
            self.outputs, self.by_batch = [], tm.AUROC("binary")

        def test_step(self, batch, batch_idx):
            self.outputs.append((self(batch[0])[:, 0], batch[1]))
            self.log("by_batch", self.by_batch(*self.outputs[-1]))

        def on_test_epoch_end(self):
            logits, labels = map(torch.cat, zip(*self.outputs, strict=True))
            self.log_dict({"test_auc": binary_auroc(logits, labels), "positives": labels.sum()})
            self.outputs = []

    labels = {"mixed": torch.tensor([0, 1, 0, 1]), "healthy": torch.zeros(4).long()}
    sites = {client: TensorDataset(4.0 * y[:, None] - 2, y) for client, y in labels.items()}
    with pytest.warns(UserWarning, match="by_batch is logged as a value for each batch"):
        overall, rows = scored(untrained(Gathers(), sites))
    assert [overall[f"test_auc{end}"] for end in ("", "_worst10", "_undefined")] == [1, 1, 1]
    assert rows["healthy"]["positives"] == 0
