"""Whatever would make ε untrue is refused by name, or is stated."""

import json
import sys
import tarfile
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torchmetrics.classification import MulticlassAccuracy

from plfed import FederatedTrainer
from plfed import algorithms as a
from plfed.callbacks import EarlyStopping
from plfed.cli import main
from plfed.compression import TopK
from plfed.privacy import ClientPrivacy, SamplePrivacy
from plfed.testing import conformance
from plfed.testing.outcome import outcome_of
from tests.algorithms.catalogue import ALGORITHMS
from tests.cli.test_docs import follow, one_round
from tests.cluster.forks import Job
from tests.engine.support import Net, assert_close, federation, fit, models, normed
from tests.privacy.support import opacus_epsilon, push
from tests.release import runs as released
from tests.runs import federation as stored

pytest.importorskip("opacus")
KINDS = (ClientPrivacy, SamplePrivacy)
EITHER = {
    *("FedAvg", "FedProx", "FedAvgFT", "FedBABU", "PerFedAvg", "FedPer", "FedRep", "LGFedAvg", "FedBN", "Ditto"),
    *("PFedMe", "APFL", "PFedMac", "Local"),
}
QUALIFY = {ClientPrivacy: EITHER, SamplePrivacy: EITHER | {"SCAFFOLD", "FedDyn", "FedMTL", "FPFC", "MRMTL"}}
MANUAL = Path(__file__).parents[2] / "docs/privacy.md"


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_an_algorithm_qualifies_or_is_refused_by_name(algorithm, kind):
    name = algorithm.__name__
    if name in QUALIFY[kind]:
        made = algorithm(steps=2) if name.startswith("PFedM") else algorithm()
        model = Net(torch.nn.Sequential(torch.nn.Linear(4, 6), torch.nn.LayerNorm(6))) if name == "FedBN" else Net()
        trainer = fit(model, federation((6, 6, 6)), made, 1, privacy=kind(noise_multiplier=0))
        assert ("epsilon" in trainer.adapt(model, federation((4,)), 1, verbose=False)) == (kind is SamplePrivacy)
        assert name in MANUAL.read_text()
    else:
        with pytest.raises((ValueError, TypeError), match=name):
            fit(Net(), federation(), algorithm(), 1, privacy=kind(noise_multiplier=1))


def test_the_forms_of_an_algorithm_qualify_one_by_one():
    run = partial(fit, privacy=ClientPrivacy(noise_multiplier=0))
    linear = conformance.MODELS["linear"](False), conformance.federation([9, 9], 4, regression=True)
    assert run(*linear, a.LinearFedRep(init="random")).current_round == 2
    with pytest.raises(ValueError, match="LinearFedRep cannot be used with ClientPrivacy"):
        run(*linear, a.LinearFedRep())
    for algorithm in (a.PFedMac(edges=2), a.APFL(adaptive=False, strong_convexity=1, smoothness=2, steps=1)):
        with pytest.raises(ValueError, match=f"{type(algorithm).__name__} cannot be used with ClientPrivacy"):
            run(Net(), federation(), algorithm)
    with pytest.raises(ValueError, match="PerFedAvg cannot be used with SamplePrivacy"):
        fit(Net(), federation(), a.PerFedAvg(hessian_free=True), privacy=SamplePrivacy(noise_multiplier=1))


@pytest.mark.parametrize("kind", KINDS)
def test_a_class_of_ones_own_must_declare_itself(kind):
    class Mine(a.FedAvgClient):
        pass

    class Declared(Mine):
        privacy_levels = ("client", "sample")

    run = partial(fit, Net(), federation(), privacy=kind(noise_multiplier=0, noise_seed=0))
    with pytest.raises(ValueError, match=r"its Mine does not declare .* set `privacy_levels"):
        run(a.Algorithm(Mine(a.Work(epochs=1)), a.Averaging()))
    assert_close(models(run(a.Algorithm(Declared(a.Work(epochs=1)), a.Averaging()))), models(run(a.FedAvg())), 0)


@pytest.mark.parametrize("reducer", [a.Mean("samples"), a.Median(), a.TrimmedMean(), a.Krum(), a.KNorm(), a.Clipped()])
def test_every_reducer_but_the_uniform_mean_is_refused(reducer):
    with pytest.raises(ValueError, match=f"^{type(reducer).__name__} cannot be used with ClientPrivacy"):
        fit(Net(), federation(), a.FedAvg(reducer=reducer), privacy=ClientPrivacy(noise_multiplier=1))


