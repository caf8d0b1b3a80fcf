"""A faster batched executor for stacks of linear layers, which never writes a weight gradient out."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from plfed.metrics import IGNORED_LABEL
from plfed.training.batching import affine
from plfed.training.executors import Request, Result, VmapExecutor, backward, leaves_of, logged_means, stacked
from plfed.training.module.binding import BoundModule
from plfed.training.objective import Objective, StackedObjective
from plfed.training.optimization.steppers import Gradient, Outer, as_tensor
from plfed.utils.internals import has_hooks, parameter_table, relu_backward

# Layers without weights or randomness that treat each sample by itself.
_SAMPLEWISE = (
    *(nn.Identity, nn.Flatten, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Tanh, nn.Sigmoid, nn.Softplus, nn.Hardtanh, nn.Hardswish),
)
_VECTOR_WIDTH = 16

Stage = nn.Module | tuple[str, str | None]  # A linear layer stands as the names of its weight and bias.


def find_stages(model: BoundModule, roots: list[nn.Module]) -> list[Stage] | None:
    """The layers that ``roots`` run one after another, or ``None`` if they do anything else."""
    slots = [slot for slot in model.layout.slots.values() if slot.kind == "param"]
    names = {(id(table), key): slot.name for slot in slots for table, key in slot.places}
    stages: list[Stage] = []
    pending = roots[::-1]
    while pending:
        layer = pending.pop()
        if has_hooks(layer):
            return None
        if type(layer) is nn.Sequential:
            pending.extend(reversed(layer))
        elif type(layer) is nn.Linear:
            weight, bias = (names.get((id(parameter_table(layer)), key)) for key in ("weight", "bias"))
            if weight is None or (bias is None) != (layer.bias is None):
                return None
            stages.append((weight, bias))
        elif type(layer) in _SAMPLEWISE and getattr(layer, "start_dim", 1) > 0:
            stages.append(layer)
        elif type(layer) is not nn.Dropout or layer.p:
            return None
    used = [name for stage in stages if isinstance(stage, tuple) for name in stage if name]
    return stages if len(used) == len(set(used)) else None


@dataclass(eq=False)
class DenseExecutor(VmapExecutor):
    """Runs a cohort's linear layers as batched matrix products, forwards and backwards."""

    stages: list[Stage]

    @cached_property
    def head_start(self) -> int:
        """The number of stages before the head."""
        return len(self.stages) - len(find_stages(self.model, self.model.module.parts()["head"]) or ())

    def activations(self, tensors: dict[str, Tensor], x: Tensor) -> list[Tensor]:
        """What enters each stage, and what leaves the last, with the clients' samples one after another."""
        clients = len(x)
        activations = [x.flatten(0, 1)]
        with self.model.autocast():
            for stage in self.stages:
                x = activations[-1]
                if isinstance(stage, tuple):
                    bias = None if stage[1] is None else tensors[stage[1]]
                    y = _linear(x.reshape(clients, -1, x.shape[-1]), tensors[stage[0]], bias)
                    activations.append(y.reshape(*x.shape[:-1], -1))
                else:
                    activations.append(_forward(stage, x))
        return activations

    def differentiate(self, request: Request) -> Result:
        if request.loss is not None and not isinstance(request.loss, Objective):
            return super().differentiate(request)
        batch, clients, tensors = request.batch, len(request.batch), request.tensors()
        x, target = batch.data if batch.holds_features else self.model.module.split_batch(batch.data)
        activations, changes = self.activations(tensors, x), None
        if request.loss is not None:
            changes = StackedObjective(request.loss, batch, activations[self.head_start], activations[-1], target)
        with self.model.autocast():
            logged, delta, direct = self._loss(request, changes.shifted() if changes else activations[-1], target)
        delta, pull = changes.complete(delta, logged, request.scale) if changes else (delta, None)

        gradients: dict[str, Gradient] = {}
        trained = [i for i, own in enumerate(self.stages) if isinstance(own, tuple) and own[0] in request.part.names]
        for position in reversed(range(trained[0], len(self.stages)) if trained and delta is not None else ()):
            stage, x = self.stages[position], activations[position]
            if pull is not None and position + 1 == self.head_start:
                delta = delta + pull
            if not isinstance(stage, tuple):
                delta = _back_through(stage, x, delta)
                continue
            (weight, bias), dtype = stage, request.weights.params.dtype
            rows = delta.reshape(clients, -1, delta.shape[-1])
            if position in trained:
                gradients[weight] = Outer(rows.to(dtype), x.reshape(clients, -1, x.shape[-1]).to(dtype))
                if bias is not None:
                    gradients[bias] = rows.sum(1, dtype=dtype)
            if position > trained[0]:
                delta = torch.bmm(rows, tensors[weight].to(rows.dtype)).view(x.shape)
        for name, own in direct.items():
            gradients[name] = as_tensor(gradients[name]) + own if name in gradients else own
        return Result(gradients, logged, changes.outputs() if changes else {})

    def _loss(self, request: Request, output: Tensor, target: Any) -> tuple[dict[str, Tensor], Any, dict[str, Tensor]]:
        """What each client logged, and its loss's gradient for ``output`` and for any weights that it read."""
        rows, model = output.unflatten(0, (len(request.batch), -1)), self.model
        is_plain = model.module._loss_is_cross_entropy and output.dim() == 2
        if is_plain and isinstance(target, Tensor) and target.dim() == 2 and not target.is_floating_point():
            losses, delta = _cross_entropy(rows.to(request.weights.params.dtype), target.long(), request.scale)
            return {"loss": losses}, delta.to(output.dtype).reshape(output.shape), {}

        def loss(tensors: dict[str, Tensor], output: Tensor, target: Any) -> dict[str, Tensor]:
            model.bind(tensors)
            model.context.logged = {}
            return logged_means(model, request.batch.size, model.module.loss(output, target))

        leaves = leaves_of(request.tensors(), request.part)
        model.train(request.part)
        tensors, leaf = request.tensors() | leaves | request.weights.buffers, rows.detach().requires_grad_()
        with torch.enable_grad(), stacked(model, request.batch):
            logged = torch.vmap(loss)(tensors, leaf, target)
        direct = backward(request, logged, leaves | {"": leaf})
        return logged, direct.pop("").reshape(output.shape) if "" in direct else None, direct


