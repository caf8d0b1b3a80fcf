"""LightningModules that keep state outside their weights, or that optimize by themselves."""

import math
from collections import deque, namedtuple
from copy import deepcopy
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torch.utils.checkpoint import checkpoint
from torchmetrics import MaxMetric

from tests.lightning.corpus import Plain


class ScoresWithAnAverage(Plain):
    def __init__(self):
        super().__init__()
        self.average = deepcopy(self.out).requires_grad_(False)

    def on_train_batch_end(self, *_):
        for slow, fast in zip(self.average.parameters(), self.out.parameters(), strict=True):
            slow.data.lerp_(fast.data, 0.3)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", F.cross_entropy(self.average(self.encoder(batch[0])), batch[1]))


class MomentumEncoder(Plain):
    def __init__(self):
        super().__init__()
        self.encoder.extend([nn.BatchNorm1d(8), nn.Dropout(0.2)])
        self.teacher = deepcopy(self.encoder).requires_grad_(False)

    def training_step(self, batch, batch_idx):
        for slow, fast in zip(self.teacher.parameters(), self.encoder.parameters(), strict=True):
            slow.data = 0.7 * slow.data + 0.3 * fast.data
        return super().training_step(batch, batch_idx) + F.mse_loss(self.encoder(batch[0]), self.teacher(batch[0]))


class RunningBuffers(Plain):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.zeros(5))
        self.register_buffer("largest", torch.tensor(-math.inf))
        self.register_buffer("drift", torch.zeros(()), persistent=False)

    def forward(self, x):
        if self.training:
            self.centre.lerp_(x.mean(0), 0.2)
            self.largest, self.drift = torch.maximum(self.largest, x.max()), self.drift + x.mean() / 10
        return super().forward((x - self.centre) / self.largest + self.drift)


class MemoryBank(Plain):
    """Its queue is drawn at random, in the shape of the first batch's features."""

    def __init__(self):
        super().__init__()
        self.register_buffer("bank", torch.empty(0), persistent=False)

    def training_step(self, batch, batch_idx):
        features = self.encoder(batch[0])
        if not self.bank.numel():
            self.bank = torch.randn(30, features.shape[1])
        nearest = self.bank[(features @ self.bank.T).argmax(1)]
        self.bank = torch.cat([self.bank[len(features) :], features.detach()])
        return F.cross_entropy(self.out(features + nearest), batch[1])


class RunningNumber(Plain):
    level = 0.0

    def training_step(self, batch, batch_idx):
        self.level = 0.9 * self.level + 0.1 * batch[0].mean().item()
        return super().training_step((batch[0] - self.level, batch[1]), batch_idx)


@dataclass(slots=True)
class Tally:
    total: float = 0.0


class KeepsSlots(Plain):
    def __init__(self):
        super().__init__()
        self.tally = Tally()

    def training_step(self, batch, batch_idx):
        self.tally.total += batch[0].mean().item() / 10
        return super().training_step((batch[0] - self.tally.total, batch[1]), batch_idx)


class MetricThatIsNeverReset(Plain):
    def __init__(self):
        super().__init__()
        self.peak = MaxMetric()

    def training_step(self, batch, batch_idx):
        self.peak.update((loss := super().training_step(batch, batch_idx)).detach())
        return loss / self.peak.compute().detach()


class StateFromALaterRound(Plain):
    offset = 0.0

    def forward(self, x):
        if self.training and self.current_epoch == 1:
            self.offset = self.offset + x.mean().detach() / 5
        return super().forward(x + self.offset)


class FitsAThreshold(Plain):
    def __init__(self):
        super().__init__()
        self.seen, self.limit = [], 0.0
        self.register_buffer("spread", torch.ones(()))

    def forward(self, x):
        return super().forward(x / self.spread) * (1 + self.limit)

    def validation_step(self, batch, batch_idx):
        self.seen.append(batch[0])
        super().validation_step(batch, batch_idx)

    def on_validation_epoch_end(self):
        self.limit, self.spread = float(torch.cat(self.seen).mean()), torch.cat(self.seen).std()
        self.seen.clear()


