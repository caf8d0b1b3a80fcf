from pathlib import Path

import pytest

from plfed.study.analysis.results import Results
from plfed.study.reporting.tables import Table
from plfed.study.units import byte_size
from tests.cli.helpers import rows
from tests.study.studies import write_study


def tabulated(runs, **options):
    folder = write_study(runs, **options)
    Table(Results(folder)).write(folder)
    return {row["algorithm"]: row for row in rows(folder / "table.csv")}


@pytest.mark.parametrize(("higher", "chosen", "score"), [(True, "mu=2", 0.2), (False, "mu=1", 0.8)])
def test_the_setting_is_chosen_on_validation_though_test_disagrees(higher, chosen, score):
    runs = [
        ("Ditto", {"algorithm.mu": 1}, 0, 0.5, {"a": 0.7, "b": 0.9}),
        ("Ditto", {"algorithm.mu": 2}, 0, 0.6, {"a": 0.1, "b": 0.3}),
    ]
    row = tabulated(runs, metric="odd", higher=higher)["Ditto"]
    assert (row["setting"], float(row["test/personal/odd"])) == (chosen, pytest.approx(score))
    assert row["test/personal/odd_ci95"] == ""
    assert not any("test" in column for column in rows("s/settings.csv")[0])


def test_a_setting_cannot_win_by_losing_its_bad_seeds():
    runs = [("FedAvg", {"lr": 1}, 0, 0.9, {"a": 0.9}), ("FedAvg", {"lr": 1}, 1, None, "It diverged.")]
    runs += [("FedAvg", {"lr": 0.1}, seed, 0.5, {"a": 0.5}) for seed in (0, 1)]
    assert tabulated(runs)["FedAvg"]["setting"] == "lr=0.1"


@pytest.mark.parametrize(
    ("metric", "higher", "gain", "harmed"), [("accuracy", True, 1, 0.125), ("rmse", False, -1, 0.5)]
)
def test_gains_pair_each_client_with_itself_under_the_same_seed(metric, higher, gain, harmed):
    """The differences are (0.2, 0, -0.1, 0.1) and (0.2, 0.2, 0, 0): means of 0.05 and 0.1."""
    runs = [
        ("Local", {}, 0, 0.5, {"a": 0.5, "b": 0.6, "c": 0.7, "d": 0.8}),
        ("Local", {}, 1, 0.5, {"a": 0.1, "b": 0.2, "c": 0.3, "d": 0.4}),
        ("FedRep", {}, 1, 0.5, {"d": 0.4, "c": 0.3, "b": 0.4, "a": 0.3}),
        ("FedRep", {}, 0, 0.5, {"a": 0.7, "b": 0.6, "c": 0.6, "d": 0.9}),
    ]
    row = tabulated(runs, metric=metric, higher=higher)["FedRep"]
    assert float(row["gain"]) == pytest.approx(0.075 * gain)
    assert float(row["gain_ci95"]) == pytest.approx(12.706205 * 0.025)
    assert float(row["harmed"]) == harmed
    assert len(rows("s/client_scores.csv")) == 16


def test_names_are_text_in_every_format_and_a_failure_has_no_score():
    found = tabulated([("=a_b|<i>&50%", {}, 0, 0.5, {"=1+1": 0.5}), ("FedRep", {}, 0, None, "Out of <memory>.")])
    assert list(found) == ["'=a_b|<i>&50%", "FedRep"]
    assert (found["FedRep"]["status"], found["FedRep"]["test/personal/accuracy"]) == ("failed", "")
    assert rows("s/client_scores.csv")[0]["client"] == "'=1+1"
    markdown, latex = (Path(f"s/table.{suffix}").read_text(encoding="utf-8") for suffix in ("md", "tex"))
    assert r"| =a_b\|&lt;i>&amp;50% | 50.0 |" in markdown and "| FedRep | failed |" in markdown
    assert r"=a\_b\textbar{}\textless{}i\textgreater{}\&50\% & 50.0 &" in latex and latex.isascii()


def test_an_unknown_metric_lists_the_known_ones():
    with pytest.raises(ValueError, match="Choose one of: accuracy"):
        Results(write_study([("Local", {}, 0, 0.5, {"a": 0.5})]), "f1")


def test_byte_sizes():
    assert list(map(byte_size, [0, 999, 999_999, 82_700_000])) == ["0 B", "999 B", "1 MB", "82.7 MB"]
