"""The public checks, on every algorithm, and on faulty ones that they must catch."""

from functools import partial

import pytest
import torch

from plfed import algorithms as a
from plfed.algorithms import Algorithm, Averaging, ClientCallback, Work
from plfed.models.fedcp import FedCPModel
from plfed.models.fenda import FENDAModel
from plfed.models.gpfl import GPFLModel
from plfed.models.group import FedKDModel, FedMRLModel, PairedModel
from plfed.testing import Conformance, check_algorithm, check_ranks
from plfed.testing.conformance import SIZES, Classifier, federation
from tests.algorithms.catalogue import ALGORITHMS

SHORT = {"steps": 2, "inner_steps": 2}

# The bytes that five clients send up and down in a round, at four a value: a body has 1,000 values and a head 100.
WHOLE, BODY, HEAD = (22_000, 22_000), (20_000, 20_000), (2_000, 2_000)
# FedCR's body has 168 more, its 5 classes 4 means and 4 variances each, and a client says which classes it holds.
GAUSSIAN = (5 * 4 * (1168 + 40 + 5), 5 * 4 * (1168 + 40))
LINEAR = (5 * 4 * 98, 5 * 4 * 98)
# The classes that the five clients hold between them, each with 20 features; and 5 prototypes with a byte each.
HELD = sum(len(own.tensors[1].unique()) for own in federation(SIZES[:5], 4, False).load_clients().train.values())
PROTOTYPES = 5 * (5 * 20 * 4 + 5)
# GPFL adds a table and two networks to the body, and FedCP a gate and a head.
CONDITIONED = (5 * 4 * (1000 + 100 + 2 * (420 + 40)),) * 2
GATED = (5 * 4 * (1000 + 840 + 80 + 105),) * 2
# The default shared model has 32 features.
SMALL = (5 * 4 * (50 * 32 + 33 * 5),) * 2


def around(kind):
    return lambda batch_norm: kind(Classifier(batch_norm).body, input_shape=[49], num_classes=5, momentum=0.5)


CASES = {
    "Local": (a.Local, (0, 0)),
    "Pooled": (a.Pooled, (0, 0)),
    "FedAvg": (a.FedAvg, WHOLE),
    "FedAdam": (partial(a.FedAvg, server_optimizer=partial(torch.optim.Adam, lr=0.01, eps=1e-3)), WHOLE),
    "FedAvgFT": (partial(a.FedAvgFT, finetune_epochs=1), WHOLE),
    "FedProx": (a.FedProx, WHOLE),
    "FedPer": (a.FedPer, BODY),
    "FedRep": (partial(a.FedRep, head_epochs=2), BODY),
    "LinearFedRep": (a.LinearFedRep, LINEAR, "linear"),
    "LinearFedRep GD": (partial(a.LinearFedRep, 2, "projected"), LINEAR, "linear"),
    "LGFedAvg": (a.LGFedAvg, HEAD),
    "FedBN": (a.FedBN, WHOLE),
    "FedBABU": (partial(a.FedBABU, finetune_epochs=1), BODY),
    "PerFedAvg": (partial(a.PerFedAvg, hessian_free=True, steps=2), WHOLE),
    "FedMTL": (partial(a.FedMTL, gamma=0.1), WHOLE),
    "L2SGD": (partial(a.L2SGD, lam=2, p=0.5), WHOLE),
    "ProxSkip": (partial(a.ProxSkip, p=0.5), WHOLE),
    "SCAFFOLD": (a.SCAFFOLD, (44_000, 44_000)),
    "FedDyn": (a.FedDyn, WHOLE),
    "PFedMe": (partial(a.PFedMe, **SHORT), WHOLE),
    "PFedMac": (partial(a.PFedMac, lam=0.5, l1=1e-3, edges=2, edge_rounds=2, **SHORT), (44_000, 44_000)),
    "Ditto": (partial(a.Ditto, reducer=a.Median()), WHOLE),
    "MRMTL": (a.MRMTL, WHOLE),
    "FedBN refreshed": (partial(a.FedBN, refresh_statistics=True), WHOLE),
    "APFL": (a.APFL, WHOLE),
    "APFL convex": (partial(a.APFL, 0.5, False, 1, 2, steps=2), (44_000, 22_000)),
    "FPFC": (partial(a.FPFC, steps=2), WHOLE),
    "FPFC heads": (partial(a.FPFC, part="head", cluster_models=True, steps=2), WHOLE),
    "FedCR": (partial(a.FedCR, samples=2), GAUSSIAN, "gaussian"),
    "FedALA": (partial(a.FedALA, max_passes=12), WHOLE),
    "FedProto": (a.FedProto, (HELD * 4 * 21, PROTOTYPES)),
    "FedRoD": (a.FedRoD, WHOLE),
    "FedAMP": (a.FedAMP, WHOLE),
    "FedPAC": (a.FedPAC, (22_000 + 5 * 4 + HELD * 4 * 41, 22_000 + PROTOTYPES)),
    "FedFomo": (partial(a.FedFomo, models=2), (22_000 + 5 * 4 * 2, 44_000)),
    "KNNPer": (partial(a.KNNPer, lam=0.5), WHOLE),
    "PFedHN": (partial(a.PFedHN, hidden=[4, 4], steps=2), WHOLE),
    "IFCA": (partial(a.IFCA, 2), (22_000 + 5 * 8, 44_000)),
    "CFL": (partial(a.CFL, 10, 0, 1), WHOLE),
    "FedEM": (partial(a.FedEM, 2), (44_000, 44_000)),
    "FedGH": (a.FedGH, (HELD * 4 * 21, 2_000)),
    "MOON": (a.MOON, WHOLE),
    "FedNova": (partial(a.FedNova, epochs=(1, 3)), (22_000 + 5 * 4, 22_000)),
    "QFedAvg": (a.QFedAvg, (22_000 + 5 * 4, 22_000)),
    "FedLC": (a.FedLC, WHOLE),
    "GPFL": (a.GPFL, CONDITIONED, around(GPFLModel)),
    "FedCP": (a.FedCP, GATED, around(FedCPModel)),
    "FENDA": (a.FENDA, BODY, around(FENDAModel)),
    "FML": (a.FML, WHOLE),
    "FML paired": (a.FML, SMALL, around(PairedModel)),
    "FD": (a.FD, (HELD * 4 * 6, 5 * (5 * 5 * 4 + 5))),
    "FedTGP": (partial(a.FedTGP, server_epochs=2), (HELD * 4 * 21, PROTOTYPES)),
    "FedKD": (partial(a.FedKD, 0.999, 0.999), None, around(FedKDModel)),  # Its traffic depends on its updates.
    "FedMRL": (a.FedMRL, SMALL, around(FedMRLModel)),
}
SUITES = {name: Conformance(factory, *model) for name, (factory, _, *model) in CASES.items()}
CHECKS = ["executors", "batch_norm", "unequal_clients", "resume", "scoring", "precision"]


