"""The mechanism of ClientPrivacy, measured."""

import math

import pytest
import torch
from torch import nn

from plfed import Corruption, FederatedDataModule
from plfed import algorithms as a
from plfed.compression import QSGD, RandK
from plfed.privacy import ClientPrivacy
from tests.engine.support import Net, assert_close, datasets, federation, fit, models
from tests.privacy.support import Point, Pushing, clients, opacus_epsilon, point, push

pytest.importorskip("opacus")


def random(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(0), dtype=torch.float64)


def test_the_sum_of_the_clipped_updates_is_divided_by_the_expected_number_whatever_the_sizes():
    updates = torch.tensor([[3.0, 4], [0.3, 0], [0, -10], [0, 0], [1, 0], [0, 0.5]])
    clipped = torch.tensor([[0.6, 0.8], [0.3, 0], [0, -1], [0, 0], [1, 0], [0, 0.5]], dtype=torch.float64)
    privacy, sizes = ClientPrivacy(noise_multiplier=0, noise_seed=0), [90, 1, 2, 3, 4, 5]
    trainer = push(updates, 5, sizes=sizes, participation=0.7, dropout_rate=0.3, privacy=privacy)
    answered = trainer.algorithm.callback.seen.values()
    assert len({len(rows) for rows in answered}) > 1
    assert_close(point(trainer), sum(clipped[rows].sum(0) for rows in answered) / (0.7 * 6), 1e-7)
    assert trainer.history[-1]["epsilon"] == math.inf


@pytest.mark.parametrize("rounds", [1, 4])
def test_the_noise_has_its_deviation_and_is_new_in_each_round(rounds):
    """β z C / (qK) a round. Noise that was used again would add up to ``rounds`` times that, not to its root."""
    server, privacy = a.Averaging("head", server_lr=0.5), ClientPrivacy(clip_norm=3, noise_multiplier=2, noise_seed=0)
    moved = point(push(torch.zeros(10, 40_000), rounds, server, participation=0.4, privacy=privacy))
    standard = moved / (0.5 * 2 * 3 / 4 * math.sqrt(rounds))
    assert (standard.mean(), standard.std(), standard.pow(4).mean()) == pytest.approx((0, 1, 3), rel=0.04, abs=0.015)
    assert standard.std() == pytest.approx(1, rel=0.01)


@pytest.mark.parametrize("compression", [None, RandK(0.05, unbiased=True), QSGD(1)], ids=repr)
def test_one_client_moves_a_round_by_no_more_than_the_sensitivity(compression):
    """β C / (qK), with the same draws. Both compressors lengthen a vector, so clipping must follow them."""
    updates, moves = 50 * random(8, 200), []

    def run(updates):
        server, privacy = (
            a.Averaging("head", server_lr=0.5),
            ClientPrivacy(clip_norm=2, noise_multiplier=1, noise_seed=0),
        )
        return point(push(updates, 1, server, participation=0.5, privacy=privacy, compression=compression))

    for client in range(8):
        moves.append(float((run(updates) - run(updates.index_fill(0, torch.tensor(client), 0))).norm()))
    assert {round(move, 9) for move in moves} == {0, 0.5 * 2 / 4}


def test_clients_join_independently():
    trainer = push(torch.zeros(20, 1), 300, participation=0.25, privacy=ClientPrivacy(noise_multiplier=0, noise_seed=0))
    joined = torch.zeros(300, 20)
    for round, rows in trainer.algorithm.callback.seen.items():
        joined[round - 1, rows] = 1
    assert joined.mean() == pytest.approx(0.25, abs=0.015)
    assert joined.sum(1).var() == pytest.approx(20 * 0.25 * 0.75, rel=0.25)  # A fixed number would have none.
    assert (joined.mean(0) - 0.25).abs().max() < 0.09


def test_an_empty_round_gets_its_noise_and_is_counted():
    trainer = push(
        torch.ones(2, 10_000), 2, participation=0.01, privacy=ClientPrivacy(noise_multiplier=1, noise_seed=0)
    )
    assert not trainer.algorithm.callback.seen
    assert point(trainer).std() == pytest.approx(math.sqrt(2) / 0.02, rel=0.03)
    assert trainer.history[-1]["epsilon"] == pytest.approx(opacus_epsilon(0.01, 1, 2), abs=1e-3)


@pytest.mark.parametrize("compression", [None, RandK(1.0)], ids=repr)
def test_an_update_that_is_not_finite_counts_as_zero(compression):
    updates = [[math.nan, 0], [math.inf, 1], [1e200, 1e200], [0.4, 0]]
    trainer = push(updates, privacy=ClientPrivacy(noise_multiplier=0), compression=compression)
    assert point(trainer).tolist() == pytest.approx([0.1, 0])


class TwoUploads(a.ClientCallback):
    privacy_levels = ("client",)

    def local_update(self, cohort, message):
        ones = torch.ones(len(cohort), 1, dtype=torch.float64)
        return {"model": message["model"] + 3 * ones, "other": message["other"] + 4 * ones * torch.tensor([1, 0])}


class TwoMeans(a.Aggregator):
    privacy_levels = ("client",)

    def initial_state(self, server):
        return {"model": server.initial.select("head").clone(), "other": server.initial.select("body").clone()}

    def message(self, server):
        return dict(server.state)

    def aggregate(self, server, uploads):
        server.state.update({key: uploads.mean(key) for key in server.state})


