"""Reducers and server optimizers: alone, in training, and from YAML."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import trim_mean

from plfed.algorithms import (
    Algorithm,
    Averaging,
    Clipped,
    Ditto,
    FedAvg,
    FedAvgClient,
    KNorm,
    Krum,
    Mean,
    Median,
    MultiKrum,
    TrimmedMean,
    Updates,
    Work,
)
from plfed.cli import main
from tests.algorithms.networks import Network, samples, whole_batches
from tests.algorithms.quadratics import Quadratic, assert_close, descend, federation, fit, shared

UPDATES = np.array([(1, 0), (2, 1), (0, 2), (1.5, 1), (10, -10)])


def updates(values, corrupt_share=None):
    return Updates(torch.tensor(values, dtype=torch.float64), torch.ones(len(values)).double(), corrupt_share)


@pytest.mark.parametrize(
    ("reducer", "expected"),
    [
        (Mean("uniform"), (2.9, -1.2)),
        (Mean("samples"), (5.6, -4.5)),
        (Median(), (1.5, 1)),
        (TrimmedMean(0.2), (1.5, 2 / 3)),
        (Krum(), (1.5, 1)),
        (MultiKrum(), (1.125, 1)),
        (KNorm(), (1.125, 1)),
        (KNorm(attackers=2), (2.5 / 3, 1)),
        (Clipped(), (1.1406135889, 0.4960427257)),
    ],
    ids=repr,
)
def test_a_round_moves_the_model_by_the_reduced_update(reducer, expected):
    """With A = I and η = 1, one step takes each client to its centre."""
    start, copies = np.array([3.0, -1]), [1, 1, 1, 2, 5]
    data = federation([np.eye(2)] * 5, start + UPDATES, copies)
    assert_close(shared(fit(Ditto(reducer=reducer), 1, Quadratic(1, start), data)) - start, expected)


def test_krums_scores():
    assert_close(Krum(1).scores(updates(UPDATES)), [3.25, 2.25, 8.25, 1.5, 366])


@pytest.mark.parametrize("count", [1, 2, 7, 10])
def test_the_coordinate_wise_rules_agree_with_numpy_and_scipy(count):
    values = np.random.default_rng(count).normal(size=(count, 6))
    assert_close(Median()(updates(values)), np.median(values, 0), 1e-15)
    assert_close(TrimmedMean(0.3)(updates(values)), trim_mean(values, 0.3), 1e-15)


def test_the_attackers_to_expect_follow_the_simulated_share():
    assert_close(KNorm()(updates(UPDATES, corrupt_share=0.5)), (2.5 / 3, 1))
    assert_close(KNorm()(updates(UPDATES, corrupt_share=0.1)), (2.9, -1.2))


@pytest.mark.parametrize("reducer", [Median(), TrimmedMean(), Clipped(), KNorm(), Krum(), MultiKrum()], ids=repr)
def test_a_rule_stays_defined_when_one_client_answers_or_none_moves(reducer):
    assert_close(reducer(updates(UPDATES[1:2])), (2, 1))
    assert_close(reducer(updates(0 * UPDATES)), 0)


@pytest.mark.parametrize(("reducer", "rule"), [(Mean("uniform"), np.mean), (Median(), np.median)])
def test_a_subclass_of_averaging_gets_the_uploads_that_it_declares_stacked(reducer, rule):
    class Client(FedAvgClient):
        def local_update(self, cohort, message):
            upload = super().local_update(cohort, message)
            return upload | {"own": upload["model"].params}

    class Keeping(Averaging):
        stacked = ("own",)

        def aggregate(self, server, uploads):
            super().aggregate(server, uploads)
            assert_close(uploads.stack("own"), descend(np.zeros(2), 3))

    trainer = fit(Algorithm(Client(Work(steps=3)), Keeping(reducer=reducer)), 1)
    assert_close(shared(trainer), rule(descend(np.zeros(2), 3), 0))


def test_fedavgm():
    w, velocity = np.zeros(2), 0
    for _ in range(5):
        velocity = 0.9 * velocity + (w - descend(w, 3).mean(0))
        w = w - 0.7 * velocity
    optimizer = partial(torch.optim.SGD, lr=0.7, momentum=0.9)
    assert_close(shared(fit(FedAvg(steps=3, server_optimizer=optimizer), 5)), w, 1e-12)


def test_fedadam_on_the_median():
    w, m, v = np.zeros(2), 0, 0
    for t in range(1, 6):
        g = w - np.median(descend(w, 3), 0)
        m, v = 0.9 * m + 0.1 * g, 0.99 * v + 0.01 * g**2
        w = w - 0.2 * m / (1 - 0.9**t) / (np.sqrt(v / (1 - 0.99**t)) + 1e-3)
    optimizer = partial(torch.optim.Adam, lr=0.2, betas=(0.9, 0.99), eps=1e-3)
    assert_close(shared(fit(FedAvg(steps=3, reducer=Median(), server_optimizer=optimizer), 5)), w, 1e-12)


def test_buffers_stay_out_of_the_reducer_and_the_optimizer():
    other = FedAvg(reducer=Median(), server_optimizer=partial(torch.optim.Adam, lr=0.3))
    plain, changed = (
        fit(algorithm, 1, Network(), whole_batches(samples())).global_state_dict()
        for algorithm in (FedAvg(reducer=Mean("uniform")), other)
    )
    same = [key for key in plain if torch.allclose(plain[key], changed[key], atol=1e-12)]
    assert same == [key for key, _ in Network().named_buffers()]


def test_both_are_chosen_from_yaml_and_a_resumed_run_notices_a_change():
    def run(optimizer, rounds):
        Path("robust.yaml").write_text(f"""
            algorithm:
              class_path: Ditto
              init_args:
                steps: 1
                reducer: {{class_path: MultiKrum, init_args: {{attackers: 2}}}}
                server_optimizer: {optimizer}
            trainer:
              corruption: {{fraction: 0.1, attack: noise}}
              run_dir: run
              max_rounds: {rounds}
        """)
        return main(["fit", "--config", "robust.yaml", "--ckpt_path", "last"])

    cli = run("{class_path: torch.optim.SGD, init_args: {lr: 0.5, momentum: 0.9}}", 1)
    server = cli.algorithm.aggregator
    optimizer = server.server_optimizer([torch.nn.Parameter(torch.zeros(1))])
    assert (type(server.reducer), server.reducer.attackers) == (MultiKrum, 2)
    assert (type(optimizer), optimizer.defaults["momentum"]) == (torch.optim.SGD, 0.9)
    with pytest.raises(ValueError, match=r"server_optimizer\.momentum was 0\.9 and is now 0\.5"):
        run("{class_path: torch.optim.SGD, init_args: {lr: 0.5, momentum: 0.5}}", 2)
    with pytest.raises(ValueError, match=r"server_optimizer\.class was 'SGD' and is now 'Adam'"):
        run("{class_path: torch.optim.Adam, init_args: {lr: 0.5}}", 2)
