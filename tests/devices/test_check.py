"""`plfed check`: its checks in forked ranks, and its supervision of processes that a shell script stands in for."""

import json
import os
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch import nn

from plfed.cli import main
from plfed.testing import machine, workloads
from plfed.testing.machine import check_machine
from tests.cluster import jobs
from tests.cluster.forks import Job
from tests.cluster.test_schedulers import slurm, stand_in
from tests.runs.federation import trainer

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="forks its ranks")


def do(task, devices):
    """Run a task as the command does, on fewer samples."""
    for table in (workloads.COMPARED, workloads.TIMED):
        table |= {name: replace(workload, sizes=(8, 6)) for name, workload in table.items()}
    settings = {"accelerator": "cpu", "devices": devices, "scratch": os.getcwd(), "timeout": 200}
    jobs.as_main("-m", "plfed.testing.machine", task, json.dumps(settings))


def test_a_sound_job_passes_every_check():
    assert Job(do, "kill", 1).wait() == [-9]
    (job := Job(do, "check", "auto", size=2, environment=lambda rank: slurm(rank, 2))).results()
    passed = [text[6:23].strip() for text in job.output.splitlines() if text.startswith("ok")]
    together = ["2 ranks", "Shared batches", "Sharded base"]
    assert passed == ["Folder", *machine.ALLOWED, "Kill and resume", *together], job.output
    assert "2 x cpu" in job.output and job.output.count("in a plain loop") == 2 and "FAIL" not in job.output


def checks_in(folder):
    return machine.Checks(trainer().ranks, {"accelerator": "cpu"}, Path(folder))


def unavailable(_):
    raise RuntimeError("no kernel image is available\nand much more")


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [
        (lambda x: 1.01 * torch.tanh(x), "off by"),
        (lambda x: x * torch.nan, "DivergenceError"),
        (unavailable, "RuntimeError: no kernel image is available (small)"),
    ],
    ids=["one percent off", "not finite", "no kernel"],
)
def test_a_device_that_computes_wrongly_fails(monkeypatch, fault, complaint):
    monkeypatch.setattr(machine, "COMPARED", {"small": replace(workloads.COMPARED["FedRep on a CNN"], sizes=(8, 6))})
    monkeypatch.setattr(nn.Tanh, "forward", lambda _, x: torch.tanh(x) if x.dtype == torch.float64 else fault(x))
    passed, detail = machine._attempt(lambda: checks_in(".").against_cpu("32-true"))
    assert not passed and complaint in detail


def test_a_folder_that_a_rank_cannot_see_ends_the_checks():
    name, passed, detail = list(checks_in("absent").run())[-1]
    assert (passed, name) == (False, "Folder") and "all nodes share" in detail


def test_a_run_that_was_never_killed_does_not_pass_for_resumed():
    assert machine._attempt(checks_in(".").resume)[0] is False


@pytest.fixture
def processes(monkeypatch):
    """Gives what the shell does in place of the process that checks. The one that is killed notes its variables."""

    def stand_in_for_python(script):
        stand_in("python", f'[ "$3" = kill ] && env > killed && kill -9 $$\n{script}')
        monkeypatch.setattr(sys, "executable", os.path.abspath("bin/python"))

    return stand_in_for_python


@pytest.mark.parametrize(
    ("script", "timeout", "failed", "said"),
    [
        ("echo 'ok    a'", 200, False, "ok    a\n\nPassed all checks"),
        ("echo 'ok    a'; echo 'FAIL  b'", 200, True, "Failed: 1 of 2 checks"),
        ("echo 'ok    a'; echo 'driver fault' >&2; exit 3", 200, True, "ended with status 3\ndriver fault"),
        ("exec sleep 600", 0.5, True, "took over 0.5 s"),
    ],
    ids=["passes", "a check fails", "crashes", "hangs"],
)
def test_the_command_ends_in_a_verdict(processes, capsys, script, timeout, failed, said):
    processes(script)
    assert main(["check", "--timeout", timeout]).failed == failed
    assert said in capsys.readouterr().out and not list(Path().glob(".plfed-check-*"))


def test_in_a_job_the_first_task_alone_kills_a_run_and_speaks(processes, monkeypatch, capsys):
    processes("true")
    for rank in (1, 0):
        monkeypatch.setattr(os, "environ", os.environ.copy() | slurm(rank, 2))
        assert check_machine("cpu")
        assert Path("killed").exists() == bool(capsys.readouterr().out) == (rank == 0)
    assert "SLURM" not in Path("killed").read_text()


def test_bad_arguments_are_refused_at_once():
    with pytest.raises(FileNotFoundError, match="'absent'"):
        check_machine("cpu", folder="absent")
    with pytest.raises(ValueError, match="`devices` is 0"):
        check_machine(devices=0)
    with pytest.raises(ValueError, match="invalid accelerator"):
        check_machine("abacus")
