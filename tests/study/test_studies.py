"""Whole studies from Python, checked against their runs' own files and against predictions."""

import json
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from plfed import ClientModule, FederatedDataModule, FederatedTrainer
from plfed.algorithms import Ditto, FedAvg, FedAvgFT, FedRep, Local, Pooled
from plfed.compression import TopK
from plfed.models import MLP, Linear
from plfed.privacy import SamplePrivacy
from plfed.study import compare, load_study
from tests.cli.helpers import config, rows, snapshot, summary

QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "max_rounds": 3}
ACCURACY = "test/personal/accuracy"
LR = {"model.lr": {"low": 0.01, "high": 1, "log": True}}


def sample(size, seed, flipped=False):
    inputs = torch.randn(size, 3, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, ((inputs[:, 0] > 0.3) ^ flipped).long())


def federation(test_seed=10, **options):
    """Two clients agree, and a small third has the opposite labels."""
    train = {"a": sample(60, 0), "b": sample(60, 1), "odd": sample(20, 2, True)}
    test = {"a": sample(4, test_seed), "b": sample(30, test_seed + 1), "odd": sample(50, test_seed + 2, True)}
    return FederatedDataModule.from_clients(train, test=test, batch_size=10, **options)


def test_verdicts_baselines_and_costs():
    data, algorithms = federation(), [Local(), Pooled(), FedAvg(), FedAvgFT(finetune_epochs=2)]
    study = compare(Linear(lr=0.5, metrics=["accuracy", "auroc"]), data, algorithms, 0, "s", **QUIET)
    table, clients = study.table.set_index("algorithm"), study.clients.set_index(["algorithm", "client"])
    assert clients.loc["FedAvg", "verdict"].to_dict() == {"a": "undecided", "b": "undecided", "odd": "harmed"}
    assert clients.loc["Pooled", "test_samples"].tolist() == [4, 30, 50]
    assert table.loc["FedAvg", ["helped", "harmed"]].tolist() == pytest.approx([0, 1 / 3])
    assert table["passes"].tolist() == [3, 3, 3, 5]
    assert table.loc["FedAvgFT", "seconds"] > summary("s/FedAvgFT/seed-0")["seconds"]
    assert table.loc["Local", "test/personal/auroc_mean"] == summary("s/Local/seed-0")["test/personal/auroc_mean"]

    def right(algorithm):
        trainer = FederatedTrainer(barebones=True, **QUIET)
        trainer.fit(Linear(lr=0.5), data, algorithm)
        return (trainer.predict("odd", data.clients.test["odd"]).argmax(1) == data.clients.test["odd"][:][1]).numpy()

    differences, odd = right(FedAvg()) - right(Local()).astype(float), clients.loc["FedAvg", "odd"]
    residuals = differences - odd["gain_high"]  # At an end of the interval, the score test's statistic is z.
    assert residuals.sum() ** 2 / ((residuals**2).sum() + 2) == pytest.approx(1.959964**2)
    assert (odd["gain"], odd["gain_low"]) == (pytest.approx(differences.mean()), -1)
    for client, commonest in (("a", 0), ("b", 0), ("odd", 1)):
        share = (data.clients.test[client][:][1] == commonest).double().mean()
        assert clients.loc[("Local", client), "trivial"] == pytest.approx(float(share))

    assert any("AUROC" in note and "such as 'a'" in note for note in study.notes)
    pd.testing.assert_frame_equal(load_study("s").table, study.table)
    assert list(pd.read_csv("s/client_scores.csv")) == list(study.clients)
    assert r"odd & 50 & " in (latex := Path("s/clients.tex").read_text()) and latex.count(r"\downarrow") >= 2
    assert [label.get_text() for label in study.figures["gains"].axes[0].get_yticklabels()] == [
        "a (4)",
        "b (30)",
        "odd (50)",
    ]
    assert "no client that gains" in study.report().read_text(encoding="utf-8")


class OneOutput(ClientModule):
    """Logistic regression on float labels, whose output is a logit or a probability."""

    def __init__(self, sigmoid):
        super().__init__()
        self.body, self.head = nn.Identity(), nn.Sequential(nn.Linear(3, 1), *[nn.Sigmoid()] * sigmoid)

    def loss(self, output, target):
        return (nn.BCELoss() if len(self.head) > 1 else nn.BCEWithLogitsLoss())(output[:, 0], target)


