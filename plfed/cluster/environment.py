"""What torchrun and SLURM say about the job that this process belongs to."""

import logging
import os
import subprocess
from dataclasses import dataclass
from pathlib import Path

log = logging.getLogger("plfed")


@dataclass(frozen=True)
class Launcher:
    """A program that has started every rank already."""

    name: str
    size: int
    nodes: int

    @property
    def per_node(self) -> int:
        return self.size // self.nodes


def find_launcher() -> Launcher | None:
    """torchrun or srun, if one of them started this process. torchrun may itself run under SLURM."""
    env = os.environ
    if "TORCHELASTIC_RUN_ID" in env:
        size = int(env["WORLD_SIZE"])
        nodes = int(env.get("GROUP_WORLD_SIZE", size // int(env.get("LOCAL_WORLD_SIZE", size))))
        launcher = Launcher("torchrun", size, nodes)
    elif "SLURM_NTASKS" in env and not _is_interactive():
        launcher = Launcher("SLURM", int(env["SLURM_NTASKS"]), int(env.get("SLURM_NNODES", 1)))
        if launcher.size > 1 and env.get("ENVIRONMENT") == "BATCH" and "SLURM_STEP_ID" not in env:
            raise ValueError(f"The SLURM job has {launcher.size} tasks, and only one is running. Start it with `srun`.")
        if launcher.nodes == 1:  # Lightning insists on this, which `--ntasks` alone does not set.
            env.setdefault("SLURM_NTASKS_PER_NODE", str(launcher.size))
    else:
        return None
    if launcher.size % launcher.nodes:
        raise ValueError(
            f"{launcher.name} started {launcher.size} processes on {launcher.nodes} nodes. Start as many on each node."
        )
    return launcher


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
    if _is_interactive():
        return None
    if array := os.environ.get("SLURM_ARRAY_JOB_ID"):
        return f"{array}_{os.environ['SLURM_ARRAY_TASK_ID']}"
    return os.environ.get("SLURM_JOB_ID")


def _is_interactive() -> bool:
    """Lightning's rule: in a job of one of these names, the user starts the processes."""
    return os.environ.get("SLURM_JOB_NAME") in ("bash", "interactive")
