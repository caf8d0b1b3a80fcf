"""What fixed points miss: single steps worked out by hand, and sampled rounds against loops in plain NumPy."""

from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from plfed import FederatedDataModule
from plfed.algorithms import APFL, L2SGD, SCAFFOLD, FedDyn, FedMTL, Mean, PerFedAvg, PFedMac, PFedMe, ProxSkip, Server
from tests.algorithms.quadratics import (
    A4,
    C4,
    A,
    C,
    Quadratic,
    assert_close,
    client_states,
    descend,
    federation,
    fit,
    gradients,
    personal,
    server_state,
    shared,
    watched,
)

EXACT = 1e-12


def force_runs(monkeypatch, runs):
    """Make the coin come up in these runs of equal outcomes, and return the chances of ending that were asked for."""
    lengths, asked = iter(runs), []

    def geometric(chance):
        asked.append(chance)
        return next(lengths)

    monkeypatch.setattr(Server, "random", lambda server, purpose: SimpleNamespace(geometric=geometric))
    return asked


def test_one_step_of_apfl():
    algorithm = APFL(0.25, steps=1)
    start = algorithm.callback.initial_state
    algorithm.callback.initial_state = lambda model: start(model + torch.ones(2))
    trainer = fit(algorithm, 1, data=federation(A[:1], C[:1]))
    assert_close(shared(trainer), (0.2, 0.05), EXACT)
    assert_close(client_states(trainer, "model"), [(1.034375, 1.003125)], EXACT)
    assert_close(client_states(trainer, "alpha"), 0.4, EXACT)


def test_adaptive_apfl_with_sampled_clients():
    rounds = watched(algorithm := APFL(0.5, steps=3))
    trainer = fit(algorithm, 8, Quadratic(lr=0.3), federation(A4, C4), participation=0.5)
    w, v, alpha = np.zeros(2), np.zeros((4, 2)), np.full((4, 1), 0.5)
    for s in rounds:
        local = w
        for _ in range(3):
            g = gradients(alpha[s] * v[s] + (1 - alpha[s]) * local, A4[s], C4[s])
            slope = ((v[s] - local) * g).sum(1, keepdims=True)
            v[s], alpha[s] = v[s] - 0.3 * alpha[s] * g, np.clip(alpha[s] - 0.3 * slope, 0, 1)
            local = local - 0.3 * gradients(local, A4[s], C4[s])
        w = local.mean(0)
    assert alpha.max() == 1, "The run should reach the clipping."
    assert_close(shared(trainer), w, EXACT)
    assert_close(personal(trainer), alpha * v + (1 - alpha) * w, EXACT)


@pytest.mark.parametrize("dropout_rate", [0, 0.6])
def test_strongly_convex_apfl_with_sampled_clients(dropout_rate):
    rounds = watched(algorithm := APFL(0.25, adaptive=False, strong_convexity=0.5, smoothness=3, steps=3))
    trainer = fit(algorithm, 8, data=federation(A4, C4), participation=0.5, dropout_rate=dropout_rate)
    assert ([] in rounds) == bool(dropout_rate)
    a, t, w, v, history = 128 * 3 / 0.5, 0, np.zeros(2), np.zeros((4, 2)), []
    for s in rounds:
        local = w
        for _ in range(3):
            lr, t = 16 / (0.5 * (t + a)), t + 1
            v[s] -= lr * 0.25 * gradients(0.25 * v[s] + 0.75 * local, A4[s], C4[s])
            local = local - lr * gradients(local, A4[s], C4[s])
            w = local.mean(0) if s else w
            history.append(((t + a) ** 2, w, 0.25 * v + 0.75 * w))
    weights, means, mixtures = zip(*history, strict=True)
    assert_close(shared(trainer), np.average(means, 0, weights), EXACT)
    visited = sorted({client for s in rounds for client in s})
    assert_close(personal(trainer)[visited], np.average(mixtures, 0, weights)[visited], EXACT)


