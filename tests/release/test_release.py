"""Whatever commit 3f10ede offered, computed and stored still works, and gives the same numbers."""

import json
import tarfile
from functools import partial
from pathlib import Path

import pytest

from plfed import algorithms
from plfed.runs import migration
from tests.release import interface, runs

PINS = Path(__file__).parents[1] / "fixtures/release-3f10ede"
NAMES, OPTIONS, RESULTS = (json.loads((PINS / f"{name}.json").read_text()) for name in ("names", "options", "results"))
MADE_BY_THE_ENGINE = (":Cohort", ":Server", ":Uploads")  # A program is handed these, and cannot construct them.

pytestmark = pytest.mark.filterwarnings("ignore:.*plain gradient steps")


@pytest.mark.parametrize("name", NAMES)
def test_every_call_that_was_valid_still_is(name):
    current = interface.members(name)
    assert NAMES[name].keys() <= current.keys()
    for member, released in NAMES[name].items():
        if not member and name.endswith(MADE_BY_THE_ENGINE):
            continue
        positional = [argument[0] for argument in released if argument[1].startswith("POSITIONAL")]
        assert [a[0] for a in current[member] if a[1].startswith("POSITIONAL")][: len(positional)] == positional
        defaults = {argument: default for argument, _, default in current[member]}
        for argument, _, default in released:
            migrated = [repr(row.was) for row in migration.CHANGED if row.setting == argument]
            assert default in (defaults.pop(argument), "required", *migrated), f"{member}({argument})"
        added = [a for a, kind, _ in current[member] if defaults.get(a) == "required" and not kind.startswith("VAR")]
        assert not added, f"{member} has new required arguments"


def test_every_public_name_is_still_listed():
    assert NAMES.keys() <= set(interface.public_names())


@pytest.mark.parametrize("command", OPTIONS)
def test_every_option_remains(command):
    assert set(OPTIONS[command]) <= set(interface.options(command))


@pytest.mark.parametrize("executor", ["auto", "loop"])
@pytest.mark.parametrize("case", RESULTS)
def test_a_seeded_run_gives_the_released_numbers(case, executor, monkeypatch):
    """It is given the release's defaults."""
    name = case.partition("-")[0]
    former = {
        row.setting: row.was for row in migration.CHANGED if name in row.classes.split() and row.setting[0] != "_"
    }
    monkeypatch.setattr(algorithms, name, partial(getattr(algorithms, name), **former))
    monkeypatch.setattr(migration, "REVISION", 0)
    assert_as_released(runs.run(case, "run", executor=executor), case)


@pytest.mark.filterwarnings("error:The run continues with other settings")
@pytest.mark.parametrize("case", RESULTS)
def test_a_stored_run_continues_to_the_released_numbers(case):
    with tarfile.open(PINS / "runs.tar.xz") as archive:
        archive.extractall(members=[entry for entry in archive if f"/{case}/" in entry.name], filter="data")
    assert Path(case, "checkpoints", f"round-{runs.STORED_ROUND:06d}").is_dir()
    assert_as_released(runs.run(case, case, ckpt_path="last"), case)


def assert_as_released(found, case):
    # Some starting weights are drawn in float32, whose last bit may differ between processors.
    tolerance = 1e-5 if case in ("FedCR", "LinearFedRep", "FedAvg-faults") else 1e-9
    assert {key: found[key] for key in RESULTS[case]} == pytest.approx(RESULTS[case], rel=tolerance, abs=tolerance)
