"""Validation and test code as people write it, on a base that is a ``ClientModule`` or a plain ``LightningModule``."""

from collections import defaultdict

import numpy as np
import torch
import torchmetrics as tm
from lightning.pytorch import LightningModule
from sklearn.metrics import f1_score
from torch import nn
from torch.nn import functional as F
from torch.utils.data import StackDataset, TensorDataset
from torchmetrics import classification as tc
from torchvision.models.detection import FCOS
from torchvision.models.detection.anchor_utils import AnchorGenerator
from torchvision.ops import box_iou

from plfed import ClientModule
from plfed.models import SplitModel

CASES = {}


def case(kind):
    CASES[kind.__name__] = kind
    return kind


def make(name, wrapped):
    """The module that Lightning runs, and the same as plfed takes it."""
    torch.manual_seed(0)
    module = type(name, (CASES[name], LightningModule if wrapped else ClientModule), {})().double()
    for metric in module.modules():
        if isinstance(metric, tm.Metric):
            metric.set_dtype(torch.float64)
    return module, SplitModel(module, "head") if wrapped else module


def draw(size, seed, *shape):
    return torch.randn(size, *shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


class Base:
    """Validation and test both run ``score``, and end with ``finish``, if a subclass has that."""

    collate_fn = None

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Sequential(nn.Linear(4, 6), nn.Tanh()), nn.Linear(6, 3)

    def __init_subclass__(cls):
        events = {"prepare": "epoch_start", "before": "batch_start", "after": "batch_end", "finish": "epoch_end"}
        for method, event in events.items():
            for stage in ("validation", "test") if method in vars(cls) else ():
                setattr(cls, f"on_{stage}_{event}", vars(cls)[method])

    @staticmethod
    def samples(size, seed):
        return TensorDataset(draw(size, seed, 4), torch.arange(size) * 3 // size)

    def forward(self, x):
        return self.head(self.body(x))

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1])

    def validation_step(self, batch, batch_idx):
        return self.score(batch)

    def test_step(self, batch, batch_idx):
        return self.score(batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.3)


@case
class Reductions(Base):
    def score(self, batch):
        losses = F.cross_entropy(self(batch[0]), batch[1], reduction="none")
        self.log("mean", losses.mean(), prog_bar=True, sync_dist=True)
        self.log("total", losses.sum(), reduce_fx="sum")
        self.log_dict({"most": losses.max()}, reduce_fx=torch.max)
        self.log("least", losses.min(), reduce_fx="min")
        self.log("both", losses.median(), on_step=True, on_epoch=True)
        if (rare := batch[1] == 2).any():
            self.log("rare", losses[rare].mean(), batch_size=int(rare.sum()))
        for loss in losses:
            self.log("each", loss, batch_size=1)


@case
class MetricObjects(Base):
    def __init__(self):
        super().__init__()
        self.accuracy, self.f1, self.mean = tc.MulticlassAccuracy(3), tc.MulticlassF1Score(3), tm.MeanMetric()
        self.pearson, self.precision, self.recall = tm.PearsonCorrCoef(), tc.BinaryPrecision(0.2), tc.BinaryRecall(0.2)
        self.both = self.precision + self.recall

    def score(self, batch):
        logits, labels = self(batch[0]), batch[1]
        self.log("by_batch", self.accuracy(logits, labels))
        self.f1.update(logits, labels)
        self.mean(F.cross_entropy(logits, labels))
        self.pearson.update(logits[:, 0], batch[0][:, 0])
        self.both(logits.softmax(1)[:, 1], (labels == 1).long())
        self.log_dict({name: getattr(self, name) for name in ("accuracy", "f1", "mean", "pearson", "both")})


@case
class Collection(Base):
    def __init__(self):
        super().__init__()
        metrics = [tc.MulticlassPrecision(3), tc.MulticlassRecall(3), tc.MulticlassF1Score(3, average="weighted")]
        self.metrics = tm.MetricCollection(metrics, prefix="all_")

    def score(self, batch):
        self.metrics.update(self(batch[0]), batch[1])
        self.log_dict(self.metrics)


@case
class ComputedAtTheEnd(Base):
    def __init__(self):
        super().__init__()
        classwise = tm.ClasswiseWrapper(tc.MulticlassRecall(3, average=None))
        self.metrics, self.matrix = (
            tm.MetricCollection([classwise, tc.MulticlassAUROC(3)]),
            tc.MulticlassConfusionMatrix(3),
        )

    def score(self, batch):
        self.metrics(self(batch[0]).softmax(1), batch[1])
        self.matrix.update(self(batch[0]), batch[1])

    def finish(self):
        self.log_dict(self.metrics.compute() | {"hits": self.matrix.compute().trace()})
        self.metrics.reset()
        self.matrix.reset()


@case
class BestSoFar(Base):
    def __init__(self):
        super().__init__()
        self.mean, self.lowest, self.highest, self.history = tm.MeanMetric(), tm.MinMetric(), 0.0, []

    def score(self, batch):
        self.mean.update(F.cross_entropy(self(batch[0]), batch[1], reduction="none"))
        self.log("mean", self.mean)

    def finish(self):
        self.lowest(loss := self.mean.compute())
        self.highest = max(self.highest, loss)
        self.history.append(loss)
        self.log_dict({"lowest": self.lowest.compute(), "highest": self.highest, "overall": sum(self.history)})


