"""What a model's features and classes are, as one pass over a sample shows."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plfed.core.lora import lora_layers
from plfed.site.forward import forward_pass
from plfed.site.inference import head_reading
from plfed.training.module.heads import HeadWatcher, head_layers
from plfed.training.runtime import Runtime


@dataclass(frozen=True)
class Task:
    """What an algorithm may need to know of the model and its data.

    Attributes:
        classes: The number of logits, if a sample has one class and the head gives a logit for each; otherwise 0.
        features: The number D of values that enter the head for a sample; 0 if they are not one tensor.
        feature_shape: The shape in which they enter it.
        linear_head: Whether the head is one linear layer, so that two heads add up to a third.
    """

    classes: int
    features: int
    feature_shape: tuple[int, ...]
    linear_head: bool


_TASKS: WeakKeyDictionary[Runtime, Task] = WeakKeyDictionary()
_COUNTS: WeakKeyDictionary[Runtime, dict[str, Tensor]] = WeakKeyDictionary()


def task_of(runtime: Runtime) -> Task:
    if runtime not in _TASKS:
        _TASKS[runtime] = _inspect(runtime)
    return _TASKS[runtime]


def _inspect(runtime: Runtime) -> Task:
    module, data = runtime.model.module, runtime.loader.data
    samples = runtime.loader.samples([next(iter(data.clients.train.values()))])
    read = head_reading(module)
    passes = forward_pass(runtime, runtime.layout.initial, samples, slice(0, 1), lambda b, _: read(module, b), 2)
    with HeadWatcher(module) as head:
        features, logits, target = next(passes)[1]
    by_sample = isinstance(target, Tensor) and target.shape[:1] == logits.shape[:1] == features.shape[:1]
    classifies = by_sample and not target.is_floating_point() and target[0].numel() == 1 and logits.dim() == 2
    layers = [layer for head in head_layers(module) for layer in head.modules() if type(layer) is not nn.Sequential]
    if classifies and (isinstance(layers[-1], nn.Softmax | nn.LogSoftmax) or logits.shape[1] < 2):
        classifies = False
    linear = len(layers) == 1 and type(layers[0]) is nn.Linear
    shape = tuple(head.features.shape[1:]) if by_sample and features.numel() else (0,)
    in_head = runtime.layout.whole.resolve("head").names
    if (module.reads_text and len(shape) > 1) or any(lora.b in in_head for lora in lora_layers(runtime.layout.whole)):
        shape = (0,)  # What enters is a sequence of any length, or an adapter's own activations.
    return Task(logits.shape[1] if classifies else 0, math.prod(shape), shape, linear)


def check_needs(name: str, needs: Iterable[str | type], runtime: Runtime) -> None:
    """Refuse a model or data that the algorithm ``name`` cannot work with."""
    model = type(runtime.model.module).__name__
    for need in needs:
        if isinstance(need, type):
            if not isinstance(runtime.model.module, need):
                raise TypeError(
                    f"{name} needs a {need.__name__}, and got a {model}. Wrap it, as in "
                    f"`{need.__name__}({model}(...))` or `--model {need.__name__} --model.body {model}`."
                )
        elif need not in ("classes", "features", "one head"):
            raise ValueError(f"{name} needs {need!r}. Choose among: classes, features, one head.")
        if need == "classes" and not task_of(runtime).classes:
            raise ValueError(
                f"{name} needs classes: one class index a sample, and a head that ends in a logit for each class, "
                "before any softmax. For regression or other targets choose another algorithm, such as FedPer or Ditto."
            )
        if need == "features" and not task_of(runtime).features:
            raise ValueError(
                f"{name} works on what enters the head, which in {model} is not one tensor with a row a sample. Move "
                "the split to the last linear layer."
            )
        if need == "one head" and len(head_layers(runtime.model.module)) > 1:
            raise ValueError(f"{name} runs the head by itself, and that of {model} is several modules. Name one.")


def count_classes(runtime: Runtime, dataset: Any, client: str | None) -> Tensor:
    """A dataset's samples of each class. They are counted once for a ``client``'s whole training data."""
    known = _COUNTS.setdefault(runtime, {})
    if client in known:
        return known[client]
    batches = runtime.loader.samples([dataset]).in_order(slice(0, 1), runtime.loader.data.eval_batch_size)
    labels = torch.cat([runtime.model.module.split_batch(data)[1].flatten() for _, data in batches]).cpu().long()
    classes = task_of(runtime).classes
    if not 0 <= labels.min() <= labels.max() < classes:
        raise ValueError(
            f"The labels run from {int(labels.min())} to {int(labels.max())}, and the head has {classes} classes. This "
            "algorithm needs every sample to have one of them."
        )
    counts = F.one_hot(labels, classes).sum(0)
    if client is not None:
        known[client] = counts
    return counts