def _linear(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """Each client's linear layer. With fewer outputs than a CPU's vectors hold, the transposed product is faster."""
    if bias is not None and rows.is_cpu and weight.shape[1] < min(_VECTOR_WIDTH, rows.shape[1]):
        return torch.baddbmm(bias[:, :, None], weight, rows.mT).mT.contiguous()
    return affine(rows, weight, bias)


def _cross_entropy(logits: Tensor, target: Tensor, scale: Tensor | None) -> tuple[Tensor, Tensor]:
    """Each client's mean cross-entropy, and its gradient: softmax minus one-hot, over the number of targets."""
    # A CPU takes the softmax of rows shorter than its vectors one value at a time, so few classes are laid crosswise.
    axis = 1 if logits.is_cpu and logits.shape[2] < _VECTOR_WIDTH else 2
    counted = (target != IGNORED_LABEL).unsqueeze(axis)
    index = target.unsqueeze(axis) * counted
    shares = counted / counted.sum((1, 2), keepdim=True, dtype=logits.dtype).clamp(min=1)
    log_softmax = logits.movedim(2, axis).log_softmax(axis)
    losses = -(log_softmax.gather(axis, index) * shares).sum((1, 2))
    shares = shares if scale is None else shares * scale.view(-1, 1, 1)
    return losses, log_softmax.exp_().mul_(shares).scatter_add_(axis, index, -shares).movedim(axis, 2)


def _forward(layer: nn.Module, x: Tensor) -> Tensor:
    return layer.forward(x.clone() if getattr(layer, "inplace", False) else x)


def _back_through(layer: nn.Module, x: Tensor, delta: Tensor) -> Tensor:
    if type(layer) is nn.ReLU:
        return relu_backward(delta, x)
    with torch.enable_grad():
        y = _forward(layer, x := x.detach().requires_grad_())
    return torch.autograd.grad(y, x, delta.to(y.dtype))[0]
