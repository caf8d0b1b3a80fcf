"""Simulated corrupt clients and drop-outs."""

import csv

import numpy as np
import pytest
import torch
from torch.utils.data import StackDataset, TensorDataset

from plfed import Corruption, FederatedDataModule
from plfed.algorithms import FPFC, Ditto, FedAvg, FedMTL, Median
from plfed.data import IID, Digits
from plfed.models import MLP
from tests.algorithms.networks import Network, assert_same, mean, samples, train, whole_batches
from tests.algorithms.quadratics import A4, C4, assert_close, descend, federation, fit, shared, watched

SIZES = {"a": 6, "b": 9, "c": 15, "d": 8}


def rows(trainer):
    with open(trainer.run_dir / "clients.csv", newline="") as file:
        return list(csv.DictReader(file))


def corrupt_ids(trainer):
    return [row["client"] for row in rows(trainer) if row["corrupt"] == "1"]


@pytest.mark.parametrize(("attack", "factor"), [("labels", 1), ("replacement", 4)])
def test_two_classes_are_flipped_and_a_replacement_is_scaled_by_the_rounds_clients(attack, factor):
    tensors, start = samples(SIZES, classes=2), Network().state_dict()
    trainer = fit(Ditto(epochs=2), 1, Network(), whole_batches(tensors), corruption=Corruption(0.5, attack))
    corrupt, uploads = corrupt_ids(trainer), []
    for client, (x, y) in tensors.items():
        uploads.append(state := train(start, (x, 1 - y if client in corrupt else y), 2))
        for key, _ in Network().named_parameters() if client in corrupt else ():
            state[key] = start[key] + factor * (state[key] - start[key])
    assert len(corrupt) == 2
    assert_same(trainer.global_state_dict(), mean(uploads, [1] * 4))


def uploads_under(attack, algorithm, key, **options):
    """The first round's updates, as the server gets them, and which clients are corrupt."""
    model, got, aggregate = MLP([60]).double(), [], algorithm.aggregator.aggregate
    algorithm.aggregator.aggregate = lambda server, uploads: (
        got.append(uploads.stack(key) - server.initial),
        aggregate(server, uploads),
    )
    trainer = fit(algorithm, 1, model, whole_batches(samples(SIZES)), corruption=Corruption(0.5, attack), **options)
    return got[0], torch.tensor([client in corrupt_ids(trainer) for client in SIZES])


@pytest.mark.parametrize(
    ("make", "key"), [(lambda: FedAvg(reducer=Median()), "model"), (FedMTL, "own"), (FPFC, "fused")]
)
def test_noise_has_the_spread_of_the_real_update_and_nothing_else_of_it(make, key):
    real, corrupt = uploads_under("labels", make(), key)
    sent, _ = uploads_under("noise", make(), key)
    assert torch.equal(sent[~corrupt], real[~corrupt])
    assert_close(sent[corrupt].std(1) / real[corrupt].std(1), 1, 0.1)
    correlations = torch.corrcoef(torch.cat([sent[corrupt], real[corrupt]]))
    assert_close(correlations[:2], np.eye(4)[:2], 0.15)


def test_attacks_do_not_depend_on_the_executor():
    looped, batched = (uploads_under("noise", FedMTL(), "own", executor=name)[0] for name in ("loop", "batched"))
    assert_close(looped, batched, 1e-12)


@pytest.mark.parametrize(
    "dataset",
    [TensorDataset, lambda x, y: StackDataset(x=x, label=y), lambda x, y: list(zip(x, y.tolist(), strict=True))],
    ids=["tensors", "dicts", "lazy"],
)
def test_more_classes_are_redrawn_uniformly_once_and_the_data_is_left_alone(dataset):
    seen = {}

    class Watching(Network):
        def training_step(self, batch, batch_idx):
            inputs, target = self.split_batch(batch)
            seen.setdefault(self.client_id, []).append(target[inputs[:, 0].argsort()])
            return super().training_step(batch, batch_idx)

    x, y = samples({"a": 300})["a"][0], torch.full((300,), 2)
    data = FederatedDataModule.from_clients({client: dataset(x, y) for client in "ab"}, batch_size=None)
    trainer = fit(FedAvg(), 2, Watching(), data, corruption=Corruption(0.5), executor="loop")
    first, second = seen.pop(*corrupt_ids(trainer))
    assert torch.equal(first, second)
    assert_close(first.bincount(), 100, 25)
    assert all((labels == 2).all() for labels in (y, *seen.popitem()[1]))


def test_scores_cover_the_benign_clients_alone():
    tensors = samples(SIZES)
    trainer = fit(Ditto(), 2, Network(), whole_batches(tensors), corruption=Corruption(0.5, "noise"))
    scores, hits = trainer.test(verbose=False), []
    for client in sorted(SIZES.keys() - corrupt_ids(trainer)):
        network, (x, y) = Network().eval(), tensors[client]
        network.load_state_dict(trainer.client_state_dict(client))
        hits.append((network(x).argmax(1) == y).double())
    assert scores["test/personal/accuracy"] == pytest.approx(torch.cat(hits).mean().item())
    assert scores["test/personal/accuracy_mean"] == pytest.approx(np.mean([own.mean() for own in hits]))
    assert all((row["test/personal/accuracy"] == "") == (row["corrupt"] == "1") for row in rows(trainer))


def test_the_median_and_personal_models_withstand_what_ruins_the_mean():
    def scores(algorithm):
        data, attack = Digits(IID(num_clients=10)), Corruption(0.3, "replacement")
        return fit(algorithm, 5, MLP([16], lr=0.1), data, corruption=attack).test(verbose=False)

    plain, robust = scores(Ditto(mu=0.01)), scores(FedAvg(reducer=Median()))
    assert plain["test/global/accuracy"] < 0.4
    assert min(plain["test/personal/accuracy"], robust["test/global/accuracy"]) > 0.7


def test_dropped_clients_are_sent_the_model_and_left_out_of_the_mean():
    rounds = watched(algorithm := FedAvg(steps=2))
    trainer = fit(algorithm, 40, data=federation(A4, C4, copies=[1, 2, 3, 4]), dropout_rate=0.6)
    w = np.zeros(2)
    for s in rounds:
        w = np.average(descend(w, 2, matrices=A4[s], centres=C4[s]), 0, np.add(s, 1))
    assert_close(shared(trainer), w, 1e-12)
    dropped = np.array([row["dropped_clients"] for row in trainer.history])
    assert [4 - count for count in dropped if count < 4] == [len(s) for s in rounds]
    assert dropped.max() == 4
    assert dropped.mean() == pytest.approx(0.6 * 4, abs=0.5)
    assert [(row["bytes_down"], row["bytes_up"]) for row in trainer.history] == [(64, 16 * (4 - n)) for n in dropped]
