"""Ordinary LightningModules, written for Lightning alone. Each has a method `samples` that makes data for it."""

import math
import random

import lightning
import numpy as np
import pytorch_lightning
import torch
import torchmetrics
from torch import nn
from torch.nn import functional as F
from torch.optim import lr_scheduler
from torchvision.models.detection.faster_rcnn import FasterRCNN, FastRCNNPredictor, TwoMLPHead
from torchvision.models.detection.rpn import AnchorGenerator


class Steps:
    def __init__(self, lr=0.1):
        super().__init__()
        self.lr = lr
        self.encoder, self.out = nn.Sequential(nn.Linear(5, 8), nn.Tanh()), nn.Linear(8, 3)

    def samples(self, count):
        labels = torch.arange(count) % 3
        return list(zip(torch.randn(count, 5) + F.one_hot(labels, 5), labels, strict=True))

    def forward(self, x):
        return self.out(self.encoder(x))

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        loss = self.compute_loss(batch)
        self.log("train_loss", loss, on_step=False, on_epoch=True, batch_size=self.count(batch))
        return loss

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.compute_loss(batch), batch_size=self.count(batch))

    def count(self, batch):
        return len(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=self.lr, momentum=0.9)


class Plain(Steps, lightning.LightningModule):
    pass


class OtherPackage(Steps, pytorch_lightning.LightningModule):
    pass


class MetricObjects(Plain):
    def __init__(self):
        super().__init__()
        self.train_error, self.val_error = torchmetrics.MeanSquaredError(False), torchmetrics.MeanSquaredError(False)

    def training_step(self, batch, batch_idx):
        self.train_error(self(batch[0])[:, 0], batch[1].double())
        self.log("train_rmse", self.train_error, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.val_error.update(self(batch[0])[:, 0], batch[1].double())
        self.log("val_rmse", self.val_error)


class Collections(Plain):
    def __init__(self):
        super().__init__()
        metrics = torchmetrics.MetricCollection([torchmetrics.MeanAbsoluteError(), torchmetrics.R2Score()])
        self.train_metrics, self.val_metrics = metrics.clone("train_"), metrics.clone("val_")

    def training_step(self, batch, batch_idx):
        self.train_metrics.update(self(batch[0])[:, 0].detach(), batch[1].double())
        self.log_dict(self.train_metrics, on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)

    def validation_step(self, batch, batch_idx):
        self.val_metrics.update(self(batch[0])[:, 0], batch[1].double())
        self.log_dict(self.val_metrics)


class EpochEnds(Plain):
    def __init__(self):
        super().__init__()
        self.losses, self.outputs = [], []

    def on_train_batch_end(self, outputs, batch, batch_idx):
        self.losses.append(outputs["loss"])

    def on_train_epoch_end(self):
        self.log("train_median", torch.stack(self.losses).median())
        self.losses.clear()

    def validation_step(self, batch, batch_idx):
        self.outputs.append(self(batch[0]))

    def on_validation_epoch_end(self):
        self.log("val_spread", torch.cat(self.outputs).std())
        self.outputs.clear()


class Reductions(Plain):
    def training_step(self, batch, batch_idx):
        loss = self.compute_loss(batch)
        self.log("train_worst", loss, on_step=False, on_epoch=True, reduce_fx="max")
        self.log("train_by_batch", loss, on_step=False, on_epoch=True, batch_size=1)
        return {"loss": loss, "labels": batch[1]}


class TransferHooks(Plain):
    def on_train_epoch_start(self):
        self.strength = 1 + self.current_epoch

    def on_before_batch_transfer(self, batch, dataloader_idx):
        return {"x": batch[0] - 1, "y": batch[1]}

    def transfer_batch_to_device(self, batch, device, dataloader_idx):
        return batch["x"].to(device), batch["y"].to(device)

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return batch[0] * (self.strength if self.trainer.training else 0.5), batch[1]


class WarmUpByEpoch(Plain):
    def compute_loss(self, batch):
        penalty = self.out.weight.square().sum() if self.current_epoch >= 2 else 0
        return super().compute_loss(batch) + self.current_epoch / self.trainer.max_epochs * penalty


class AnnealsByStep(Plain):
    def compute_loss(self, batch):
        return super().compute_loss(batch) + min(1, self.global_step / 20) * self.encoder(batch[0]).square().mean()


class CountsItsCalls(Plain):
    def __init__(self):
        super().__init__()
        self.seen, self.noise = {"batches": 0}, np.random.default_rng(0)

    def training_step(self, batch, batch_idx):
        self.seen["batches"] += 1
        return super().training_step(batch, batch_idx) * self.noise.uniform(1, 2) / self.seen["batches"]


class RunningScale(Plain):
    def __init__(self):
        super().__init__()
        self.scale = torch.ones(())

    def training_step(self, batch, batch_idx):
        self.scale.lerp_(batch[0].std(), 0.5)
        return super().training_step(batch, batch_idx) / float(self.scale)


class CosineByEpoch(Plain):
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
        return [optimizer], [lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.max_epochs)]


