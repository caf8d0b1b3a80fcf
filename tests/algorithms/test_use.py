"""What must hold for an algorithm however it is used: special cases, other models, new clients and exports."""

from collections import OrderedDict
from functools import partial

import pytest
import torch
from lightning.pytorch import LightningModule
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from plfed import FederatedDataModule
from plfed import algorithms as a
from plfed.data import IID, Digits
from plfed.export import export_models
from plfed.models import MLP, FENDAModel, SplitModel
from tests.algorithms.catalogue import AROUND
from tests.algorithms.networks import SGD, Network, samples
from tests.algorithms.plain import DATA, assert_close, predictions, run
from tests.algorithms.quadratics import Quadratic, SplitQuadratic, fit

UNIFORM = a.Mean("uniform")
OTHERS = [a.FedALA, a.FedAMP, a.FedFomo, a.PFedHN, a.IFCA, a.CFL, a.MOON, a.FedNova, a.QFedAvg, a.FENDA]
NEED_CLASSES = [a.FedProto, a.FedRoD, a.FedPAC, a.KNNPer, a.FedEM, a.FedGH, a.FedLC, a.FML, a.GPFL, a.FedCP]

pytestmark = pytest.mark.filterwarnings("ignore:A batch holds a single sample")


def clients(tensors=DATA, **options):
    own = {client: TensorDataset(*pair) for client, pair in tensors.items()}
    return FederatedDataModule.from_clients(own, test=own, batch_size=5, **options)


def dense():
    return MLP([5], **SGD).double()


def split(sgd=SGD):
    """``Network`` as a stranger would write it."""
    plain = Network()
    return SplitModel(nn.Sequential(OrderedDict(layers=plain.body, out=plain.head)), "out", **sgd)


def model_for(kind, model):
    return AROUND[kind](model, **SGD).double() if kind in AROUND else model


def small(kind):
    return {a.PFedHN: partial(a.PFedHN, hidden=[4], steps=2), a.FedALA: partial(a.FedALA, max_passes=2)}.get(
        kind, kind
    )()


@pytest.mark.parametrize(
    ("special", "general"),
    [
        (a.FedAvg(), a.FedALA(ala_lr=0)),
        (a.Local(everyone=False), a.FedProto(lam=0, predict="head")),
        (a.Local(everyone=False), a.FedAMP(lam=0)),
        (a.FedAvg(reducer=UNIFORM), a.IFCA(clusters=1)),
        (a.FedAvg(reducer=UNIFORM), a.CFL(eps1=0, eps2=0, warmup_rounds=0)),
        (a.FedAvg(), a.FedEM(components=1)),
        (a.FedAvg(), a.KNNPer(lam=0)),
        (a.FedAvg(), a.MOON(mu=0)),
        (a.FedAvg(steps=3), a.FedNova(steps=3)),
        (a.FedAvg(), a.FedLC(tau=0)),
        (a.Local(everyone=False), a.FML(alpha=1)),
    ],
    ids=lambda algorithm: type(algorithm).__name__,
)
def test_a_special_case_is_a_simpler_algorithm(special, general):
    share = 1 if general.aggregator.needs_everyone else 2 / 3
    trainers = [fit(algorithm, 3, dense(), clients(), participation=share) for algorithm in (special, general)]
    assert_close(*([predictions(trainer, client).softmax(1) for client in DATA] for trainer in trainers))


@pytest.mark.parametrize(
    ("special", "general", "rounds"),
    [
        (a.FedAvg(), a.FedRoD(), 2),
        (a.FedAvg(), a.FedLC(), 2),
        (a.FedAvg(), a.MOON(mu=5), 1),
        (a.FedAvg(reducer=UNIFORM), a.FML(beta=1), 2),
        (a.FedAvg(reducer=UNIFORM), a.QFedAvg(q=0), 2),
    ],
    ids=lambda algorithm: type(algorithm).__name__,
)
def test_with_balanced_classes_the_global_model_is_fedavgs(special, general, rounds):
    balanced = {client: (x, torch.arange(len(x)) % 3) for client, (x, _) in DATA.items()}
    assert_close(
        *(fit(x, rounds, MLP([5]).double(), clients(balanced)).global_state_dict() for x in (special, general))
    )


def test_fedfomo_without_other_models_is_local_on_four_fifths():
    """All of a client's samples are one, so only their number matters."""
    ten, eight = ({k: (x[:1].expand(n, -1), y[:1].expand(n)) for k, (x, y) in DATA.items()} for n in (25, 20))
    trainers = fit(a.FedFomo(models=0), 2, dense(), clients(ten)), fit(a.Local(), 2, dense(), clients(eight))
    assert_close(*(dict(trainer.client_state_dicts()) for trainer in trainers))


@pytest.mark.parametrize("kind", OTHERS + NEED_CLASSES)
def test_split_model_new_clients_scores_and_exports_all_predict_alike(kind):
    data = clients(DATA | {"new": samples({"new": 12})["new"]}, new_clients=["new"])
    models = [model_for(kind, make(sgd={"lr": 0.1} if kind is a.QFedAvg else SGD)) for make in (Network, split)]
    trainers = [fit(small(kind), 2, model, data) for model in models]
    adapted = [trainer.adapt(model, data, 2, verbose=False) for trainer, model in zip(trainers, models, strict=True)]
    for client, scores, prefix in (("b", trainers[1].test(verbose=False), "test"), ("new", adapted[1], "new")):
        x, y = (data.newcomers if client == "new" else data.clients).train[client].tensors
        plain, found = (trainer.predict(client, TensorDataset(x)) for trainer in trainers)
        assert_close(found, plain)
        files = export_models(trainers[1], client, new=client == "new", include_samples=True)
        loaded = {
            k: a.load_client_state(models[1], load_file(files[k])).eval()(own[0])
            for k, own in DATA.items()
            if k in files
        }
        assert_close(a.load_client_state(models[1], load_file(files[client])).eval()(x), found)
        outputs, labels = (
            (found, y) if client == "new" else (torch.cat([*loaded.values()]), torch.cat([y for _, y in DATA.values()]))
        )
        assert scores[f"{prefix}/personal/loss"] == pytest.approx(F.cross_entropy(outputs, labels).item(), abs=1e-9)
        a.load_client_state(
            models[1], {key: value for key, value in load_file(files[client]).items() if "/" not in key}
        )


