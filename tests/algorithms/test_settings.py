"""Settings under which one algorithm is another, and settings that are refused."""

from functools import partial

import pytest
import torch

from plfed import Corruption
from plfed import algorithms as a
from plfed.models import MLP
from plfed.server import server
from tests.algorithms.catalogue import ALGORITHMS
from tests.algorithms.networks import SIZES, Network, assert_same, samples, whole_batches
from tests.algorithms.quadratics import Quadratic, assert_close, descend, fit, shared

UNIFORM = a.Mean("uniform")


@pytest.mark.parametrize(
    ("special", "general"),
    [
        (a.FedAvg(), a.FedProx(mu=0)),
        (a.FedAvg(), a.FedAvgFT(finetune_epochs=0)),
        (a.FedAvg(), a.FedAvg(server_optimizer=lambda params: torch.optim.SGD(params, lr=1))),
        (a.PFedMe(2, 2, 0.05, 1.5, steps=3), a.PFedMac(2, 2, 0.05, 1.5, ridge=2, steps=3, outer_rate=None)),
        (a.Local(everyone=False), a.Ditto(mu=0)),
        (a.Local(everyone=False), a.FedMTL(gamma=0)),
        (a.Local(everyone=False), a.APFL(1, adaptive=False)),
        (a.FedAvg(reducer=UNIFORM), a.APFL(0, adaptive=False)),
    ],
    ids=lambda algorithm: type(algorithm).__name__,
)
def test_a_reduction_holds_on_mini_batches_with_sampled_clients(special, general):
    data = whole_batches(samples(SIZES))
    data.batch_size = 4
    trainers = [fit(algorithm, 3, MLP([5]).double(), data, participation=2 / 3) for algorithm in (special, general)]
    assert_same(*(trainer.client_state_dicts() for trainer in trainers))


def test_dittos_global_model_is_fedavgs_whatever_mu():
    trainers = [fit(x, 2, Network(), whole_batches(samples())) for x in (a.Ditto(mu=5), a.FedAvg(reducer=UNIFORM))]
    assert_same(*(trainer.global_state_dict() for trainer in trainers))


def test_proxskip_that_always_communicates_is_gradient_descent():
    w = 0
    for _ in range(4):
        w = descend(w, 1).mean(0)
    assert_close(shared(fit(a.ProxSkip(p=1), 4)), w, 1e-12)


@pytest.mark.parametrize("kind", [kind for kind in ALGORITHMS if kind().callback.plain_steps])
@pytest.mark.parametrize(
    "make", [torch.optim.Adam, partial(torch.optim.SGD, momentum=0.9), partial(torch.optim.SGD, weight_decay=0.1)]
)
def test_rules_of_plain_steps_refuse_an_optimizer_that_does_more(kind, make):
    model = Quadratic()
    model.configure_optimizers = lambda: make(model.parameters(), lr=0.01)
    with pytest.raises(ValueError, match=f"^{kind.__name__} is defined by plain gradient steps.*Use SGD without"):
        fit(kind(), 0, model)


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: a.FPFC(rho=1 / 2.7), r"above 1/\(a − 1\) = 0.3704"),
        (lambda: a.FPFC(a=2), "`a` is 2"),
        (lambda: a.FPFC(xi=0.6), "`xi` is 0.6"),
        (lambda: a.FPFC(threshold=1e-4), "`threshold` is 0.0001"),
        (lambda: a.FPFC(part="body"), "Choose one of: all, head"),
        (lambda: a.FedDyn(mu=0), "`mu` is 0"),
        (lambda: a.FedProx(mu=-1), "`mu` is -1"),
        (lambda: a.Ditto(mu=float("nan")), "`mu` is nan"),
        (lambda: a.APFL(alpha=1.5), r"in \[0, 1\]"),
        (lambda: a.APFL(strong_convexity=1, smoothness=2, steps=2), "`adaptive=False`"),
        (lambda: a.APFL(0.5, False, 2, 1, steps=2), "`smoothness` is 1"),
        (lambda: a.L2SGD(p=1), r"in \(0, 1\)"),
        (lambda: a.ProxSkip(p=0), r"in \(0, 1\]"),
        (lambda: a.PFedMe(lam=30, inner_lr=0.1), "`inner_lr` times `lam` is 3"),
        (lambda: a.PFedMe(personal_model="w"), "inner, outer"),
        (lambda: a.PFedMac(ridge=50), "`inner_lr` times `ridge` is 2.5"),
        (lambda: a.PFedMac(edge_rounds=2), "Set `edges` too"),
        (lambda: a.FedCR(product="mean"), "plain, geometric"),
        (lambda: a.FedCR(reducer=a.Mean()), "unweighted"),
        (lambda: a.FedAvg(epochs=1, steps=1), "Both `epochs` and `steps`"),
        (lambda: a.FedRep(head_epochs=1, head_steps=1), "Both `head_epochs` and `head_steps`"),
        (lambda: a.FedAvg(reducer=a.Median), "Pass an instance"),
        (lambda: a.FedAvg(server_optimizer="adam"), "must make an optimizer"),
        (lambda: a.TrimmedMean(0.5), "`fraction` is 0.5"),
        (lambda: Corruption(attack="flip"), "labels, noise, replacement"),
    ],
)
def test_arguments_that_cannot_work(make, reason):
    with pytest.raises((ValueError, TypeError), match=reason):
        make()


@pytest.mark.parametrize("kind", [a.FedDyn, a.SCAFFOLD, a.ProxSkip, a.L2SGD, a.FPFC])
@pytest.mark.parametrize("option", ["reducer", "server_optimizer"])
def test_rules_that_need_the_exact_mean_take_no_other(kind, option):
    with pytest.raises(TypeError, match=option):
        kind(**{option: None})


@pytest.mark.parametrize(
    ("algorithm", "options", "reason"),
    [
        (a.L2SGD(lam=3, p=0.2), {}, r"mixing weight, .* is 1\.2"),
        (a.L2SGD(), {"participation": 0.5}, "every client takes part"),
        (a.ProxSkip(), {"dropout_rate": 0.1}, "every client takes part"),
        (a.FedRep(), {}, "nothing to share: its body"),
        (a.FedPer(), {}, "nothing to share: its body"),
        (a.FedBABU(), {}, "nothing to share: its body"),
        (a.FPFC(), {"participation": 0.3}, "two clients a round"),
        (a.PFedMac(edges=4), {}, "4 edges for 3 clients"),
        (a.FedAvg(reducer=a.Krum()), {}, "at least 4 clients a round, and gets 3"),
        (a.LinearFedRep(), {}, "For other models use FedRep"),
        (a.FedCR(), {}, "GaussianModel"),
        (a.FedAvg(), {"corruption": Corruption()}, "poison class labels"),
    ],
)
def test_runs_that_cannot_work_are_refused_before_the_first_round(algorithm, options, reason):
    with pytest.raises((ValueError, TypeError), match=reason):
        fit(algorithm, 0, **options)


def test_fpfc_refuses_tables_that_do_not_fit_and_points_to_the_heads(monkeypatch):
    """Three clients take 9 copies of 53 weights, or of the head's 18."""
    monkeypatch.setattr(server, "total_memory", lambda device: 2 * 9 * 18 * 8)
    with pytest.raises(ValueError, match="`part: head`"):
        fit(a.FPFC(), 0, Network(), whole_batches(samples()))
    assert fit(a.FPFC(part="head"), 1, Network(), whole_batches(samples())).finished
