"""A group's runs: what they equal, what they refuse, and how they are scored, resumed, extended and exported."""

import csv
import json
from functools import partial

import lightning
import pytest
import torch
import torchmetrics as tm
from sklearn.metrics import accuracy_score, log_loss, roc_auc_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import TensorDataset

from plfed import algorithms as a
from plfed.cli import main
from plfed.compression import TopK
from plfed.data import Digits, FederatedDataModule
from plfed.export import export_models, load_export
from plfed.models import MLP, Linear, ModelGroup
from plfed.privacy import ClientPrivacy
from plfed.testing.conformance import on_two_ranks
from plfed.testing.outcome import outcome_of, require_same
from tests.algorithms.networks import samples, whole_batches
from tests.cli.helpers import code_blocks
from tests.groups.support import DATA, Net, fit, group

SIX = samples(dict(zip("abcdef", (9, 20, 13, 7, 16, 11), strict=True)))
TEST = {client: TensorDataset(*pair) for client, pair in SIX.items()}


def six(**options):
    return FederatedDataModule.from_clients(TEST, TEST, TEST, batch_size=4, **options)


def mlps(**options):
    return ModelGroup([MLP([5], batch_norm=True), MLP([7, 5], momentum=0.5), MLP([6, 5], dropout=0.2)], **options)


pytestmark = pytest.mark.filterwarnings("ignore:A batch holds a single sample")


@pytest.mark.parametrize("kind", [a.Local, a.FedProto, a.FedGH, a.LGFedAvg, a.FedPer, partial(a.FedRep, 2)])
def test_equal_members_are_one_model(kind):
    make, options = partial(MLP, [5], metrics=["accuracy", "auroc"]), {"participation": 0.5, "dropout_rate": 0.2}
    one, two = (fit(model, kind(), 3, six(), **options) for model in (make(), ModelGroup([make(), make()])))
    require_same(outcome_of(two), outcome_of(one), 1e-12, "{}")
    expected = one.test(verbose=False)
    assert {name: two.test(verbose=False)[name] for name in expected} == pytest.approx(expected, abs=1e-12)


