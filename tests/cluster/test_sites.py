"""The ways in which sites set up SLURM, GPUs, networks and memory, as a process sees them."""

import os
import socket
from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from plfed.cluster import launch
from plfed.utils import devices
from tests.cluster import jobs
from tests.cluster.forks import Job
from tests.cluster.test_schedulers import slurm, torchrun
from tests.runs.federation import assert_same, summary, trainer


@pytest.fixture
def machine(monkeypatch):
    """Sets this process's variables and the number of GPUs that it sees."""

    def enter(environment, gpus=0):
        monkeypatch.setattr(os, "environ", os.environ.copy() | environment)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: gpus)

    return enter


def by_ntasks(rank, counts, text, **others):
    """The variables of a job without `--ntasks-per-node`, whose nodes have ``counts`` tasks."""
    node, local = [(node, local) for node, count in enumerate(counts) for local in range(count)][rank]
    own = slurm(NTASKS=sum(counts), NNODES=len(counts), PROCID=rank, NODEID=node, LOCALID=local, **others)
    del own["SLURM_NTASKS_PER_NODE"]
    return own | {"SLURM_STEP_TASKS_PER_NODE": text}


@pytest.mark.parametrize(
    ("environment", "gpus", "options", "expected"),
    [
        (slurm(6, 8, 2), 4, {}, (8, 6, "cuda:2")),
        (slurm(6, 8, 2), 1, {}, (8, 6, "cuda:0")),
        (slurm(6, 8, 2), 1, {"devices": 4, "num_nodes": 2, "accelerator": "gpu"}, (8, 6, "cuda:0")),
        (slurm(3, 4), 2, {}, (4, 3, "cuda:1")),
        (slurm(1, 2), 4, {"devices": [1, 3]}, (2, 1, "cuda:3")),
        (slurm(1, 2, 2), 1, {}, (2, 1, "cuda:0")),
        (slurm(), 1, {}, (1, 0, "cuda:0")),
        (by_ntasks(6, [4, 4], "4(x2)"), 4, {}, (8, 6, "cuda:2")),
        (by_ntasks(7, [3, 3, 2], "3(x2),2"), 2, {}, (8, 7, "cuda:1")),
        (by_ntasks(2, [3, 1], "3,1") | {"SLURM_NTASKS_PER_NODE": "8"}, 0, {}, (4, 2, "cpu")),
        (torchrun(4, 2) | {"RANK": "3", "LOCAL_RANK": "1", "GROUP_RANK": "1"}, 2, {}, (4, 3, "cuda:1")),
    ],
    ids=[
        *("gres", "gpus-per-task", "gpus-per-task and devices", "shared GPUs", "listed GPUs", "a task a node"),
        *("one task", "ntasks", "uneven ntasks", "a step within a larger job", "torchrun"),
    ],
)
def test_a_rank_finds_its_place_and_its_gpu(machine, environment, gpus, options, expected):
    machine(environment, gpus)
    fabric = trainer(**{"accelerator": "auto"} | options).fabric
    assert (fabric.world_size, fabric.global_rank, str(fabric.device)) == expected


@pytest.mark.parametrize(("gpus", "expected"), [(1, "1"), (2, None)])
def test_nccl_does_not_reach_for_gpus_that_a_task_cannot_see(machine, gpus, expected):
    machine(slurm(0, 2), gpus)
    trainer(accelerator="gpu")
    assert os.environ.get("NCCL_P2P_DISABLE") == expected


def test_idle_gpus_are_reported_and_missing_ones_refused(machine):
    machine(slurm(), 4)
    with pytest.warns(UserWarning, match="1 process.* has 4 GPUs"):
        trainer(accelerator="auto")
    machine(slurm(0, 2), 0)
    with pytest.raises(ValueError, match="Cannot use `accelerator='cuda'`"):
        trainer(accelerator="cuda")


def test_steps_of_one_job_meet_at_their_own_node_and_port(machine):
    found = []
    for step, nodes in enumerate(("gpu[07-08]", "gpu09")):
        machine(slurm(0, 2, NODELIST="gpu[07-09]", STEP_NODELIST=nodes, STEP_ID=step))
        own = trainer().fabric.strategy.cluster_environment
        found.append((own.main_address, own.main_port))
    assert [address for address, _ in found] == ["gpu07", "gpu09"] and found[0][1] != found[1][1]


def ditto_and_threads():
    return jobs.ditto(6), torch.get_num_threads()


def test_uneven_nodes_train_as_one_process_does(unbroken, monkeypatch):
    monkeypatch.delenv("OMP_NUM_THREADS")
    job = Job(ditto_and_threads, size=3, environment=lambda rank: by_ntasks(rank, [2, 1], "2,1", CPUS_PER_TASK=1))
    assert_same(job.results(), [(unbroken, 1)] * 3, 1e-10)
    assert summary()["world_size"] == 3


