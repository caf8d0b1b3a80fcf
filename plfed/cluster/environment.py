"""What torchrun and SLURM say about the job that this process belongs to."""

import logging
import os
import re
import subprocess
from pathlib import Path
from typing import NamedTuple

log = logging.getLogger("plfed")

_OF_THE_JOB = ("SLURM_", "TORCHELASTIC_", "MASTER_", "LOCAL_RANK", "NODE_RANK", "GROUP_RANK", "RANK", "WORLD_SIZE")
_TASKS = re.compile(r"(\d+)(?:\(x(\d+)\))?")  # SLURM writes 3, 3 and 1 tasks on three nodes as 3(x2),1.
_SHELLS = ("bash", "interactive")
_SPECIAL_STEPS = 0xFFFFFFF0  # SLURM numbers salloc's own shell, and the like, from here.


class Launcher(NamedTuple):
    """A program that has started every rank already: ``size`` in all, and ``per_node`` on this node."""

    name: str
    size: int
    nodes: int
    per_node: int


def find_launcher() -> Launcher | None:
    """torchrun or srun, if one of them started this process. torchrun may itself run under SLURM."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        size = int(env["WORLD_SIZE"])
        nodes = int(env.get("GROUP_WORLD_SIZE", size // int(env.get("LOCAL_WORLD_SIZE", size))))
        return _evenly("torchrun", size, nodes)
    if "SLURM_NTASKS" not in env or _is_interactive():
        return None
    size, nodes = int(env["SLURM_NTASKS"]), int(env.get("SLURM_NNODES", 1))
    if env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env:
        if size > 1:
            raise ValueError(f"The SLURM job has {size} tasks, and only one is running. Start it with `srun`.")
        return Launcher("SLURM", 1, 1, 1)
    runs = _TASKS.findall(env.get("SLURM_STEP_TASKS_PER_NODE") or env.get("SLURM_TASKS_PER_NODE", ""))
    counts = [int(tasks) for tasks, times in runs for _ in range(int(times or 1))]
    if sum(counts) == size:  # `--ntasks` alone lets SLURM put a different number on each node.
        return Launcher("SLURM", size, len(counts), counts[int(env.get("SLURM_NODEID", 0))])
    return _evenly("SLURM", size, nodes)


def _evenly(name: str, size: int, nodes: int) -> Launcher:
    if size % nodes:
        raise ValueError(f"{name} started {size} processes on {nodes} nodes. Start as many on each node.")
    return Launcher(name, size, nodes, size // nodes)


def without_launcher() -> dict[str, str]:
    """This process's variables, for a child that must not take itself for a rank of this job."""
    return {name: value for name, value in os.environ.items() if not name.startswith(_OF_THE_JOB)}


def was_restarted() -> bool:
    """Whether this process replaces one that failed or was requeued. Each node of torchrun counts for itself."""
    return any(int(os.environ.get(name) or 0) for name in ("TORCHELASTIC_RESTART_COUNT", "SLURM_RESTART_COUNT"))


def job_names() -> list[str]:
    """Names that this job keeps through its restarts, and that no other job has."""
    names = [f"slurm-{job}"] if (job := slurm_job()) else []
    if run_id := os.environ.get("TORCHELASTIC_RUN_ID"):
        # The id is often just "none". The log folder, as in <folder>/attempt_0/0/error.json, is the agent's own.
        folder = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", "")).parts[-4:-3]
        names.append("-".join(["torchrun", run_id, *folder]))
    return names


def requeue() -> None:
    """Put this job back in SLURM's queue, if it came from there."""
    if (job := slurm_job()) is None:
        return
    log.info("Requeuing SLURM job %s.", job)
    try:
        subprocess.run(["scontrol", "requeue", job], check=True, timeout=60)
    except (OSError, subprocess.SubprocessError) as error:
        log.warning("Could not requeue SLURM job %s: %s Submit it again with `--ckpt_path last`.", job, error)


def slurm_job() -> str | None:
    """The id of the SLURM batch job that this process belongs to, if any."""
    if _is_interactive() or os.environ.get("SLURM_JOB_NAME") in _SHELLS:
        return None
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def _is_interactive() -> bool:
    """Whether this is a shell in an allocation, where the user starts the processes, and no task of an srun step."""
    env = os.environ
    if "SLURM_PROCID" not in env or int(env.get("SLURM_STEP_ID", 0)) >= _SPECIAL_STEPS:
        return True
    if "SLURM_STEP_ID" in env and int(env.get("SLURM_STEP_NUM_TASKS", env.get("SLURM_NTASKS", 1))) > 1:
        return "SLURM_PTY_PORT" in env and os.isatty(0)  # Steps inherit the name and the port of their shell.
    return env.get("SLURM_JOB_NAME") in _SHELLS