def test_two_uploads_are_clipped_as_one_vector():
    algorithm = a.Algorithm(TwoUploads(), TwoMeans())
    state = fit(Point(1), clients(3), algorithm, 1, privacy=ClientPrivacy(noise_multiplier=0))._simulation.server.state
    assert [*state["model"].params.tolist(), *state["other"].params.tolist()] == pytest.approx([0.6, 0.8, 0])


def test_corrupt_clients_are_clipped_like_any_other():
    model, privacy = Net(), ClientPrivacy(clip_norm=0.01, noise_multiplier=0)
    trainer = fit(model, federation(), a.FedAvg(), 1, privacy=privacy, corruption=Corruption(0.6, "replacement"))
    moved = [(tensor - model.state_dict()[key]).flatten() for key, tensor in trainer.global_state_dict().items()]
    assert 0 < torch.cat(moved).norm() <= 0.01


def test_corrupt_clients_do_not_learn_how_many_were_sampled():
    """They scale their updates by qK = 2, or the sum would depend on who else took part."""
    client = Pushing(torch.ones(8, 1))
    data = FederatedDataModule.from_clients({str(k): own for k, own in enumerate(datasets([4] * 8).values())})
    options = {
        "privacy": ClientPrivacy(100, noise_multiplier=0, noise_seed=0),
        "corruption": Corruption(0.5, "replacement"),
    }
    model = Net(nn.Linear(4, 1), nn.Linear(1, 3, bias=False))
    trainer = fit(model, data, a.Algorithm(client, a.Averaging("head")), 6, participation=0.25, **options)
    corrupt = trainer._simulation.site.attackers.clients
    assert any(len(rows) != 2 and corrupt & set(rows) for rows in client.seen.values())
    total = sum(2 if row in corrupt else 1 for rows in client.seen.values() for row in rows)
    assert (point(trainer) - model.head.weight.flatten()).tolist() == pytest.approx([total / 2] * 3)


def test_personal_parts_get_neither_clipping_nor_noise():
    model, privacy = Net(), ClientPrivacy(clip_norm=1e-3, noise_multiplier=5)
    plain, private = (models(fit(model, federation(), a.FedRep(), 1, privacy=own)) for own in (None, privacy))
    for client, state in private.items():
        assert torch.equal(state["head.weight"], plain[client]["head.weight"])
        assert not torch.allclose(state["body.0.weight"], plain[client]["body.0.weight"])


def test_adaptive_clipping_follows_its_rule_to_the_quantile():
    norms, bound, expected = torch.arange(1.0, 21) / 10, 0.1, []
    for _ in range(40):
        bound *= math.exp(-0.5 * (float((norms.double() <= bound).double().mean()) - 0.3))
        expected.append(bound)
    privacy = ClientPrivacy(noise_multiplier=0, adaptive_clipping=True, clip_quantile=0.3, clip_lr=0.5, count_noise=0)
    trainer = push(norms.unsqueeze(1), 40, privacy=privacy)
    assert [row["clip_norm"] for row in trainer.history] == pytest.approx(expected)
    assert 0.55 < expected[-1] < 0.7


def test_adaptive_clipping_shares_the_noise_between_the_updates_and_the_count():
    """With 100 clients a round, σ_b = 5, and z = 1 leaves z_Δ = 1.005038 for the updates."""
    fixed, adaptive = (
        push(
            torch.zeros(100, 50),
            privacy=ClientPrivacy(0.1, noise_multiplier=1, adaptive_clipping=adaptive, noise_seed=0),
        )
        for adaptive in (False, True)
    )
    assert_close(point(adaptive), 1.005038 * point(fixed), 1e-8)
    assert adaptive.history[0]["epsilon"] == fixed.history[0]["epsilon"]

    # Half of the updates are always clipped, so log C moves by the count's noise alone: η_C σ_b / (qK) a round.
    privacy = ClientPrivacy(noise_multiplier=0, adaptive_clipping=True, count_noise=0.2, noise_seed=0)
    bounds = torch.tensor([row["clip_norm"] for row in push([[0.0], [1e9]], 400, privacy=privacy).history])
    assert bounds.log().diff().std() == pytest.approx(0.2 * 0.2 / 2, rel=0.1)


def test_adaptive_clipping_is_refused_for_ten_clients_a_round():
    with pytest.raises(ValueError, match=r"Adaptive clipping needs .* 10 clients a round"):
        push(torch.zeros(100, 1), participation=0.1, privacy=ClientPrivacy(noise_multiplier=1, adaptive_clipping=True))
    with pytest.raises(ValueError, match="need `adaptive_clipping`"):
        ClientPrivacy(epsilon=1, clip_quantile=0.9)


def test_a_run_reports_the_epsilon_of_its_rounds():
    trainer = push(torch.zeros(10, 1), 112, clients_per_round=1, privacy=ClientPrivacy(noise_multiplier=1))
    spent = {row["round"]: row["epsilon"] for row in trainer.history if "epsilon" in row}
    assert list(spent) == [*range(1, 101), 110, 112]
    assert list(spent.values()) == sorted(spent.values())
    assert 7.0466 <= spent[100] <= 7.0666


@pytest.mark.parametrize("everyone", [False, True])
def test_local_sends_nothing_and_spends_nothing(everyone):
    trainer = fit(Net(), federation(), a.Local(everyone=everyone), participation=0.5, privacy=ClientPrivacy(epsilon=1))
    assert [(row["epsilon"], row["bytes_up"]) for row in trainer.history] == [(0, 0)] * 2
