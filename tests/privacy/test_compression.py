import math
from itertools import combinations

import pytest
import torch

from plfed import DivergenceError
from plfed import algorithms as a
from plfed.compression import QSGD, RandK, Sign, TopK
from tests.engine.support import Net, assert_close, federation, fit, models, normed
from tests.privacy.support import point, push

X = torch.tensor([3.0, -4, 0, 1], dtype=torch.float64)
ALL = [TopK(0.5), RandK(0.5), RandK(0.5, unbiased=True), QSGD(2), QSGD(2, block_size=3), Sign()]


def draws(compress, x, count=4000):
    generator = torch.Generator().manual_seed(0)
    return torch.stack([compress(x, generator) for _ in range(count)])


def squared_error(found, x):
    return float((found - x).square().sum(-1).mean())


def test_top_k_and_sign():
    assert squared_error(draws(TopK(0.5), X, 1), X) == 1
    assert squared_error(draws(Sign(), X, 1), X) == 10
    assert draws(TopK(0.6), torch.tensor([1.0, -2, -1, 1, 1]), 1).tolist() == [[1, -2, -1, 0, 0]]


@pytest.mark.parametrize(("unbiased", "error"), [(False, 13), (True, 26)])
def test_rand_k_takes_each_subset_equally_often(unbiased, error):
    subsets, counts = draws(RandK(0.5, unbiased), X).unique(dim=0, return_counts=True)
    masks = [[i in pair for i in range(4)] for pair in combinations(range(4), 2)]
    assert sorted(subsets.tolist()) == sorted((torch.tensor(masks) * X * (1 + unbiased)).tolist())
    assert squared_error(subsets, X) == error
    assert (counts / 4000).tolist() == pytest.approx([1 / 6] * 6, abs=0.02)


def test_qsgd_is_unbiased_and_has_its_variance():
    found = draws(QSGD(2), X[:2], 8000)
    assert [column.unique().tolist() for column in found.T] == [[2.5, 5], [-5, -2.5]]
    assert found.mean(0).tolist() == pytest.approx([3, -4], abs=0.04)
    assert squared_error(found, X[:2]) == pytest.approx(2.5, abs=0.06)


def test_each_block_of_qsgd_has_its_own_norm():
    x = torch.tensor([3.0, -4, 0, 0, 100])
    assert draws(QSGD(5, block_size=2), x, 50).unique(dim=0).tolist() == [x.tolist()]


@pytest.mark.parametrize("compress", ALL, ids=repr)
def test_zero_stays_zero(compress):
    assert not draws(compress, torch.zeros(7), 1).ne(0).any()


@pytest.mark.parametrize(
    ("compress", "expected"),
    [
        (TopK(0.01), 65_000),
        (TopK(0.5), 2_125_000),  # A bitmap.
        (RandK(0.01), 40_000),
        (RandK(0.01, unbiased=True), 40_000),
        (QSGD(7), 500_004),
        (QSGD(8), 625_004),
        (QSGD(7, block_size=512), 500_000 + 4 * 1954),
        (Sign(), 125_004),
    ],
    ids=str,
)
def test_the_bytes_of_a_million_values(compress, expected):
    assert compress.nbytes(10**6) == expected


def test_a_round_counts_the_encoding_and_whole_buffers():
    """63 weights, of which 6 are sent with 6 bits of position each; 12 statistics and a counter travel whole."""
    trainer = fit(Net(normed()).float(), federation((8, 8, 8)), a.FedAvg(), 1, compression=TopK(0.1))
    assert trainer.history[0]["bytes_up"] == 3 * (4 * 6 + 5 + 4 * 12 + 8)
    assert trainer.history[0]["bytes_down"] == 3 * (4 * 63 + 4 * 12 + 8)


def updates(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1), dtype=torch.float64)


@pytest.mark.parametrize("compress", [TopK(0.2), RandK(0.2), Sign()], ids=repr)
def test_what_was_sent_and_the_residual_add_up_to_the_updates(compress):
    """A round in which the client drops out leaves its residual alone."""
    trainer = push(table := updates(12, 1, 10), 12, compression=compress, dropout_rate=0.3)
    answered = [round - 1 for round in trainer.algorithm.callback.seen]
    residual = trainer._simulation.site.visits.store.get(0)["_channel/residual/model"]
    assert 0 < len(answered) < 12 and residual.any()
    assert_close(point(trainer) + residual, table[answered].sum((0, 1)))


def test_the_change_is_compressed_and_what_was_left_out_follows():
    table = [[[3.0, 2]], [[0, 0.5]], [[1, 0]]]
    assert [point(push(table, rounds, compression=TopK(0.5))).tolist() for rounds in (1, 2, 3)] == [
        [3, 0],
        [3, 2.5],
        [4, 2.5],
    ]
    assert point(push(table, 3, compression=TopK(0.5, error_feedback=False))).tolist() == [4, 0.5]


def test_clients_and_rounds_draw_their_own_positions():
    assert point(push(torch.ones(4, 1000), 4, compression=RandK(0.1, unbiased=True))).eq(
        0
    ).double().mean() == pytest.approx(0.9**16, abs=0.04)


@pytest.mark.parametrize("algorithm", [a.FedAvg, a.FedRep, a.FedDyn, a.MRMTL])
@pytest.mark.parametrize("compress", [TopK(1.0), RandK(1.0)], ids=repr)
def test_keeping_every_value_changes_nothing(compress, algorithm):
    run = [
        models(fit(model, federation(), algorithm(), compression=own)) for model in [Net()] for own in (None, compress)
    ]
    assert_close(*run)


@pytest.mark.parametrize("compress", ALL, ids=repr)
def test_compression_does_not_hide_a_diverged_client(compress):
    table = torch.ones(2, 8).index_put((torch.tensor(1), torch.tensor(5)), torch.tensor(math.nan))
    with pytest.raises(DivergenceError, match="client '1'"):
        push(table, compression=compress)


@pytest.mark.parametrize("algorithm", [a.FedMTL, a.FPFC, a.L2SGD, a.ProxSkip])
def test_weights_that_the_server_did_not_send_are_refused(algorithm):
    with pytest.raises(ValueError, match=f"{algorithm.__name__} cannot be used with Sign"):
        fit(Net(), federation(), algorithm(), compression=Sign())


@pytest.mark.parametrize(
    ("make", "complaint"),
    [
        (lambda: TopK(0), "`fraction` is 0"),
        (lambda: RandK(10), "`fraction` is 10"),
        (lambda: QSGD(0), "`levels` is 0"),
        (lambda: RandK(0.1, unbiased=True, error_feedback=True), "can diverge"),
    ],
)
def test_settings_that_cannot_work_are_refused(make, complaint):
    with pytest.raises(ValueError, match=complaint):
        make()
