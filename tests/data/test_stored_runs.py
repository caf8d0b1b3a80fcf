"""What commit 3f10ede stored opens and scores as it did, although a new run reads the same files otherwise."""

import json
import tarfile
from contextlib import suppress
from pathlib import Path

import pytest

from plfed.export import load_export, write_predictions
from tests.cli.helpers import assert_as_written, rows
from tests.data.stored_runs import ARCHIVE, CASES, EXPORTS, SECOND_RELEASE, doubtful, reopened


@pytest.fixture(autouse=True)
def unpacked():
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(filter="data")


@pytest.mark.parametrize("case", CASES)
def test_a_stored_run_scores_as_it_did(case):
    trainer, parts = reopened(case)
    trainer.load(*parts)
    scores, stored = trainer.test(verbose=False), json.loads(Path("scores.json").read_text())[case]
    assert {name: scores[name] for name in stored} == pytest.approx(stored, rel=1e-5, abs=1e-6)
    if case == "marks":
        with pytest.raises(ValueError, match="`decimal`"):
            CASES[case]().setup()
    else:
        assert CASES[case]().fingerprint != parts[1].fingerprint


def test_a_stored_run_continues_and_opens_again():
    trainer, parts = reopened("gaps")
    trainer.max_rounds = 3
    trainer.fit(*parts, ckpt_path="last")
    trainer, parts = reopened("gaps")
    trainer.load(*parts)
    assert (trainer.current_round, len(parts[1].info.class_names)) == (3, 4)
    write_predictions(trainer, inputs="gaps.csv", output="p.csv")
    assert len(rows("p.csv")) == 24


@pytest.mark.parametrize("name", EXPORTS)
def test_an_export_of_format_1_predicts_as_its_run_did(name):
    _, client, inputs = EXPORTS[name]
    export = load_export(f"exports/{name}")
    assert export.manifest["format_version"] == 1
    assert_as_written(export.predict(inputs, client, input_format={}), f"exports/{name}.csv")


def test_an_export_of_format_1_is_told_what_it_lacks():
    export = load_export("exports/table")
    with pytest.raises(ValueError, match="export the run again"):
        export.predict("visits.csv")
    predicted = export.predict("visits.csv", input_format={"client_column": "site"})
    assert [row["client"] for row in predicted] == ["a", "b"] * 12


@pytest.mark.parametrize(("case", "fingerprint"), SECOND_RELEASE.items())
def test_a_run_of_the_second_release_keeps_its_samples(case, fingerprint):
    data = doubtful(case)
    data.read_as_stored({"rules": 2})
    assert data.fingerprint == fingerprint
    with suppress(ValueError):
        assert doubtful(case).fingerprint != fingerprint
