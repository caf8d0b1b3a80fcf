"""The shipped study of four hospitals, and the script that makes its table."""

import os
import runpy
from collections import Counter
from pathlib import Path

import pandas as pd
import pytest

from plfed.study.folder import read_study
from tests.cli.helpers import run


def test_each_algorithm_gets_the_same_budget_in_each_fold(monkeypatch):
    monkeypatch.setattr("plfed.study.conducting.run_trials", lambda *_: None)
    run("compare --config hospitals/heart.yaml --output s")
    trials, design = read_study(Path("s"))
    names = ("Local", "Pooled", "FedAvg", "FedAvgFT", "FedRep", "Ditto", "FENDA")
    assert Counter((own.algorithm, own.fold) for own in trials) == {(n, f): 8 for n in names for f in range(1, 6)}
    assert (design.metrics, design.select) == (["accuracy", "auroc"], "best")


def test_the_script_makes_flambys_table():
    if not (folder := Path(os.environ.get("PLFED_TEST_DATA", "absent"), "heart-disease")).is_dir():
        pytest.skip("The heart disease data is not at hand")
    runpy.run_path(str(Path(__file__).parents[2] / "docs/examples/hospitals.py"))["write_table"](folder / "raw")
    pd.testing.assert_frame_equal(pd.read_csv("heart.csv"), pd.read_csv(folder / "heart.csv"))
