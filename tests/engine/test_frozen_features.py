"""A frozen body sees each un-augmented sample once a run, wherever that changes nothing."""

import pytest
import torch
from torch import nn

from plfed.algorithms import Ditto, FedAvg, FedAvgFT, Local
from plfed.callbacks import Callback
from plfed.models import SplitModel
from plfed.training import frozen_features
from tests.engine.support import Net, assert_close, federation, fit, models

SIZES = (30, 40, 52)
SEEN = []


class Counted(nn.Linear):
    def forward(self, x):
        SEEN.append(len(x))
        return super().forward(x).tanh()


def frozen(*after):
    return Net(
        nn.Sequential(Counted(4, 6).requires_grad_(False), *after), nn.Sequential(nn.Dropout(0.2), nn.Linear(6, 3))
    )


def wrapped(*after):
    return SplitModel(nn.Sequential(Counted(4, 6), nn.Linear(6, 3), *after).double(), freeze_body=True)


class CountsFromTheStart(Callback):
    def on_fit_start(self, trainer):
        SEEN.clear()


def samples_seen(model, algorithm, data=None, callbacks=()):
    """By the body in four rounds, whose result must be the loop's."""
    data = data or federation(SIZES)
    auto = fit(model, data, algorithm, 4, callbacks=[CountsFromTheStart(), *callbacks])
    seen, found = sum(SEEN), models(auto)
    assert_close(found, models(fit(model, data, algorithm, 4, executor="loop", callbacks=list(callbacks))))
    return seen


@pytest.mark.parametrize("algorithm", [FedAvg(epochs=2), Local(), Ditto(), FedAvgFT()], ids=repr)
@pytest.mark.parametrize("make", [frozen, wrapped])
def test_each_sample_passes_once(make, algorithm):
    assert 0 <= samples_seen(make(), algorithm) - sum(SIZES) < 20  # The checks take a few more.


def test_features_that_do_not_fit_are_computed_at_each_visit(monkeypatch):
    class Crowded(frozen_features.FrozenFeatures):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.room = 52 * (6 + 1) * 8

    monkeypatch.setattr("plfed.training.runtime.FrozenFeatures", Crowded)
    assert 0 <= samples_seen(frozen(), FedAvg(epochs=2)) - (52 + 4 * 70) < 20


class Centres(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


@pytest.mark.parametrize(
    "make", [lambda: frozen(Centres()), lambda: wrapped(nn.LogSoftmax(1)), lambda: wrapped(nn.ReLU(inplace=True))]
)
def test_a_model_that_mixes_samples_or_goes_on_after_its_head_is_run_as_it_is(make):
    assert samples_seen(make(), FedAvg()) > sum(SIZES)


def test_dropout_before_the_head_and_augmentation_stay_random():
    network = nn.Sequential(Counted(4, 6), nn.Dropout(), nn.Linear(6, 3)).double()
    assert samples_seen(SplitModel(network, freeze_body=True), FedAvg()) > sum(SIZES)
    noisy = federation(SIZES, augment=lambda x, generator: x + torch.rand(x.shape, generator=generator))
    assert samples_seen(frozen(), FedAvg(), noisy) > sum(SIZES)


def test_a_callbacks_change_to_the_body_is_noticed():
    model = frozen(nn.LeakyReLU())

    class ChangesSlope(Callback):
        def on_round_start(self, trainer):
            model.body[1].negative_slope = 0.5 if trainer.current_round >= 2 else 0.1

    assert samples_seen(model, FedAvg(), callbacks=[ChangesSlope()]) >= 2 * sum(SIZES)
