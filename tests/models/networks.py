"""Networks written with no thought of plfed."""

import torch
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F
from torchmetrics.classification import MulticlassAccuracy


class Plain(nn.Module):
    def __init__(self, classes: int = 3):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.ReLU())
        self.out = nn.Linear(6, classes)

    def forward(self, x):
        return self.out(self.encoder(x))


class Lit(LightningModule):
    def __init__(self, lr: float = 0.25):
        super().__init__()
        self.save_hyperparameters()
        self.encoder, self.out = nn.Linear(4, 6), nn.Linear(6, 3)
        self.accuracy = MulticlassAccuracy(3, average="micro")

    def logits(self, x):
        return self.out(self.encoder(x).tanh())

    def training_step(self, batch):
        loss = F.cross_entropy(self.logits(batch[0]), batch[1], label_smoothing=0.2)
        self.log("smoothed", loss, prog_bar=True)
        return loss

    def validation_step(self, batch, batch_idx):
        self.accuracy.update(self.logits(batch[0]), batch[1])
        self.log_dict({"acc": self.accuracy, "mean_label": batch[1].float().mean()}, on_epoch=True)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.hparams.lr)
