"""Measures how cost grows with ranks, with the population and with client state.

    python -m tests.benchmarks.scaling [ranks] [population] [cohort] [spill]

Each measurement is a process of its own, and the ones that are compared take turns.
"""

import argparse
import json
import logging
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torchvision
from torch import nn
from torch.utils.data import TensorDataset

from plfed import FederatedDataModule, FederatedTrainer
from plfed.algorithms import Ditto, FedAvg, FedRep
from plfed.callbacks import Callback
from plfed.models import SplitModel
from tests.benchmarks.workloads import WORKLOADS, Network, mlp


class Clock(Callback):
    def on_fit_start(self, trainer):
        self.marks = [time.perf_counter()]

    def on_round_end(self, trainer, metrics):
        self.marks.append(time.perf_counter())


def fit(model, clients, algorithm, batch_size=10, **options):
    """Seconds from the datasets to the first round, the median of the later rounds, and the peak resident gigabytes."""
    start, clock = time.perf_counter(), Clock()
    folder = os.environ["BENCHMARK_RUN_DIR"]
    trainer = FederatedTrainer(accelerator="cpu", run_dir=folder, callbacks=clock, enable_progress_bar=False, **options)
    trainer.fit(model, FederatedDataModule.from_clients(clients, batch_size=batch_size), algorithm)
    rounds = [b - a for a, b in zip(clock.marks, clock.marks[1:], strict=False)]
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    if trainer.is_global_zero:
        print(
            json.dumps(
                {"start": clock.marks[0] - start, "round": statistics.median(rounds[1:] or rounds), "peak": peak}
            )
        )


def random_clients(count, samples, shape):
    inputs, labels = torch.randn(count, samples, *shape), torch.randint(10, (count, samples))
    return {str(client): TensorDataset(inputs[client], labels[client]) for client in range(count)}


def case_ranks(devices, algorithm):
    workload = WORKLOADS["C"]
    algorithm = {"FedAvg": FedAvg, "Ditto": Ditto}[algorithm]()
    fit(workload.model(), workload.clients(), algorithm, max_rounds=3, devices=int(devices), enable_checkpointing=False)


def case_population(count):
    model = Network(nn.Sequential(nn.Linear(60, 100), nn.ReLU()), nn.Linear(100, 10), lr=0.01)
    fit(model, random_clients(int(count), 20, (60,)), FedRep(), max_rounds=100, participation=100 / int(count))


def case_cohort(count):
    fit(mlp(), random_clients(5000, 2, (784,)), FedAvg(), max_rounds=2, participation=int(count) / 5000)


def case_spill():
    model = SplitModel(torchvision.models.resnet18(), head=["fc"])
    fit(model, random_clients(200, 2, (3, 32, 32)), Ditto(), max_rounds=1, state_memory="2GB")


def measure(*case, threads=None):
    environment = os.environ | ({"OMP_NUM_THREADS": str(threads)} if threads else {})
    command = [sys.executable, "-m", "tests.benchmarks.scaling", "--case", *map(str, case)]
    with tempfile.TemporaryDirectory() as folder:
        output = subprocess.check_output(command, env=environment | {"BENCHMARK_RUN_DIR": folder}, text=True)
    return json.loads(output.splitlines()[-1])


def ranks():
    for algorithm in ("FedAvg", "Ditto"):
        one, two = (measure("ranks", devices, algorithm, threads=1)["round"] for devices in (1, 2))
        print(f"{algorithm} on workload C, one thread a rank: {one:.2f} s on one, {two:.2f} s on two: {one / two:.2f}x")


def population():
    runs = [[measure("population", count) for count in (1000, 100_000)] for _ in range(3)]
    few, many = ({key: statistics.median(run[i][key] for run in runs) for key in ("start", "round")} for i in range(2))
    print(
        f"FedRep, 100 clients a round: {few['round'] * 1e3:.1f} ms among 1,000 and {many['round'] * 1e3:.1f} ms among "
        f"100,000 ({many['round'] / few['round']:.2f}x); start {few['start']:.1f} s and {many['start']:.1f} s"
    )


def cohort():
    few, many = (measure("cohort", count)["peak"] for count in (100, 5000))
    print(f"FedAvg with B's model: peak {few:.2f} GB with 100 clients a round, and {many:.2f} GB with 5,000")


def spill():
    found = measure("spill")
    print(f"Ditto, ResNet-18, 200 clients, 2 GB budget, with a checkpoint: peak {found['peak']:.2f} GB resident")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("measurements", nargs="*", default=["ranks", "population", "cohort", "spill"])
    parser.add_argument("--case", nargs="+", help=argparse.SUPPRESS)
    args = parser.parse_args()
    logging.getLogger("plfed").setLevel(logging.WARNING)
    torch.manual_seed(0)
    if args.case:
        globals()[f"case_{args.case[0]}"](*args.case[1:])
    for name in () if args.case else args.measurements:
        globals()[name]()
