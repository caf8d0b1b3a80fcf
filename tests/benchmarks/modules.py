"""Modules as Lightning's users write them, and the plain loop that does the same work for each."""

from copy import deepcopy

import torch
import torchmetrics
from lightning.pytorch import LightningModule
from torch import nn
from torch.nn import functional as F

from tests.benchmarks.plain_loop import PlainLoop


class Logs(LightningModule):
    def __init__(self, body, features, optimizer=torch.optim.AdamW, lr=0.001):
        super().__init__()
        self.net, self.optimizer, self.lr = nn.Sequential(body, nn.Linear(features, 10)), optimizer, lr

    def forward(self, inputs):
        return self.net(inputs)

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(logits := self(batch[0]), batch[1])
        self.log("loss", loss)
        self.measure(logits, batch[1], loss)
        return loss

    def measure(self, logits, labels, loss):
        pass

    def configure_optimizers(self):
        return self.optimizer(self.net.parameters(), lr=self.lr)


class Measures(Logs):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.accuracy, self.mean = torchmetrics.Accuracy("multiclass", num_classes=10), torchmetrics.MeanMetric()

    def measure(self, logits, labels, loss):
        self.accuracy(logits, labels)
        self.mean(loss)
        self.log("accuracy", self.accuracy, on_epoch=True)
        self.log("mean", self.mean, on_epoch=True)


class MeasuresMore(Logs):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        kinds = torchmetrics.F1Score, torchmetrics.Recall, torchmetrics.AUROC
        self.scores = torchmetrics.MetricCollection([kind(task="multiclass", num_classes=10) for kind in kinds])

    def measure(self, logits, labels, loss):
        self.scores.update(logits, labels)
        self.log_dict(self.scores, on_epoch=True)


class LogsBatchValues(Measures):
    def measure(self, logits, labels, loss):
        self.log("accuracy", self.accuracy(logits, labels))


class WarmsUp(Logs):
    def schedule(self, optimizer):
        return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, (step + 1) / 50))

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": self.schedule(optimizer), "interval": "step"}]


class Cycles(WarmsUp):
    def schedule(self, optimizer):
        return torch.optim.lr_scheduler.OneCycleLR(optimizer, self.lr, total_steps=1000)


class Averages(Logs):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.average = deepcopy(self.net).requires_grad_(False)

    def on_train_batch_end(self, outputs, batch, batch_idx):
        for slow, fast in zip(self.average.parameters(), self.net.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.01)


class ModuleLoop(PlainLoop):
    """Calls the module's step and hook itself, steps its scheduler, and computes the metrics that it logs."""

    def __init__(self, model, clients, batch_size, device):
        self.model, self.clients, self.batch_size, self.device = deepcopy(model.network), clients, batch_size, device
        self.model.to(device)

    def fedavg(self):
        states = []
        for dataset in self.clients.values():
            local, logged = deepcopy(self.model), {}
            local.log = lambda name, value, logged=logged, **_: logged.update({name: value})
            local.log_dict = lambda values, logged=logged, **_: logged.update(all=values)
            optimizer = local.optimizer(local.net.parameters(), lr=local.lr)
            scheduler = local.schedule(optimizer) if isinstance(local, WarmsUp) else None
            for index, batch in enumerate(self.batches(dataset)):
                optimizer.zero_grad()
                local.training_step(batch, index).backward()
                optimizer.step()
                if scheduler is not None:
                    scheduler.step()
                local.on_train_batch_end(None, batch, index)
            for value in logged.values():
                if isinstance(value, nn.Module):
                    value.compute()
            states.append(local.net.state_dict())
        self.average(self.model.net, states)
