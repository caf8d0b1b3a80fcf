"""Measures scoring: workload I beside a plain loop, and a run of a million clients.

python -m tests.benchmarks.scoring [speed] [million] [--clients N] [--variants NAME ...]
"""

import argparse
import logging
import resource
import statistics
import tempfile
import time
import warnings

import numpy as np
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, TensorDataset

from plfed import FederatedDataModule, FederatedTrainer
from plfed.algorithms import FedPer, Local
from plfed.metrics import metrics_by_name
from plfed.scoring.scoring import score
from tests.benchmarks.workloads import Network, Tabular

QUIET = {"accelerator": "cpu", "enable_progress_bar": False}


def clients(sizes, seed):
    generator = torch.Generator().manual_seed(seed)
    inputs, labels = (
        torch.randn(sum(sizes), 20, generator=generator),
        torch.randint(10, (sum(sizes),), generator=generator),
    )
    return {
        str(i): TensorDataset(*own) for i, own in enumerate(zip(inputs.split(sizes), labels.split(sizes), strict=True))
    }


def model_e(width=64, depth=2, activation=F.relu, metrics=None):
    model = Network(Tabular(width, depth, activation), nn.Linear(width, 10), torch.optim.AdamW, lr=0.001)
    if metrics is not None:
        model.configure_metrics = metrics
    return model


def stock():
    return {
        "accuracy": torchmetrics.Accuracy("multiclass", num_classes=10),
        "f1": torchmetrics.F1Score("multiclass", num_classes=10, average="macro"),
    }


EQUAL, UNEQUAL = [16] * 1000, np.random.RandomState(0).randint(4, 29, 1000).tolist()
VARIANTS = {
    "I": ("1,000 personal models of E, 16 samples each", model_e, Local, EQUAL),
    "I-heads": ("only the heads are personal", model_e, FedPer, EQUAL),
    "I-unequal": ("4 to 28 samples", model_e, Local, UNEQUAL),
    "I-wide": ("128 wide, 3 deep, GELU", lambda: model_e(128, 3, F.gelu), Local, EQUAL),
    "I-torchmetrics": ("torchmetrics' accuracy and F1", lambda: model_e(metrics=stock), Local, EQUAL),
    "I-auroc": ("with AUROC", lambda: model_e(metrics=lambda: metrics_by_name(["accuracy", "auroc"])), Local, EQUAL),
}


@torch.no_grad()
def plain_loop(model, states, datasets):
    """What a researcher writes by hand, for the loss and the accuracy alone: the latter's mean over clients."""
    model.eval()
    scores = {}
    for client, dataset in datasets.items():
        model.load_state_dict(states[client])
        loss = right = 0
        for inputs, labels in DataLoader(dataset, 128):
            logits = model(inputs)
            loss += F.cross_entropy(logits, labels, reduction="sum").item()
            right += (logits.argmax(1) == labels).sum().item()
        scores[client] = loss / len(dataset), right / len(dataset)
    return statistics.fmean(accuracy for _, accuracy in scores.values())


def speed(name, repeats=5):
    title, make, algorithm, sizes = VARIANTS[name]
    test = clients(sizes, 1)
    with tempfile.TemporaryDirectory() as folder:
        trainer = FederatedTrainer(1, run_dir=folder, enable_checkpointing=False, **QUIET)
        trainer.fit(make(), FederatedDataModule.from_clients(clients([10] * len(sizes), 0), test=test), algorithm())
        states, plain, key = dict(trainer.client_state_dicts()), make(), "test/personal/accuracy_mean"
        ways = {
            "plain": lambda: plain_loop(plain, states, test),
            "scoring": lambda: score(trainer.client_models(), "test").overall[key],
            "test": lambda: trainer.test(verbose=False)[key],
        }
        seconds, found = {way: [] for way in ways}, {}
        for _ in range(repeats):
            for way, run in ways.items():
                start = time.perf_counter()
                found[way] = run()
                seconds[way].append(time.perf_counter() - start)
    assert abs(found["plain"] - found["test"]) < 1e-3, found
    plain, scoring, test = map(statistics.median, seconds.values())
    print(
        f"{name:15} plain loop {plain:.3f} s; scoring {scoring:.3f} s ({plain / scoring:.1f} times); "
        f"`test` with its files {test:.3f} s ({plain / test:.1f} times); {title}"
    )


def million(count, rounds=10):
    """FedPer on E, 100 clients a round. Every client has 8 samples to train on and 4 to test on."""
    start, cpu = time.perf_counter(), time.process_time()

    def report(stage):
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
        times = f"{time.perf_counter() - start:.0f} s, {time.process_time() - cpu:.0f} s of CPU"
        print(f"{stage} after {times}; at most {peak:.2f} GB", flush=True)

    def split(samples):
        pool = TensorDataset(torch.randn(count * samples, 20), torch.randint(10, (count * samples,)))
        return {str(i): torch.utils.data.Subset(pool, range(i * samples, (i + 1) * samples)) for i in range(count)}

    data = FederatedDataModule.from_clients(split(8), test=split(4), batch_size=8)
    report(f"{count:,} clients made")
    with tempfile.TemporaryDirectory() as folder:
        trainer = FederatedTrainer(rounds, 100 / count, run_dir=folder, **QUIET)
        trainer.fit(model_e(), data, FedPer())
        report(f"{rounds} rounds trained")
        trainer.test(verbose=False)
        report("all scored and written")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measures", nargs="*", default=["speed"])
    parser.add_argument("--clients", type=int, default=1_000_000)
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=list(VARIANTS))
    options = parser.parse_args()
    logging.getLogger("plfed").setLevel(logging.WARNING)
    warnings.filterwarnings("ignore", "Some test scores are undefined")
    for variant in options.variants if "speed" in options.measures else ():
        speed(variant)
    if "million" in options.measures:
        million(options.clients)