def test_probabilities_give_the_verdicts_that_logits_give():
    def floats(dataset):
        return TensorDataset(dataset.tensors[0], dataset.tensors[1].float())

    train, test = ({"a": floats(sample(60, seed)), "odd": floats(sample(20, seed + 1, True))} for seed in (0, 2))
    data = FederatedDataModule.from_clients(train, test=test, batch_size=2)
    logits, probabilities = (
        compare(partial(OneOutput, own), data, [Local(), FedAvg()], 0, f"s{own}", **QUIET).clients for own in (0, 1)
    )
    pd.testing.assert_frame_equal(logits, probabilities)
    assert logits["verdict"].tolist()[2:] == ["undecided", "harmed"]
    assert logits["trivial"][1] == pytest.approx(float(test["odd"].tensors[1].mean()))


def test_the_mean_target_is_the_trivial_regressor():
    inputs, targets = torch.randn(8, 2), torch.tensor([1.0, 2, 3, 6, 0, 3, 3, 7])
    data = FederatedDataModule.from_clients(
        {"a": TensorDataset(inputs[:4], targets[:4])}, test={"a": TensorDataset(inputs[4:], targets[4:])}
    )
    assert compare(Linear, data, [Local()], 0, "s", **QUIET).table["trivial"][0] == pytest.approx(2.5)


def test_local_trains_everyone_unless_told_otherwise():
    options = QUIET | {"participation": 0.3, "dropout_rate": 0.5}
    study = compare(Linear, federation(), [Local()], 0, "s", **options)
    assert study.table["passes"][0] == 3 and not study.notes
    study = compare(Linear, federation(), [Local(everyone=False)], 0, "t", **options)
    assert study.table["passes"][0] < 1.3 and "only when it was sampled" in study.notes[0]


def test_each_fold_chooses_for_itself_and_every_sample_is_scored():
    grid = {"model.lr": [0.1, 0.11, 0.12]}
    study = compare(Linear, federation(), [Local()], output="s", folds=2, grid=grid, metric="loss_worst10", **QUIET)
    right = 0
    for fold in (1, 2):
        homes = [f"s/Local/lr={lr}/seed-0/fold-{fold}" for lr in grid["model.lr"]]
        best = min(homes, key=lambda home: summary(home)["val/personal/loss_worst10"])
        right += 35 * float(rows(f"{best}/clients.csv")[2][ACCURACY])
        assert study.settings.query("chosen and fold == @fold")["setting"].tolist() == [best.split("/")[2]]
    assert study.clients["test_samples"].tolist() == [64, 90, 70]
    assert study.clients[ACCURACY][2] == pytest.approx(right / 70)
    assert any("Local's lr at the high end" in note for note in study.notes)


def test_the_best_validation_round_is_scored():
    """The validation labels are the opposite of the training labels, so the first round is the best."""
    data = FederatedDataModule.from_clients({"a": sample(60, 0)}, {"a": sample(20, 1, True)}, {"a": sample(40, 2)})
    study = compare(Linear, data, [Local()], 0, "s", select="best", metric="loss", **QUIET)
    first = compare(Linear, data, [Local()], 0, "t", metric="loss", **QUIET | {"max_rounds": 1})
    assert study.table["test/personal/loss"][0] == first.table["test/personal/loss"][0]
    assert study.table["test/personal/loss"][0] > summary("s/Local/seed-0")["test/personal/loss"]
    with pytest.raises(FileExistsError, match="the round was the best by loss and is now the last"):
        compare(Linear, data, [Local()], 0, "s", metric="loss", **QUIET)


def test_a_run_without_checkpoints_starts_again_if_it_was_stopped_or_gets_more_rounds():
    def table(output, rounds):
        options = QUIET | {"max_rounds": rounds, "enable_checkpointing": False}
        return compare(Linear, federation(), [FedAvg()], 0, output, **options).table[["status", ACCURACY]]

    whole = table("s", 1)
    Path("s/FedAvg/seed-0/outcome.json").unlink()  # As if killed while it was being scored.
    pd.testing.assert_frame_equal(table("s", 1), whole)
    pd.testing.assert_frame_equal(table("s", 2), table("unbroken", 2))


