"""A module's own training loss, with the changes that algorithms make to it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from plfed.client import ClientModule
from plfed.engine.model.heads import HeadWatcher, run_head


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