class TwoSchedulers(Plain):
    def configure_optimizers(self):
        groups = [{"params": self.out.parameters(), "lr": 0.01}, {"params": self.encoder.parameters()}]
        optimizer = torch.optim.RMSprop(groups, lr=0.003, momentum=0.5, weight_decay=0.1)
        rare = {"scheduler": lr_scheduler.ExponentialLR(optimizer, 0.5), "frequency": 2}
        return [optimizer], [lr_scheduler.MultiStepLR(optimizer, [1, 3]), rare]


class WarmUpByStep(Plain):
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05, weight_decay=0.1)
        stages = [
            lr_scheduler.LambdaLR(optimizer, lambda step: (step + 1) / 6),
            lr_scheduler.MultiStepLR(optimizer, [4]),
        ]
        scheduler = lr_scheduler.SequentialLR(optimizer, stages, [6])
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


class OneCycle(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        scheduler = lr_scheduler.OneCycleLR(optimizer, 0.3, total_steps=self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    def training_step(self, batch, batch_idx):
        self.log("train_lr", self.lr_schedulers().get_last_lr()[0], on_step=False, on_epoch=True)
        return super().training_step(batch, batch_idx)


class Plateau(Plain):
    monitor = "val_loss"

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        scheduler = lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.5)
        return {"optimizer": optimizer, "lr_scheduler": scheduler, "monitor": self.monitor}


class PlateauAndDecay(Plateau):
    monitor = "train_loss"

    def configure_optimizers(self):
        own = super().configure_optimizers()
        decay = {"scheduler": lr_scheduler.ExponentialLR(own["optimizer"], 0.9), "interval": "step", "frequency": 2}
        return [own["optimizer"]], [decay, {"scheduler": own["lr_scheduler"], "monitor": self.monitor}]


class OwnSchedulerStep(CosineByEpoch):
    def lr_scheduler_step(self, scheduler, metric):
        scheduler.step()
        scheduler.step()


class GradientHooks(Plain):
    def __init__(self):
        super().__init__()
        self.out.weight.register_hook(lambda gradient: gradient * torch.tensor([[1.0], [0], [2]]))

    def on_after_backward(self):
        self.out.bias.grad.neg_()

    def on_before_optimizer_step(self, optimizer):
        self.log("train_norm", self.encoder[0].weight.grad.norm(), on_step=False, on_epoch=True)

    def configure_gradient_clipping(self, optimizer, gradient_clip_val=None, gradient_clip_algorithm=None):
        self.clip_gradients(optimizer, 0.05, "value")


class OptimizerHook(Plain):
    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        optimizer.register_step_post_hook(self.project)
        return optimizer

    def project(self, *_):
        self.out.weight.data.clamp_(-0.2, 0.2)


class OwnOptimizerStep(Plain):
    def optimizer_step(self, epoch, batch_idx, optimizer, optimizer_closure):
        optimizer.step(closure=optimizer_closure)
        if self.trainer.global_step < 6:
            optimizer.param_groups[0]["lr"] = self.lr * (self.trainer.global_step + 1) / 10


class MaxNormLinear(nn.Linear):
    def forward(self, x):
        self.weight.data = torch.renorm(self.weight.data, 2, 0, 0.25)
        return super().forward(x)


class MaxNorm(Plain):
    def __init__(self):
        super().__init__()
        self.out = MaxNormLinear(8, 3)

    def validation_step(self, batch, batch_idx):
        """Lightning's validation would change the weights, and scoring never does."""


class ClampsInPlace(Plain):
    def training_step(self, batch, batch_idx):
        features = self.encoder(batch[0])
        with torch.no_grad():
            self.out.weight.clamp_(-0.2, 0.2)
        return F.cross_entropy(self.out(features), batch[1])


class Thaws(Plain):
    def on_train_start(self):
        self.encoder.requires_grad_(False)

    def on_train_epoch_start(self):
        if self.current_epoch == 2:
            self.encoder.requires_grad_(True)


class SkipsBatches(Plain):
    def on_train_batch_start(self, batch, batch_idx):
        return -1 if batch_idx == 3 and self.current_epoch == 1 else None

    def training_step(self, batch, batch_idx):
        return None if batch_idx == 1 else self.compute_loss(batch)


class Mixup(Plain):
    def training_step(self, batch, batch_idx):
        (x, y), share, order = batch, np.random.beta(0.4, 0.4), torch.randperm(len(batch[0]))
        logits = self(share * x + (1 - share) * x[order] + random.gauss(0, 0.1))
        return share * F.cross_entropy(logits, y) + (1 - share) * F.cross_entropy(logits, y[order])


class KeepsStatisticsFrozen(Plain):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Sequential(nn.BatchNorm1d(5).eval(), nn.Linear(5, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))


class TupleOutput(Plain):
    def forward(self, x):
        return self.out(features := self.encoder(x)), features

    def compute_loss(self, batch):
        logits, features = self(batch[0])
        return F.cross_entropy(logits, batch[1]) + features.abs().mean()


class DictsInAndOut(Plain):
    def samples(self, count):
        return [{"left": x[:2], "right": x[2:], "kind": y, "name": "text"} for x, y in super().samples(count)]

    def forward(self, left, right):
        return {"scores": super().forward(torch.cat([left, right], 1))}

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch["left"], batch["right"])["scores"], batch["kind"])

    def count(self, batch):
        return len(batch["kind"])