def test_every_algorithm_is_covered():
    assert {type(case[0]()) for case in CASES.values()} == set(ALGORITHMS)


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("name", CASES)
def test_conformance(name, check):
    getattr(SUITES[name], f"check_{check}")()


@pytest.mark.parametrize("name", [name for name in CASES if CASES[name][1]])
def test_traffic(name):
    SUITES[name].check_traffic(*CASES[name][1])


class Faulty(ClientCallback):
    """FedAvg, with one of the mistakes that the checks exist for."""

    def __init__(self, fault):
        self.fault, self.visits = fault, {}

    def local_update(self, cohort, message):
        w = cohort.fit(cohort.model(message["model"]), cohort.batches(Work(epochs=1)))
        if self.fault == "mixes rows":
            w -= 0.1 * (w - message["model"]).mean(0)
        elif self.fault == "keeps state on itself":
            for row, client in enumerate(cohort.ids):
                self.visits[client] = self.visits.get(client, 0) + 1
                w.params[row] *= 0.9 ** self.visits[client]
        elif self.fault == "drops buffers":
            w = message["model"].with_params(w.params)
        elif self.fault == "magnifies rounding":
            w += 0.05 * (1e5 * w.params).sin()
        return {"model": w}

    def personalize(self, cohort, message):
        if self.fault == "scores in place":
            message["model"].params.mul_(0.99)
        return cohort.model(message["model"])


def faulty(fault):
    return lambda: Algorithm(Faulty(fault), Averaging())


@pytest.mark.parametrize(
    ("fault", "check", "complaint"),
    [
        ("mixes rows", "executors", "between the executors, `server: body.0.weight` differs by"),
        ("drops buffers", "batch_norm", "no model has any BatchNorm statistics"),
        ("mixes rows", "unequal_clients", "between the executors"),
        ("keeps state on itself", "resume", "after resuming"),
        ("scores in place", "scoring", "with scoring between rounds"),
        ("magnifies rounding", "precision", "under bf16-mixed"),
    ],
)
def test_a_fault_is_caught(fault, check, complaint):
    with pytest.raises(AssertionError, match=complaint):
        getattr(Conformance(faulty(fault)), f"check_{check}")()


def test_wrong_traffic_is_caught():
    with pytest.raises(AssertionError, match=r"are \(22000, 22000\), not \(1, 2\)"):
        SUITES["FedAvg"].check_traffic(1, 2)


def test_an_instance_is_refused():
    with pytest.raises(TypeError, match="Pass what makes the algorithm"):
        check_algorithm(a.FedAvg())


def test_two_ranks_equal_one():
    """One launch serves all. They are compared in order, so only the faulty one at the end may be complained of."""
    with pytest.raises(AssertionError, match=r"^Algorithm: on two ranks, `server: body.0.weight` differs"):
        check_ranks([*SUITES.values(), Conformance(faulty("keeps state on itself"))], timeout=300)
