"""Whole runs on a network with BatchNorm, momentum and weight decay, against loops in plain PyTorch."""

from functools import partial

import pytest
import torch
from torch import nn

from plfed.algorithms import Ditto, FedAvg, FedAvgFT, FedBABU, FedBN, FedPer, FedProx, FedRep, LGFedAvg, Local
from tests.algorithms.networks import SIZES, Network, assert_same, mean, samples, train, whole_batches
from tests.algorithms.quadratics import fit

ROUNDS = 3
NOT_NORM = ("body.0", "head")
STALE_BN = partial(FedBN, refresh_statistics=False)


def only(state, prefixes):
    return {key: value for key, value in state.items() if key.startswith(prefixes)}


def reference(update, prefixes):
    """The server's tensors and each client's model, where those under ``prefixes`` are averaged by samples."""
    start = Network().state_dict()
    server, models = only(start, prefixes), dict.fromkeys(SIZES, start)
    for _ in range(ROUNDS):
        models = {client: update(models[client] | server, pair) for client, pair in samples().items()}
        server = only(mean(list(models.values()), SIZES.values()), prefixes)
    return server, {client: model | server for client, model in models.items()}


def check(algorithm, server, models):
    trainer = fit(algorithm, ROUNDS, Network(), whole_batches(samples()))
    assert_same(trainer.global_state_dict(), server)
    assert_same(trainer.client_state_dicts(), models)


@pytest.mark.parametrize(
    ("kind", "prefixes"), [(Local, ()), (FedAvg, ""), (FedPer, "body"), (LGFedAvg, "head"), (STALE_BN, NOT_NORM)]
)
def test_training_everything_and_sharing_a_part(kind, prefixes):
    check(kind(epochs=2), *reference(lambda state, pair: train(state, pair, 2), prefixes))


@pytest.mark.parametrize("cache_features", [True, False])
def test_fedrep_trains_the_body_under_the_new_head(cache_features):
    expected = reference(lambda state, pair: train(train(state, pair, 3, "head"), pair, 2, "body"), "body")
    check(FedRep(head_epochs=3, body_epochs=2, cache_features=cache_features), *expected)


def test_fedprox():
    expected = reference(lambda state, pair: train(state, pair, 3, pull=0.7, anchor=state), "")
    check(FedProx(mu=0.7, epochs=3), *expected)


@pytest.mark.parametrize(("finetune_part", "part"), [("head", "head"), ("body", "body"), ("all", "")])
@pytest.mark.parametrize(("kind", "trained"), [(FedAvgFT, ""), (FedBABU, "body")])
def test_fine_tuning(kind, trained, finetune_part, part):
    server, models = reference(lambda state, pair: train(state, pair, 2, trained), trained)
    tuned = {client: train(models[client], pair, 4, part) for client, pair in samples().items()}
    check(kind(epochs=2, finetune_epochs=4, finetune_part=finetune_part), server, tuned)


def test_ditto_anchors_to_the_model_received_and_keeps_statistics_for_each_model():
    server = Network().state_dict()
    models = dict.fromkeys(SIZES, server)
    for _ in range(ROUNDS):
        models = {k: train(models[k], pair, 3, pull=0.7, anchor=server) for k, pair in samples().items()}
        server = mean([train(server, pair, 2) for pair in samples().values()], [1, 1, 1])
    check(Ditto(mu=0.7, epochs=2, personal_steps=3), server, models)


@pytest.mark.parametrize(("head_epochs", "body_epochs", "frozen"), [(3, 0, "body"), (0, 3, "head")])
def test_fedreps_frozen_part_stays_bit_identical(head_epochs, body_epochs, frozen):
    data = whole_batches({"a": samples()["a"]})
    state = fit(FedRep(head_epochs, body_epochs), 1, Network(), data).client_state_dict("a")
    for key, start in Network().state_dict().items():
        assert torch.equal(state[key], start) == key.startswith(frozen), key


def test_fedavg_averages_running_statistics_and_fedbn_keeps_them():
    model = Network()
    model.body = nn.Sequential(nn.BatchNorm1d(4, momentum=1.0), nn.Linear(4, 5)).double()
    swing = torch.tensor([[-1.0], [1.0]], dtype=torch.float64).expand(2, 4)
    tensors = {k: (swing.repeat(n // 2, 1) + m, torch.zeros(n).long()) for k, n, m in [("a", 10, 0), ("b", 30, 4)]}
    for algorithm, expected in [(FedAvg(), [3, 3]), (FedBN(), [0, 4])]:
        trainer = fit(algorithm, 1, model, whole_batches(tensors))
        assert [trainer.client_state_dict(k)["body.0.running_mean"][0] for k in "ab"] == pytest.approx(expected)


def test_fedbn_refuses_a_model_without_normalisation():
    model = Network()
    model.body[1] = nn.Identity()
    with pytest.raises(ValueError, match="`batch_norm=True`"):
        fit(FedBN(), 0, model, whole_batches(samples()))


@pytest.mark.parametrize(
    ("algorithm", "steps", "part", "pull"),
    [
        (FedAvg(), 0, "", 0),
        (FedProx(), 0, "", 0),
        (Local(), 10, "", 0),
        (FedPer(), 10, "head", 0),
        (LGFedAvg(), 10, "body", 0),
        (STALE_BN(), 10, "body.1", 0),
        (FedRep(head_epochs=3), 3, "head", 0),
        (FedAvgFT(finetune_epochs=4, finetune_part="all"), 4, "", 0),
        (FedBABU(finetune_epochs=4), 4, "head", 0),
        (Ditto(mu=0.7), 10, "", 0.7),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_new_client_starts_from_the_server_and_fits_what_is_its_own(algorithm, steps, part, pull):
    model, data = Network(), whole_batches(samples(), new_clients=["b"])
    trainer = fit(algorithm, 2, model, data)
    start = Network().state_dict() | trainer.global_state_dict()
    for epochs in (None, 2):
        trainer.adapt(model, data, epochs, verbose=False)
        expected = train(start, samples()["b"], steps and (epochs or steps), part, pull, start)
        assert_same(trainer.client_state_dict("b"), expected)
