"""Where each rule ends on the three quadratics, from zero. The values solve each rule's fixed-point equations."""

import numpy as np
import pytest

from plfed import DivergenceError
from plfed.algorithms import (
    APFL,
    SCAFFOLD,
    Ditto,
    FedAvg,
    FedAvgFT,
    FedDyn,
    FedMTL,
    FedPer,
    FedProx,
    FedRep,
    LGFedAvg,
    Local,
    PerFedAvg,
    PFedMac,
    PFedMe,
    ProxSkip,
)
from tests.algorithms.quadratics import (
    OPTIMUM,
    A,
    C,
    Quadratic,
    SplitQuadratic,
    assert_close,
    client_states,
    descend,
    federation,
    fit,
    personal,
    server_state,
    shared,
)

# Where a fixed point does not depend on the step size, or on β, a larger one gets there in fewer rounds.
FEDAVG_5 = (1.3091388361, 0.0573306930)
FEDPROX_5 = (1.3128000833, 0.0618771161)
MOREAU = (1.1782586296, 0.0257599176)
GRADIENTS_AT_OPTIMUM = [(0.9722222222, 0.3888888889), (2.4444444444, -5.5), (-3.4166666667, 5.1111111111)]


def test_local():
    assert_close(personal(fit(Local(), 60, Quadratic(lr=0.5))), C)


def test_fedavg_with_one_step_reaches_the_optimum():
    assert_close(shared(fit(FedAvg(steps=1), 20, Quadratic(lr=0.5))), OPTIMUM)


def test_fedavg_with_five_steps_drifts():
    trainer = fit(FedAvg(steps=5), 35)
    assert_close(shared(trainer), FEDAVG_5)
    assert_close(personal(trainer), FEDAVG_5)


def test_fedavg_weights_clients_by_their_samples():
    weighted = A * np.array([1, 2, 5])[:, None, None]
    expected = np.linalg.solve(weighted.sum(0), np.einsum("kij,kj->i", weighted, C))
    assert_close(shared(fit(FedAvg(), 25, Quadratic(lr=0.5), federation(copies=[1, 2, 5]))), expected)


def test_fedavg_with_fine_tuning():
    trainer = fit(FedAvgFT(steps=5, finetune_epochs=3), 35)
    assert_close(shared(trainer), FEDAVG_5)
    tuned = [(1.1539836553, 0.0085865186), (0.6833622115, 1.3336644277), (2.1613940688, -1.1069360887)]
    assert_close(personal(trainer), tuned)


@pytest.mark.parametrize(
    "algorithm", [FedPer(), FedRep(head_steps=1, body_steps=1), FedRep(head_steps=3, body_steps=1)], ids=repr
)
def test_a_shared_body(algorithm):
    trainer = fit(algorithm, 60, SplitQuadratic(lr=0.5))
    assert_close(shared(trainer), [13 / 11])
    assert_close(personal(trainer), [(13 / 11, -1 / 11), (13 / 11, 2), (13 / 11, -27 / 11)])


def test_a_shared_head():
    trainer = fit(LGFedAvg(), 50, SplitQuadratic(lr=0.5))
    assert_close(shared(trainer), [0.4087591241])
    assert_close(personal(trainer)[:, 0], [0.8978102190, -1, 3.8029197080])


def test_fedprox():
    assert_close(shared(fit(FedProx(mu=1, steps=5), 45)), FEDPROX_5)


def test_fedprox_solved_exactly():
    assert_close(shared(fit(FedProx(mu=1, steps=26), 27, Quadratic(lr=0.34))), MOREAU)


@pytest.mark.parametrize(
    ("hessian_free", "steps", "lr", "rounds", "expected"),
    [
        (False, 1, 0.6, 20, (1.3618394365, 0.0859239591)),
        (False, 5, 0.1, 40, (1.2706484571, 0.0401465899)),
        (True, 1, 0.7, 20, (1.2797841116, 0.0133931441)),
        (True, 5, 0.1, 45, (1.2213666671, 0.0047050975)),
    ],
)
def test_per_fedavg(hessian_free, steps, lr, rounds, expected):
    trainer = fit(PerFedAvg(0.1, hessian_free, steps=steps), rounds, Quadratic(lr))
    assert_close(shared(trainer), expected)
    assert_close(personal(trainer), descend(np.array(expected), 1))


def test_pfedme_solved_exactly():
    trainer = fit(PFedMe(1, inner_steps=27, inner_lr=0.34, server_lr=16, steps=1), 13)
    assert_close(shared(trainer), MOREAU)
    proximal = [(1.0597630088, -0.0020607934), (0.0891293148, 1.5064399794), (2.3858835652, -1.4270994333)]
    assert_close(personal(trainer), proximal)