def twice(self, server):
    for _ in range(2):
        a.Averaging.run_round(self, server)


@pytest.mark.parametrize(
    ("methods", "complaint"),
    [
        ({"run_round": twice}, "twice in a round"),
        ({"select": lambda self, server: server.sample()[:2]}, "chooses its own clients"),  # The first to finish.
        ({"select": lambda self, server: range(server.num_clients)}, "chooses its own clients"),
        ({"personal_message": lambda self, server, clients: {"own": torch.ones(len(clients))}}, "message of its own"),
        ({"aggregate": lambda self, server, uploads: len(uploads)}, "who sent them"),
        ({"aggregate": lambda self, server, uploads: uploads.clients}, "who sent them"),
        ({"aggregate": lambda self, server, uploads: uploads.sizes}, "who sent them"),
        ({"aggregate": lambda self, server, uploads: uploads.stack("model")}, "single uploads"),
        ({"aggregate": lambda self, server, uploads: uploads.sum("model")}, "their sum"),
    ],
)
def test_a_server_that_breaks_its_declaration_is_caught(methods, complaint):
    server = type("Mine", (a.Averaging,), methods | {"privacy_levels": ("client",)})("head")
    with pytest.raises(ValueError, match=complaint):
        push(torch.ones(20, 2), 1, server, participation=0.5, privacy=ClientPrivacy(noise_multiplier=1))


def test_an_upload_beside_the_weights_is_refused():
    class Telling(a.FedAvgClient):
        privacy_levels = ("client",)

        def local_update(self, cohort, message):
            return super().local_update(cohort, message) | {"size": cohort.sizes}

    algorithm = a.Algorithm(Telling(a.Work(steps=1)), a.Averaging())
    with pytest.raises(ValueError, match=r"it uploads \['model', 'size'\]"):
        fit(Net(), federation(), algorithm, privacy=ClientPrivacy(noise_multiplier=1))


@pytest.mark.parametrize("kind", KINDS)
def test_a_server_cannot_train_on_the_pooled_data(kind):
    class Pooling(a.Averaging):
        privacy_levels = ("client", "sample")

        def run_round(self, server):
            server.fit_pooled(server.state["model"], a.Work(steps=1))

    with pytest.raises(ValueError, match="pooled data has neither clipping nor noise"):
        fit(Net(), federation(), a.Algorithm(a.FedAvg().callback, Pooling()), privacy=kind(noise_multiplier=1))


def test_batch_norm_must_stay_with_the_client():
    run = partial(fit, Net(normed()), federation((8, 8)), privacy=ClientPrivacy(noise_multiplier=0))
    with pytest.raises(ValueError, match=r"^BatchNorm1d cannot be used with ClientPrivacy: `body\.1\..*GroupNorm"):
        run(a.FedAvg())
    for algorithm in (a.FedBN(), a.LGFedAvg()):
        assert not any("running" in key for key in run(algorithm).global_state_dict())
    with pytest.raises(ValueError, match=r"^BatchNorm1d cannot be used with SamplePrivacy.*GroupNorm"):
        run(a.FedBN(), privacy=SamplePrivacy(noise_multiplier=1))


class Remembering(nn.Module):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate
        self.register_buffer("seen", torch.ones(4))

    def forward(self, x):
        self.seen = self.seen + self.rate * x.detach().mean(0)
        return x


@pytest.mark.parametrize("kind", KINDS)
def test_a_buffer_is_allowed_only_while_it_does_not_change(kind):
    def run(rate):
        model = Net(nn.Sequential(Remembering(rate), nn.Linear(4, 6)))
        return fit(model, federation(), a.FedAvg(), privacy=kind(noise_multiplier=1e-3))

    assert run(0).global_state_dict()["body.0.seen"].tolist() == pytest.approx([1] * 4)
    with pytest.raises(ValueError, match=r"^Remembering cannot be used .*`body\.0\.seen` follows"):
        run(0.1)


class Hoarding(nn.Module):
    last = 0

    def forward(self, x):
        previous, self.last = self.last, x.detach().mean()
        return x + previous


class Measuring(Net):
    def __init__(self):
        super().__init__()
        self.accuracy = MulticlassAccuracy(3)

    def training_step(self, batch, batch_idx):
        self.accuracy(output := self(batch[0]), batch[1])
        self.log("accuracy", self.accuracy)
        return self.loss(output, batch[1])