class ChangesItsBatch(DictsInAndOut):
    def samples(self, count):
        return [{key: value for key, value in own.items() if key != "name"} for own in super().samples(count)]

    def on_train_batch_start(self, batch, batch_idx):
        batch["left"] = -batch["left"]


class MultiLabel(Plain):
    def samples(self, count):
        return [(x, (x[:3] > 0).double()) for x, _ in super().samples(count)]

    def compute_loss(self, batch):
        return F.binary_cross_entropy(self(batch[0]).sigmoid(), batch[1])


class Autoencoder(Plain):
    def __init__(self):
        super().__init__(lr=0.01)
        self.out = nn.Linear(4, 5)

    def samples(self, count):
        return list(torch.randn(count, 5))

    def compute_loss(self, batch):
        mean, log_std = self.encoder(batch).chunk(2, 1)
        code = mean + log_std.exp() * torch.randn_like(mean) if self.training else mean
        return F.mse_loss(self.out(code), batch) + (mean.square() + log_std.exp().square() - 2 * log_std).mean()

    def count(self, batch):
        return len(batch)


class Segmentation(Plain):
    def __init__(self):
        super().__init__()
        down = nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.2)
        self.encoder, self.out = nn.Sequential(*down), nn.ConvTranspose2d(4, 3, 2, 2)

    def samples(self, count):
        return [(image, (image[0] > 0).long() + (image[0] > 1)) for image in torch.randn(count, 1, 6, 6)]


class SparseEmbedding(Plain):
    def __init__(self):
        super().__init__()
        self.encoder, self.out = nn.Identity(), nn.Embedding(9, 3, sparse=True)

    def samples(self, count):
        return [(token, token % 3) for token in torch.randint(9, (count,))]

    def configure_optimizers(self):
        return torch.optim.SparseAdam(self.parameters(), lr=0.1)


class SecondOrder(Plain):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=2)

    def training_step(self, batch, batch_idx):
        return self.compute_loss(batch)


class BuildsInSetup(Plain):
    def __init__(self):
        super().__init__()
        self.save_hyperparameters({"smoothing": 0.1})

    def setup(self, stage):
        self.temperature = math.sqrt(2)

    def compute_loss(self, batch):
        return F.cross_entropy(self(batch[0]) / self.temperature, batch[1], label_smoothing=self.hparams.smoothing)


class Detector(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        backbone = nn.Conv2d(3, 4, 3, stride=4)
        backbone.out_channels = 4
        heads = {"box_head": TwoMLPHead(4 * 49, 8), "box_predictor": FastRCNNPredictor(8, 2)}
        anchors = AnchorGenerator(((8,),), ((1.0,),))
        self.model = FasterRCNN(backbone, min_size=16, max_size=16, rpn_anchor_generator=anchors, **heads)

    def samples(self, count):
        target = {"boxes": torch.tensor([[2.0, 2, 10, 10]]), "labels": torch.tensor([1])}
        return [(image, target) for image in torch.rand(min(count, 7), 3, 16, 16)]

    @staticmethod
    def collate(samples):
        return tuple(map(list, zip(*samples, strict=True)))

    def training_step(self, batch, batch_idx):
        return sum(self.model(*batch).values())

    def validation_step(self, batch, batch_idx):
        self.log("val_score", self.model(batch[0])[0]["scores"].sum(), batch_size=len(batch[0]))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


def modules_in(source):
    kinds = [kind for kind in vars(source).values() if isinstance(kind, type) and kind.__module__ == source.__name__]
    return [kind for kind in kinds if hasattr(kind, "automatic_optimization")]