class Own(lightning.LightningModule):
    def __init__(self, width=6):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, width), nn.Tanh(), nn.Linear(width, 3))
        self.area = tm.AUROC("multiclass", num_classes=3)

    def forward(self, x):
        return self.layers(x)

    def training_step(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def test_step(self, batch):
        self.area.update(self(batch[0]).softmax(1), batch[1])
        self.log("auroc", self.area)
        self.log("loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


@pytest.mark.filterwarnings("ignore:No positive samples", "ignore:Some")
@pytest.mark.parametrize("make", [Own, lambda width: MLP([width], metrics=["accuracy", "auroc"])])
def test_scores_are_pooled_over_all_members_and_over_each(make, tmp_path):
    assign = dict(zip("abcdef", (0, 1, 1, 0, 2, 1), strict=True))
    trainer = fit(ModelGroup([make(3), make(8), make(5)], assign), a.Local(), 2, six(), run_dir=tmp_path)
    scores = trainer.test(verbose=False)
    for kind, clients in {"personal": "abcdef", "member_1": "bcf", "member_2": "e"}.items():
        p = torch.cat([trainer.predict(client, TEST[client]) for client in clients]).softmax(1)
        y = torch.cat([SIX[client][1] for client in clients])
        assert scores[f"test/{kind}/auroc"] == pytest.approx(roc_auc_score(y, p, multi_class="ovr"), abs=1e-6)
        assert scores[f"test/{kind}/loss"] == pytest.approx(log_loss(y, p))
        if make is not Own:
            assert scores[f"test/{kind}/accuracy"] == pytest.approx(accuracy_score(y, p.argmax(1)))
    rows = csv.DictReader((tmp_path / "clients.csv").read_text().splitlines())
    assert {row["client"]: int(row["member"]) for row in rows} == assign


@pytest.mark.parametrize(
    ("members", "algorithm", "options", "reason"),
    [
        ([Net(5), Net(6)], a.FedAvg(), {}, "FedAvg needs one model for all"),
        ([Net(5), Net(6)], a.FedProto(), {}, "number of features is 5 in member 0 and 6 in member 1"),
        ([Net(5), Net(5, classes=4)], a.FedProto(), {}, "number of classes is 3 in member 0 and 4 in member 1"),
        ([Net(5), Net(6)], a.LGFedAvg(), {}, r"`head.weight` is a param \[3, 5\] in member 0 and a param \[3, 6\] in"),
        (
            [Net(5), Net(5, 5)],
            a.FedPer(),
            {},
            r"`body.2.weight` is absent in member 0 and a param \[5, 5\] in member 1",
        ),
        ([Net(5), Net(5)], a.FedPer(), {"privacy": ClientPrivacy(epsilon=4)}, "`privacy` does not cover"),
    ],
)
def test_what_does_not_fit_is_refused(members, algorithm, options, reason):
    with pytest.raises(ValueError, match=reason):
        fit(ModelGroup(members), algorithm, **options)


def test_a_client_without_a_member_is_refused():
    with pytest.raises(ValueError, match="`assign` lacks the client 'c'"):
        fit(group(assign={"a": 0, "b": 1}), a.Local())
    with pytest.raises(ValueError, match="`assign` gives 'a' no member"):
        group(assign={"a": 2})
    with pytest.raises(ValueError, match="'z' only tests"):
        fit(group(), a.Local(), data=FederatedDataModule.from_clients(TEST, test={"z": TEST["a"]}))


def job(name, rounds=3, ckpt_path=None, **options):
    options |= {"participation": 0.7, "keep_optimizer_state": True} | (
        {} if name in ("FedProto", "FedKD") else {"compression": TopK(0.3)}
    )
    trainer = fit(mlps(), getattr(a, name)(), rounds, six(), ckpt_path, **options)
    return outcome_of(trainer) | {key: torch.tensor(value) for key, value in trainer.test(verbose=False).items()}


@pytest.mark.parametrize("name", ["LGFedAvg", "FedProto", "FML"])
def test_a_resumed_run_equals_an_unbroken_one(name, tmp_path):
    job(name, 2, run_dir=tmp_path)
    require_same(job(name, ckpt_path="last", run_dir=tmp_path), job(name), 0, "{}")


@pytest.mark.parametrize("make", [group, partial(Net, 5)])
def test_a_round_that_fails_is_counted_nowhere(make):
    trainer = fit(make(), algorithm := a.Local(), 2)
    simulation, seen = trainer._simulation, []

    def fail(server):
        server.exchange([0, 1], {})
        seen.extend([server.round, trainer.current_round, *(own.model.rounds.current for own in simulation.each)])
        raise KeyError

    algorithm.aggregator.run_round = fail
    with pytest.raises(KeyError):
        simulation.server.run_round(trainer.history)
    assert seen == [3, 2] + [3] * len(simulation.each)
    for own in simulation.each:
        assert (own.round, own.server.round, own.model.rounds.current, own.model.rounds.running) == (2, 2, 2, False)


def test_two_ranks_equal_one():
    names = ["LGFedAvg", "FedProto", "FedKD"]
    for name, found in zip(names, on_two_ranks([partial(job, name) for name in names], 300), strict=True):
        require_same(found, job(name), 1e-6, name + ": {}")


@pytest.mark.parametrize("options", [{}, {"features": 4}])
def test_one_rate_for_all_members(options):
    given, own = (ModelGroup([MLP([5], lr=x), MLP([6], lr=x)], lr=y, **options) for x, y in ((1, 0.2), (0.2, None)))
    require_same(outcome_of(fit(given, a.Local())), outcome_of(fit(own, a.Local())), 0, "{}")
    with pytest.raises(ValueError, match="Member 1 makes its own optimizer"):
        ModelGroup([MLP(), Own()], lr=0.05)


def test_another_assignment_is_another_run(tmp_path):
    fit(group(), a.Local(), 1, run_dir=tmp_path)
    with pytest.raises(ValueError, match="was 'c in member 0' and is now 'c in member 1'"):
        fit(group(assign={"a": 0, "b": 1, "c": 1}), a.Local(), ckpt_path="last", run_dir=tmp_path)
    with pytest.raises(ValueError, match="was 'those of a group'"):
        fit(Net(5), a.Local(), ckpt_path="last", run_dir=tmp_path)


def test_a_new_client_trains_its_members_body_under_the_common_head():
    trainer = fit(model := group(), a.LGFedAvg(), data=(data := whole_batches(DATA, new_clients=["c"])))
    trainer.adapt(model, data, epochs=1, member=1, verbose=False)
    expected = Net(7, 5)
    expected.load_state_dict(trainer.global_state_dict(), strict=False)
    F.cross_entropy(expected(DATA["c"][0]), DATA["c"][1]).backward()
    torch.optim.SGD(expected.body.parameters(), lr=0.05).step()
    torch.testing.assert_close(trainer.client_state_dict("c"), dict(expected.state_dict()))
    with pytest.raises(ValueError, match=r"no member 2. Choose among: 0, 1"):
        trainer.adapt(model, data, member=2)
    with pytest.raises(ValueError, match="in member 0 of the run and"):
        trainer.adapt(Net(6), data)


@pytest.mark.parametrize(
    ("algorithm", "options"), [(a.FedProto, {"features": 4}), (a.FedMRL, {"shared": MLP([3])}), (a.LGFedAvg, {})]
)
def test_an_export_predicts_as_its_run(algorithm, options, tmp_path):
    trainer = fit(model := mlps(**options), algorithm(), 2, six())
    export_models(trainer, tmp_path, compact=True)
    export_models(trainer, tmp_path, list("bcd"), compact=True, overwrite=True)
    members = json.loads((tmp_path / "manifest.json").read_text())["members"]
    assert {name: own["ids"] for name, own in members.items()} == {"0": ["d"], "1": ["b"], "2": ["c"]}
    for export in (load_export(tmp_path), load_export(tmp_path, model)):
        for client in "bcd":
            torch.testing.assert_close(export.outputs(client, SIX[client][0]), trainer.predict(client, TEST[client]))


@pytest.mark.parametrize("format", ["ckpt", "onnx", "programs"])
def test_the_other_formats(format, tmp_path):
    runtime = pytest.importorskip("onnxruntime") if format == "onnx" else None
    trainer = fit(ModelGroup([Linear(), MLP([5])]), a.Local(), 1, precision="32-true")
    export_models(trainer, tmp_path, ["a", "b"], **{"programs": True} if format == "programs" else {"format": format})
    for client, kind in {"a": Linear, "b": MLP}.items():
        x = DATA[client][0].float()
        if runtime:
            session = runtime.InferenceSession(tmp_path / f"{client}.onnx")
            found = torch.from_numpy(session.run(None, {session.get_inputs()[0].name: x.numpy()})[0])
        elif format == "ckpt":
            found = kind.load_from_checkpoint(tmp_path / f"{client}.ckpt")(x)
        else:
            found = torch.export.load(tmp_path / f"{client}.pt2").module()(x)
        torch.testing.assert_close(found, trainer.predict(client, TensorDataset(x)))


MEMBERS = json.dumps([{"class_path": "MLP", "init_args": {"hidden": [width]}} for width in (8, 12)])
DIGITS = ["--data.partition", "IID", "--data.partition.num_clients", "4", "--trainer.max_rounds", "2"]
GROUP = ["--model", "ModelGroup", "--model.members", MEMBERS, "--model.features", "6", *DIGITS]


def test_the_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    frozen = ["--optimizer", "SGD", "--optimizer.lr", "0", "--data.new_clients", "1"]
    main(["fit", *GROUP, *frozen, "--algorithm", "FML", "--trainer.run_dir", "run"])
    first, second = csv.DictReader((tmp_path / "run/metrics.csv").read_text().splitlines())
    assert float(first["train/loss"]) == pytest.approx(float(second["train/loss"]), abs=1e-6)
    main(["adapt", "--config", "run/config.yaml", "--member", "1", "--epochs", "1", "--output", "new"])
    export = load_export("new/models")
    assert export.model(export.clients[0]).head[0][0][1].out_features == 12


def test_a_study_reports_each_member(tmp_path):
    grid = ["--grid", "{model.lr: [0.05, 0.3]}", "--data.val_fraction", "0.2", "--seeds", "[0]"]
    main(["compare", *GROUP, *grid, "--algorithms", "[Local, FedProto]", "--output", str(tmp_path)])
    assert "By member" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize("name", ["Local", "FedProto", "FedTGP", "FD", "FedGH", "LGFedAvg"])
def test_three_unlike_mlps_learn_the_digits(name):
    model = ModelGroup([MLP([64]), MLP([128, 64]), MLP([256, 128, 64])])
    scores = fit(model, getattr(a, name)(), 20, Digits(), precision="32-true").test(verbose=False)
    assert scores["test/personal/accuracy"] >= 0.85


def test_the_page():
    for language, text in code_blocks("unlike-models.md"):
        if language == "python":
            exec(text, found := {})
    assert found["trainer"].current_round == 3
