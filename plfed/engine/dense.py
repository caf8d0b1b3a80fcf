"""A faster batched executor for stacks of linear layers, which never writes a weight gradient out."""

from copy import copy
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from plfed.client import overrides
from plfed.engine.binding import BoundModule
from plfed.engine.executors import Gradient, Outer, Request, Result, VmapExecutor, backward
from plfed.metrics import IGNORED_LABEL

# Layers without weights or randomness that treat each sample by itself.
_SAMPLEWISE = (
    *(nn.Identity, nn.Flatten, nn.ReLU, nn.ReLU6, nn.LeakyReLU, nn.ELU, nn.SELU, nn.GELU, nn.SiLU, nn.Mish),
    *(nn.Tanh, nn.Sigmoid, nn.Softplus, nn.Hardtanh, nn.Hardswish),
)

Stage = nn.Module | tuple[str, str | None]  # A linear layer stands as the names of its weight and bias.


def has_hooks(layer: nn.Module) -> bool:
    return bool(layer._forward_hooks or layer._forward_pre_hooks or layer._backward_hooks or "forward" in vars(layer))


def find_stages(model: BoundModule, roots: list[nn.Module]) -> list[Stage] | None:
    """The layers that ``roots`` run one after another, or ``None`` if they do anything else."""
    names = {
        (id(table), key): name
        for name, slot in model.layout.slots.items()
        for table, key in slot.places
        if slot.kind == "param"
    }
    stages: list[Stage] = []
    pending = roots[::-1]
    while pending:
        layer = pending.pop()
        if has_hooks(layer):
            return None
        if type(layer) is nn.Sequential:
            pending.extend(reversed(layer))
        elif type(layer) is nn.Linear:
            weight, bias = (names.get((id(layer._parameters), key)) for key in ("weight", "bias"))
            if weight is None or (bias is None) != (layer.bias is None):
                return None
            stages.append((weight, bias))
        elif type(layer) in _SAMPLEWISE and getattr(layer, "start_dim", 1) > 0:
            stages.append(twin := copy(layer))
            vars(twin)["inplace"] = False
        elif type(layer) is not nn.Dropout or layer.p:
            return None
    used = [name for stage in stages if isinstance(stage, tuple) for name in stage if name]
    return stages if len(used) == len(set(used)) else None


class DenseExecutor(VmapExecutor):
    """Runs a cohort's linear layers as batched matrix products. Autograd sees the activations alone."""

    def __init__(self, model: BoundModule, stages: list[Stage]) -> None:
        super().__init__(model)
        self.stages = stages
        self._own_loss = bool(overrides(model.module, "loss"))

    def differentiate(self, request: Request) -> Result:
        if request.loss is not None:
            return super().differentiate(request)
        batch, trained = request.batch, request.part.names
        tensors = request.weights.part.split(request.weights.params)
        x, target = batch.data if batch.holds_features else self.model.module.split_batch(batch.data)
        x = x.flatten(0, 1)
        inputs: dict[str, tuple[Tensor, str | None]] = {}
        results: dict[str, Tensor] = {}
        self.model.train(request.part)
        with torch.enable_grad(), self.model.precision.autocast(self.model.device):
            for stage in self.stages:
                if not isinstance(stage, tuple):
                    x = stage.forward(x)
                    continue
                weight, bias = stage
                rows = x.reshape(len(batch), -1, x.shape[-1])
                matrix = tensors[weight].mT
                y = torch.bmm(rows, matrix) if bias is None else torch.baddbmm(tensors[bias].unsqueeze(1), rows, matrix)
                if weight in trained:
                    inputs[weight], results[weight] = (rows.detach(), bias), y.requires_grad_()
                x = y.view(*x.shape[:-1], -1)
            logged = self._losses(x, target, len(batch))

        gradients: dict[str, Gradient] = {}
        dtype = request.weights.params.dtype
        for weight, delta in backward(request, logged, results).items():
            rows, bias = inputs[weight]
            gradients[weight] = Outer(delta := delta.to(dtype), rows.to(dtype))
            if bias is not None:
                gradients[bias] = delta.sum(1)
        return Result(gradients, logged)

    def _losses(self, output: Tensor, target: Any, clients: int) -> dict[str, Tensor]:
        if not self._own_loss and target.dim() == 2:
            losses = F.cross_entropy(output, target.flatten(), reduction="none").view(clients, -1)
            return {"loss": losses.sum(1) / (target != IGNORED_LABEL).sum(1)}

        def loss(output: Tensor, target: Any) -> dict[str, Tensor]:
            self.model.context.logged = {}
            return self._logged(self.model.module.loss(output, target))

        return self._vmap(loss, output.unflatten(0, (clients, -1)), target)
