"""What a run must get right when nothing is set: clients without a visit, the body's settings, divergence."""

from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from plfed import DivergenceError, FederatedDataModule
from plfed import algorithms as a
from plfed.models import MLP, FedCPModel, FENDAModel, GaussianModel, GPFLModel, Linear, SplitModel
from plfed.utils import devices
from tests.algorithms.catalogue import ALGORITHMS, AROUND
from tests.algorithms.networks import SGD, Network, assert_same, samples, whole_batches
from tests.algorithms.quadratics import fit

WRAPPERS = AROUND | {a.FedCR: partial(GaussianModel, width=2)}
SHORT = {
    a.PFedHN: {"hidden": [4], "steps": 2},
    a.PFedMe: {"steps": 1},
    a.PFedMac: {"steps": 1},
    a.Local: {"everyone": False},
}
PERSONAL = [a.FedPer, a.FedRep, a.LGFedAvg, a.FedBN, a.FedRoD, a.FENDA, a.GPFL, a.FedCP, a.FedProto, a.FedPAC, a.FedGH]
PERSONAL += [a.Local, a.Ditto, a.MRMTL, a.APFL, a.FML, a.PFedHN, a.FPFC, a.FedEM, a.FedAMP, a.FedMTL]


def model_for(kind):
    model = Network(sgd={"lr": 0.1})
    return WRAPPERS[kind](model).double() if kind in WRAPPERS else model


@pytest.mark.parametrize("kind", PERSONAL)
def test_a_client_without_a_visit_gets_the_model_of_a_new_client_with_its_data(kind):
    tensors, algorithm, model = samples(), kind(**SHORT.get(kind, {})), model_for(kind)
    algorithm.aggregator.select = lambda server: [0, 1]
    data = whole_batches(tensors | {"new": tensors["c"]}, new_clients=["new"])
    trainer = fit(algorithm, 2, model, data)
    trainer.adapt(model, data, verbose=False)
    torch.testing.assert_close(trainer.client_state_dict("c"), trainer.client_state_dict("new"), rtol=0, atol=1e-9)


@pytest.mark.parametrize("kind", [a.FedPAC, a.FedPer])
def test_a_resumed_run_knows_who_has_had_a_visit(kind):
    options = {"clients_per_round": 1, "run_dir": "run", "enable_checkpointing": True}
    trainer = fit(kind(), 1, Network(), whole_batches(samples()), **options)
    resumed = type(trainer)(1, accelerator="cpu", precision="64-true", enable_progress_bar=False, **options)
    resumed.fit(Network(), whole_batches(samples()), kind(), "last")
    assert_same(resumed.client_state_dicts(), trainer.client_state_dicts())


def test_local_trains_everyone_whatever_the_participation():
    assert_same(*(fit(a.Local(), 2, participation=share).client_state_dicts() for share in (0.3, 1)))


@pytest.mark.parametrize("kind", [a.ProxSkip, a.L2SGD])
def test_the_default_coin_gives_an_epoch_a_round(kind):
    data = whole_batches(samples({"a": 12, "b": 20}))
    data.batch_size = 2
    assert_same(*(fit(x, 2, model_for(kind), data).client_state_dicts() for x in (kind(), kind(p=1 / 8))))


def test_l2sgds_default_coin_keeps_the_mixing_weight_at_one():
    data = whole_batches(samples({"a": 12, "b": 20}))
    data.batch_size = 2
    trainer = fit(a.L2SGD(lam=10), 1, model_for(a.L2SGD), data)
    torch.testing.assert_close(*(trainer.client_state_dict(client)["head.weight"] for client in "ab"))


def test_fedamps_default_pull_is_a_tenth():
    assert_same(*(fit(x, 2).client_state_dicts() for x in (a.FedAMP(steps=3), a.FedAMP(0.01, 0.1, steps=3))))


def test_fedbn_refreshes_instance_norms_running_statistics():
    model, tensors = Network(), samples()
    norm = nn.InstanceNorm1d(1, affine=True, track_running_stats=True)
    model.body = nn.Sequential(nn.Unflatten(1, (1, 4)), norm, nn.Flatten(), nn.Linear(4, 5)).double()
    state = fit(a.FedBN(), 1, model, whole_batches(tensors)).client_state_dict("c")
    assert state["body.1.running_mean"].item() == pytest.approx(tensors["c"][0].mean().item())


@pytest.mark.parametrize("kind", ALGORITHMS)
def test_the_two_halves_share_no_object(kind):
    algorithm = kind()
    for half, other in ((algorithm.callback, algorithm.aggregator), (algorithm.aggregator, algorithm.callback)):
        seen = {}
        deepcopy(half, seen)
        assert not any(id(own) in seen for own in (other, *vars(other).values()))


