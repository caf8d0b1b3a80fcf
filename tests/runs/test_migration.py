"""A stored run or study keeps a former default, and a new one takes today's."""

import json
from pathlib import Path

import pytest
import yaml

from plfed.cli import main
from plfed.runs import migration
from plfed.runs.migration import Changed

ROWS = (
    Changed("FedProx", "mu", was=0.5, now=0.1, revision=3),
    Changed("SupervisedModel", "momentum", was=0.25, now=0.0, revision=3),
    Changed("TopK", "fraction", was=0.5, now=0.1, revision=3),
)
RUN = ["--model.hidden", "[4]", "--data.partition", "IID", "--data.partition.num_clients", 2, "--data.batch_size", 400]
RUN += ["--trainer.compression", "TopK"]
FORMER = ["--model.momentum", 0.25, "--trainer.compression.fraction", 0.5]


def next_release(monkeypatch):
    monkeypatch.setattr(migration, "CHANGED", (*migration.CHANGED, *ROWS))
    monkeypatch.setattr(migration, "REVISION", 3)


def fit(folder, rounds, *options):
    run = ["--algorithm", "FedProx", "--trainer.run_dir", folder, "--trainer.max_rounds", rounds, "--ckpt_path", "last"]
    return main(["fit", *RUN, *run, *options]).scores


def settings(folder):
    config = yaml.safe_load(Path(folder, "config.yaml").read_text())
    groups = config["algorithm"], config["model"], config["trainer"]["compression"]
    return [group["init_args"][row.setting] for group, row in zip(groups, ROWS, strict=True)]


def test_a_stored_run_keeps_its_settings_through_every_continuation(monkeypatch):
    unbroken = fit("unbroken", 3, *FORMER, "--algorithm.mu", 0.5)
    fit("run", 1, *FORMER, "--algorithm.mu", 0.5)
    next_release(monkeypatch)
    fit("run", 2)
    assert fit("run", 3) == unbroken
    assert settings("run") == [0.5, 0.25, 0.5]
    fit("new", 1, "--algorithm.mu", 0.5)
    assert settings("new") == [0.5, 0.0, 0.1]
    with pytest.raises(ValueError, match=r"mu was 0\.5 and is now 0\.1"):
        fit("new", 2)


@pytest.mark.usefixtures("no_report")
def test_a_stored_study_keeps_its_settings_for_more_seeds(monkeypatch):
    study = ["compare", *RUN, "--trainer.max_rounds", 1, "--output", "study"]
    main([*study, *FORMER, "--algorithms", "[FedProx: {mu: 0.5}]", "--seeds", 0])
    for path in Path("study").glob("*/"):
        path.rename("study/FedProx")
    next_release(monkeypatch)
    main([*study, "--algorithms", "[FedProx]", "--seeds", "[0, 1]", "--trainer.compression.fraction", 0.5])
    assert settings("study/FedProx/seed-0") == settings("study/FedProx/seed-1") == [0.5, 0.25, 0.5]
    assert json.loads(Path("study/study.json").read_text())["revision"] == 2


@pytest.mark.usefixtures("no_report")
def test_a_run_that_joins_a_stored_study_takes_its_former_behaviour(monkeypatch):
    """One client of two has a visit, so the other's score depends on whether it is adapted."""
    study = [
        "compare",
        *RUN[:-2],
        "--algorithms",
        "[FedPer]",
        "--trainer.max_rounds",
        1,
        "--trainer.participation",
        0.5,
    ]
    with monkeypatch.context() as release:
        release.setattr(migration, "REVISION", 1)
        main([*study, "--output", "whole", "--seeds", "[0, 1]"])
        main([*study, "--output", "extended", "--seeds", 0])
    main([*study, "--output", "extended", "--seeds", "[0, 1]"])
    main([*study, "--output", "new", "--seeds", 1])
    whole, extended, new = (
        Path(name, "FedPer/seed-1/clients.csv").read_text() for name in ("whole", "extended", "new")
    )
    assert extended == whole != new


@pytest.mark.parametrize("foreign", ["[1]", "{", '{"runs": [3]}'])
def test_a_run_finds_its_study_at_any_depth_and_passes_over_other_programs_files(foreign):
    run = "FedAvg/a=1/b=2/seed-0/fold-1/trial-1"
    Path("s/FedAvg/a=1").mkdir(parents=True)
    Path("s/FedAvg/a=1/study.json").write_text(foreign)
    Path("s/study.json").write_text(json.dumps({"format_version": 2, "runs": [{"folder": run}]}))
    assert migration.Migration.of_new_run(Path("s", run)).revision == 1
