"""Every release must continue tests/fixtures/format-2.tar.xz, which holds the first two rounds of `train`."""

import json
import tarfile
from collections import deque
from copy import deepcopy
from pathlib import Path

import torch

from plfed import FederatedTrainer
from plfed.algorithms import FedPer
from tests.engine.support import assert_close
from tests.release.runs import Network, federation

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format-2.tar.xz"


class Remembers(Network):
    def __init__(self):
        super().__init__("dense")
        self.average, self.level = deepcopy(self.head).requires_grad_(False), 0.0
        self.losses = deque(maxlen=3)

    def training_step(self, batch, batch_idx):
        self.average.weight.data.lerp_(self.head.weight.data, 0.3)
        self.losses.append((loss := super().training_step(batch, batch_idx)).item())
        return loss * (1 + self.level + 1 / (1 + self.global_step)) / max(self.losses)

    def on_validation_epoch_end(self):
        self.level += 0.1


def train(rounds):
    trainer = FederatedTrainer(rounds, 0.6, accelerator="cpu", run_dir="run", enable_progress_bar=False)
    trainer.fit(Remembers(), federation(regression=False), FedPer(), "last")
    return dict(trainer.client_state_dicts())


def test_it_continues_as_an_unbroken_run():
    expected = train(4)
    Path("run").rename("unbroken")
    with tarfile.open(FIXTURE) as archive:
        archive.extractall(filter="data")
    assert json.loads(Path("run/checkpoints/round-000002/manifest.json").read_text())["format_version"] == 2
    assert_close(found := train(4), expected, 1e-9)
    assert not torch.equal(found["c0"]["average.weight"], found["c1"]["average.weight"])
