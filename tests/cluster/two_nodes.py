"""Starts two torchrun nodes on loopback that run this file. Their second worker dies once, in round 3."""

import os
import signal
import subprocess
import sys
from pathlib import Path


def work():
    import torch

    from plfed.algorithms import Ditto
    from tests.runs.federation import Acting, fit, outcome

    def die(_):
        if os.environ["RANK"] == "1" and not Path("killed").exists():
            Path("killed").touch()
            signal.raise_signal(signal.SIGKILL)

    fitted = fit(Ditto(), 6, None, model=Acting(3, die), checkpoint_every_n_rounds=1)
    torch.save(outcome(fitted), f"outcome-{fitted.fabric.global_rank}.pt")


def start_nodes(options):
    """``options`` choose the rendezvous; the default is the one that the docs recommend."""
    options = options or ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:29400", "--local-addr=127.0.0.1"]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--max-restarts=3", *options]
    nodes = [subprocess.Popen([*torchrun, f"--node-rank={node}", __file__]) for node in (0, 1)]
    try:
        return max(abs(node.wait(400)) for node in nodes)
    finally:
        for node in nodes:
            node.terminate()


if __name__ == "__main__":
    sys.exit(work() if "TORCHELASTIC_RUN_ID" in os.environ else start_nodes(sys.argv[1:]))