@pytest.mark.parametrize(
    ("rounds", "w", "h"),
    [
        (1, (1.3658170915, 0.0464767616), (-0.6829085457, -0.0232383808)),
        (2, (1.3981622382, 0.0606078145), (-0.3576268462, -0.0186847169)),
    ],
)
def test_the_first_rounds_of_feddyn(rounds, w, h):
    trainer = fit(FedDyn(1, steps=30), rounds, Quadratic(lr=0.34))
    assert_close(shared(trainer), w)
    assert_close(server_state(trainer, "gradient"), h)


def test_feddyn_with_sampled_clients():
    rounds = watched(algorithm := FedDyn(0.4, steps=3))
    trainer = fit(algorithm, 5, data=federation(A4, C4, copies=[1, 2, 3, 4]), participation=0.5)
    w, q = np.zeros(2), np.zeros((4, 2))
    for s in rounds:
        local = descend(w, 3, pull=0.4, anchor=w + q[s] / 0.4, matrices=A4[s], centres=C4[s])
        q[s] -= 0.4 * (local - w)
        w = local.mean(0) - q.mean(0) / 0.4
    assert_close(shared(trainer), w, EXACT)
    assert_close(server_state(trainer, "gradient"), q.mean(0), EXACT)


@pytest.mark.parametrize("dropout_rate", [0, 0.3])
def test_scaffold_with_two_of_four_clients_and_unequal_step_counts(dropout_rate):
    """Client k has f_k(w) = ½ (x_k · w − y_k)² and ``sizes[k]`` copies of that sample, so each batch is alike."""
    x, y, sizes = np.array([[1, 0.5], [-1, 2], [0.5, 0.5], [2, -1]]), np.array([1.0, -2, 3, 0.5]), [2, 3, 6, 9]
    clients = {
        str(k): TensorDataset(torch.tensor(x[k]).repeat(n, 1), torch.tensor(y[k]).repeat(n, 1))
        for k, n in enumerate(sizes)
    }
    data = FederatedDataModule.from_clients(clients, batch_size=2)
    rounds = watched(algorithm := SCAFFOLD(epochs=2, server_lr=0.8))
    trainer = fit(algorithm, 6, data=data, participation=0.5, dropout_rate=dropout_rate)
    w, s, own = np.zeros(2), np.zeros(2), np.zeros((4, 2))
    for clients in rounds:
        moves, changes = [], []
        for k in clients:
            local, steps = w, [2, 4, 6, 10][k]
            for _ in range(steps):
                local = local - 0.1 * ((x[k] @ local - y[k]) * x[k] - own[k] + s)
            new = own[k] - s + (w - local) / (steps * 0.1)
            moves.append(local - w)
            changes.append(new - own[k])
            own[k] = new
        w, s = w + 0.8 * np.mean(moves, 0), s + np.sum(changes, 0) / 4
    assert_close(shared(trainer), w, EXACT)
    assert_close(client_states(trainer, "control"), own, EXACT)
    assert_close(server_state(trainer, "control"), own.mean(0), EXACT)


def test_proxskip_with_forced_coins(monkeypatch):
    asked = force_runs(monkeypatch, [3, 1, 2])
    trainer = fit(ProxSkip(p=0.3), 3, data=federation(copies=[1, 2, 3]))
    w, h = np.zeros((3, 2)), np.zeros((3, 2))
    for communicate in [0, 0, 1, 1, 0, 1]:
        stepped = w - 0.1 * (gradients(w) - h)
        w = np.tile(stepped.mean(0), (3, 1)) if communicate else stepped
        h += 0.3 / 0.1 * (w - stepped)
    assert asked == [0.3] * 3
    assert_close(personal(trainer), w, EXACT)
    assert_close(client_states(trainer, "control"), h, EXACT)


