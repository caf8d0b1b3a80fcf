"""Buffers, frozen parameters, ties and the feature cache."""

import sys
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

import plfed
from plfed import ClientModule, FederatedDataModule
from plfed.algorithms import FedAvg, FedBN, FedPer, FedRep, Local
from plfed.callbacks import Callback
from tests.engine.support import Net, assert_close, by_hand, convolutional, datasets, federation, fit, models, normed

MOMENTUM = partial(torch.optim.SGD, lr=0.1, momentum=0.5, weight_decay=0.1)
EXECUTORS = pytest.mark.parametrize("executor", ["loop", "batched"])


@EXECUTORS
def test_the_server_averages_running_statistics_unless_they_are_private(executor):
    clients = {
        name: TensorDataset(
            torch.tensor([[-1.0], [1.0]]).repeat(size // 2, 1) + mean, torch.zeros(size, dtype=torch.long)
        )
        for name, size, mean in (("a", 10, 0), ("b", 30, 4))
    }
    model, data = Net(nn.BatchNorm1d(1, momentum=1.0), nn.Linear(1, 3)), FederatedDataModule.from_clients(clients)
    averaged, private = (fit(model, data, algorithm, 1, executor=executor) for algorithm in (FedAvg(), FedBN()))
    assert averaged.global_state_dict()["body.running_mean"].item() == pytest.approx(3)
    assert averaged.client_state_dict("a")["body.running_mean"].item() == pytest.approx(3)
    assert [state["body.running_mean"].item() for _, state in sorted(models(private).items())] == pytest.approx([0, 4])


@pytest.mark.parametrize(("algorithm", "count"), [(Local, 4), (FedAvg, 10), (FedPer, 10), (FedRep, 10)])
def test_the_batch_counter_stays_a_whole_number(algorithm, count):
    # 2 and 6 batches a round, on 10 and 30 samples, average to 5.
    counter = fit(Net(normed()), federation((10, 30)), algorithm()).client_state_dict("c0")[
        "body.1.num_batches_tracked"
    ]
    assert (counter.dtype, counter.dim(), counter.item()) == (torch.int64, 0, count)


@EXECUTORS
def test_a_single_sample_trains_on_the_running_statistics(executor):
    model, data = Net(normed()), federation((1, 5, 33), batch_size=32)
    with pytest.warns(UserWarning, match="single sample"):
        found = models(fit(model, data, Local(), 1, executor=executor))
    assert [found[client]["body.1.num_batches_tracked"].item() for client in ("c0", "c1", "c2")] == [0, 1, 1]
    assert not any(torch.equal(state["body.0.weight"], model.body[0].weight) for state in found.values())
    inputs, labels = data.clients.train["c0"].tensors
    F.cross_entropy(model.eval()(inputs), labels).backward()
    assert_close(found["c0"]["body.0.weight"], model.body[0].weight - 0.1 * model.body[0].weight.grad)


@EXECUTORS
@pytest.mark.parametrize("cache", [True, False])
@pytest.mark.parametrize(("frozen", "work"), [("body", {"body_epochs": 0}), ("head", {"head_epochs": 0})])
def test_a_frozen_part_stays_bit_identical(frozen, work, cache, executor):
    model = Net(normed(), nn.Sequential(nn.BatchNorm1d(6), nn.Linear(6, 3)), MOMENTUM)
    trainer = fit(model, federation((8, 8)), FedRep(cache_features=cache, **work), executor=executor)
    unchanged = {
        key for key, value in trainer.client_state_dict("c0").items() if torch.equal(value, model.state_dict()[key])
    }
    assert unchanged == {key for key in model.state_dict() if key.startswith(frozen)}


@EXECUTORS
def test_frozen_parameters_are_never_sent_and_their_statistics_never_move(executor):
    model = Net(nn.Sequential(normed().requires_grad_(False), nn.Linear(6, 6)), optimizer=MOMENTUM)
    trainer = fit(model, federation((8, 8)), FedPer(), executor=executor)
    assert trainer.history[0]["bytes_up"] == trainer.history[0]["bytes_down"] == 2 * 42 * 8
    shared = trainer.global_state_dict()
    assert set(shared) == {key for key in model.state_dict() if key.startswith("body")}
    assert {key for key, value in shared.items() if not torch.equal(value, model.state_dict()[key])} == {
        "body.1.weight",
        "body.1.bias",
    }


@EXECUTORS
def test_ties_within_a_part_train_as_in_plain_pytorch(executor):
    model = Net(nn.Sequential(nn.Linear(4, 6), nn.Linear(6, 6), nn.Tanh(), nn.Linear(6, 6)), optimizer=MOMENTUM)
    model.body[3].weight = model.body[1].weight
    trainer = fit(model, federation((8, 8), batch_size=None), Local(steps=3), 1, executor=executor)
    assert_close(trainer.client_state_dict("c1"), dict(by_hand(model, datasets((8, 8))["c1"], 3)))


def test_a_constant_outside_both_parts_is_used_and_never_sent():
    class Weighted(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("class_weights", torch.tensor([1.0, 0.0, 0.0], dtype=torch.float64))

        def loss(self, output, target):
            return (F.cross_entropy(output, target, reduction="none") * self.class_weights[target]).mean()

    clients = datasets((6, 6))
    clients["c0"].tensors[1][:] = 1
    clients["c1"].tensors[1][:] = 0
    model, data = Weighted(), FederatedDataModule.from_clients(clients)
    found = models(fit(model, data, Local()))
    assert_close(found["c0"], dict(model.state_dict()), 0)
    assert not torch.equal(found["c1"]["head.bias"], model.head.bias)
    assert fit(model, data, FedAvg()).history[0]["bytes_up"] == 2 * (30 + 21) * 8


def stray():
    model = Net()
    model.temperature = nn.Parameter(torch.ones(1, dtype=torch.float64))
    return model


def tied():
    model = Net(nn.Linear(4, 4), nn.Linear(4, 4))
    model.head.weight = model.body.weight
    return model


def shared_layer():
    layer = nn.Linear(4, 4)
    return Net(nn.Sequential(layer, nn.ReLU()), layer)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (stray, "`temperature` is trainable but in neither"),
        (tied, "`body.weight` and `head.weight` are one tensor"),
        (shared_layer, "`body.0.weight` and `head.weight` are one tensor"),
        (ClientModule, "no body and no head"),
        (lambda: Net().requires_grad_(False), "nothing to train"),
        (lambda: Net().half(), "float16"),
        (lambda: Net(nn.Identity(), nn.Linear(4, 3)), "nothing to share"),
    ],
)
def test_a_model_that_cannot_work_is_refused_by_name(make, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(make(), federation(), FedRep())


class Residual(Net):
    def forward(self, inputs):
        return self.head(self.body(inputs)) + inputs[:, :3]


class Shifts(Net):
    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0] + 1), batch[1])


