import shutil
import subprocess
from pathlib import Path

import pytest

from plfed.study.formatting import byte_size
from plfed.study.results import read_cells
from plfed.study.tables import Overview
from tests.cli.helpers import rows
from tests.study.studies import write_study


def tabulated(runs, **options):
    folder = write_study(runs, **options)
    Overview(folder).write()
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


def test_each_seed_chooses_by_its_own_validation_score_alone():
    """By the mean over seeds, lr=1 would win. But seed 1's validation samples may be seed 0's test samples."""
    runs = [("FedAvg", {"lr": 1}, 0, 0.5, {"a": 0.1}), ("FedAvg", {"lr": 1}, 1, 0.9, {"a": 0.2})]
    runs += [("FedAvg", {"lr": 0.1}, 0, 0.6, {"a": 0.4}), ("FedAvg", {"lr": 0.1}, 1, 0.1, {"a": 0.8})]
    assert float(tabulated(runs)["FedAvg"]["test/personal/accuracy"]) == pytest.approx((0.4 + 0.2) / 2)


def test_the_papers_table_by_hand():
    """Best leads Close by (3, -1, 1) points and Behind by (10, 11, 9): t is 0.87 and 17, against 4.3."""
    scores = {"Best": (0.8, 0.9, 0.7), "Close": (0.77, 0.91, 0.69), "Behind": (0.7, 0.79, 0.61)}
    runs = [(name, {}, seed, 0.5, {"a": own}) for name, seeds in scores.items() for seed, own in enumerate(seeds)]
    runs += [("Lucky", {}, 0, 0.5, {"a": 0.99}), ("Lucky", {}, 1, None, "DivergenceError: NaN")]
    tabulated([*runs, ("Lucky", {}, 2, None, "OSError"), ("Broken", {}, 0, None, "DivergenceError: NaN")])
    assert Path("s/paper.md").read_text(encoding="utf-8").splitlines()[2:7] == [
        "| Best | **80.0 ± 10.0** |",
        "| Close | **79.0 ± 11.1** |",
        "| Behind | 70.0 ± 9.0 |",
        "| Lucky | 99.0 (1 diverged, 1 failed) |",
        "| Broken | 1 diverged |",
    ]
    assert r"Close & \textbf{79.0 $\pm$ 11.1} \\" in Path("s/paper.tex").read_text()


def test_a_paper_of_the_users_own_is_never_replaced():
    folder = write_study([("Local", {}, 0, 0.5, {"a": 0.5})])
    (folder / "paper.tex").write_text("My thesis")
    with pytest.raises(FileExistsError, match="not written by plfed"):
        Overview(folder).write()
    assert (folder / "paper.tex").read_text() == "My thesis"


def test_the_cost_of_a_target_by_hand():
    """A run has half its validation score after the first of two rounds, each of which sends 1,000 bytes."""
    finals = {"Fast": (1.0, 0.6), "Mixed": (0.6, 0.4), "Slow": (0.2, 0.2)}
    runs = [(name, {}, seed, own, {"a": 0.5}) for name, seeds in finals.items() for seed, own in enumerate(seeds)]
    overview = Overview(write_study(runs), target=0.5)
    table = overview.frame("table")[["reached_target", "rounds_to_target", "bytes_to_target"]]
    assert table.fillna(-1).to_numpy().tolist() == [[2, 1.5, 1500], [1, -1, -1], [0, -1, -1]]
    assert [row[1][0] for row in overview.grids[1].rows] == ["1.5 (1.5 kB)", "1 of 2 seeds", "never"]


@pytest.mark.parametrize("width", [40, 80])
def test_the_table_fits_the_terminal_and_loses_nothing(width, monkeypatch, capsys):
    monkeypatch.setenv("COLUMNS", str(width))
    runs = [(name, {}, seed, 0.5, {"a": 0.4 + seed / 100}) for name in ("Local", "A long name " * 9) for seed in (0, 1)]
    (overview := Overview(write_study(runs))).print()
    printed = capsys.readouterr().out
    assert max(map(len, printed.splitlines())) <= width
    assert all(text in printed for text, _ in overview.tables[0].grid.rows[0])


@pytest.mark.skipif(shutil.which("pdflatex") is None, reason="pdflatex is not on PATH")
@pytest.mark.parametrize("file", ["s/paper.tex", "own.tex"])
def test_the_paper_compiles_alone_and_within_a_document(file):
    names = [r"[a] \input{x} 50% #1 $_^~", "*é α", *["北京 þ"] * (file == "s/paper.tex")]
    tabulated([(name, {}, 0, 0.5, {"a": 0.5}) for name in names])
    text = r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}"
    text += r"\input{s/paper}\typeout{After}\end{document}"
    Path("own.tex").write_text(text)
    done = subprocess.run(["pdflatex", "-interaction=nonstopmode", file], capture_output=True, timeout=120)
    assert done.returncode == 0 and (b"After" in done.stdout) == (file == "own.tex"), done.stdout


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
        read_cells(write_study([("Local", {}, 0, 0.5, {"a": 0.5})]), "f1")


def test_byte_sizes():
    assert list(map(byte_size, [0, 999, 999_999, 82_700_000])) == ["0 B", "999 B", "1 MB", "82.7 MB"]
