"""The seconds of a round of FedAvg, in plfed and in the loop that one would write by hand."""

import statistics
import time
from typing import Any

import torch
from torch.nn import functional as F

from plfed.testing.machine.workloads import Workload
from plfed.utils.devices import synchronize

ROUNDS = 4  # The first warms up, and is not counted.


def time_plfed(workload: Workload, **options: Any) -> float:
    return statistics.median(row["seconds"] for row in workload.fit(ROUNDS, **options).history[1:])


def time_plain_loop(workload: Workload, device: torch.device) -> float:
    """With all the data on the device, and one client after another."""
    model, seconds = workload.model().to(device), []
    clients = [(inputs.to(device), labels.to(device)) for inputs, labels in workload.samples().values()]
    shared = {name: value.clone() for name, value in model.state_dict().items()}
    for _ in range(ROUNDS):
        start, mean = time.perf_counter(), {name: torch.zeros_like(value).float() for name, value in shared.items()}
        for inputs, labels in clients:
            model.load_state_dict(shared)
            optimizer = model.configure_optimizers()
            for rows in torch.randperm(len(labels), device=device).split(workload.batch_size):
                optimizer.zero_grad()
                F.cross_entropy(model(inputs[rows]), labels[rows]).backward()
                optimizer.step()
            for name, value in model.state_dict().items():
                mean[name].add_(value, alpha=len(labels) / sum(workload.sizes))
        shared = mean
        synchronize(device)
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds[1:])