@case
class OutputsInLists(Base):
    def __init__(self):
        super().__init__()
        self.outputs = []

    def score(self, batch):
        self.outputs.append({"logits": self(batch[0]), "labels": batch[1]})

    def finish(self):
        logits, labels = (torch.cat([output[key] for output in self.outputs]) for key in ("logits", "labels"))
        self.log("f1", torch.tensor(f1_score(labels, logits.argmax(1), average="macro"), dtype=torch.float64))
        self.log("spread", logits.std())
        self.outputs.clear()


@case
class BatchHooks(Base):
    def prepare(self):
        self.kept = defaultdict(list)

    def before(self, batch, batch_idx, dataloader_idx=0):
        batch[0].mul_(2)
        self.log("input", batch[0].mean())

    def score(self, batch):
        return self(batch[0]), batch[1]

    def after(self, outputs, batch, batch_idx, dataloader_idx=0):
        self.log("nll", F.cross_entropy(*outputs))
        for logit, label in zip(outputs[0][:, 0].tolist(), batch[1].tolist(), strict=True):
            self.kept[label].append(logit)

    def finish(self):
        self.log_dict({f"median_{k}": torch.tensor(np.median(values)) for k, values in self.kept.items()})


class Meter:
    def __init__(self):
        self.sum = self.count = 0


@case
class Counters(Base):
    def __init__(self):
        super().__init__()
        self.meter, self.table, self.worst, self.sizes = Meter(), torch.zeros(3, 3).double(), 0, []

    def score(self, batch):
        losses = F.cross_entropy(logits := self(batch[0]), batch[1], reduction="none")
        self.meter.sum, self.meter.count = self.meter.sum + losses.sum(), self.meter.count + len(losses)
        self.table.index_add_(0, batch[1], logits)
        self.worst = max(self.worst, losses.max())
        self.sizes.append(losses.sum())

    def finish(self):
        self.log_dict({"mean": self.meter.sum / self.meter.count, "norm": self.table.norm(), "worst": self.worst})
        self.log("listed", sum(self.sizes))
        self.meter, self.worst, self.sizes = Meter(), 0, []
        self.table.zero_()


@case
class SeveralInputsAndOutputs(Base):
    @staticmethod
    def samples(size, seed):
        return StackDataset(left=draw(size, seed, 4), right=draw(size, seed + 50, 4), tags=draw(size, seed + 99, 3) > 0)

    def __init__(self):
        super().__init__()
        self.f1 = tc.MultilabelF1Score(3, average="micro")

    def forward(self, left, right):
        return {"features": (features := self.body(left) * self.body(right)), "logits": self.head(features)}

    def training_step(self, batch, batch_idx):
        return F.binary_cross_entropy_with_logits(self(batch["left"], batch["right"])["logits"], batch["tags"].double())

    def score(self, batch):
        self.f1(self(batch["left"], batch["right"])["logits"].sigmoid(), batch["tags"].long())
        self.log_dict({"f1": self.f1, "bce": self.training_step(batch, 0)})


@case
class Autoencoder(Base):
    @staticmethod
    def samples(size, seed):
        return draw(size, seed, 4)

    def __init__(self):
        super().__init__()
        self.head, self.error = nn.Linear(6, 4), tm.MeanSquaredError(squared=False)

    def training_step(self, batch, batch_idx):
        return F.mse_loss(self(batch), batch)

    def score(self, batch):
        self.error(self(batch), batch)
        self.log("rmse", self.error)


@case
class Segmentation(Base):
    @staticmethod
    def samples(size, seed):
        images = draw(size, seed, 3, 5, 5)
        return TensorDataset(images, images.argmax(1).where(images[:, 0] < 1.5, 255))

    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Conv2d(3, 4, 3, padding=1), nn.Conv2d(4, 3, 1)
        self.dice = tc.MulticlassF1Score(3, ignore_index=255)

    def training_step(self, batch, batch_idx):
        return F.cross_entropy(self(batch[0]), batch[1], ignore_index=255)

    def score(self, batch):
        self.dice(self(batch[0]), batch[1])
        self.log("dice", self.dice)


@case
class Detector(Base):
    @staticmethod
    def collate_fn(samples):
        return tuple(map(list, zip(*samples, strict=True)))

    @staticmethod
    def samples(size, seed):
        boxes = torch.tensor([[1.0, 1, 9, 9], [4, 6, 15, 14]]).double()
        targets = ({"boxes": boxes[: 1 + i % 2], "labels": torch.ones(1 + i % 2).long()} for i in range(size))
        return list(zip(draw(size, seed, 3, 16, 16).sigmoid(), targets, strict=True))

    def __init__(self):
        super().__init__()
        (backbone := nn.Conv2d(3, 32, 8, 8)).out_channels = 32
        sizes = {"min_size": 16, "max_size": 16, "score_thresh": 0.0}
        self.body = nn.Identity()
        self.head = FCOS(backbone, 2, anchor_generator=AnchorGenerator(((8,),), ((1.0,),)), **sizes)
        self.overlaps = []

    def training_step(self, batch, batch_idx):
        return sum(self.head(*batch).values()) / 100

    def score(self, batch):
        found = self.head(batch[0])
        self.overlaps += [box_iou(f["boxes"], t["boxes"]).max() for f, t in zip(found, batch[1], strict=True)]
        self.log("confidence", torch.stack([f["scores"].max() for f in found]).mean(), batch_size=len(found))

    def finish(self):
        self.log("iou", torch.stack(self.overlaps).double().mean())
        self.overlaps.clear()
