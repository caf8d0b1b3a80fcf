"""A module's own training loss, with the changes that algorithms make to it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plfed.client import ClientModule
from plfed.core.batches import Batch
from plfed.training.module.heads import HeadWatcher, run_head


class Features(NamedTuple):
    """The data of a batch on which the body has been run already."""

    features: Tensor
    target: Tensor


class Evaluation(NamedTuple):
    """What a model made of some samples. Each has the samples' dimensions first.

    Attributes:
        features: The head's input, flattened to D values a sample.
        logits: The head's output.
        target: The samples' targets.
    """

    features: Tensor
    logits: Tensor
    target: Tensor

    @property
    def labels(self) -> Tensor:
        """A classifier's targets as class indices that can index a tensor."""
        return self.target.reshape(self.logits.shape[:-1]).long()


@dataclass(frozen=True)
class Objective:
    """A ``loss=`` that is the module's ``training_step``, changed by a penalty and by two of a batch's ``extras``.

    The extra ``shift``, ``[clients, 1 or size, classes]``, is added to the logits that the step sees. The extra
    ``sample_weights``, ``[clients, size]``, multiplies each sample's share of the step's gradient.

    Attributes:
        penalty: ``penalty(seen, **other_extras)`` gives a number that is added to one client's loss. ``seen`` is the
            :class:`Evaluation` of its batch. It is logged as ``train/penalty``, and left out of ``train/loss``.
        keep: Whether ``batch.outputs`` gets the ``features``, ``logits`` and ``target``, once the step is taken.
    """

    penalty: Callable[..., Tensor] | None = None
    keep: bool = False

    def __call__(self, module: ClientModule, data: Any, index: int = 0, /, **extras: Tensor) -> dict[str, Tensor]:
        shift, weights = extras.pop("shift", None), extras.pop("sample_weights", None)
        with HeadWatcher(module, lambda _, logits: _changed(logits, shift, weights)) as head:
            if isinstance(data, Features):
                returned = module.loss(run_head(module, data.features), data.target)
            else:
                returned = module.training_step(data, index)
        if (loss := returned.get("loss") if isinstance(returned, Mapping) else returned) is None:
            return {}
        head.require_one_call()
        if self.penalty is None and not self.keep:
            return {"loss": loss}
        seen = evaluation(head, data.target if isinstance(data, Features) else module.split_batch(data)[1])
        if self.penalty is not None:
            with torch.autocast(loss.device.type, enabled=False):
                module.log("penalty", penalty := self.penalty(seen, **extras))
            loss = loss + (penalty - penalty.detach())
        return {"loss": loss, **(seen._asdict() if self.keep else {})}


class StackedObjective:
    """An :class:`Objective` for an executor that has a whole batch's features and logits, client after client."""

    def __init__(self, objective: Objective, batch: Batch, features: Tensor, logits: Tensor, target: Tensor) -> None:
        self._objective, self._extras, self._given = objective, dict(batch.extras), (features, logits)
        self._shift, self._weights = self._extras.pop("shift", None), self._extras.pop("sample_weights", None)
        self._seen = stacked_evaluation(features, logits, target, len(batch))

    def shifted(self) -> Tensor:
        """The logits that the module's loss sees."""
        return self._given[1] if self._shift is None else (self._seen.logits + self._shift).flatten(0, 1)

    def complete(self, delta: Tensor, logged: dict[str, Tensor], scale: Tensor | None) -> tuple[Tensor, Tensor | None]:
        """From the loss's gradient for the logits, the objective's for the logits and for the features."""
        (features, logits), penalty, pull = self._given, self._objective.penalty, None
        delta = torch.zeros_like(logits) if delta is None else delta
        if self._weights is not None:
            delta = delta * self._weights.reshape(-1, *[1] * (delta.dim() - 1))
        if penalty is not None:
            leaves = [tensor.detach().requires_grad_() for tensor in self._seen[:2]]
            with torch.enable_grad():
                seen = Evaluation(leaves[0], leaves[1], self._seen.target)
                values = torch.vmap(lambda own, extras: penalty(own, **extras))(seen, self._extras)
            logged["penalty"] = values.detach()
            if values.requires_grad:
                seeds = torch.ones_like(values) if scale is None else scale
                pull, push = torch.autograd.grad(values, leaves, seeds, allow_unused=True)
                pull = None if pull is None else pull.reshape(features.shape).to(features.dtype)
                delta = delta if push is None else delta + push.flatten(0, 1)
        return delta.to(logits.dtype), pull

    def outputs(self) -> dict[str, Tensor]:
        return self._seen._asdict() if self._objective.keep else {}


def stacked_evaluation(features: Tensor, logits: Tensor, target: Tensor, clients: int) -> Evaluation:
    """The evaluation, with a row a client, of features and logits whose clients follow one another."""
    logits = logits.unflatten(0, (clients, -1)).to(torch.promote_types(logits.dtype, torch.float32))
    return Evaluation(features.reshape(*logits.shape[:2], -1).to(logits.dtype), logits, target)


def evaluation(head: HeadWatcher, target: Tensor) -> Evaluation:
    """What ``head`` saw, in at least float32. Where its input is no tensor, D is 0."""
    logits = head.logits.to(torch.promote_types(head.logits.dtype, torch.float32))
    if not isinstance(head.features, Tensor):
        return Evaluation(logits.new_zeros(len(logits), 0), logits, target)
    return Evaluation(head.features.reshape(len(head.features), -1).to(logits.dtype), logits, target)


def _changed(logits: Tensor, shift: Tensor | None, weights: Tensor | None) -> Tensor:
    if weights is not None:  # The value stays, and each sample's gradient is scaled, whatever loss follows.
        logits = logits.detach() + weights.reshape(-1, *[1] * (logits.dim() - 1)) * (logits - logits.detach())
    return logits if shift is None else logits + shift