class SchedulesByHand(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        self.ramp = lr_scheduler.LambdaLR(optimizer, lambda step: min(1, step / 10))
        return optimizer

    def optimizer_step(self, *args, **kwargs):
        super().optimizer_step(*args, **kwargs)
        self.ramp.step()


class Remembering(lr_scheduler.LRScheduler):
    def __init__(self, optimizer):
        self.total, self.recent, self.steps, self.tally = np.zeros(1), deque(maxlen=3), set(), Tally()
        self.ramp = np.linspace(1, 2, 50, dtype=np.float32)
        super().__init__(optimizer)

    def get_lr(self):
        self.total += 1
        self.tally.total += 1
        self.recent.append(self.last_epoch)
        self.steps.add(self.last_epoch)
        size = self.total[0] + self.tally.total + sum(self.recent) + len(self.steps)
        return [np.float32(self.ramp[self.last_epoch] / (10 + size))]


class SchedulerWithArrays(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        return [optimizer], [{"scheduler": Remembering(optimizer), "interval": "step"}]


class Delayed(lr_scheduler.LRScheduler):
    """Hands over to another scheduler, as warm-up packages do."""

    def __init__(self, optimizer, later):
        self.later = later
        super().__init__(optimizer)

    def step(self):
        self.last_epoch += 1
        if self.last_epoch > 2:
            self.later.step()


class NestedSchedulers(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        later = lr_scheduler.LambdaLR(optimizer, lambda step: np.float32(0.5) ** (step // 3))
        return [optimizer], [{"scheduler": Delayed(optimizer, later), "interval": "step"}]


class ListsItsParameters(Plain):
    def __init__(self):
        super().__init__()
        self.backbone = list(self.encoder.parameters())

    def compute_loss(self, batch):
        return super().compute_loss(batch) + sum(weight.square().sum() for weight in self.backbone) / 10

    def configure_optimizers(self):
        return torch.optim.SGD([{"params": self.backbone, "lr": 0.05}, {"params": self.out.parameters()}], lr=0.1)


class BackwardHook(Plain):
    def __init__(self):
        super().__init__()
        self.out.register_full_backward_pre_hook(lambda _, gradients: (gradients[0].clamp(-0.2, 0.2),))


class CatchesErrors(Plain):
    def forward(self, x):
        try:
            return super().forward(x / max(1.0, x.abs().max().item() / 3))
        except RuntimeError:
            return super().forward(x)


class Scripted(Plain):
    def __init__(self):
        super().__init__()
        self.encoder = torch.jit.script(self.encoder)


class Checkpointed(Plain):
    def forward(self, x):
        return self.out(checkpoint(self.encoder[1], self.encoder[0](x), use_reentrant=True))


class StartsFromItsData(Plain):
    def on_train_start(self):
        self.centre = torch.stack([x for x, _ in self.trainer.train_dataloader.dataset]).mean(0)

    def forward(self, x):
        return super().forward(x - self.centre)


class CachesAClass(Plain):
    def compute_loss(self, batch):
        if not hasattr(self, "output"):
            self.output = namedtuple("Output", "logits")
        return F.cross_entropy(self.output(self(batch[0])).logits, batch[1])


class PrunesAtTheEnd(Plain):
    def on_train_end(self):
        self.out.weight.data[self.out.weight.abs() < 0.2] = 0


class Manual(Plain):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        for optimizer in self.optimizers():
            optimizer.zero_grad()
        self.manual_backward(loss)
        for optimizer in self.optimizers():
            optimizer.step()

    def configure_optimizers(self):
        return torch.optim.SGD(self.encoder.parameters(), lr=0.1), torch.optim.SGD(self.out.parameters(), lr=0.05)


class ManualSchedules(Manual):
    """It adds up gradients, steps its schedulers and clips by itself."""

    def training_step(self, batch, batch_idx):
        self.manual_backward(self.compute_loss(batch) * (1 + self.global_step / 10))
        if batch_idx % 3 == 1:
            self.clip_gradients(optimizer := self.optimizers(), 0.5, "norm")
            optimizer.step()
            optimizer.zero_grad()
            self.lr_schedulers()[0].step()

    def on_train_epoch_end(self):
        self.lr_schedulers()[1].step()

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        return [optimizer], [lr_scheduler.ExponentialLR(optimizer, 0.9), lr_scheduler.StepLR(optimizer, 2, 0.5)]


class ManualClosure(Manual):
    def training_step(self, batch, batch_idx):
        def closure():
            self.optimizers().zero_grad()
            self.manual_backward(loss := self.compute_loss(batch))
            return loss

        self.optimizers().step(closure=closure)

    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=2)


class GAN(Manual):
    def __init__(self):
        super().__init__()
        self.generator = nn.Sequential(nn.Linear(2, 6), nn.BatchNorm1d(6), nn.ReLU(), nn.Linear(6, 5))

    def training_step(self, batch, batch_idx):
        (forger, judge), noise = self.optimizers(), torch.randn(len(batch[0]), 2)
        self.toggle_optimizer(forger)
        self.fakes = self.generator(noise)
        self.manual_backward(loss := F.softplus(-self(self.fakes)).mean())
        forger.step()
        forger.zero_grad()
        self.untoggle_optimizer(forger)
        with self.toggled_optimizer(judge):
            self.manual_backward(F.softplus(self(self.fakes.detach())).mean() + F.softplus(-self(batch[0])).mean())
            judge.step()
            judge.zero_grad()
        self.log("train_forgery", loss, on_step=False, on_epoch=True)

    def configure_optimizers(self):
        judged = [*self.encoder.parameters(), *self.out.parameters()]
        return [torch.optim.Adam(self.generator.parameters(), 0.01), torch.optim.Adam(judged, 0.02)], []
