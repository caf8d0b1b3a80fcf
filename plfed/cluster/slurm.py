"""A job step that srun has started, as Fabric needs to see it."""

import os

import torch
from lightning.fabric.plugins.environments import SLURMEnvironment


class SlurmStep(SLURMEnvironment):
    """Lightning's environment without its checks, which demand ``--ntasks-per-node``. The launch makes its own."""

    def __init__(self) -> None:
        self.auto_requeue, self.requeue_signal = False, None

    def validate_settings(self, num_devices: int, num_nodes: int) -> None:
        pass

    @property
    def main_address(self) -> str:
        """The step's first node, which need not be the job's."""
        if "MASTER_ADDR" not in os.environ and (nodes := os.environ.get("SLURM_STEP_NODELIST")):
            return self.resolve_root_node_address(nodes)
        return super().main_address

    @property
    def main_port(self) -> int:
        """A port of the step's own, as a job may run several steps side by side."""
        job, step = (int(os.environ.get(f"SLURM_{name}_ID", 0)) for name in ("JOB", "STEP"))
        return int(os.environ.get("MASTER_PORT", 15000 + (job + 1009 * step) % 10000))

    def use_own_cores(self) -> None:
        """Take ``--cpus-per-task`` threads. Fabric would divide this task's cores among the node's tasks again."""
        if "OMP_NUM_THREADS" not in os.environ and (cores := os.environ.get("SLURM_CPUS_PER_TASK")):
            os.environ["OMP_NUM_THREADS"] = cores
            torch.set_num_threads(int(cores))