def test_l2sgd_with_forced_coins(monkeypatch):
    """The reference takes the paper's step η, of which the optimizer's is the share 1 / (K (1 − p))."""
    eta, p, lam = 0.3, 0.3, 0.8
    asked = force_runs(monkeypatch, [2, 1, 1, 3, 3, 2])
    trainer = fit(L2SGD(lam, p), 3, Quadratic(lr=eta / (3 * (1 - p))), federation(copies=[1, 2, 3]))
    v, omega = np.zeros((3, 2)), eta * lam / (3 * p)
    for mix in [0, 0, 1, 0, 1, 1, 1, 0, 0, 0, 1, 1]:
        v = (1 - omega) * v + omega * v.mean(0) if mix else v - eta / (3 * (1 - p)) * gradients(v)
    assert asked == [p, 1 - p] * 3
    assert_close(personal(trainer), v, EXACT)
    assert_close(shared(trainer), v.mean(0), EXACT)


def test_l2sgd_is_at_rest_in_expectation_at_its_optimum(monkeypatch):
    optimum = np.array([(1.0597630088, -0.0020607934), (0.0891293148, 1.5064399794), (2.3858835652, -1.4270994333)])

    def one_step(local_steps, mixing_steps):
        force_runs(monkeypatch, [local_steps, mixing_steps])
        algorithm = L2SGD(lam=1, p=0.3)
        update = algorithm.callback.local_update

        def from_the_optimum(cohort, message):
            cohort.state["model"].params.copy_(torch.tensor(optimum[[int(k) for k in cohort.ids]]))
            return update(cohort, message)

        algorithm.callback.local_update = from_the_optimum
        return personal(fit(algorithm, 1))

    local, mixed = one_step(1, 0), one_step(0, 1)
    assert min(np.abs(local - optimum).max(), np.abs(mixed - optimum).max()) > 0.1
    assert_close(0.7 * local + 0.3 * mixed, optimum)


def moreau_round(w, s, lam=0.5, ridge=0.5):
    """The last v and w_k of the clients ``s``, after two batches of three inner steps."""
    v = local = w
    for _ in range(2):
        for _ in range(3):
            v = v - 0.2 * (gradients(v, A4[s], C4[s]) - lam * local + ridge * v)
        local = local - 0.1 * lam * (local - v)
    return v, local


@pytest.mark.parametrize(("personal_model", "index"), [("inner", 0), ("outer", 1)])
def test_pfedme_carries_v_between_batches_and_personalises_everyone_from_the_last_w(personal_model, index):
    rounds = watched(algorithm := PFedMe(0.5, 3, 0.2, server_lr=2, personal_model=personal_model, steps=2))
    trainer, w = fit(algorithm, 4, data=federation(A4, C4, copies=[1, 2, 3, 4]), participation=0.5), np.zeros(2)
    for s in rounds:
        w = (1 - 2) * w + 2 * moreau_round(w, s)[1].mean(0)
    assert_close(shared(trainer), w, EXACT)
    assert_close(personal(trainer), moreau_round(w, [0, 1, 2, 3])[index], EXACT)


def test_pfedmac_in_three_levels():
    algorithm = PFedMac(
        0.5, 3, 0.2, server_lr=1.5, ridge=0.1, edges=2, edge_rounds=3, edge_lr=0.7, steps=2, outer_rate=None
    )
    rounds = [[0, 1, 3], [2, 3], [0, 2, 3]]
    algorithm.aggregator.select = lambda server: rounds[server.round - 1]
    trainer, w = fit(algorithm, 3, data=federation(A4, C4)), np.zeros(2)
    for sampled in rounds:
        cloud = np.zeros(2)
        for s in filter(None, ([k for k in sampled if k in block] for block in ({0, 1}, {2, 3}))):
            edge = w
            for _ in range(3):
                edge = 0.3 * edge + 0.7 * moreau_round(edge, s, ridge=0.1)[1].mean(0)
            cloud += len(s) / len(sampled) * edge
        w = (1 - 1.5) * w + 1.5 * cloud
    assert_close(shared(trainer), w, EXACT)
    traffic = [
        [row[f"{link}bytes_{way}"] for row in trainer.history] for link in ("", "cloud_") for way in ("up", "down")
    ]
    assert traffic == [[16 * 9, 16 * 6, 16 * 9]] * 2 + [[16 * 2, 16, 16 * 2]] * 2


