"""Runs that commit 67fb4ec stored half-way, as if killed: its further algorithms, privacy, compression and hooks."""

from contextlib import suppress

import lightning
import torch
from torch import nn
from torch.nn import functional as F

from plfed import ClientModule, FederatedTrainer, algorithms, models
from plfed.callbacks import Callback
from plfed.compression import QSGD, RandK, Sign, TopK
from plfed.privacy import ClientPrivacy, SamplePrivacy
from tests.release.runs import ROUNDS, STORED_ROUND, federation, numbers, waves

ALGORITHMS = (
    *("CFL", "FENDA", "FML", "FedALA", "FedAMP", "FedCP", "FedEM", "FedFomo", "FedGH", "FedLC", "FedNova", "FedPAC"),
    *("FedProto", "FedRoD", "GPFL", "IFCA", "KNNPer", "MOON", "MRMTL", "PFedHN", "Pooled", "QFedAvg"),
)
PRIVATE = {
    "FedPer-sample_budget": lambda: {"privacy": SamplePrivacy(epsilon=8)},
    "FedAvgFT-sample_noise": lambda: {"privacy": SamplePrivacy(noise_multiplier=0.7)},
    "FedRep-client_budget": lambda: {"privacy": ClientPrivacy(0.1, epsilon=8)},
    "Ditto-client_adaptive": lambda: {
        "privacy": ClientPrivacy(noise_multiplier=0.5, adaptive_clipping=True, count_noise=1)
    },
}
VARIANTS = {
    "FedAvg-top_k": lambda: {"compression": TopK(0.3)},
    "Ditto-rand_k": lambda: {"compression": RandK(0.5)},
    "FedRep-qsgd": lambda: {"compression": QSGD(3)},
    "FedPer-sign": lambda: {"compression": Sign()},
    "FedPer-hooks": lambda: {"keep_optimizer_state": True},
    "FedProx-hooks": lambda: {"gradient_clip_val": 0.5},
    "FedAvg-lightning": lambda: {"keep_optimizer_state": True},
}
CASES = (*ALGORITHMS, *VARIANTS, *PRIVATE)


class Plain(ClientModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(5, 4), nn.Tanh()), nn.Linear(4, 3)


class Hooked(Plain):
    def on_after_backward(self):
        self.head.bias.grad.mul_(0.5)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.head.weight.data.clamp_(-0.9, 0.9)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.8)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class Project(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(5, 4), nn.BatchNorm1d(4), nn.Tanh(), nn.Linear(4, 3))

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1]) * min(1, (self.global_step + 1) / 4)

    def on_before_optimizer_step(self, optimizer):
        nn.utils.clip_grad_value_(self.parameters(), 0.2)

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.1, momentum=0.9)
        scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]


class Killed(Exception):
    pass


class Kill(Callback):
    def on_round_start(self, trainer):
        if trainer.current_round == STORED_ROUND:
            raise Killed


def model_of(name, variant):
    torch.manual_seed(0)  # For the layers that a wrapper adds.
    model = {"hooks": Hooked, "lightning": Project}.get(variant, Plain)().double()
    for start, parameter in enumerate(model.parameters()):
        parameter.data = waves(*parameter.shape, start=50 * start + 1)
    if variant == "lightning":
        return models.SplitModel(model, "net.3")
    return getattr(models, f"{name}Model")(model) if name in ("FENDA", "FedCP", "GPFL") else model


def run(case, run_dir, ckpt_path=None, callbacks=None):
    """The numbers that a case leads to, by name."""
    name, _, variant = case.partition("-")
    trainer = FederatedTrainer(
        ROUNDS,
        participation=1 if name in ("CFL", "Pooled") else 0.6,
        seed=7,
        accelerator="cpu",
        precision="64-true",
        run_dir=run_dir,
        callbacks=callbacks,
        checkpoint_every_n_rounds=STORED_ROUND,
        check_val_every_n_rounds=STORED_ROUND,
        enable_progress_bar=False,
        **(VARIANTS | PRIVATE).get(case, dict)(),
    )
    trainer.fit(model_of(name, variant), federation(regression=False), getattr(algorithms, name)(), ckpt_path)
    return numbers(trainer)


def store(case, run_dir):
    with suppress(Killed):
        run(case, run_dir, callbacks=Kill())
