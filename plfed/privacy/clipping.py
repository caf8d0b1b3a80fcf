"""Each sample's gradient, and the sum of those gradients once they are clipped."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

from plfed.core.weights import Weights
from plfed.training.batching.stack import Grouped
from plfed.training.dense import DenseExecutor
from plfed.training.executors import Executor, Request, Result, backward, leaves_of, logged_means, stacked
from plfed.training.optimization.steppers import Gradient, Outer, as_tensor


class PerSampleDense(DenseExecutor):
    """The batched pass through a stack of linear layers, in which each sample has a loss of its own.

    A sample's weight gradient is the outer product of two vectors, so it is never written out.
    """

    def per_sample(self, request: Request) -> Result:
        """Gradients and losses with a row for each sample of each client."""
        result, gradients = self.differentiate(request), dict[str, Gradient]()
        for weight, bias in (stage for stage in self.stages if isinstance(stage, tuple)):
            if isinstance(outer := result.gradients.get(weight), Outer):
                delta, inputs = (
                    factor.reshape(len(request.batch) * request.batch.size, -1, factor.shape[2]) for factor in outer
                )
                shift = delta[:, 0] if delta.shape[1] == 1 else delta.sum(1)
                gradients |= {weight: Outer(delta, inputs)} | ({} if bias is None else {bias: shift})
        return Result({name: g for name, g in gradients.items() if name in request.part.names}, result.logged)

    def _loss(self, request: Request, output: Tensor, target: Any) -> tuple[dict[str, Tensor], Any, dict[str, Tensor]]:
        model, shape = self.model, (len(request.batch), request.batch.size)
        if model.module._loss_is_cross_entropy and output.dim() == target.dim() == 2 and not target.is_floating_point():
            samples = replace(request.batch, rows=slice(0, len(output)), size=1)
            return super()._loss(replace(request, batch=samples), output, target.reshape(-1, 1))

        def loss(output: Tensor, target: Tensor) -> dict[str, Tensor]:
            model.context.logged = {}
            return logged_means(model, 1, model.module.loss(output.unsqueeze(0), target.unsqueeze(0)))

        def losses(tensors: dict[str, Tensor], outputs: Tensor, targets: Tensor) -> dict[str, Tensor]:
            model.bind(tensors)
            return torch.vmap(loss)(outputs, targets)

        leaves, leaf = leaves_of(request.tensors(), request.part), output.unflatten(0, shape).detach().requires_grad_()
        model.train(request.part)
        with torch.enable_grad(), stacked(model):
            logged = torch.vmap(losses)(request.tensors() | leaves | request.weights.buffers, leaf, target)
        found = backward(request, logged, leaves | {"": leaf})
        if found.keys() != {""}:
            raise NotImplementedError("The loss depends on the weights other than through the output.")
        return logged, found[""].reshape(output.shape), {}


def per_sample(
    executor: Executor, request: Request, owners: Tensor, slots: Tensor, width: int
) -> tuple[Grouped, Result]:
    """Differentiate a batch whose rows are single samples, each with the weights of its client among ``owners``."""
    weights, tensors = request.weights, request.tensors()
    linear = {
        n: own for n, own in tensors.items() if own.dim() == 3 and weights.part.slots[n].traits["class"] == "Linear"
    }
    buffers = {name: buffer.index_select(0, owners) for name, buffer in weights.buffers.items()}
    apart = replace(request, weights=Weights(weights.part, weights.params, {n: b.clone() for n, b in buffers.items()}))
    apart.memo["grouped"] = grouped = Grouped(linear, slots, width)
    apart.memo["tensors"] = {
        name: own[:1].expand(len(owners), -1, -1) if name in linear else own.index_select(0, owners)
        for name, own in tensors.items()
    }
    result = executor.differentiate(apart)
    if not all(torch.equal(buffer, apart.weights.buffers[name]) for name, buffer in buffers.items()):
        raise NotImplementedError("A buffer follows the data.")
    return grouped, result


class WeightedMeans(TorchFunctionMode):
    """Notices a loss that divides by its class weights' sum. For a single sample, that cancels the weight."""

    found = False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss) and kwargs.get("weight") is not None:
            self.found |= kwargs.get("reduction") == "mean" and args[1].numel() == 1
        return func(*args, **kwargs)


def add_clipped(
    totals: Mapping[str, Tensor], gradients: Mapping[str, Gradient], shares: Tensor, clip_norm: float
) -> None:
    """Add Σ_i share_i g_i min(1, C / ‖g_i‖) to each client's row of ``totals``. What is not finite counts as zero.

    ``shares`` is ``[clients, samples]``, and ``gradients`` have a row for each of its entries.
    """
    if not gradients:
        return
    gradients = {
        name: g if isinstance(g, Outer) and g.delta.shape[1] == 1 else as_tensor(g) for name, g in gradients.items()
    }
    norms = torch.stack([_norms(gradient) for gradient in gradients.values()]).norm(dim=0)
    factors = (clip_norm / norms.clamp(min=clip_norm)).nan_to_num_(0).view_as(shares).mul_(shares)
    for name, gradient in gradients.items():
        if isinstance(gradient, Outer):
            delta, inputs = (factor.reshape(*shares.shape, -1).nan_to_num(0, 0, 0) for factor in gradient)
            totals[name].baddbmm_(delta.mul_(factors.unsqueeze(2)).mT, inputs)
        else:
            rows = gradient.reshape(*shares.shape, -1).nan_to_num(0, 0, 0)
            totals[name].add_(torch.bmm(factors.unsqueeze(1), rows).view_as(totals[name]))


def _norms(gradient: Gradient) -> Tensor:
    if isinstance(gradient, Outer):
        return _norms(gradient.delta) * _norms(gradient.inputs)
    return gradient.reshape(len(gradient), -1).norm(dim=1)