@pytest.mark.parametrize("weighting", ["uniform", "samples"])
def test_one_edge_round_is_flat_pfedmac(weighting):
    flat, levels = (
        fit(
            PFedMac(0.5, 2, 0.2, 1.5, edges=edges, steps=2, reducer=Mean(weighting)),
            4,
            data=federation(A4, C4, copies=[1, 2, 3, 4]),
            participation=0.75,
        )
        for edges in (None, 2)
    )
    assert_close(personal(levels), personal(flat), EXACT)


@pytest.mark.parametrize(("omega", "power"), [("centring", 1), ("elementwise", 2)])
def test_fedmtl_couples_the_sampled_clients_even_if_some_drop_out(omega, power):
    algorithm, sampled = FedMTL(omega=omega, steps=2), {}
    algorithm.aggregator.select = lambda server: sampled.setdefault(server.round, server.sample())
    answered = watched(algorithm)
    trainer = fit(algorithm, 6, data=federation(A4, C4), participation=0.75, dropout_rate=0.25)
    assert answered != list(sampled.values())
    v, matrix, gamma = np.zeros((4, 2)), (np.eye(3) - 1 / 3) ** power, 0.01  # The default γ for two weights.
    for s, present in zip(sampled.values(), answered, strict=True):
        start = v.copy()
        for k in present:
            for _ in range(2):
                columns = np.array([v[j] if j == k else start[j] for j in s])
                v[k] -= 0.1 * (A4[k] @ (v[k] - C4[k]) + 2 * gamma * (v[k] + matrix[s.index(k)] @ columns))
    assert_close(personal(trainer), v, EXACT)


def test_per_fedavg_draws_three_batches_for_a_step_and_shares_the_last():
    seen = []

    class Watching(Quadratic):
        def training_step(self, batch, batch_idx):
            seen.append(batch[1].flatten().tolist())
            return super().training_step(batch, batch_idx)

    samples = TensorDataset(torch.ones(99, 2).double(), torch.arange(99.0).double().unsqueeze(1) / 99)
    data = FederatedDataModule.from_clients({"a": samples}, batch_size=5)
    fit(PerFedAvg(hessian_free=True, steps=1), 1, Watching(), data, executor="loop")
    inner, outer, ahead, behind = seen
    assert inner != outer != ahead == behind != inner


@pytest.mark.parametrize(
    ("algorithm", "rule"),
    [
        (SCAFFOLD(), lambda w, new: w),
        (FedDyn(), lambda w, new: w),
        (ProxSkip(), lambda w, new: w),
        (PerFedAvg(0.2), lambda w, new: descend(w, 1, 0.2, **new)),
        (L2SGD(0.7), lambda w, new: descend(w, 10, pull=0.7, anchor=w, **new)),
        (FedMTL(), lambda w, new: descend(np.zeros(2), 10, **new)),
        (PFedMe(0.5, 3, 0.2, steps=2), lambda w, new: moreau_round(w, [3])[0]),
        (PFedMac(0.5, 3, 0.2, steps=2, outer_rate=None), lambda w, new: moreau_round(w, [3], ridge=0)[0]),
        # With w and α fixed, the mixture takes steps of η α².
        (APFL(0.5, adaptive=False), lambda w, new: descend(w, 10, 0.1 * 0.5**2, **new)),
        (APFL(0.5, False, 0.5, 3, steps=2), lambda w, new: descend(w, 10, 0.1 * 0.5**2, **new)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_new_client_follows_the_algorithms_own_rule(algorithm, rule):
    model, data = Quadratic(), federation(A4, C4, new_clients=["3"])
    trainer = fit(algorithm, 3, model, data)
    trainer.adapt(model, data, verbose=False)
    w = shared(trainer) if trainer.global_state_dict() else None
    expected = rule(w, {"matrices": A4[3:], "centres": C4[3:]})
    assert_close(trainer.client_state_dict("3")["head.weight"], expected, EXACT)
