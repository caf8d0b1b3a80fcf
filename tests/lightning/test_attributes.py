"""A client's plain attributes: how they are stored, what the pool sees of them, and what an export holds."""

import base64
import itertools
import math
import random
import threading
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn

from plfed.algorithms import Ditto, FedAvg, Local
from plfed.export import export_models, load_export
from plfed.privacy import SamplePrivacy
from plfed.training.module.snapshot import Snapshot
from plfed.training.module.storable import decode, encode
from tests.engine.support import Net, assert_close, datasets, federation, fit
from tests.lightning import corpus, stateful

pytestmark = pytest.mark.filterwarnings("ignore")
SIZES, INPUTS = (8, 12), torch.linspace(-1, 1, 15).view(3, 5)


class Phase(Enum):
    LATE = 2


class Pair(NamedTuple):
    low: float
    high: float


@dataclass
class Meter:
    values: list

    def total(self):
        return sum(self.values)


def data():
    return federation(SIZES, (5,), val_fraction=0.25)


def round_trip(value):
    stored = safetensors.torch.save(encode({("self", "kept"): value}, Snapshot({})))
    return decode(safetensors.torch.load(stored), Snapshot({}), torch.device("cpu"))["self", "kept"]


@pytest.mark.parametrize(
    "value",
    [
        *(None, True, 2**70, -math.inf, math.nan, "naïve", b"\x00\xff", (1, [2.5]), {3}, {(1, 2): {"a": None}}),
        *(OrderedDict(b=1, a=2), Counter("aab"), defaultdict(list, a=[1]), deque([1], 4), Pair(0.1, 0.2), Phase.LATE),
        *(torch.Size([2]), torch.bfloat16, torch.device("cpu"), Path("a/b"), datetime(2020, 1, 2), timedelta(1, 2, 3)),
        *(np.float32(0.1), np.arange(6, dtype=np.int16).reshape(2, 3).T, np.array(["a", "bc"]), np.zeros((0, 2))),
        *(torch.eye(2, dtype=torch.float16), torch.ones(2, requires_grad=True), nn.Parameter(torch.ones(1), False)),
        *(
            SimpleNamespace(a=1),
            Meter([1]),
            Meter([1, 2]).total,
            Meter,
            nn.Linear(2, 3),
            torch.distributions.Normal(0, 2),
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_value_comes_back_as_it_was(value):
    found = round_trip(value)
    assert (type(found), repr(found)) == (type(value), repr(value))


@pytest.mark.parametrize(
    ("generator", "draw"),
    [
        (torch.Generator(), lambda own: torch.rand((), generator=own).item()),
        (np.random.default_rng(1), np.random.Generator.random),
        (np.random.RandomState(1), np.random.RandomState.normal),
        (random.Random(1), random.Random.gauss),
    ],
)
def test_a_generator_goes_on_where_it_stopped(generator, draw):
    draw(generator)
    assert draw(round_trip(generator)) == draw(generator)


def test_an_object_that_is_held_twice_stays_one():
    first, second = round_trip([shared := [1], shared])
    assert first is second


@pytest.mark.parametrize(("make", "kind"), [(threading.Lock, "lock"), (lambda: lambda: 1, "function")])
def test_what_only_a_pickle_could_store_is_refused_by_name(make, kind):
    class Keeps(corpus.Plain):
        def on_train_epoch_end(self):
            self.extra = {"inner": make()}

    with pytest.raises(TypeError, match=f"`self.extra`, which holds a {kind}"):
        fit(Keeps(), data(), Local())


def test_an_iterator_is_refused_by_name():
    (module := corpus.Plain()).steps = itertools.count()
    with pytest.raises(TypeError, match=r"`self.steps` is an iterator"):
        fit(module, data(), Local())


class ReportsWhatItTrainedOn(corpus.Plain):
    def __init__(self):
        super().__init__()
        self.steps, self.seen, self.counts, self.total = 0, [], [], 0

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.steps += 1
        self.seen.append(batch[0])

    def validation_step(self, batch, batch_idx):
        self.counts.append(len(batch[0]))

    def on_validation_epoch_end(self):
        self.total, self.counts = self.total + sum(self.counts), []
        self.log("validated", float(self.total))
        self.log("trained", float(self.figure()))
        self.seen = []


@pytest.mark.parametrize(("figure", "mean"), [(lambda own: own.steps, 6), (lambda own: len(own.seen), 2)])
def test_the_pool_has_no_score_from_what_clients_changed_in_training(figure, mean):
    with pytest.warns(UserWarning, match="trained has no pooled score"):
        scores = fit(type("Reports", (ReportsWhatItTrainedOn,), {"figure": figure})(), data(), FedAvg(), 3).history[-1]
    assert (scores["val/personal/validated"], scores["val/personal/trained_mean"]) == (3 * (2 + 3), mean)
    assert math.isnan(scores.get("val/personal/trained", math.nan))


def test_nor_from_a_count_that_each_clients_validation_never_resets():
    class Counts(Net):
        total = 0

        def validation_step(self, batch, batch_idx):
            self.total += len(batch[0])

        def on_validation_epoch_end(self):
            self.log("total", float(self.total))

    with pytest.warns(UserWarning, match="total has no pooled score"):
        first, second = fit(Counts(), federation((10, 15), val_fraction=0.2), FedAvg()).history
    assert (first["val/personal/total"], second["val/personal/total_mean"]) == (2 + 3, 2 + 3)
    assert math.isnan(second.get("val/personal/total", math.nan))


class CountsInBoth(Net):
    """Training and validation both change ``count`` and ``sizes``."""

    count, first = 0, 0

    def on_train_epoch_start(self):
        self.count += self.current_epoch >= self.first
        self.sizes = []

    def validation_step(self, batch, batch_idx):
        self.sizes.append(len(batch[0]))

    def on_validation_epoch_end(self):
        self.log("samples", float(sum(self.sizes)))
        self.log("count", float(self.count))
        self.count += 100


@pytest.mark.parametrize(("first", "counts"), [(0, [1, 102, 203]), (1, [0, 101, 202])])
def test_nor_from_a_count_that_training_and_validation_both_change(first, counts):
    module = type("Counts", (CountsInBoth,), {"first": first})()
    with pytest.warns(UserWarning, match="count has no pooled score"):
        history = fit(module, federation((10, 15), val_fraction=0.2), FedAvg(), 3).history
    assert [row["val/personal/count_mean"] for row in history] == counts
    assert all(math.isnan(row.get("val/personal/count", math.nan)) for row in history[first:])
    assert [row["val/personal/samples"] for row in history] == [2 + 3] * 3  # Training empties the pool's list too.


@pytest.mark.parametrize("first", [0, 1])
def test_the_global_model_is_scored_with_what_training_has_counted_since(first):
    module = type("Counts", (CountsInBoth,), {"first": first})()
    history = fit(module, federation((10, 15), val_fraction=0.2), Ditto(), 3).history
    personal, shared = ([row[f"val/{kind}/count_mean"] for row in history] for kind in ("personal", "global"))
    assert shared == personal and personal[2] - personal[1] == 100 + 2  # Ditto trains two models.
    assert all(math.isnan(row.get("val/global/count", math.nan)) for row in history[first:])


class ResetsInTraining(Net):
    """Validation adds to a number, a dict's entry, a new dict and a tensor. Training resets all but ``ever``."""

    def __init__(self):
        super().__init__()
        self.number, self.entries, self.new, self.tensor = 0, {"now": 0, "ever": 0}, {"now": 0}, torch.zeros(())

    def on_train_epoch_start(self):
        self.number, self.entries["now"], self.new = 0, 0, {"now": 0}
        self.tensor.zero_()

    def validation_step(self, batch, batch_idx):
        self.number += (size := len(batch[0]))
        self.entries["now"] += size
        self.entries["ever"] += size
        self.new["now"] += size
        self.tensor += size
        for name, value in (self.entries | {"number": self.number, "new": self.new["now"], "in": self.tensor}).items():
            self.log(name, float(value), reduce_fx="max")


def test_what_training_resets_is_reset_for_the_global_model_too():
    scores = fit(ResetsInTraining(), federation((10, 15), val_fraction=0.2), Ditto(), 3).history[-1]
    for kind in ("personal", "global"):
        assert [scores[f"val/{kind}/{name}"] for name in ("number", "now", "new", "in", "ever")] == [3, 3, 3, 3, 9]


def test_a_hook_that_fails_without_that_leaves_the_clients_scores():
    kind = type("Reports", (ReportsWhatItTrainedOn,), {"figure": lambda own: len(torch.cat(own.seen))})
    scores = fit(kind(), data(), FedAvg()).history[-1]
    assert scores["val/personal/trained_mean"] == 7.5 and math.isnan(scores.get("val/personal/trained", math.nan))


class Hoards(stateful.FitsAThreshold):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(5), persistent=False)

    def forward(self, x):
        return super().forward(x - self.centre)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.centre.lerp_(batch[0].mean(0), 0.5)
        self.batch, self.sample = batch, batch[0][0]

    def on_save_checkpoint(self, checkpoint):
        checkpoint["limit"] = self.limit

    def on_load_checkpoint(self, checkpoint):
        self.limit = checkpoint["limit"]


def test_an_export_predicts_with_the_clients_attributes_and_holds_no_others():
    trainer = fit(Hoards(), data(), FedAvg())
    files, export = (
        export_models(trainer, "export", programs=True, include_samples=True),
        load_export("export", Hoards()),
    )
    for client, path in files.items():
        assert_close(export.outputs(client, INPUTS), expected := trainer.predict(client, INPUTS), 1e-6)
        assert_close(torch.export.load(path.with_suffix(".pt2")).module()(INPUTS), expected, 1e-6)
        assert not {"batch", "sample"} & vars(export.model(client).network).keys()
    checkpoint = export_models(trainer, "lightning", format="ckpt", include_samples=True)["c1"]
    assert Hoards.load_from_checkpoint(checkpoint).limit == export.model("c1").network.limit != 0


def test_a_single_number_is_exported_unasked():
    export_models(trainer := fit(FitsANumber(), data(), FedAvg()), "export")
    assert_close(load_export("export", FitsANumber()).outputs("c1", INPUTS), trainer.predict("c1", INPUTS), 1e-6)


def test_samples_that_a_model_predicts_with_are_exported_only_on_request():
    class Neighbours(stateful.MemoryBank):
        def predict_step(self, batch, batch_idx):
            return self.encoder(batch[0]) @ self.bank.T

    trainer = fit(Neighbours(), data(), Local())
    with pytest.raises(ValueError, match=r"`self.bank`.*include_samples"):
        export_models(trainer, "export")
    export_models(trainer, "export", include_samples=True)
    samples = datasets((3,), (5,))["c0"]
    assert_close(load_export("export", Neighbours()).outputs("c0", samples), trainer.predict("c0", samples), 1e-6)


class FitsANumber(stateful.FitsAThreshold):
    def on_validation_epoch_end(self):
        self.limit = float(torch.cat(self.seen).mean())
        self.seen.clear()


@pytest.mark.parametrize("kind", [stateful.FitsAThreshold, FitsANumber, stateful.PrunesAtTheEnd])
def test_nothing_that_is_fitted_outside_epsilon_is_exported(kind):
    trainer = fit(kind(), data(), FedAvg(), 1, privacy=SamplePrivacy(noise_multiplier=1.0))
    with pytest.raises(ValueError, match="outside training"):
        export_models(trainer, "export")


def test_an_exports_attributes_name_no_code():
    path = export_models(fit(corpus.Plain(), data(), Local(), 1), "export")["c0"]
    planted = safetensors.torch.save(encode({("self.network", "forward"): round_trip}, Snapshot({})))
    tensors = safetensors.torch.load(path.read_bytes())
    safetensors.torch.save_file(tensors, path, {"attributes": base64.b64encode(planted).decode()})
    with pytest.raises(TypeError, match="plain data"):
        load_export("export", corpus.Plain()).outputs("c0", INPUTS)
