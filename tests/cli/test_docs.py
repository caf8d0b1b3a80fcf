"""Runs the pages' blocks in order, with few rounds. One that cannot run here says what it needs."""

import json
import os
import shlex
from pathlib import Path

import pytest
import torch

from plfed.cli import main
from tests.cli.helpers import code_blocks, rows, summary

PAGES = ["../README.md", *sorted(path.name for path in Path(__file__).parents[2].glob("docs/*.md"))]
PAGES.remove("performance.md")  # Its blocks are benchmarks, which are run by hand.
FOLLOWED = {
    *("../README.md", "tutorial.md", "runs.md", "comparing.md", "using-models.md", "data.md", "models.md", "sites.md"),
    *("your-own-algorithm.md", "your-own-model.md", "privacy.md", "algorithms.md", "unlike-models.md"),
}  # The last four are run beside the tests of their features.


def follow(page, faster=lambda command: []):
    names = {}
    for language, text in code_blocks(page):
        title = text.partition("\n")[0].removeprefix("# ")
        if title.startswith("Needs "):
            continue
        if title.endswith((".yaml", ".py")):
            Path(title).write_text(text)
        if language == "python":
            exec(text, names)
        elif language == "bash":
            for line in text.replace("\\\n", "").splitlines():
                program, *args = shlex.split(line)
                if program == "cd":  # As on another machine, the files that were written so far are not there.
                    Path("away").mkdir()
                    for path in {*Path().iterdir()} - {Path("away"), Path(args[0])}:
                        path.rename("away" / path)
                    os.chdir(args[0])
                    continue
                assert program == "plfed"
                assert not main([*args, *faster(args[0])]).failed
    return names


def one_round(command):
    return {"fit": ["--trainer.max_rounds=1"], "compare": ["--trainer.max_rounds=1", "--seeds=0"]}.get(command, [])


def test_personalization_helps_in_the_tutorial():
    follow("tutorial.md", lambda command: ["--seeds=0"] * (command == "compare"))
    gains = {row["algorithm"]: float(row["gain"]) for row in rows("../away/study/table.csv") if row["gain"]}
    assert gains["FedAvg"] < 0 < min(gains["FedAvgFT"], gains["FedRep"])
    assert Path("../away/study/report.html").exists()
    assert [path.name for path in Path("model").glob("*.safetensors")] == ["site-3.safetensors"]
    assert [row["patient_id"] for row in rows("predictions.csv")] == ["001", "002", "003"]
    assert {row["prediction"] for row in rows("predictions.csv")} <= {"admitted", "home"}


def test_the_page_on_runs():
    follow("runs.md", one_round)
    assert summary("runs/a")["algorithm"] == "Ditto"


@pytest.mark.parametrize("page", ["data.md", "models.md", "your-own-algorithm.md"])
def test_a_page_that_ends_in_one_run(page, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    follow(page, one_round)
    assert [summary(run)["round"] for run in Path("runs").iterdir()] == [1]


def test_the_comparing_page(monkeypatch):
    monkeypatch.setattr("plfed.study.conducting.run_trials", lambda *_: None)
    follow("comparing.md")
    assert [row["unfinished"] for row in rows("study/table.csv")] == ["3"] * 5
    assert len(json.loads(Path("paper/study.json").read_text())["runs"]) == 192


def test_the_page_on_using_models():
    follow("using-models.md", one_round)
    assert len(rows("new/adaptation.csv")) == 6
    assert {row["client"] for row in rows("predictions.csv")} == {"7"}


def test_the_readme():
    torch.manual_seed(0)
    assert follow("../README.md")["trainer"].test()["test/personal/accuracy"] > 0.8


def test_the_config_for_real_sites_can_be_simulated():
    Path("hospitals").mkdir()
    for site in "ab":
        patients = "".join(f"{30 + i},{90 + i},{i % 3},{1 + i % 4},{i % 2},{i // 2 % 2}\n" for i in range(30))
        Path(f"hospitals/{site}.csv").write_text(f"age,thalach,oldpeak,cp,exang,disease\n{patients}")
    follow("sites.md")
    assert "test/personal/auroc" in main(["fit", "--config=study.yaml", *one_round("fit")]).scores


@pytest.mark.parametrize("page", PAGES)
def test_each_block_is_run_or_says_what_it_needs(page):
    unmarked = {language for language, text in code_blocks(page) if not text.startswith("# Needs ")}
    assert unmarked <= ({"python", "yaml", "json", "bash"} if page in FOLLOWED else set())