def test_a_layer_that_keeps_samples_in_an_attribute_is_refused():
    with pytest.raises(ValueError, match=r"cannot be used with SamplePrivacy: it changes `self.body.0.last`"):
        privacy = SamplePrivacy(noise_multiplier=0)
        fit(Net(nn.Sequential(Hoarding(), nn.Linear(4, 6))), federation((4, 6)), a.FedAvg(), privacy=privacy)


@pytest.mark.parametrize("kind", KINDS)
def test_a_metric_is_not(kind):
    trainer = fit(Measuring(), federation((4, 6)), a.FedAvg(), privacy=kind(noise_multiplier=0))
    assert 0 <= trainer.history[-1]["train/accuracy"] <= 1


@pytest.mark.parametrize("kind", KINDS)
def test_a_schedule_that_reads_the_scores_is_refused(kind):
    def optimizer(params):
        scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(sgd := torch.optim.SGD(params, lr=0.1))
        return {"optimizer": sgd, "lr_scheduler": scheduler, "monitor": "train/loss"}

    with pytest.raises(ValueError, match=r"^ReduceLROnPlateau cannot be used"):
        fit(Net(optimizer=optimizer), federation(), a.FedAvg(), privacy=kind(noise_multiplier=1))


def resumable(rounds, ckpt_path=None, run_dir="run", batch_size=5, algorithm=a.FedRep, **options):
    torch.manual_seed(0)
    trainer = stored.trainer(rounds, run_dir, **options)
    trainer.fit(Net(), federation(batch_size=batch_size), algorithm(), ckpt_path)
    return trainer


@pytest.mark.parametrize("kind", KINDS)
def test_privacy_cannot_be_added_dropped_or_changed_on_a_resume(kind):
    resumable(1, run_dir="plain")
    resumable(1, privacy=kind(noise_multiplier=0))
    other = KINDS[kind is ClientPrivacy]
    for run_dir, options, complaint in [
        ("plain", {}, "privacy was None"),
        ("run", {"privacy": None}, "privacy was .* and is now None"),
        ("run", {"privacy": other(noise_multiplier=0)}, "privacy.class was"),
        ("run", {"privacy": kind(noise_multiplier=2)}, "privacy.noise_multiplier was 0"),
        ("run", {"privacy": kind(noise_multiplier=0, delta=1e-3)}, "privacy.delta was"),
        ("run", {"privacy": kind(noise_multiplier=0, clip_norm=2)}, "privacy.clip_norm was"),
        ("run", {"participation": 0.4}, "sampling_rate was 0.6"),
        ("run", {"participation": 1, "clients_per_round": 2}, "sampling_rate was 0.6"),
        ("run", {"compression": TopK()}, "compression was None"),
        *[("run", {"batch_size": 4}, "batch_size was 5")] * (kind is SamplePrivacy),
    ]:
        before = stored.contents(run_dir)
        with pytest.raises(ValueError, match=complaint):
            resumable(2, "last", run_dir, **{"privacy": kind(noise_multiplier=0)} | options)
        assert stored.contents(run_dir) == before


@pytest.mark.parametrize(
    "option", [{"privacy": kind(epsilon=1)} for kind in KINDS] + [{"compression": TopK()}], ids=str
)
def test_nor_can_it_be_added_to_a_run_that_the_release_stored(option, monkeypatch):
    with tarfile.open(Path(__file__).parents[1] / "fixtures/release-3f10ede/runs.tar.xz") as archive:
        archive.extractall(members=[entry for entry in archive if "/FedPer-dense/" in entry.name], filter="data")
    monkeypatch.setitem(released.VARIANTS, "FedPer-dense", option)
    with pytest.raises(ValueError, match=f"{next(iter(option))} was None"):
        released.run("FedPer-dense", "FedPer-dense", ckpt_path="last")


class Crash(Exception):
    pass


def crash(_):
    raise Crash


