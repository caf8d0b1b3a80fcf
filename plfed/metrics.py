"""The scores of a classifier, which need not be told the number of classes."""

import torch
from torch import Tensor
from torchmetrics import Metric

IGNORED_LABEL = -100


class Accuracy(Metric):
    """The share of targets whose class has the largest output, for any number of classes.

    Outputs are ``[N, classes, ...]``, or one logit a target for two classes. Targets that are not class indices are
    not counted, which leaves the score absent; nor is the label -100, which cross-entropy ignores too.
    """

    higher_is_better = True
    full_state_update = False
    correct: Tensor
    total: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("correct", torch.tensor(0), dist_reduce_fx="sum")
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, output: Tensor, target: Tensor) -> None:
        if not isinstance(output, Tensor) or not isinstance(target, Tensor) or target.is_floating_point():
            return
        predicted = (output > 0).long() if output.numel() == target.numel() else output.argmax(1)
        if predicted.numel() == target.numel():
            self.correct += (predicted.reshape(target.shape) == target).sum()
            self.total += (target != IGNORED_LABEL).sum()

    def compute(self) -> Tensor:
        return self.correct.cpu().double() / self.total.cpu()


class CalibrationError(Metric):
    """The expected gap between confidence and accuracy, over equally wide bins of confidence, from logits."""

    higher_is_better = False
    full_state_update = False
    gaps: Tensor
    total: Tensor

    def __init__(self, bins: int = 15) -> None:
        super().__init__()
        self.add_state("gaps", torch.zeros(bins), dist_reduce_fx="sum")
        self.add_state("total", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, output: Tensor, target: Tensor) -> None:
        confidence, predicted = output.to(self.gaps.dtype).softmax(1).max(1)
        bins = (confidence * len(self.gaps)).long().clamp(0, len(self.gaps) - 1)
        self.gaps.index_add_(0, bins, confidence - (predicted == target).to(confidence))
        self.total += len(target)

    def compute(self) -> Tensor:
        return self.gaps.abs().sum() / self.total
