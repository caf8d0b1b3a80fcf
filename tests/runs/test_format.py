"""Every release must open tests/fixtures/format-1. It was written once, by two ranks, and is never made again."""

import hashlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from plfed.cli import main
from tests.runs.federation import rounds, rows, summary

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-1"
OPEN = ["--config", "run/config.yaml", "--trainer.devices", 1]


@pytest.fixture(autouse=True)
def copy(in_scratch_folder, monkeypatch):
    """Opened by a torch that draws other initial weights."""
    shutil.copytree(FIXTURE, "run")
    monkeypatch.setattr(torch.nn.init, "kaiming_uniform_", lambda tensor, **_: torch.nn.init.normal_(tensor))


@pytest.mark.parametrize(("command", "split"), [("test", "test"), ("validate", "val")])
def test_its_scores_are_reproduced(command, split):
    for name in ("summary.json", "clients.csv"):
        Path("run", name).unlink()
    main([command, *OPEN, "--ckpt_path", "last"])
    expected = {name: value for name, value in summary(FIXTURE).items() if name.startswith(f"{split}/")}
    found = summary("run/scores/round-000003")
    assert expected and {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-9)


def test_its_best_round_opens():
    history = rows(FIXTURE / "metrics.csv")
    best = max(history, key=lambda row: float(row["val/personal/accuracy"]))
    assert main(["validate", *OPEN, "--ckpt_path", "best"]).trainer.current_round == int(best["round"])


@pytest.mark.filterwarnings("error:The run continues with other settings")
def test_it_trains_on():
    main(["fit", *OPEN, "--ckpt_path", "last", "--trainer.max_rounds", 4])
    assert rounds() == [1, 2, 3, 4]
    for found, expected in zip(rows("run/metrics.csv"), rows(FIXTURE / "metrics.csv"), strict=False):
        assert found.items() >= expected.items()


def test_it_can_be_read_from_the_manual_alone():
    folder = FIXTURE / "checkpoints" / "round-000003"
    manifest = json.loads((folder / "manifest.json").read_text())
    checksum = manifest.pop("sha256")
    assert checksum == hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
    assert manifest["format_version"] == 1
    for name, digest in manifest["files"].items():
        assert hashlib.sha256((folder / name).read_bytes()).hexdigest() == digest

    trainer = main(["test", *OPEN, "--ckpt_path", "last"]).trainer
    ids = json.loads(bytes(load_file(folder / "data.safetensors")["ids"].tolist()))["list"]
    files = sorted(name for name in manifest["files"] if name.startswith("clients-"))
    identity = json.loads((folder / "progress.json").read_text())["identity"]
    names = [line.partition(": ")[0] for line in identity["fixed"]["model"]["tensors"] if ": param " in line]
    index = load_file(folder / "server.safetensors")["clients"].tolist()
    assert len(index) == len(ids) == 3
    for client, file, _ in index:
        expected = trainer.client_state_dict(ids[client])
        stored = load_file(folder / files[file])[f"{client}/model"]
        assert torch.equal(stored, torch.cat([expected[name].flatten() for name in names]))