def test_masks_and_small_integers_are_summed_without_overflow():
    class Voter(a.ClientCallback):
        def local_update(self, cohort, message):
            return {"mask": torch.ones(len(cohort), 1).bool(), "votes": torch.full((len(cohort), 1), 100).byte()}

    class Counter(a.Aggregator):
        summed = ("mask", "votes")

        def aggregate(self, server, uploads):
            for key in self.summed:
                server.log(key, uploads.sum(key))

    row = fit(a.Algorithm(Voter(), Counter()), 1).history[0]
    assert (row["mask"], row["votes"]) == (3, 300)


@pytest.mark.parametrize(
    ("wrap", "kind"), [(GPFLModel, a.GPFL), (FedCPModel, a.FedCP), (FENDAModel, a.FENDA), (GaussianModel, a.FedCR)]
)
def test_a_bodys_settings_apply_unless_the_outer_model_has_its_own(wrap, kind):
    def trained(model):
        return fit(kind(epochs=2), 1, model.double(), whole_batches(samples())).client_state_dicts()

    settings = {"class_weights": [1, 2, 3], **SGD}
    assert_same(trained(wrap(MLP([5], **settings))), trained(wrap(MLP([5]), **settings)))
    assert_same(trained(wrap(MLP([5], lr=0.3), lr=0.2)), trained(wrap(MLP([5]), lr=0.2)))
    assert_same(trained(wrap(Network())), trained(wrap(Network().body, **SGD)))
    assert_same(trained(wrap(MLP([5], lr=0.3, momentum=0.9), lr=0.05, momentum=0)), trained(wrap(MLP([5]))))
    assert_same(trained(wrap(Network(), lr=0.05)), trained(wrap(Network().body)))


def test_a_bodys_own_loss_is_refused():
    class Smoothed(Network):
        def loss(self, output, target):
            return nn.functional.cross_entropy(output, target, label_smoothing=0.1)

    with pytest.raises(ValueError, match="the `loss` of its body, Smoothed"):
        fit(a.GPFL(), 0, GPFLModel(Smoothed()), whole_batches(samples()))


def test_several_labels_are_refused_under_the_default_cross_entropy():
    data = whole_batches({client: (x, (x[:, :3] > 1).long()) for client, (x, _) in samples().items()})
    with pytest.raises(ValueError, match="`multilabel=True`"):
        fit(a.FedAvg(), 0, SplitModel(nn.Sequential(nn.Linear(4, 3)).double()), data)
    assert fit(a.FedAvg(), 1, SplitModel(nn.Sequential(nn.Linear(4, 3)).double(), multilabel=True), data).finished


def meters(*units, gain=1):
    x = torch.randn(8, 3, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    sites = {f"m{n}": TensorDataset(unit * x, gain * x.sum(1)) for n, unit in enumerate(units)}
    return FederatedDataModule.from_clients(sites, test=sites, batch_size=None)


@pytest.mark.parametrize("kind", [a.FedAvg, a.Local, a.Ditto])
def test_a_run_whose_loss_explodes_stops_while_it_is_still_finite(kind):
    with pytest.raises(DivergenceError, match=r"client 'm\d' has diverged: its training loss has gone from .* to \d"):
        fit(kind(), 8, Linear().double(), meters(1, 20))


def test_fine_tuning_that_diverges_gives_neither_a_score_nor_a_model():
    algorithm = a.FedAvgFT(finetune_epochs=200)
    algorithm.aggregator.select = lambda server: [0]
    trainer = fit(algorithm, 1, Linear().double(), meters(1, 1000))
    for ask in (partial(trainer.test, verbose=False), partial(trainer.client_state_dict, "m1")):
        with pytest.raises(DivergenceError, match="client 'm1'"):
            ask()


def test_pfedmacs_default_leaves_weights_without_a_gradient_as_they_are():
    start, end = (fit(a.PFedMac(), n, Linear(bias=False).double(), meters(0)).global_state_dict() for n in (0, 2))
    assert_same(end, start)


def test_fpfc_says_how_much_memory_it_needs_under_a_ulimit(monkeypatch):
    Path("limits").write_text("Max address space  2500000000  unlimited  bytes\n")
    monkeypatch.setattr(devices, "OWN_LIMITS", Path("limits"))
    with pytest.raises(ValueError, match=r"would take 1\.6 GB, more than half of the 2\.5 GB"):
        fit(a.FPFC(), 0, MLP([4000]).double(), meters(*[1] * 100))


def test_a_large_loss_that_falls_is_no_divergence():
    assert fit(a.FedAvg(), 3, Linear().double(), meters(1, 1, gain=1e6)).test(verbose=False)["test/personal/loss"] > 1e9


@pytest.mark.parametrize(("limit", "length"), [(None, 2), (5, 5)])
def test_a_ready_regression_on_standardised_targets_limits_its_steps(limit, length):
    data = meters(1000)
    data.setup()
    data.info = replace(data.info, target_mean=(0.0,), target_std=(1.0,))
    start, end = (fit(a.FedAvg(), n, Linear().double(), data, gradient_clip_val=limit) for n in (0, 1))
    moved = [end.global_state_dict()[key] - value for key, value in start.global_state_dict().items()]
    assert torch.cat([change.flatten() for change in moved]).norm().item() == pytest.approx(0.05 * length)
