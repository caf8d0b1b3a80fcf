"""Spilled state, configs and file systems that lack something or fail."""

import errno
import gc
import os
from pathlib import Path

import pytest
import yaml

from plfed.algorithms import Ditto, FedAvg
from plfed.cli import main
from plfed.utils.locks import file_lock
from tests.runs.federation import After, assert_same, checkpoints, fit, outcome, rounds


def failing(number):
    def fail(*_, **__):
        raise OSError(number, os.strerror(number))

    return fail


def test_a_resume_removes_only_the_spills_of_dead_jobs():
    first = fit(Ditto(), 1, state_memory=0)
    expected = outcome(first)
    (dead := Path("run/.spill-dead")).mkdir()
    (dead / "1.safetensors").touch()
    resumed = fit(Ditto(), 3, "run", "last", state_memory=0)
    assert not dead.exists()
    assert_same(outcome(first), expected)
    assert_same(outcome(resumed), outcome(fit(Ditto(), 3, "whole")))
    del first, resumed
    gc.collect()
    assert not list(Path("run").glob(".spill-*"))


def test_the_config_is_the_one_that_made_the_rounds():
    def learning_rates(rounds, lr):
        options = [f"--trainer.max_rounds={rounds}", f"--model.lr={lr}", "--trainer.participation=0.1"]
        main(["fit", "--algorithm=FedAvg", "--trainer.run_dir=run", "--ckpt_path=last", *options])
        configs = {path.name: yaml.safe_load(path.read_text()) for path in Path("run").glob("config*.yaml")}
        return {name: config["model"]["init_args"]["lr"] for name, config in configs.items()}

    assert learning_rates(1, 0.01) == {"config.yaml": 0.01}
    with pytest.warns(UserWarning, match="other settings"):
        assert learning_rates(1, 0.5) == {"config.yaml": 0.01}
        assert learning_rates(2, 0.02) == {"config.yaml": 0.02, "config.until-round-1.yaml": 0.01}


def test_a_network_file_system_without_syncs_links_or_locks(monkeypatch):
    expected = outcome(fit(Ditto(), 3, "whole"))
    monkeypatch.setattr(os, "fsync", failing(errno.EINVAL))
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    monkeypatch.setattr(pytest.importorskip("fcntl"), "flock", failing(errno.ENOLCK))
    with pytest.warns(UserWarning, match="has no locks"):
        fit(Ditto(), 2, state_memory=0, checkpoint_every_n_rounds=1)
        assert_same(outcome(fit(Ditto(), 3, "run", "last", state_memory=0)), expected)


def test_a_lock_excludes_a_second_holder():
    with file_lock(Path("lock")) as first, file_lock(Path("lock"), wait=False) as second:
        assert first and not second
    with file_lock(Path("lock"), wait=False) as third:
        assert third


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EIO])
def test_a_write_that_fails_as_a_run_starts_names_its_file(monkeypatch, number):
    monkeypatch.setattr(os, "fsync", failing(number))
    with pytest.raises(OSError, match=r"run.config\.yaml'$") as caught:
        fit(FedAvg(), 1)
    assert caught.value.errno == number and not list(Path("run").glob("*.partial"))


def test_a_run_outlasts_a_spreadsheet_that_holds_its_metrics(monkeypatch):
    held, plain = [], {name: getattr(Path, name) for name in ("open", "replace")}

    def unless_held(name):
        def call(path, *arguments, **options):
            if held and Path(arguments[0] if name == "replace" else path).name == "metrics.csv":
                failing(errno.EACCES)()
            return plain[name](path, *arguments, **options)

        return call

    for name in plain:
        monkeypatch.setattr(Path, name, unless_held(name))
    with pytest.warns(UserWarning, match="another program may have open") as said:
        fit(FedAvg(), 5, callbacks=[After(2, held.append), After(4, lambda _: held.clear())])
    assert sum("another program" in str(warning.message) for warning in said) == 1
    assert rounds() == [1, 2, 3, 4, 5] and checkpoints()[-1] == "round-000005"
