"""Runs the pages' blocks in order, with few rounds. Those marked ``sh`` need a cluster, time or other files."""

import json
import os
import shlex
from pathlib import Path

import torch
from torch.utils.data import TensorDataset

from plfed.cli import main
from tests.cli.helpers import code_blocks, rows, summary


def follow(page, faster=lambda command: []):
    for language, text in code_blocks(page):
        if language == "python":
            exec(text, {})
        elif language == "yaml":
            Path(text.partition("\n")[0].removeprefix("# ")).write_text(text)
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


def one_round(command):
    return {"fit": ["--trainer.max_rounds=1"], "compare": ["--trainer.max_rounds=1", "--seeds=0"]}.get(command, [])


def test_the_tutorial():
    follow("tutorial.md", one_round)
    table = {row["algorithm"]: row for row in rows("../away/study/table.csv")}
    assert [(name, row["status"]) for name, row in table.items() if row["gain"]] == [
        (name, "finished") for name in ("FedAvg", "FedAvgFT", "FedRep")
    ]
    assert Path("../away/study/report.html").exists() and Path("models/site-3.safetensors").exists()
    assert sorted(os.listdir()) == ["models", "new.csv", "predictions.csv"]
    assert [(row["patient_id"], row["client"]) for row in rows("predictions.csv")] == [
        (f"00{number}", f"site-{number}") for number in (1, 2, 3)
    ]
    assert {row["prediction"] for row in rows("predictions.csv")} <= {"admitted", "home"}


def test_the_command_line_page():
    follow("command-line.md", one_round)
    assert summary("runs/a")["algorithm"] == "Ditto"


def test_the_comparing_page(monkeypatch):
    monkeypatch.setattr("plfed.cli.comparing.run_trials", lambda *_: None)
    follow("comparing.md")
    assert [row["unfinished"] for row in rows("study/table.csv")] == ["3"] * 5
    assert len(json.loads(Path("paper/study.json").read_text())["runs"]) == 192


def test_the_page_on_using_models():
    follow("using-models.md", one_round)
    assert len(rows("new/adaptation.csv")) == 6
    assert {row["client"] for row in rows("predictions.csv")} == {"7"}


def test_the_readme():
    [source] = [text for language, text in code_blocks("../README.md") if language == "python"]
    inputs = torch.randn(4, 40, 20, generator=torch.Generator().manual_seed(0))
    names = {
        name: TensorDataset(x, x[:, :3].argmax(1))
        for name, x in zip(("train_a", "train_b", "test_a", "test_b"), inputs, strict=True)
    }
    exec(source, names)
    assert names["trainer"].current_round == 20
    assert names["trainer"].client_state_dict("a").keys() == names["model"].state_dict().keys()
