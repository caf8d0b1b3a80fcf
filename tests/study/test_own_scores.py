"""Studies of a user's own code, and of the scores that it logs."""

import importlib
import sys
from functools import partial
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from plfed import ClientModule, FederatedDataModule
from plfed.algorithms import FedAvg, Local
from plfed.data import Clients, Table
from plfed.models import MLP, FENDAModel, Linear
from plfed.study import compare, load_study
from plfed.study.own_code import digest_of_own_code
from tests.cli.helpers import TINY, run, snapshot
from tests.study.test_studies import QUIET


class Guess(ClientModule):
    """Logs how far each number is from ``guess``, which it never learns, under the given names."""

    def __init__(self, guess: float = 0.0, val: str = "val_gap", test: str = "test_gap"):
        super().__init__()
        self.body, self.head, self.guess, self.names = nn.Identity(), nn.Linear(1, 2), guess, (val, test)

    def validation_step(self, batch, batch_idx):
        self.log(self.names[0], (batch[0] - self.guess).abs().mean())

    def test_step(self, batch, batch_idx):
        self.log(self.names[1], (batch[0] - self.guess).abs().mean())


def numbers(size=12, **options):
    values = {"low": torch.linspace(0, 2, size), "high": torch.linspace(3, 6, size)}
    sites = {name: TensorDataset(own[:, None], torch.arange(size) % 2) for name, own in values.items()}
    return FederatedDataModule.from_clients(sites, sites, sites, **options)


@pytest.mark.parametrize(("mode", "chosen", "worst"), [("min", "guess=0", 4.5), ("max", "guess=9", 4.5)])
def test_val_and_test_names_are_one_score_whose_direction_must_be_given(mode, chosen, worst):
    study = partial(compare, Guess, numbers(), [Local()], 0, "s", grid={"model.guess": [0, 9]}, **QUIET)
    with pytest.raises(ValueError, match=r"whether a higher val_gap is better\. Set `mode`"):
        study()
    for metric in (None, "val_gap", "test_gap", "gap"):
        table = study(mode=mode, metric=metric).table
        assert (table["setting"][0], table["test/personal/test_gap_worst10"][0]) == (chosen, pytest.approx(worst))


def test_a_metric_that_is_not_validated_cannot_choose():
    model = partial(Guess, val="val_loss", test="test_mae")
    with pytest.raises(ValueError, match=r"'test_mae'\. Choose one of: val_loss"):
        compare(model, numbers(), [Local()], 0, "s", grid={"model.guess": [0, 9]}, metric="test_mae", **QUIET)


GUESSES = "[{name: Near, algorithm: Local}, {name: Far, algorithm: Local, model: {init_args: {guess: -1.5}}}]"


class Numbers(FederatedDataModule):
    def __init__(self, size: int = 12, **kwargs):
        super().__init__(**kwargs)
        self.size = size

    def load_clients(self):
        values = torch.linspace(-1, 9, self.size)[:, None]
        sites = {"a": TensorDataset(values, torch.arange(self.size) % 2)}
        return Clients(sites, test={"a": TensorDataset(values[:1], torch.zeros(1).long())} if self.size < 9 else sites)


def guesses(options):
    own = "tests.study.test_own_scores"
    run(
        f"compare --model {own}.Guess --data {own}.Numbers --algorithms '{GUESSES}' --baseline Far --mode min "
        f"--trainer.max_rounds 1 --trainer.accelerator cpu --seeds 0 --output s {options}"
    )
    return load_study("s")


def test_a_logged_score_gets_the_interval_of_its_samples(no_report):
    """The jackknife of a mean gives back the samples, so the ends are where the score test's statistic is z."""
    [near] = guesses("").clients.query("algorithm == 'Near'").itertuples()
    values = np.linspace(-1, 9, 12)
    differences = abs(values + 1.5) - abs(values)
    assert (near.gain, near.verdict) == (pytest.approx(differences.mean()), "helped")
    for residuals in (differences - near.gain_low, differences - near.gain_high):
        assert residuals.sum() ** 2 / (residuals**2).sum() == pytest.approx(1.959964**2, rel=1e-3)


def test_folds_of_one_sample_give_a_verdict_and_a_single_sample_says_why_not(no_report):
    assert "No client has two test samples" in " ".join(guesses("--data.size 5").notes)
    Path("s").rename("single")
    [near] = guesses("--data.size 5 --folds 6").clients.query("algorithm == 'Near'").itertuples()
    values = np.r_[np.linspace(-1, 9, 5), -1]
    residuals = abs(values + 1.5) - abs(values) - near.gain_low
    assert residuals.sum() ** 2 / (residuals**2).sum() == pytest.approx(1.959964**2, rel=1e-3)


