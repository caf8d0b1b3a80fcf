"""What a model's features and classes are, as one pass over a sample shows."""

import math
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plfed.core.algorithm import Algorithm
from plfed.core.batches import Work
from plfed.core.lora import lora_layers
from plfed.core.spec import Task
from plfed.site.forward import forward_pass
from plfed.site.inference import head_reading
from plfed.training.module.heads import HeadWatcher, head_layers
from plfed.training.runtime import Runtime


def task_of(runtime: Runtime) -> Task:
    if runtime.task is None:
        runtime.task = _inspect(runtime)
    return runtime.task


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


def check_fit(algorithm: Algorithm, runtime: Runtime) -> None:
    """Refuse a model that lacks what the algorithm needs, and work by client that leaves out one who trains."""
    if needs := algorithm.callback.needs:
        check_needs(type(algorithm).__name__, needs, runtime)
    if algorithm._refuses_idle_settings:
        algorithm._check_effect(runtime.layout.initial)
        if algorithm.callback.plain_steps and not runtime.optimizers.is_plain:
            raise ValueError(
                f"{type(algorithm).__name__} is defined by plain gradient steps, and the model's "
                f"{type(runtime.optimizers.template).__name__} does more. Use SGD without momentum or weight "
                "decay, at a rate that suits plain SGD, such as `torch.optim.SGD(self.parameters(), lr=0.05)`."
            )
    for work in vars(algorithm.callback).values() if algorithm.aggregator._trains_clients else ():
        if isinstance(work, Work) and work.varies:
            for client in runtime.loader.data.clients.train:
                work.for_client(client, 0)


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
    known = runtime.class_counts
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
