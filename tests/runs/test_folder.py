import errno
import shutil
from pathlib import Path

import filelock
import pytest
import yaml

from plfed.algorithms import Ditto, FedAvg, FedRep
from plfed.cli import main
from plfed.runs import csv_files
from plfed.utils import atomic
from tests.runs.federation import SIZES, After, Net, contents, federation, fit, rounds, rows, summary, trainer


def test_a_run_leaves_its_five_entries():
    fitted = fit(FedAvg(), 4, participation=1, check_val_every_n_rounds=2, test_last_n_rounds=2)
    scores = fitted.test(verbose=False)
    names = {path.name for path in Path("run").glob("[!.]*")}
    assert names == {"config.yaml", "metrics.csv", "clients.csv", "summary.json", "checkpoints"}
    assert yaml.safe_load(Path("run/config.yaml").read_text())["algorithm"]["class"] == "FedAvg"

    metrics = rows("run/metrics.csv")
    assert list(metrics[0])[:5] == ["round", "seconds", "bytes_up", "bytes_down", "train/loss"]
    assert [bool(row["val/personal/accuracy"]) for row in metrics] == [False, True, False, True]
    assert [bool(row["test/personal/accuracy"]) for row in metrics] == [False, False, True, True]

    clients, found = rows("run/clients.csv"), summary()
    assert {row["client"]: int(row["train_samples"]) for row in clients} == SIZES
    hits = sum(float(row["test/personal/accuracy"]) * SIZES[row["client"]] for row in clients)
    assert found["test/personal/accuracy"] == pytest.approx(hits / sum(SIZES.values()))
    assert found["test_last/personal/loss"] == pytest.approx(
        sum(float(r["test/personal/loss"]) for r in metrics[2:]) / 2
    )
    assert found.items() >= scores.items() and "val/global/accuracy" in found and "val/global/loss" in clients[0]
    assert found["bytes_up"] == 4 * len(SIZES) * sum(tensor.nbytes for tensor in Net().state_dict().values())
    assert (found["round"], found["world_size"], found["precision"], found["executor"]) == (4, 1, "64-true", "loop")
    assert not any(isinstance(value, dict | list) for value in found.values())


def test_scores_that_were_not_computed_are_absent():
    fit(FedRep(), 1, data=federation(val=False))
    assert not [name for name in summary() if "/" in name]


def test_each_run_gets_a_new_folder_and_a_failed_start_leaves_none():
    fitted = trainer(1, None)
    folders = {(fitted.fit(Net(), federation(), FedAvg()), fitted.run_dir)[1] for _ in range(3)}
    with pytest.raises(ValueError, match="nothing to train"):
        fitted.fit(Net().requires_grad_(False), federation(), FedAvg())
    assert len(folders) == 3 and set(Path("runs").iterdir()) == folders


@pytest.mark.parametrize(("checkpointing", "ckpt_path"), [(True, None), (False, None), (False, "last")])
def test_another_run_is_never_overwritten(checkpointing, ckpt_path):
    fit(FedAvg(), 1, enable_checkpointing=checkpointing)
    before = contents("run")
    with pytest.raises(FileExistsError, match="holds a run already"):
        fit(FedAvg(), 1, "run", ckpt_path)
    assert contents("run") == before


@pytest.mark.parametrize("name", ["clients.csv", "metrics.csv"])
def test_a_users_table_is_never_overwritten(name):
    Path(name).write_text("site,age\n")
    with pytest.raises(FileExistsError):
        fit(FedAvg(), 1, ".", "last")
    assert Path(name).read_text() == "site,age\n"


def test_a_users_config_in_the_folder_is_kept():
    mine = "# My notes.\ntrainer: {max_rounds: 1, accelerator: cpu, devices: 1, enable_progress_bar: false}\n"
    for name in ("python", "cli"):
        Path(name).mkdir()
        Path(name, "config.yaml").write_text(mine)
    fit(FedAvg(), 1, "python")
    assert Path("python/config.yaml").read_text() == mine
    main(["fit", "--config", "cli/config.yaml", "--trainer.run_dir", "cli"])
    main(["fit", "--config", "cli/config.yaml", "--ckpt_path", "last", "--trainer.max_rounds", 2])
    assert [path.read_text() for path in Path("cli").glob("config.original*")] == [mine]
    assert yaml.safe_load(Path("cli/config.yaml").read_text())["trainer"]["max_rounds"] == 2


def test_two_live_jobs_cannot_share_a_folder():
    def intrude(_):
        with pytest.raises(FileExistsError, match="Another job is using run"):
            fit(FedAvg(), 2, "run", "last")

    fit(FedAvg(), 2, callbacks=After(2, intrude))
    assert rounds() == [1, 2]


def test_a_file_system_without_locks_is_reported(monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    with pytest.warns(UserWarning, match="has no locks"):
        assert fit(FedAvg(), 1).finished


def test_a_file_is_no_run_folder():
    Path("run").touch()
    with pytest.raises(NotADirectoryError, match="run is not a folder"):
        fit(FedAvg(), 1)


def test_an_extended_run_shows_no_stale_results():
    first = fit(Ditto(), 2).test(verbose=False)
    fit(Ditto(), 2, "run", "last")
    assert summary().items() >= first.items()
    seen = []
    fit(
        Ditto(),
        4,
        "run",
        "last",
        callbacks=After(3, lambda _: seen.extend(path.name for path in Path("run").iterdir())),
    )
    assert "metrics.csv" in seen and "summary.json" not in seen and "clients.csv" not in seen
    assert summary()["round"] == 4 and "test/personal/accuracy" not in summary()
    assert summary("run/scores/round-000002").items() >= first.items()


def test_a_moved_folder_that_cannot_be_written_still_gives_its_scores(monkeypatch):
    expected = fit(Ditto(), 2).test(verbose=False)
    shutil.move("run", "archive")
    before = contents("archive")

    def refuse(path, data):
        raise OSError(errno.EROFS, "Read-only file system")

    monkeypatch.setattr(atomic, "write_synced", refuse)
    (loaded := trainer(run_dir=None)).load(Net(), federation(), Ditto(), "archive")
    with pytest.warns(UserWarning, match="not saved.*Read-only"):
        assert loaded.test(verbose=False) == expected
    assert contents("archive") == before


def test_client_ids_stay_text_in_a_spreadsheet():
    ids = ["=1+1", "'=quoted", "@home", "-3", 'naïve, "a"\nb']
    fit(FedAvg(), 1, data=federation(sizes=dict.fromkeys(ids, 4))).test(verbose=False)
    assert not any(row["client"].startswith(("=", "@")) for row in rows("run/clients.csv"))
    read = csv_files.read_csv(Path("run/clients.csv"))
    assert {row["client"] for row in read} == set(ids) and all("val/personal/loss" in row for row in read)