@pytest.mark.parametrize("metric", ["loss", "accuracy"])
def test_the_copies_of_a_sample_in_one_group_do_not_narrow_its_interval(metric):
    def interval(copies):
        lines = [
            f"{site},{site}{split}{n},{split},{n},{'yes' if (n > 5) == (site == 'a') else 'no'}\n"
            for site, split, n in product("ab", ("train", "test"), range(12))
            for _ in range(copies if split == "test" else 1)
        ]
        Path("visits.csv").write_text("site,patient,split,age,outcome\n" + "".join(lines))
        data = Table("visits.csv", "outcome", "site", split_column="split", group_column="patient")
        study = compare(Linear, data, [Local(), FedAvg()], 0, str(copies), metric=metric, **QUIET)
        return study.clients.query("algorithm == 'FedAvg'")[["gain_low", "gain_high"]].to_numpy()

    assert interval(5) == pytest.approx(interval(1), rel=1e-4)


class Middle(Linear):
    def split_batch(self, batch):
        return batch[0], batch[1]


def test_the_commonest_class_and_the_protocol_follow_the_data_that_was_used():
    """The label is a sample's second part, one site only tests, and the validation data is the user's own."""

    def site(ones, size=8):
        return TensorDataset(torch.rand(size, 2), (torch.arange(size) < ones).long(), torch.arange(size) % 2)

    train, val = {"a": site(7), "b": site(3)}, {"a": site(1, 3), "b": site(1, 2)}
    data = FederatedDataModule.from_clients(train, val, {"a": site(6), "b": site(1), "outside": site(3)})
    clients = compare(Middle, data, [FedAvg()], 0, "s", select="best", **QUIET).clients
    assert dict(zip(clients["client"], clients["trivial"], strict=True)) == {"a": 6 / 8, "b": 7 / 8, "outside": 3 / 8}
    assert Path("s/FedAvg/seed-0/classes.csv").read_text().split()[1:] == ["a,0,1", "a,1,7", "b,0,5", "b,1,3"]
    protocol = Path("s/paper.md").read_text()
    assert "on 2 clients" in protocol
    assert "trained on 16 samples, kept 5 more for validation, and were scored on 24 test samples" in protocol


def test_a_grid_wins_over_a_bodys_rate_also_at_the_default():
    def scores(name, body):
        compare(FENDAModel(body), numbers(), [FedAvg()], 0, name, grid={"model.lr": [0.05]}, **QUIET)
        return Path(name, "FedAvg/lr=0.05/seed-0/clients.csv").read_text()

    assert scores("own", MLP([2], lr=0.5)) == scores("plain", MLP([2]))


DRAFT = """
import helpers
from plfed.algorithms import Aggregator, Algorithm, ClientCallback, Work

OPTIONS = {"factor": 1}

class Client(ClientCallback):
    def local_update(self, cohort, message):
        work = Work(epochs=helpers.epochs() * OPTIONS["factor"])
        return {"model": cohort.fit(cohort.model(message["model"]), cohort.batches(work))}

class Server(Aggregator):
    calls = 0

    def aggregate(self, server, uploads):
        Server.calls += 1
        server.state["model"] = uploads.mean("model")

class Draft(Algorithm):
    def __init__(self):
        super().__init__(Client(), Server())
"""
HELPERS = "EPOCHS = 1\ndef epochs():\n    return EPOCHS\n"


@pytest.fixture
def edit(monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.syspath_prepend(".")

    def edit(old="", new=""):
        for name, text in (("draft", DRAFT), ("helpers", HELPERS)):
            Path(f"{name}.py").write_text(text.replace(old, new))
            sys.modules.pop(name, None)
        importlib.invalidate_caches()
        return digest_of_own_code(importlib.import_module("draft").Draft())

    yield edit
    del sys.modules["draft"], sys.modules["helpers"]


@pytest.mark.parametrize(
    ("old", "new", "noticed"),
    [
        ("uploads.mean", "uploads.sum", True),
        ('"factor": 1', '"factor": 2', True),
        ("EPOCHS = 1", "EPOCHS = 2", True),
        ("Work(epochs=", "Work(steps=", True),
        ("return EPOCHS", "return 2 * EPOCHS", True),
        ("class Server", "# A comment.\nclass Another(Aggregator):\n    pass\n\nclass Server", False),
    ],
)
def test_an_edit_counts_if_the_method_reaches_it(edit, old, new, noticed):
    assert (edit() != edit(old, new)) == noticed
    assert digest_of_own_code(FedAvg()) == ""


def test_edited_code_is_trained_again_and_the_rest_is_kept(edit, no_report):
    command = f"compare {TINY} --algorithms [FedAvg,draft.Draft] --seeds 0 --output s"
    edit()
    run(command)
    kept = snapshot("s/FedAvg")
    edited = edit("EPOCHS = 1", "EPOCHS = 3")
    run(command)
    assert digest_of_own_code(sys.modules["draft"].Draft()) == edited  # Its counter has moved on.
    assert load_study("s").table["passes"].tolist() == [2, 6]
    assert snapshot("s/FedAvg") == kept and len(list(Path("s/Draft").rglob("summary.json"))) == 2
