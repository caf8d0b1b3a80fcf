"""What a release documented, computed and stored still works, and gives the same numbers."""

import json
import tarfile
from functools import partial
from pathlib import Path

import pytest

from plfed import algorithms
from plfed.export import load_export
from plfed.runs import migration
from plfed.study import load_study
from tests.cli.helpers import assert_as_written, rows, run, scores
from tests.release import folders, interface, interrupted, runs

FIRST, SECOND = (Path(__file__).parents[1] / f"fixtures/release-{commit}" for commit in ("3f10ede", "67fb4ec"))
NAMES, OPTIONS = (json.loads((SECOND / f"{name}.json").read_text()) for name in ("names", "options"))
RESULTS = json.loads((FIRST / "results.json").read_text()) | json.loads((SECOND / "results.json").read_text())
# These draw weights or noise in float32, whose last bit may differ between processors.
ROUNDED = ("FedCR", "LinearFedRep", "FedAvg-faults", "FENDA", "FedCP", "FedEM", "GPFL", "IFCA", "PFedHN", "FedRoD")


@pytest.mark.parametrize("name", NAMES)
def test_every_documented_call_is_still_valid(name):
    current = interface.members(name)
    assert NAMES[name].keys() <= current.keys()
    for member, released in NAMES[name].items():
        positional = [argument[0] for argument in released if argument[1].startswith("POSITIONAL")]
        assert [a[0] for a in current[member] if a[1].startswith("POSITIONAL")][: len(positional)] == positional
        defaults = {argument: default for argument, _, default in current[member]}
        for argument, _, default in released:
            migrated = [repr(row.was) for row in migration.CHANGED if row.setting == argument]
            assert default in (defaults.pop(argument), "required", *migrated), f"{member}({argument})"
        added = [a for a, kind, _ in current[member] if defaults.get(a) == "required" and not kind.startswith("VAR")]
        assert not added, f"{member} has new required arguments"


def test_every_public_name_is_still_listed():
    assert {name for name in NAMES if name.count(".") < 2} <= set(interface.public_names())


@pytest.mark.parametrize("command", OPTIONS)
def test_every_option_remains(command):
    assert set(OPTIONS[command]) <= set(interface.options(command))


@pytest.mark.parametrize("executor", ["auto", "loop"])
@pytest.mark.parametrize("case", runs.CASES)
def test_a_seeded_run_gives_the_released_numbers(case, executor, monkeypatch):
    """It is given the release's defaults."""
    name = case.partition("-")[0]
    former = {
        row.setting: row.was for row in migration.CHANGED if name in row.classes.split() and row.setting[0] != "_"
    }
    monkeypatch.setattr(algorithms, name, partial(getattr(algorithms, name), **former))
    monkeypatch.setattr(migration, "REVISION", 0)
    assert_as_released(runs.run(case, "run", executor=executor), case)


@pytest.mark.parametrize("case", interrupted.VARIANTS)
def test_so_does_one_with_compression_or_hooks(case):
    assert_as_released(interrupted.run(case, "run"), case)


@pytest.mark.filterwarnings("error:The run continues with other settings")
@pytest.mark.parametrize("case", RESULTS)
def test_a_stored_run_continues_to_the_released_numbers(case):
    release, cases = (FIRST, runs) if case in runs.CASES else (SECOND, interrupted)
    with tarfile.open(release / "runs.tar.xz") as archive:
        archive.extractall(members=[entry for entry in archive if f"/{case}/" in entry.name], filter="data")
    assert max(Path(case, "checkpoints").glob("round-*")).name == f"round-{runs.STORED_ROUND:06d}"
    assert_as_released(cases.run(case, case, ckpt_path="last"), case)


def assert_as_released(found, case):
    tolerance = 1e-5 if case in (*ROUNDED, *interrupted.PRIVATE) else 1e-9
    assert {key: found[key] for key in RESULTS[case]} == pytest.approx(RESULTS[case], rel=tolerance, abs=tolerance)


@pytest.fixture
def stored_folders():
    with tarfile.open(SECOND / "folders.tar.xz") as archive:
        archive.extractall(filter="data")
    for file in Path().rglob("*.yaml"):  # As released, a config holds the data's absolute path.
        file.write_text(file.read_text().replace("path: visits.csv", f"path: {Path('visits.csv').absolute()}"))


@pytest.mark.parametrize("name", folders.RUNS)
def test_a_stored_export_predicts_as_its_run_did(name, stored_folders):
    assert_as_written(load_export(f"exports/{name}").predict("new.csv"), f"exports/{name}.csv")


@pytest.mark.parametrize("name", folders.RUNS)
def test_a_run_of_the_command_line_is_scored_and_continued_as_it_was(name, stored_folders):
    stored, later = scores(f"runs/{name}"), json.loads(Path(f"later/{name}.json").read_text())
    tested = run(f"test --config runs/{name}").scores
    assert tested["test/personal/loss"] == pytest.approx(stored["test/personal/loss"], rel=1e-4)
    continued = run(f"fit --config runs/{name} --ckpt_path last --trainer.max_rounds 5").scores
    assert continued["test/personal/loss"] == pytest.approx(later["test/personal/loss"], rel=1e-4)


def test_a_stored_study_opens_and_trains_nothing_again(stored_folders):
    stored = {row["algorithm"]: row for row in rows("study/table.csv")}
    table = load_study("study").table.set_index("algorithm")
    assert list(table.index) == list(stored)
    assert table.loc["FedAvgFT", "gain"] == pytest.approx(float(stored["FedAvgFT"]["gain"]))
    histories = {file: file.read_bytes() for file in Path("study").rglob("metrics.csv")}
    assert len(histories) == 8
    assert not run(folders.STUDY).failed
    assert {file: file.read_bytes() for file in Path("study").rglob("metrics.csv")} == histories
