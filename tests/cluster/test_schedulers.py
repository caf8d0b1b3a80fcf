"""torchrun and SLURM as a process sees them: through their variables."""

import itertools
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from plfed.algorithms import Ditto
from plfed.cli.parser import shipped_configs
from plfed.runs import folder
from tests.cluster import jobs
from tests.cluster.forks import Job
from tests.runs.federation import assert_same, checkpoints, contents, fit, rounds, summary, trainer


def slurm(rank=0, tasks=1, nodes=1, **others):
    per_node = tasks // nodes
    names = {"JOB_ID": 41, "JOB_NAME": "study", "NTASKS": tasks, "NNODES": nodes, "NTASKS_PER_NODE": per_node}
    names |= {"PROCID": rank, "LOCALID": rank % per_node, "NODEID": rank // per_node} | others
    return {f"SLURM_{name}": str(value) for name, value in names.items()}


def torchrun(size, nodes):
    names = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": size, "GROUP_WORLD_SIZE": nodes, "RANK": 0, "LOCAL_RANK": 0}
    return {name: str(value) for name, value in names.items()}


@pytest.fixture
def enter(monkeypatch):
    """Sets variables, and forgets what a new process would not know."""

    def enter(environment):
        monkeypatch.setattr(folder, "_unnamed_runs", itertools.count())
        for name, value in environment.items():
            monkeypatch.setenv(name, value)

    handler = signal.getsignal(signal.SIGUSR1)
    yield enter
    signal.signal(signal.SIGUSR1, handler)


def stand_in(name, script):
    (path := Path("bin", name).absolute()).parent.mkdir(exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return {"PATH": f"{path.parent}{os.pathsep}{os.environ['PATH']}"}


@pytest.mark.parametrize(
    ("environment", "options", "message"),
    [
        (torchrun(2, 1), {"devices": 1}, "world size of 1, but torchrun started 2"),
        (torchrun(2, 2), {"num_nodes": 1}, "1 on each of 2 node"),
        (torchrun(2, 2), {"devices": 2, "num_nodes": 1}, "1 on each of 2 node"),
        (torchrun(3, 2), {}, "as many on each node"),
        (slurm(tasks=2), {"devices": 1}, "world size of 1, but SLURM started 2"),
        (slurm(tasks=1), {"devices": 2}, "world size of 2, but SLURM started 1"),
        (slurm(tasks=2) | {"ENVIRONMENT": "BATCH"}, {}, "Start it with `srun`"),
        ({}, {"devices": 0}, "devices=0"),
        ({}, {"num_nodes": 0}, "`num_nodes` is 0"),
    ],
)
def test_a_wrong_world_size_is_refused(enter, environment, options, message):
    enter(environment)
    with pytest.raises(ValueError, match=message):
        trainer(**options)


@pytest.mark.parametrize(
    "environment",
    [
        slurm(tasks=1, JOB_NAME="bash"),
        slurm(tasks=4, STEP_ID=4294967290),
        {"SLURM_JOB_ID": "41", "SLURM_JOB_NAME": "study", "SLURM_NTASKS": "4"},
    ],
)
def test_a_shell_in_an_allocation_starts_its_own_ranks(enter, environment):
    enter(environment)
    assert trainer(devices=2).fabric.world_size == 2


def test_srun_within_salloc_has_started_the_ranks(enter):
    enter(slurm(tasks=4, JOB_NAME="interactive", STEP_ID=0, STEP_NUM_TASKS=4))
    with pytest.raises(ValueError, match="but SLURM started 4"):
        trainer(devices=1)


@pytest.mark.parametrize("nodes", [1, 2])
def test_the_world_size_comes_from_slurm_and_ranks_divide_the_cores(nodes, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    found = Job(jobs.inferred, size=2, environment=lambda rank: slurm(rank, 2, nodes)).results()
    threads = max(1, len(os.sched_getaffinity(0)) // (2 // nodes))
    assert found == [(2, 0, threads), (2, 1, threads)]


def test_a_slurm_job_requeues_itself_and_finds_its_run(unbroken):
    path = stand_in("scontrol", 'echo "$@" >> requests')
    job = Job(jobs.signalled, signal.SIGUSR1, 1, {}, None, size=2, environment=lambda rank: slurm(rank, 2) | path)
    assert job.wait() == [128 + signal.SIGUSR1] * 2
    assert Path("requests").read_text() == "requeue 41\n"
    again = Job(jobs.ditto, 6, None, size=2, environment=lambda rank: slurm(rank, 2, RESTART_COUNT=1))
    assert_same(again.results()[0], unbroken, 1e-10)
    (folder,) = Path("runs").iterdir()
    assert "from round 2" in again.output and rounds(folder) == [1, 2, 3, 4, 5, 6]


@pytest.mark.parametrize(("number", "expected"), [(signal.SIGUSR1, "requeue 40_3\n"), (signal.SIGTERM, "")])
def test_an_array_task_is_requeued_and_a_cancelled_one_is_not(enter, number, expected):
    Path("requests").touch()
    enter(slurm(ARRAY_JOB_ID=40, ARRAY_TASK_ID=3) | stand_in("scontrol", 'echo "$@" >> requests'))
    with pytest.raises(SystemExit):
        jobs.signalled(number, 0, {})
    assert Path("requests").read_text() == expected


def test_a_job_that_is_past_training_is_requeued_too(enter):
    enter(slurm() | stand_in("scontrol", 'echo "$@" >> requests'))
    fit(Ditto(), 1)
    with pytest.raises(SystemExit):
        signal.raise_signal(signal.SIGUSR1)
    assert Path("requests").read_text() == "requeue 41\n"


def test_a_refused_requeue_is_reported(enter, caplog):
    enter(slurm() | stand_in("scontrol", "exit 1"))
    with pytest.raises(SystemExit):
        jobs.signalled(signal.SIGUSR1, 0, {})
    assert "Could not requeue SLURM job 41" in caplog.text and checkpoints()[-1] == "round-000002"


def test_a_restarted_script_finds_each_of_its_runs(enter):
    enter(slurm())
    first = [fit(Ditto(), 1, None, seed=seed).run_dir for seed in (0, 1)]
    enter(slurm(RESTART_COUNT=1))
    again = [fit(Ditto(), 2, None, seed=seed).run_dir for seed in (0, 1, 2)]
    assert again[:2] == first and len(set(again)) == 3
    assert [summary(folder)["seed"] for folder in again] == [0, 1, 2]


def test_a_restarted_job_never_takes_over_the_run_of_another(enter):
    enter(slurm(JOB_ID=40))
    fit(Ditto(), 1)
    before = contents("run")
    enter(slurm(RESTART_COUNT=1))
    with pytest.raises(FileExistsError, match="holds a run already"):
        fit(Ditto(), 2)
    assert contents("run") == before


def test_the_sbatch_script_passes_its_arguments_on():
    script = shipped_configs() / "slurm" / "fit.sbatch"
    environment = os.environ | stand_in("srun", 'printf "%s|" "$OMP_NUM_THREADS" "$@"') | {"SLURM_CPUS_PER_TASK": "3"}
    said = subprocess.check_output(["bash", script, "--config", "my file.yaml"], env=environment, text=True)
    assert said.startswith("3|") and said.endswith("|plfed|fit|--config|my file.yaml|")


def on_loopback_alone(command):
    """torchrun listens on every interface, so it gets a network of its own where the system allows that."""
    prefix = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*prefix, "true"], capture_output=True).returncode:
        pytest.skip("needs a private network namespace")
    return [*prefix, *command]


def test_two_torchrun_nodes_lose_a_worker_and_match_one_process(unbroken):
    script = Path(__file__).with_name("two_nodes.py")
    command = on_loopback_alone([sys.executable, str(script)])
    environment = os.environ | {"PYTHONPATH": str(script.parents[2])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert Path("killed").exists() and "from round 2" in done.stderr
    for rank in (0, 1):
        assert_same(torch.load(f"outcome-{rank}.pt"), unbroken, 1e-10)
    (folder,) = Path("runs").iterdir()
    assert rounds(folder) == [1, 2, 3, 4, 5, 6] and summary(folder)["world_size"] == 2