def test_pfedme_solved_exactly_on_five_batches():
    trainer = fit(PFedMe(1, inner_steps=25, inner_lr=0.34, server_lr=3.7, steps=5), 9)
    assert_close(shared(trainer), (1.1572074966, 0.0206190282))


def test_pfedme_with_five_inner_steps():
    assert_close(shared(fit(PFedMe(1, inner_steps=5, inner_lr=0.1, server_lr=20, steps=1), 15)), FEDPROX_5)


def test_pfedmac():
    trainer = fit(PFedMac(0.5, inner_steps=45, inner_lr=0.52, server_lr=31, steps=1, outer_rate=None), 12)
    assert_close(shared(trainer), (1.6222418358, -0.0423654016))
    expected = [(1.4695498676, -0.2559576346), (-0.1888790821, 1.9929390997), (3.5860547220, -1.8640776699)]
    assert_close(personal(trainer), expected)


def test_pfedmac_on_five_batches():
    trainer = fit(PFedMac(0.5, inner_steps=42, inner_lr=0.52, server_lr=6.7, steps=5, outer_rate=None), 10)
    assert_close(shared(trainer), (1.6023225728, -0.0458113975))


def test_sparse_pfedmac_has_exact_zeros():
    algorithm = PFedMac(0.5, inner_steps=36, inner_lr=0.5, server_lr=25, l1=1.5, steps=1, outer_rate=None)
    trainer = fit(algorithm, 15, data=federation(A * np.eye(2)))
    models = personal(trainer)
    assert_close(shared(trainer), (27 / 29, 3 / 31))
    assert_close(models, [(0.4827586207, 0), (0, 1.5161290323), (2.3103448276, -1.2258064516)])
    assert models[0, 1] == models[1, 0] == 0


def test_pfedmac_without_a_ridge_runs_away_past_its_bound():
    """The outer problem has a minimum only for λ below 9/7."""
    with pytest.raises(DivergenceError):
        fit(PFedMac(2, 20, 0.5, server_lr=5, steps=1, outer_rate=None), 15)


def test_ditto():
    trainer = fit(Ditto(mu=1, steps=1), 45, Quadratic(lr=0.34))
    assert_close(shared(trainer), OPTIMUM)
    expected = [(1.1400966184, 0.0483091787), (0.2222222222, 1.5416666667), (2.5057471264, -1.3601532567)]
    assert_close(personal(trainer), expected)


def test_apfl_mixes_its_way_to_the_local_optimum():
    trainer = fit(APFL(0.25, adaptive=False, steps=1), 520, Quadratic(lr=0.9))
    assert_close(shared(trainer), OPTIMUM)
    assert_close(personal(trainer), C)
    assert_close(client_states(trainer, "model"), [(-1 / 3, -0.5), (-25 / 3, 7.5), (23 / 3, -8.5)])


@pytest.mark.parametrize(
    ("omega", "steps", "expected"),
    [
        ("centring", 1, [(0.9053051106, 0.0356163935), (-0.5781853841, 1.7654457371), (2.5309872071, -1.7633295376)]),
        ("centring", 3, [(0.9053051106, 0.0356163935), (-0.5781853841, 1.7654457371), (2.5309872071, -1.7633295376)]),
        (
            "elementwise",
            3,
            [(0.8437534676, 0.0610786805), (-0.8344364209, 1.8365029783), (2.5535589425, -1.8635194704)],
        ),
    ],
)
def test_fedmtl(omega, steps, expected):
    assert_close(personal(fit(FedMTL(0.1, omega, steps=steps), 60 // steps, Quadratic(lr=0.4))), expected)


@pytest.mark.parametrize("participation", [1, 2 / 3])
@pytest.mark.parametrize(("algorithm", "key"), [(FedDyn(1, steps=5), "gradient"), (SCAFFOLD(steps=5), "control")])
def test_corrected_steps_reach_the_optimum(algorithm, key, participation):
    trainer = fit(algorithm, 130, participation=participation)
    assert_close(shared(trainer), OPTIMUM)
    assert_close(client_states(trainer, key), GRADIENTS_AT_OPTIMUM)
    assert_close(server_state(trainer, key), 0)


def test_proxskip_reaches_the_optimum():
    trainer = fit(ProxSkip(p=0.3), 70, Quadratic(lr=0.2))
    assert_close(shared(trainer), OPTIMUM)
    assert_close(personal(trainer), OPTIMUM)
    assert_close(client_states(trainer, "control"), GRADIENTS_AT_OPTIMUM)
