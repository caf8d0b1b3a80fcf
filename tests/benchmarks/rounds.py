"""Times a round of plfed beside the plain loop and, where it is installed, the `pfl` package.

    python -m tests.benchmarks.rounds --device cpu

The contenders take turns, a round each, and the first turn is not counted.
"""

import argparse
import importlib.util
import logging
import statistics
import tempfile
import time
from collections import defaultdict

import torch

from plfed import FederatedDataModule, FederatedTrainer
from plfed.callbacks import Callback
from plfed.data import CIFAR10, FashionMNIST
from tests.benchmarks.workloads import WORKLOADS


class TakeTurns(Callback):
    """After each of plfed's rounds, gives each peer one."""

    def __init__(self, peers):
        self.peers, self.seconds = peers, defaultdict(list)

    def lap(self, name):
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        now = time.perf_counter()
        self.seconds[name].append(now - self.since)
        self.since = now

    def on_fit_start(self, trainer):
        self.since = time.perf_counter()

    def on_round_end(self, trainer, metrics):
        self.lap("plfed")
        for name, run_round in self.peers.items():
            run_round()
            self.lap(name)


def measure(workload, device, repeats, roots, alone=False):
    """The median seconds of a round, by contender."""
    torch.manual_seed(0)
    model, clients, peers = workload.model(), workload.clients(roots), {}
    if not alone:
        peers["plain"] = getattr(workload.loop(model, clients, workload.batch_size, device), workload.plain)
        if workload.with_pfl and importlib.util.find_spec("pfl"):
            from tests.benchmarks.pfl_peer import pfl_round

            peers["pfl"] = pfl_round(model, clients, workload.batch_size, device)
    turns = TakeTurns(peers)
    with tempfile.TemporaryDirectory() as folder:
        trainer = FederatedTrainer(
            repeats + 1,
            accelerator=device,
            devices=1,
            run_dir=folder,
            callbacks=turns,
            enable_checkpointing=False,
            enable_progress_bar=False,
            **workload.options,
        )
        trainer.fit(
            model, FederatedDataModule.from_clients(clients, batch_size=workload.batch_size), workload.algorithm()
        )
    return {name: statistics.median(seconds[1:]) for name, seconds in turns.seconds.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=["cpu", "cuda"])
    parser.add_argument("--workloads", nargs="+", default=list(WORKLOADS), choices=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, help="rounds to count (default: 3 for A, and 7 otherwise)")
    parser.add_argument("--cifar10", help="a folder of CIFAR-10; without it, the images are random")
    parser.add_argument("--fashion-mnist", help="a folder of Fashion-MNIST; without it, the images are random")
    parser.add_argument("--alone", action="store_true", help="time plfed alone, as when profiling")
    args = parser.parse_args()
    logging.getLogger("plfed").setLevel(logging.WARNING)
    roots = {CIFAR10: args.cifar10, FashionMNIST: args.fashion_mnist}

    print(f"torch {torch.__version__}, {args.device}, {torch.get_num_threads()} threads; median seconds a round")
    print(f"{'':46}{'plfed':>8}{'plain':>8}{'pfl':>8}{'speed-up':>10}   ms a client: plfed, plain")
    for name in args.workloads:
        workload = WORKLOADS[name]
        found = measure(workload, args.device, args.repeats or (3 if name == "A" else 7), roots, args.alone)
        times = "".join(f"{found[key]:8.3f}" if key in found else f"{'-':>8}" for key in ("plfed", "plain", "pfl"))
        visits = ", ".join(
            f"{1e3 * found[key] / len(workload.sizes):.2f}" for key in ("plfed", "plain") if key in found
        )
        ratio = f"{found['plain'] / found['plfed']:9.2f}x" if "plain" in found else f"{'-':>10}"
        print(f"{name:15} {workload.title:30}{times}{ratio}   {visits}", flush=True)


if __name__ == "__main__":
    main()