class Smoothed(LightningModule):
    """Its steps never call ``forward``, and its loss is its own."""

    def __init__(self):
        super().__init__()
        self.layers, self.out = Network().body, Network().head

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self.out(self.layers(batch[0])), batch[1], label_smoothing=0.3)

    def test_step(self, batch, batch_idx):
        self.log("own", F.cross_entropy(self.out(self.layers(batch[0])), batch[1]))


class SmoothedNetwork(Network):
    def loss(self, output, target):
        return F.cross_entropy(output, target, label_smoothing=0.3)


def test_a_lightning_modules_own_steps_train_and_score_under_a_rule():
    wrapped, plain = run(a.FedProto(), SplitModel(Smoothed(), "out", **SGD)), run(a.FedProto(), SmoothedNetwork())
    outputs = torch.cat([predictions(plain, client) for client in DATA])
    expected = F.cross_entropy(outputs, torch.cat([y for _, y in DATA.values()])).item()
    assert wrapped.test(verbose=False)["test/personal/own"] == pytest.approx(expected)
    with pytest.raises(ValueError, match="does not go through `forward`"):
        run(a.FedEM(), SplitModel(Smoothed(), "out"), 1).test()


@pytest.mark.parametrize("kind", NEED_CLASSES)
def test_regression_is_refused_by_name(kind):
    with pytest.raises(ValueError, match=rf"^{kind.__name__}(Model)? needs classes"):
        fit(kind(), 0, AROUND[kind]() if kind in AROUND else Quadratic())


@pytest.mark.parametrize("kind", OTHERS)
def test_the_others_regress(kind):
    numbers = {client: (x, x[:, :1] - x[:, 1:2]) for client, (x, _) in DATA.items()}
    before, after = (
        fit(small(kind), n, model_for(kind, MLP([5], lr=0.1).double()), clients(numbers)).test(verbose=False)
        for n in (0, 3)
    )
    assert after["test/personal/loss"] < before["test/personal/loss"]


def two_headed():
    return SplitModel(nn.Sequential(nn.Linear(4, 5), nn.Linear(5, 5), nn.Linear(5, 3)).double(), ["1", "2"])


def ending_in_softmax():
    model = Network()
    model.head = nn.Sequential(model.head, nn.LogSoftmax(1))
    return model


@pytest.mark.parametrize(
    ("algorithm", "make", "options", "reason"),
    [
        (a.FENDA(), Network, {}, "needs a FENDAModel, and got a Network"),
        (a.FedGH(), two_headed, {}, "several modules. Name one"),
        (a.FedLC(), ending_in_softmax, {}, "before any softmax"),
        (a.FedProto(), lambda: FENDAModel().double(), {}, "not one tensor"),
        (a.FedLC(), partial(Network, classes=2), {}, "labels run from 0 to 2|out of bounds"),
        (a.CFL(), Network, {"clients_per_round": 2}, "every client takes part"),
        (a.FedNova(), Network, {"keep_optimizer_state": True}, "starts at rest"),
        (a.FedAvg(epochs={"a": 1, "B": 1, "c": 1}), Network, {}, "no entry for client 'b'"),
    ],
)
def test_what_cannot_work_is_refused(algorithm, make, options, reason):
    with pytest.raises((ValueError, TypeError, IndexError), match=reason):
        run(algorithm, make(), 1, **options)


def test_fednova_refuses_other_optimizers():
    with pytest.raises(ValueError, match="FedNova's formula"):
        fit(a.FedNova(), 0, SplitQuadratic(momentum=0.5, nesterov=True))


@pytest.mark.parametrize(("algorithm", "rounds"), [(a.IFCA(4), 6), (a.CFL(0.45, 0.55, 2), 12)], ids=["IFCA", "CFL"])
def test_planted_clusters_are_recovered(algorithm, rounds):
    """The groups see the same kind of digits under different labels."""
    data = Digits(IID(12), label_groups=3)
    trainer = fit(algorithm, rounds, MLP([32], lr=0.1), data)
    found = algorithm.aggregator.describe_clients(trainer._simulation.server)["cluster"]
    assert len(set(found)) == len(set(zip(found, data.clusters.values(), strict=True))) == 3
    assert trainer.test(verbose=False)["test/personal/accuracy"] > 0.8


def test_fedbn_refreshes_its_statistics_for_predictions_alone():
    stale, fresh = (run(kind, participation=2 / 3) for kind in (a.FedBN(refresh_statistics=False), a.FedBN()))
    assert_close(fresh.global_state_dict(), stale.global_state_dict(), 0)
    for client, state in fresh.client_state_dicts():
        inputs = F.linear(DATA[client][0], state["body.0.weight"], state["body.0.bias"])
        assert_close((state["body.1.running_mean"], state["body.1.running_var"]), (inputs.mean(0), inputs.var(0)))


def test_pfedmacs_outer_rate_stands_for_the_learning_rate_times_lam():
    trainers = fit(a.PFedMac(steps=2, ridge=0), 2), fit(a.PFedMac(steps=2, outer_rate=None), 2, Quadratic(lr=10))
    assert_close(*(trainer.global_state_dict() for trainer in trainers))