@pytest.mark.parametrize(
    "privacy",
    [
        ClientPrivacy(epsilon=3, adaptive_clipping=True, count_noise=5, noise_seed=0),
        SamplePrivacy(epsilon=3, noise_seed=0),
    ],
    ids=repr,
)
def test_a_budget_is_spent_across_a_resume_and_never_exceeded(privacy):
    options = {"privacy": privacy, "algorithm": partial(a.FedAvgFT, finetune_epochs=1), "checkpoint_every_n_rounds": 1}
    unbroken = resumable(3, run_dir="unbroken", **options)
    with pytest.raises(Crash):
        resumable(3, callbacks=stored.After(2, crash), **options)
    assert resumable(2, "last", **options).history[-1]["epsilon"] < 2.9
    resumed = resumable(3, "last", **options)
    assert_close(models(resumed), models(unbroken), 0)
    assert [row["epsilon"] for row in resumed.history] == [row["epsilon"] for row in unbroken.history]
    assert 2.99 <= stored.summary()["epsilon"] <= 3

    before = stored.contents("run")
    with pytest.raises(ValueError, match="spends its budget of ε = 3 in 3 rounds"):
        resumable(4, "last", **options)
    assert stored.contents("run") == before
    longer = stored.After(1, lambda trainer: setattr(trainer, "max_rounds", 4))
    with pytest.raises(ValueError, match="cannot go on to round 4"):
        resumable(3, run_dir="longer", callbacks=longer, **options)

    reopened = FederatedTrainer(participation=0.6, accelerator="cpu", executor="loop", privacy=privacy)
    reopened.load(Net(), federation(), options["algorithm"](), "run")
    assert_close(models(reopened), models(unbroken), 0)


def under_budgets(devices):
    trainers = [
        resumable(
            2,
            run_dir=f"{kind.__name__}{devices}",
            privacy=kind(epsilon=2, noise_seed=0),
            devices=devices,
            participation=1,
        )
        for kind in KINDS
    ]
    return [outcome_of(trainer) | {"epsilon": torch.tensor(trainer.history[-1]["epsilon"])} for trainer in trainers]


def on_two_ranks():
    return under_budgets(2), resumable(2, privacy=ClientPrivacy(noise_multiplier=1), devices=2).global_state_dict()


@pytest.mark.skipif(sys.platform != "linux", reason="forks its ranks")
def test_two_ranks_hold_one_secret_add_the_noise_once_and_spend_the_same_budget():
    expected = under_budgets(1)
    budgets, secret = zip(*Job(on_two_ranks, size=2).results(), strict=True)
    for found in budgets:
        assert_close(found, expected)
    assert_close(*secret, 0)


def test_a_run_that_stops_early_reports_what_it_has_spent():
    stop = EarlyStopping("train/loss", patience=1, min_delta=100)
    trainer = resumable(50, privacy=ClientPrivacy(noise_multiplier=2), callbacks=stop, participation=1)
    assert trainer.current_round < 5
    assert stored.summary()["epsilon"] == pytest.approx(opacus_epsilon(1, 2, trainer.current_round), abs=1e-3)


@pytest.mark.filterwarnings("ignore:.*divide by zero")
def test_the_command_line(capsys):
    options = "--trainer.max_rounds 2 --trainer.run_dir run --trainer.accelerator cpu --model.hidden [8]"
    private = "--trainer.privacy ClientPrivacy --trainer.privacy.epsilon 4"
    main(f"fit {options} {private} --trainer.compression TopK --trainer.compression.fraction 0.5".split())
    summary = json.loads(Path("run/summary.json").read_text())
    assert (summary["privacy"], summary["delta"], summary["clip_norm"]) == ("ClientPrivacy", 1e-5, 1)
    assert 3.99 <= summary["epsilon"] <= 4
    assert summary["epsilon"] == pytest.approx(opacus_epsilon(1, summary["noise_multiplier"], 2), abs=1e-3)
    assert float(stored.rows("run/metrics.csv")[-1]["epsilon"]) == pytest.approx(summary["epsilon"])
    assert f"epsilon {summary['epsilon']:.4g}" in capsys.readouterr().err
    main(["test", "--config", "run/config.yaml"])
    assert json.loads(Path("run/summary.json").read_text())["epsilon"] == summary["epsilon"]


def test_the_manuals_page():
    follow("privacy.md", one_round)
    spent = [stored.summary(folder).get("epsilon") for folder in Path("runs").iterdir()]
    assert sorted(round(epsilon or 0) for epsilon in spent) == [0, 4, 4]


def test_a_name_in_place_of_an_instance_is_refused():
    with pytest.raises(TypeError, match=r"Pass an instance from `plfed\.privacy`"):
        FederatedTrainer(privacy="ClientPrivacy")
    with pytest.raises(TypeError, match=r"Pass an instance from `plfed\.compression`"):
        FederatedTrainer(compression=TopK)
