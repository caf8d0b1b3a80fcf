import errno
import json
import os
from pathlib import Path

import pytest
from safetensors.torch import load_file

from plfed.algorithms import Ditto
from plfed.runs import checkpoint
from tests.runs.federation import After, Net, assert_same, checkpoints, contents, federation, fit, outcome, trainer

FOLDER = Path("run/checkpoints")


def load(ckpt_path="last", run_dir="run", val=False):
    (loaded := trainer(run_dir=run_dir)).load(Net(), federation(val), Ditto(), ckpt_path)
    return loaded


def saved(max_rounds=3, run_dir="run", ckpt_path=None, **options):
    options = {"checkpoint_every_n_rounds": 1} | options
    return fit(Ditto(), max_rounds, run_dir, ckpt_path, data=federation(val=False), **options)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-10] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("pattern", "damage"),
    [
        ("manifest.json", flip_a_bit),
        ("manifest.json", Path.unlink),
        ("progress.json", lambda path: path.write_text("")),
        ("server.*", flip_a_bit),
        ("initial.*", flip_a_bit),
        ("clients-000003-*", flip_a_bit),
        ("clients-000003-*", Path.unlink),
    ],
)
def test_a_damaged_checkpoint_falls_back_to_the_one_before(pattern, damage):
    expected = outcome(saved())
    damage(next((FOLDER / "round-000003").glob(pattern)))
    with pytest.warns(UserWarning, match="damaged.*Falling back to .*round-000002"):
        assert_same(outcome(saved(3, "run", "last")), expected)
    assert load().current_round == 3 and len(list(FOLDER.glob("damaged-round-000003-*"))) == 1


def test_a_run_whose_checkpoints_are_all_damaged_is_not_started_again():
    saved()
    for path in FOLDER.glob("*/server.safetensors"):
        flip_a_bit(path)
    with pytest.raises(ValueError, match="Every checkpoint is damaged"):
        saved(4, "run", "last")


def test_a_damaged_best_is_an_error_and_training_goes_on():
    saved(callbacks=After(1, lambda fitted: fitted.keep_as_best()))
    flip_a_bit(FOLDER / "round-000001" / "server.safetensors")
    with pytest.raises(ValueError, match="best checkpoint is damaged"):
        load("best")
    assert saved(4, "run", "last").current_round == 4


def test_a_later_format_is_refused_by_its_version():
    saved()
    path = FOLDER / "round-000003" / "manifest.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format_version": 3}))
    with pytest.raises(ValueError, match=r"format version 3.*Upgrade"):
        load()


@pytest.mark.parametrize("ckpt_path", ["last", "best", "nowhere", __file__])
def test_a_missing_checkpoint_is_an_error(ckpt_path):
    with pytest.raises(FileNotFoundError, match=r"There is no (best )?checkpoint"):
        load(ckpt_path)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EACCES])
@pytest.mark.parametrize("name", ["clients", "server", "manifest"])
def test_a_failed_write_leaves_the_last_good_checkpoint(monkeypatch, code, name):
    saved(2)
    before, write = contents(FOLDER), checkpoint.write_synced

    def failing(path, data):
        write(path, data[:100] if path.name.startswith(name) else data)
        if path.name.startswith(name):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(checkpoint, "write_synced", failing)
    with pytest.raises(OSError, match=f"Could not save round 3 .*{os.strerror(code)}"):
        saved(4, "run", "last")
    assert contents(FOLDER) == before and load().current_round == 2


def test_every_file_is_synced_before_its_checkpoint_appears(monkeypatch):
    synced = set()

    def fsync(descriptor):
        if not checkpoints():
            synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", fsync)
    saved(1)
    assert {path.stat().st_ino for path in FOLDER.rglob("*")} <= synced


def test_only_clients_that_changed_are_written():
    saved(8, participation=0.2)
    assert checkpoints() == ["round-000007", "round-000008"]
    (new,) = (FOLDER / "round-000008").glob("clients-000008-*")
    assert len({key.partition("/")[0] for key in load_file(new)}) == 1
    others = set((FOLDER / "round-000008").glob("clients-*")) - {new}
    assert others and all(path.samefile(FOLDER / "round-000007" / path.name) for path in others)


def test_a_file_system_without_hard_links_will_do(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EPERM, "no links")

    monkeypatch.setattr(os, "link", refuse)
    expected = outcome(saved(4, participation=0.2))
    assert_same(outcome(load()), expected)


@pytest.mark.parametrize("options", [{}, {"state_memory": 0}, {"held": 0}])
def test_a_best_round_that_is_written_late_is_still_that_round(monkeypatch, options):
    options = options | {"participation": 0.4}
    monkeypatch.setattr(checkpoint, "HELD_BYTES", options.pop("held", checkpoint.HELD_BYTES))
    best = [After(round, lambda fitted: fitted.keep_as_best()) for round in (1, 2, 4)]
    expected = outcome(saved(7, callbacks=best, checkpoint_every_n_rounds=100, **options))
    assert checkpoints() == ["round-000004", "round-000007"]
    assert_same(outcome(load()), expected)
    assert_same(outcome(load("best")), outcome(saved(4, "four", **options)))


def test_by_default_saves_are_spaced_by_their_cost(monkeypatch):
    """On a clock where a round takes 1 and a save 0.1, a share of 2% is a save every fifth round."""
    now, written, write = [0.0], [], checkpoint.Saver._write

    def slow_write(self, snapshot):
        now[0] += 0.1
        written.append(snapshot.round)
        write(self, snapshot)

    monkeypatch.setattr(checkpoint, "time", type("Clock", (), {"perf_counter": lambda: now[0]}))
    monkeypatch.setattr(checkpoint.Saver, "_write", slow_write)
    ticks = [After(round, lambda _: now.__setitem__(0, now[0] + 1)) for round in range(1, 14)]
    saved(13, checkpoint_every_n_rounds=None, callbacks=ticks)
    assert written == [1, 6, 11, 13]


def test_a_run_of_no_rounds_reopens_and_continues():
    saved(0)
    assert_same(load().client_state_dict("a"), dict(Net().state_dict()))
    assert_same(outcome(saved(ckpt_path="last")), outcome(saved(run_dir="unbroken")))


def test_checkpoints_can_be_switched_off():
    fit(Ditto(), 2, enable_checkpointing=False)
    assert not FOLDER.exists()
