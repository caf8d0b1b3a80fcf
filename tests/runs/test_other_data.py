"""Scores on other test data are stored beside a run's own."""

import json
from pathlib import Path

import pytest

from tests.cli.helpers import TABLE, rows, run, scores, write_visits


@pytest.mark.parametrize("knows_its_test_data", [True, False])
def test_a_runs_own_scores_stay(knows_its_test_data):
    for seed, (name, sites) in enumerate({"visits": "abc", "test": "abc", "later": "ab", "last": "abc"}.items()):
        write_visits(f"{name}.csv", sites, count=8, seed=seed)
    run(f"fit {TABLE} --data.test_path test.csv --trainer.run_dir a")
    if not knows_its_test_data:  # As a run of an earlier release.
        summary = json.loads(Path("a/summary.json").read_text())
        del summary["test_fingerprint"]
        Path("a/summary.json").write_text(json.dumps(summary))
    own = scores("a"), rows("a/clients.csv")
    found = [run(f"test --config a --data.test_path {name}.csv").scores for name in ("later", "last", "later", "test")]
    assert (scores("a"), rows("a/clients.csv")) == own
    beside = sorted(Path("a/scores").iterdir())
    assert [folder.name for folder in beside] == ["round-000003-other-1", "round-000003-other-2"]
    assert [scores(folder) for folder in beside] == found[:2]
    assert [bool(row["test/personal/loss"]) for row in rows(beside[0] / "clients.csv")] == [True, True, False]