@pytest.mark.parametrize(
    ("other_gpu", "has_nccl", "expected"), [("B", True, "nccl"), ("A", True, "gloo"), ("B", False, "gloo")]
)
def test_nccl_is_used_where_it_exists_and_no_gpu_is_shared(machine, monkeypatch, other_gpu, has_nccl, expected):
    machine(slurm(1, 2), 2)
    (store := dist.HashStore()).set("plfed/name/0", other_gpu)
    joined = {}
    monkeypatch.setattr(launch, "meet", lambda *_: store)
    monkeypatch.setattr(launch, "_own_gpu", [])
    monkeypatch.setattr(launch.atexit, "register", lambda *_: None)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: has_nccl)
    monkeypatch.setattr(dist, "init_process_group", lambda backend, **options: joined.update(options, backend=backend))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: SimpleNamespace(uuid="A"))
    strategy = trainer(accelerator="gpu").fabric.strategy
    monkeypatch.setattr(strategy.accelerator, "setup_device", lambda _: None)
    strategy._join()
    assert (joined["backend"], joined["rank"], joined["timeout"]) == (expected, 1, timedelta(seconds=1800))
    assert joined["device_id"] == (torch.device("cuda:1") if expected == "nccl" else None)

    monkeypatch.setattr(launch, "_has_joined", lambda: True)
    assert trainer(accelerator="gpu", devices=1).fabric.device == torch.device("cuda:1")


@pytest.mark.parametrize(
    ("given", "local", "expected"),
    [
        ({}, True, ("lo", "=lo")),
        ({}, False, (None, None)),
        ({"NCCL": "ib"}, False, ("ib1", "ib")),
        ({"NCCL": "=eth1,eth"}, False, ("eth1", "=eth1,eth")),
        ({"NCCL": "^docker,lo"}, False, ("eth10", "^docker,lo")),
        ({"NCCL": "^=docker0,eth10"}, False, ("eth1", "^=docker0,eth10")),
        ({"NCCL": "hsn"}, False, (None, "hsn")),
        ({"NCCL": "ib", "GLOO": "eth1"}, False, ("eth1", "ib")),
    ],
)
def test_gloo_follows_nccls_interface(machine, monkeypatch, given, local, expected):
    machine({})
    for library in ("GLOO", "NCCL"):
        os.environ.pop(f"{library}_SOCKET_IFNAME", None)
    os.environ.update({f"{library}_SOCKET_IFNAME": value for library, value in given.items()})
    monkeypatch.setattr(socket, "if_nameindex", lambda: enumerate(["lo", "docker0", "eth10", "eth1", "ib0", "ib1"]))
    monkeypatch.setattr(launch, "_has_address", lambda name: name != "ib0")
    launch.choose_interface(local)
    assert (os.environ.get("GLOO_SOCKET_IFNAME"), os.environ.get("NCCL_SOCKET_IFNAME")) == expected


def test_an_interface_has_an_address_only_if_it_exists():
    assert launch._has_address("lo") and not launch._has_address("absent0")


V2 = "0::/slurm/job_41/step_0/task_1"


@pytest.mark.parametrize(
    ("own", "files", "variables", "mebibytes"),
    [
        ("", {}, {"MEM_PER_NODE": 30}, 30),
        ("", {}, {"MEM_PER_CPU": 10, "CPUS_ON_NODE": 4}, 40),
        ("", {}, {"MEM_PER_GPU": 25, "GPUS_ON_NODE": 2}, 50),
        (V2, {"slurm/job_41/memory.max": 20 << 20, "slurm/job_41/step_0/memory.max": "max"}, {"MEM_PER_NODE": 0}, 20),
        (V2, {"memory.max": 60 << 20, "slurm/job_40/memory.max": 1}, {"MEM_PER_NODE": 70}, 60),
        ("5:cpu:/a\n4:memory:/slurm/job_41/step_0", {"memory/slurm/job_41/memory.limit_in_bytes": 9 << 20}, {}, 9),
    ],
    ids=["mem", "mem-per-cpu", "mem-per-gpu", "the job's cgroup", "a container's", "cgroup v1"],
)
def test_the_hosts_memory_is_the_least_of_its_limits(machine, monkeypatch, tmp_path, own, files, variables, mebibytes):
    machine({f"SLURM_{name}": str(value) for name, value in variables.items()})
    for name, text in (files | {"own": own}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{text}\n")
    monkeypatch.setattr(devices, "CGROUPS", tmp_path)
    monkeypatch.setattr(devices, "OWN_CGROUPS", tmp_path / "own")
    assert devices.total_memory(devices.HOST) == mebibytes << 20
