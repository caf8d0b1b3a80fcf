"""Stored studies of every format open, report and continue. Format 1 was written by commit 3f10ede."""

import json
import tarfile
from pathlib import Path

import pytest

from plfed import Corruption, FederatedTrainer
from plfed.algorithms import FedAvg
from plfed.data import FEMNIST
from plfed.models import MLP
from plfed.runs.checkpoint import find_checkpoint
from plfed.study import compare, load_study
from plfed.study.tables import Overview
from tests.cli.helpers import TINY, config, rows, run, scores

pytestmark = pytest.mark.usefixtures("no_report")
FIXTURES = Path(__file__).parents[1] / "fixtures"
COMMANDS = {
    1: f"compare {TINY} --trainer.participation 0.5 --algorithms [Local,Ditto] --grid '{{Ditto.mu: [0.1, 1]}}'",
    2: f"compare {TINY} --algorithms [Local,Ditto] --folds 2 --select best --trials 2 "
    "--search '{Ditto.mu: {low: 0.1, high: 1}}'",
    3: f"compare {TINY} --algorithms [FedAvg,Local] --seeds [0,1] --baseline Local --target 0.5 "
    "--vary '{trainer.participation: [0.5, 1]}' --trainer.enable_checkpointing false",
}


def unpack(version):
    with tarfile.open(FIXTURES / f"study-format-{version}.tar.xz") as archive:
        archive.extractall(filter="data")
    assert json.loads(Path("s/study.json").read_text())["format_version"] == version


@pytest.mark.parametrize("version", COMMANDS)
def test_a_stored_study_gives_its_stored_table_and_a_report(version):
    unpack(version)
    stored, study = rows("s/table.csv"), load_study("s")
    for row, found in zip(stored, study.table.to_dict("records"), strict=True):
        assert (found["algorithm"], found["setting"]) == (row["algorithm"], row["setting"])
        numbers = {
            key: float(value) for key, value in row.items() if value and key not in ("algorithm", "setting", "status")
        }
        assert {key: found[key] for key in numbers} == pytest.approx(numbers)
    assert "Gain over Local" in Overview(study.folder).markdown()
    assert version == 3 or "Gain over Local" in study.report().read_text(encoding="utf-8")


def test_a_study_of_format_1_gains_intervals_and_continues_with_the_local_that_it_had():
    unpack(1)
    before, command = scores("s/Local/seed-0"), f"{COMMANDS[1]} --output s"
    assert not run(f"{command} --seeds 0").failed
    assert scores("s/Local/seed-0") == before
    assert load_study("s").clients.query("algorithm == 'Ditto'")["gain_low"].notna().all()

    assert not run(f"{command} --seeds 0 --trainer.max_rounds 3").failed
    assert config("s/Local/seed-0")["algorithm"]["init_args"]["everyone"] is None
    assert "only when it was sampled" in Path("s/table.md").read_text(encoding="utf-8")
    run(
        f"fit {TINY} --trainer.participation 0.5 --data.val_fraction 0.2 --algorithm Local --algorithm.everyone false "
        "--trainer.max_rounds 3"
    )
    assert scores("s/Local/seed-0") == pytest.approx(scores(next(Path("runs").iterdir())), abs=1e-5)


def test_a_study_of_format_2_continues():
    unpack(2)
    stored = rows("s/settings.csv")
    assert not run(f"{COMMANDS[2]} --trials 3 --output s").failed
    assert {row["setting"] for row in stored} < {row["setting"] for row in rows("s/settings.csv")}


def compare_objects(seeds):
    data = FEMNIST("writers", batch_size=2)
    return compare(MLP(hidden=[1]), data, [FedAvg()], seeds=seeds, output="s", max_rounds=1, corruption=Corruption())


def test_a_released_study_of_objects_continues_although_classes_have_moved_and_defaults_changed():
    """Commit 67fb4ec wrote it with ``compare_objects([0])``, on made-up images that it did not invert."""
    with tarfile.open(FIXTURES / "study-of-objects.tar.xz") as archive:
        archive.extractall(filter="data")
    first = Path("s/FedAvg/seed-0/metrics.csv")
    stored = first.read_bytes()
    compare_objects([0, 1])
    assert first.read_bytes() == stored
    assert [row["seeds"] for row in rows("s/table.csv")] == ["2"]
    assert find_checkpoint("last", Path("s/FedAvg/seed-1"), FederatedTrainer().ranks).data_state()["invert"] is False