def test_a_search_is_equal_resumable_and_blind_to_the_test_data():
    def search(output, trials, data, space=LR):
        options = {"search": space | {"Ditto.mu": [0.1, 1.0]}, "trials": trials, "metric": "loss"}
        return compare(Linear, data, [Local(), Ditto()], 0, output, **options, **QUIET | {"max_rounds": 1}).settings

    search("s", 3, federation())
    kept = snapshot("s/Ditto")
    tried = search("s", 6, federation())
    assert kept.items() <= snapshot("s/Ditto").items()
    pd.testing.assert_frame_equal(tried, search("unbroken", 6, federation(test_seed=20)))
    assert tried["algorithm"].value_counts().tolist() == [6, 6]
    local, ditto = (
        [config(f"s/{name}/seed-0/trial-{n}")["model"]["init_args"]["lr"] for n in range(1, 5)]
        for name in ("Local", "Ditto")
    )
    assert local == ditto and sorted(int(2 * np.log10(lr) + 4) for lr in local) == [0, 1, 2, 3]
    losses = tried.groupby("algorithm", sort=False)["val/personal/loss"].min().tolist()
    assert tried.query("chosen == 1")["val/personal/loss"].tolist() == losses
    with pytest.raises(FileExistsError, match="the search was"):
        search("s", 6, federation(), {"model.lr": {"low": 0.5, "high": 1}})
    shutil.rmtree("s/Local/seed-0/trial-6")
    assert load_study("s").table["status"].tolist() == ["unfinished", "finished"]


@pytest.mark.parametrize("validation", [0.0, 0.2])
def test_a_misspelt_metric_stops_at_the_first_run_and_the_right_one_goes_on(validation):
    data = federation(val_fraction=validation)
    with pytest.raises(ValueError, match=r"'acuracy'\. Choose one of: accuracy"):
        compare(Linear, data, [Local(), FedAvg()], 0, "s", metric="acuracy", **QUIET)
    assert len(list(Path("s").rglob("outcome.json"))) == 1
    assert set(compare(Linear, data, [Local(), FedAvg()], 0, "s", **QUIET).table["status"]) == {"finished"}


class Narrow(ClientModule):
    def __init__(self, inputs=2):
        super().__init__()
        self.body, self.head = nn.Identity(), nn.Linear(inputs, 2)


def test_an_error_that_every_run_would_meet_stops_the_study_and_another_does_not():
    with pytest.raises(RuntimeError, match="Every run would meet this error"):
        compare(Narrow, federation(), [Local(), FedAvg()], [0, 1], "s", **QUIET)
    assert len(list(Path("s").rglob("outcome.json"))) == 1
    study = compare(Narrow, federation(), [Local()], 0, "t", grid={"model.inputs": [2, 3]}, **QUIET)
    assert study.table["setting"][0] == "inputs=3"
    study = compare(Narrow(3), federation(), [FedRep(), Local()], 0, "u", **QUIET)  # FedRep has no body to share.
    assert study.table["status"].tolist() == ["failed", "finished"]


def test_changed_data_or_settings_are_refused_and_the_users_objects_are_left_alone():
    model, data = MLP([4]), federation()
    compare(model, data, [Local()], 0, "s", folds=2, **QUIET)
    assert data.folds is None and not list(model.parameters())
    before = snapshot("s")
    with pytest.raises(FileExistsError, match="The data has changed"):
        compare(model, federation(test_seed=20), [Local()], 0, "s", folds=2, **QUIET)
    with pytest.raises(FileExistsError, match="other settings"):
        compare(MLP([5]), data, [Local()], 0, "s", folds=2, **QUIET)
    assert snapshot("s") == before


def test_each_privacy_budget_has_a_row_and_a_point():
    options = {"grid": {"trainer.privacy.noise_multiplier": [1.0, 4.0]}, **QUIET}
    privacy = SamplePrivacy(clip_norm=1.0, noise_multiplier=1.0)
    study = compare(Linear, federation(), [Pooled(), FedAvg()], 0, "s", privacy=privacy, **options)
    spent = [summary(f"s/FedAvg/noise_multiplier={noise}/seed-0")["epsilon"] for noise in (1.0, 4.0)]
    assert study.table["algorithm"].tolist() == ["Pooled", *(f"FedAvg (noise_multiplier={n})" for n in (1.0, 4.0))]
    assert study.table["epsilon"].tolist()[1:] == spent and np.isnan(study.table["epsilon"][0])
    line = study.figures["privacy"].axes[0].lines[0]
    np.testing.assert_allclose(line.get_data(), [spent[::-1], 100 * study.table[ACCURACY][:0:-1]])


