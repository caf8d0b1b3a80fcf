"""What a report flags, and what it leaves alone."""

import numpy as np
import pytest
from scipy import signal

from plfed.runs.folder import RunFolder
from plfed.study import load_study
from plfed.study.formatting import PERCENT
from plfed.study.intervals import Estimate
from plfed.study.remarks import _late_rise, findings
from plfed.study.results import read_cells
from tests.cli.helpers import rows, summary
from tests.study.studies import write_study, write_terms

ROUNDS = np.arange(1, 31)
NOISE = np.random.default_rng(0).normal(0, 0.01, 30)


@pytest.mark.parametrize(
    ("curve", "flagged"),
    [
        (0.5 + 0.01 * ROUNDS + NOISE, True),
        (0.8 - 0.5**ROUNDS + NOISE, False),
        (0.8 - 0.01 * ROUNDS, False),
        (np.where(ROUNDS % 10, np.nan, 0.02 * ROUNDS), True),
    ],
)
def test_a_curve_that_is_still_rising(curve, flagged):
    home = RunFolder(write_study([("FedAvg", {}, 0, 0.5, {"a": 0.5})]) / "run-0")
    home.write_results(summary(home.path) | {"round": 30}, rows(home.path / "clients.csv"))
    home.write_metrics([{"round": r, "val/personal/accuracy": own} for r, own in zip(ROUNDS, curve, strict=True)])
    assert any("still improving under FedAvg" in note for note in load_study("s").notes) == flagged


@pytest.mark.parametrize("correlation", [0.0, 0.8])
@pytest.mark.parametrize("rounds", [30, 200])
def test_at_most_about_one_flat_curve_in_twenty_seems_to_rise(correlation, rounds):
    noise = np.random.default_rng(0).normal(size=(400, rounds))
    curves = signal.lfilter([1], [1, -correlation], noise)
    assert np.mean([_late_rise(curve) > 0 for curve in curves]) < 0.07


@pytest.mark.parametrize(("values", "best", "end"), [((1, 2, 3), 1, "low"), ((1, 2, 3), 2, None), ((0, 1), 0, None)])
def test_a_value_at_the_edge_of_the_grid(values, best, end):
    study = load_study(
        write_study([("Ditto", {"algorithm.mu": mu}, 0, float(mu == best), {"a": 0.5}) for mu in values])
    )
    edges = [note.rpartition(": ")[2] for note in study.notes if "edge" in note]
    assert edges == [f"Ditto's mu at the {end} end."] * bool(end)


def test_a_loss_that_has_exploded_while_staying_finite():
    home = RunFolder(write_study([("FedRep", {}, 0, 0.5, {"a": 0.4, "b": 3.0, "c": 2e6})], "loss", False) / "run-0")
    home.write_metrics([{"round": 1, "train/loss": 0.7}])
    [note] = load_study("s").notes
    assert "the loss of client 'c' has exploded: 2e+06" in note and "more client" not in note


def test_auroc_leads_and_chooses_by_the_client_mean():
    folder = write_study([("FedRep", {"lr": lr}, 0, 1 / lr, {"a": 0.5, "b": 0.7}) for lr in (1, 2)], "auroc")
    for run, mean in (("run-0", 0.6), ("run-1", 0.7)):
        found = summary(folder / run) | {"val/personal/auroc_mean": mean}
        RunFolder(folder / run).write_results(found, [*rows(folder / run / "clients.csv"), {"client": "one class"}])
    study = load_study(folder)
    assert study.table["setting"][0] == "lr=2" and "| Setting | AUROC, client mean | All samples |" in repr(study)
    assert study.clients["client"].tolist() == ["a", "b"]


def test_a_percentage_stays_between_0_and_100():
    shown = [PERCENT.estimate(Estimate(*pair)) for pair in ((0.5, 0.1), (0.98, 0.05), (0.05, 0.2))]
    assert shown == ["50.0 ± 10.0", "98.0 (93.0 to 100.0)", "5.0 (0.0 to 25.0)"]


def test_an_interval_that_barely_includes_zero_shows_it():
    shown = [PERCENT.span(*ends) for ends in ((-0.0001, 0.03), (0.0001, 0.03), (-0.03, -0.0001))]
    assert shown == ["-0.0 to +3.0", "+0.0 to +3.0", "-3.0 to -0.0"]


@pytest.mark.parametrize(("helped", "harmed", "named"), [(0, 0, False), (2, 0, False), (10, 20, False), (20, 10, True)])
def test_only_a_method_that_helps_beyond_chance_is_named(helped, harmed, named):
    """Of 100 clients with ten samples each, some go from none right to all right, and some the other way."""
    local = np.r_[np.ones(harmed), np.zeros(100 - harmed)]
    right = {"Local": local, "FedAvg": np.r_[np.zeros(100 - helped), np.ones(helped)]}
    ids = list(map(str, range(100)))
    folder = write_study([(name, {}, 0, 0.5, dict(zip(ids, own, strict=True))) for name, own in right.items()])
    for number, own in enumerate(right.values()):
        write_terms(folder / f"run-{number}", ids, own[:, None].repeat(10, 1))
    [results] = read_cells(folder)
    assert [results.gains(results.entries[1]).share(own) for own in ("helped", "harmed")] == [
        helped / 100,
        harmed / 100,
    ]
    assert (list(findings(results))[-1].subject == "FedAvg") == named
