"""Fabric's own launcher, which runs the script again for each further device."""

import os
import signal
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from tests.cluster import jobs
from tests.cluster.forks import Job, is_alive, wait_until
from tests.runs.federation import assert_same, checkpoints, rounds, summary

ROOT = {"PYTHONPATH": str(Path(__file__).parents[2])}
FIT = ["fit", "--trainer.accelerator=cpu", "--trainer.devices=2", "--trainer.run_dir=cli"]


def script(text):
    Path("script.py").write_text(textwrap.dedent(text))
    return "script.py"


def test_one_script_holds_several_trainers_and_the_command_line(unbroken):
    text = f"""
        import torch
        from plfed.cli import main
        from tests.cluster import jobs

        found = [jobs.ditto(6, "before", options={{"devices": 1}})]
        found.append(jobs.ditto(6, "two", options={{"devices": 2}}))
        found.append(jobs.ditto(6, "after", options={{"devices": 1}}))
        main({FIT} + ["--trainer.max_rounds=2"])
        if jobs.rank() == 0:
            jobs.ditto(1, "first alone", options={{"devices": 1}})
        torch.save(found, f"found-{{jobs.rank()}}.pt")
        """
    job = Job(jobs.as_main, script(text), environment=ROOT)
    job.results()
    for rank in (0, 1):
        assert_same(torch.load(f"found-{rank}.pt"), [unbroken] * 3, 1e-10)
    assert [summary(name)["world_size"] for name in ("before", "two", "after", "cli", "first alone")] == [1, 2, 1, 2, 1]
    assert rounds("after") == [1, 2, 3, 4, 5, 6] and job.output.count("Run folder") == 5


def children(pid):
    return [int(child) for path in Path(f"/proc/{pid}/task").glob("*/children") for child in path.read_text().split()]


@pytest.mark.parametrize(
    ("command", "number", "status"),
    [(["-m", "plfed"], signal.SIGTERM, 143), ([str(Path(sys.executable).with_name("plfed"))], signal.SIGKILL, -9)],
)
def test_the_command_launches_and_leaves_no_orphan(command, number, status):
    job = Job(jobs.as_main, *command, *FIT, "--trainer.max_rounds=100000")
    (first,) = job.processes
    wait_until(lambda: checkpoints("cli") or not first.is_alive())
    assert first.is_alive(), job.output
    (second,) = children(first.pid)
    os.kill(first.pid, number)
    assert job.wait() == [status]
    wait_until(lambda: not is_alive(second))
    assert ("Stopped after round" in job.output) == (number == signal.SIGTERM)


def test_code_without_a_script_is_refused(monkeypatch):
    monkeypatch.delattr(sys.modules["__main__"], "__file__", raising=False)
    with pytest.raises(ValueError, match="Save the code as a script"):
        jobs.ditto(1, options={"devices": 2})


FAMILY = """
    import os, subprocess, sys, time
    from plfed.cluster import processes

    processes.GRACE_SECONDS = 0.1
    if processes.follow_parent():
        print(os.getpid(), flush=True)
        {child}
    else:
        children, environment = processes.Children(), os.environ | {{processes.PARENT: str(os.getpid())}}
        children.adopt([subprocess.Popen([sys.executable, __file__], env=environment)])
        {parent}
    """


@pytest.mark.parametrize(
    ("parent", "child", "status"),
    [
        ("time.sleep(600)", "sys.exit(3)", 3),
        ("children.finish(600, False)", "time.sleep(0.2); sys.exit(3)", 3),
        ("children.finish(1, False)", "time.sleep(600)", 137),
        ("time.sleep(0.3); os._exit(4)", "time.sleep(600)", 4),
    ],
    ids=["child fails", "child fails last", "child hangs", "parent dies"],
)
def test_processes_fail_as_one(parent, child, status):
    command = [sys.executable, script(FAMILY.format(parent=parent, child=child))]
    done = subprocess.run(command, capture_output=True, text=True, timeout=120)  # Returns once both have ended.
    assert done.returncode == status
    wait_until(lambda: not any(is_alive(pid) for pid in done.stdout.split()))