@pytest.mark.parametrize("executor", ["loop", "auto"])
@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: Net(normed(), optimizer=MOMENTUM), (4,)),
        (lambda: Net(convolutional()), (2, 4, 4)),
        (
            lambda: Net(
                nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.5)), nn.Sequential(nn.Dropout(0.5), nn.Linear(6, 3))
            ),
            (4,),
        ),
        (lambda: Net(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6, track_running_stats=False))), (4,)),
        (Residual, (4,)),
        (Shifts, (4,)),
    ],
)
def test_cached_features_change_nothing(make, shape, executor):
    model, data = make(), federation((3, 8, 13), shape)
    cached, uncached = (fit(model, data, FedRep(3, cache_features=cache), executor=executor) for cache in (True, False))
    assert_close(models(cached), models(uncached))


def test_cached_features_pass_each_sample_through_the_body_once_a_round():
    seen = []
    model = Net()
    model.body.register_forward_hook(lambda layer, inputs, output: seen.append(len(output)))

    def samples_a_round(cache):
        counts = []
        for rounds in (1, 2):
            seen.clear()
            fit(model, federation((10, 20)), FedRep(head_epochs=7, cache_features=cache), rounds, executor="loop")
            counts.append(sum(seen))
        return counts[1] - counts[0]

    assert (samples_a_round(True), samples_a_round(False)) == (30 * (1 + 1), 30 * (7 + 1))


@pytest.mark.parametrize("executor", ["auto", "loop"])
def test_a_round_of_fedavg_runs_code_in_few_files(executor):
    files, package = set(), str(Path(plfed.__file__).parent)

    class Watch(Callback):
        def on_round_start(self, trainer):
            if trainer.history:  # The first round works out what the others reuse.
                sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))

        def on_round_end(self, trainer, metrics):
            sys.setprofile(None)

    fit(Net(), federation(), FedAvg(), callbacks=Watch(), executor=executor, barebones=True)
    assert 10 <= sum(name.startswith(package) for name in files) <= 30
