"""Images a second from a folder of JPEGs into a small network, by the number of workers, beside Lightning's loader.

python -m tests.benchmarks.workers [--images 1200] [--clients 4] [--rounds 4] [--workers 0 1 2]

Both read the same files with the same transform. Lightning trains one model on all of them with persistent workers, and
plfed runs FedAvg. The figure is the median of the rounds after the first.
"""

import argparse
import logging
import statistics
import tempfile
import time
import warnings
from itertools import pairwise
from pathlib import Path

import lightning
import numpy as np
import torch
from PIL import Image
from torch import nn
from torch.utils.data import ConcatDataset, DataLoader
from torchvision import transforms
from torchvision.datasets import ImageFolder

from plfed import FederatedDataModule, FederatedTrainer
from plfed.algorithms import FedAvg
from plfed.models import SplitModel

BATCH = 32


class Small(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        layers = [nn.Conv2d(3, 16, 3, 2), nn.ReLU(), nn.Conv2d(16, 32, 3, 2), nn.ReLU(), nn.AdaptiveAvgPool2d(1)]
        self.net = nn.Sequential(*layers, nn.Flatten(), nn.Linear(32, 2))

    def training_step(self, batch, index):
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


def photographs(top, images, clients):
    rng = np.random.default_rng(0)
    for number in range(images):
        (folder := Path(top, str(number % clients), str(number // clients % 2))).mkdir(parents=True, exist_ok=True)
        coarse = Image.fromarray(rng.integers(256, size=(75, 100, 3), dtype=np.uint8))
        coarse.resize((500, 375), Image.Resampling.BICUBIC).save(folder / f"{number}.jpg", quality=90)
    steps = [transforms.RandomResizedCrop(64), transforms.RandomHorizontalFlip(), transforms.ToTensor()]
    return {folder.name: ImageFolder(folder, transforms.Compose(steps)) for folder in sorted(Path(top).iterdir())}


def by_lightning(sites, workers, rounds):
    ends = []
    clock = lightning.pytorch.callbacks.LambdaCallback(on_train_epoch_end=lambda *_: ends.append(time.perf_counter()))
    loader = DataLoader(ConcatDataset(sites.values()), BATCH, True, num_workers=workers, persistent_workers=workers > 0)
    lightning.Trainer(max_epochs=rounds, devices=1, barebones=True, callbacks=clock).fit(Small(), loader)
    return [later - earlier for earlier, later in pairwise(ends)]


def by_plfed(sites, workers, rounds):
    trainer = FederatedTrainer(rounds, devices=1, barebones=True)
    trainer.fit(
        SplitModel(Small()), FederatedDataModule.from_clients(sites, None, None, BATCH, num_workers=workers), FedAvg()
    )
    return [row["seconds"] for row in trainer.history[1:]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    for name, default in {"images": 1200, "clients": 4, "rounds": 4}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--workers", type=int, nargs="+", default=[0, 1, 2])
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    logging.disable(logging.INFO)
    with tempfile.TemporaryDirectory() as top:
        sites = photographs(top, options.images, options.clients)
        print("| Workers | Lightning | plfed |\n|---|---|---|")
        for workers in options.workers:
            seconds = (statistics.median(run(sites, workers, options.rounds)) for run in (by_lightning, by_plfed))
            print(f"| {workers} | " + " | ".join(f"{options.images / own:.0f}" for own in seconds) + " |")