def test_compression_is_shown_against_uploads_alone():
    study = compare(Linear, federation(), [FedAvg()], 0, "s", compression=TopK(0.25), **QUIET)
    uploads = np.cumsum([float(row["bytes_up"]) for row in rows("s/FedAvg/seed-0/metrics.csv")])
    assert study.table["bytes_up"][0] == uploads[-1] < study.table["bytes"][0] / 2
    np.testing.assert_allclose(study.figures["curves"].axes[2].lines[0].get_xdata(), uploads)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"search": {"model.lr": {"low": 1, "high": 0.1}}}, "`low` below `high`"),
        ({"search": {"model.lr": {"low": 0, "high": 1, "log": True}}}, "above 0"),
        ({"search": {"model.lr": {"low": 0.1, "hihg": 1}}}, "or a range as in"),
        ({"search": {"model.momentum": {"low": 0, "high": 2}}}, "`momentum` is 2"),
        ({"search": LR, "grid": {"model.lr": [1]}}, "not both"),
        ({"grid": {"model.hidden": [[1], [2]]}}, "a function that makes it"),
        ({"trials": 5}, "Give `search` too"),
        ({"folds": 1}, "`folds` is 1"),
        ({"select": "first"}, "last, best"),
        ({"run_dir": "x"}, "Remove `run_dir`"),
    ],
)
def test_a_bad_plan_is_refused_before_anything_is_written(options, cause):
    with pytest.raises(ValueError, match=cause):
        compare(MLP(), federation(), [Local()], output="s", **QUIET, **options)
    assert not Path("s").exists()


NOTEBOOK = [
    """import torch
from plfed import ClientModule, FederatedDataModule, FederatedTrainer
from plfed.algorithms import FedAvg, Local
from plfed.study import compare, load_study

class Net(ClientModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = torch.nn.Identity(), torch.nn.Linear(2, 2)

rows = {name: torch.utils.data.TensorDataset(torch.randn(9, 2), torch.arange(9) % 2) for name in "ab"}
data = FederatedDataModule.from_clients(rows, test=rows)""",
    """import os
before, trainer = os.listdir(), FederatedTrainer(2, accelerator="cpu", barebones=True)
trainer.fit(Net(), data, FedAvg())
assert trainer.test() and trainer.run_dir is None and os.listdir() == before""",
    "compare(Net, data, [Local(), FedAvg()], seeds=0, output='s', jobs=2, max_rounds=2, accelerator='cpu')",
    "load_study('s').clients",
    "load_study('s').figures['gains']",
]


def test_in_a_jupyter_kernel(tmp_path, monkeypatch):
    manager = pytest.importorskip("jupyter_client.manager")
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parents[2]))
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path / ".ipython"))
    monkeypatch.delenv("MPLBACKEND", raising=False)
    kernel, client = manager.start_new_kernel(startup_timeout=300, cwd=str(tmp_path))
    shown = []
    try:
        for cell in NOTEBOOK:
            messages = []
            reply = client.execute_interactive(cell, output_hook=messages.append, timeout=600)
            assert reply["content"]["status"] == "ok", json.dumps(reply["content"])
            shown.append([own["content"] for own in messages if own["msg_type"] not in ("status", "execute_input")])
    finally:
        client.stop_channels()
        kernel.shutdown_kernel(now=True)
    assert shown[1] == []
    assert "Gain over Local" in shown[2][-1]["data"]["text/html"] and "failed" not in str(shown[2])
    assert "gain_low" in shown[3][-1]["data"]["text/html"]
    assert shown[4][-1]["data"]["image/png"].startswith("iVBOR")


def test_a_warning_that_every_run_gives_is_shown_once():
    train = {"a": sample(60, 0), "b": sample(60, 1)}
    one_class = TensorDataset(torch.ones(5, 3), torch.ones(5, dtype=torch.long))
    data = FederatedDataModule.from_clients(train, test={"a": sample(30, 2), "b": one_class}, val_fraction=0)
    with pytest.warns(UserWarning, match="auroc for 1 of 2 clients") as caught:
        compare(Linear(metrics=["accuracy", "auroc"]), data, [Local(), FedAvg()], [0, 1], "s", **QUIET)
    assert sum("Some test scores are undefined" in str(own.message) for own in caught) == 1


def test_a_remark_on_the_data_is_logged_once_by_a_study_and_again_by_a_later_fit(caplog):
    data = FederatedDataModule.from_clients({"a": sample(60, 0)}, test={"a": sample(60, 0)}, val_fraction=0)
    compare(Linear, data, [Local(), FedAvg()], [0, 1], "s", **QUIET)
    assert caplog.text.count("60 test samples have the same input") == 1
    FederatedTrainer(**QUIET).fit(Linear(), data, Local())
    assert caplog.text.count("60 test samples have the same input") == 2
