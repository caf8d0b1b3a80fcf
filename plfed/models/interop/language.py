"""The loss and the scores of a causal language model. Labels are the input's ids, with -100 where nothing is learnt."""

from operator import itemgetter
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F
from torchmetrics import Metric

from plfed.client import ClientModule
from plfed.metrics import IGNORED_LABEL
from plfed.utils.internals import tree_map_only

SCORED_AT_ONCE = 1024  # Tokens. Each has a logit for every word of the vocabulary.


def token_losses(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The loss of predicting each next token, and whether it counts, both ``[texts, tokens]``."""
    following = F.pad(labels[:, 1:], (0, 1), value=IGNORED_LABEL).long()
    losses = F.cross_entropy(logits.flatten(0, 1), following.flatten(), reduction="none")
    return losses.view_as(following), following != IGNORED_LABEL


def next_token_loss(logits: Tensor, labels: Tensor) -> Tensor:
    """The mean over a batch's tokens. A batch with none to learn has no gradient."""
    losses, counted = token_losses(logits, labels)
    return losses.sum() / counted.sum().clamp(min=1)


def score_tokens(module: ClientModule, batch: Any, batch_idx: int = 0) -> dict[str, Any]:
    """A scoring step for :func:`token_metrics`, which holds the logits of a few texts at a time."""
    inputs, labels = module.split_batch(batch)
    pieces, step = [], max(1, SCORED_AT_ONCE // labels.shape[1])
    for start in range(0, len(labels), step):
        rows = slice(start, start + step)
        own = tree_map_only(Tensor, itemgetter(rows), inputs)
        pieces.append(token_losses(module(own), labels[rows]))
    losses, counted = map(torch.cat, zip(*pieces, strict=True))
    return {"output": losses, "target": counted}


class TokenLoss(Metric):
    """The mean loss of a token, whichever text or batch it is in."""

    higher_is_better = False
    full_state_update = False
    total: Tensor
    tokens: Tensor

    def __init__(self) -> None:
        super().__init__()
        self.add_state("total", torch.tensor(0.0), dist_reduce_fx="sum")
        self.add_state("tokens", torch.tensor(0), dist_reduce_fx="sum")

    def update(self, losses: Tensor, counted: Tensor) -> None:
        self.total += (losses.to(self.total) * counted).sum()
        self.tokens += counted.sum().long()

    def compute(self) -> Tensor:
        return self.total / self.tokens


class Perplexity(TokenLoss):
    """exp(Σ token losses / Σ tokens).

    >>> metric = Perplexity()
    >>> metric.update(torch.tensor([[2.0, 1, 1], [8, 8, 8]]).log(), torch.tensor([[1, 0, 0], [1, 1, 1]]))
    >>> round(metric.compute().log2().item(), 4)
    2.5
    """

    def compute(self) -> Tensor:
        return super().compute().exp()


def token_metrics() -> dict[str, Metric]:
    return {"perplexity": Perplexity(), "loss": TokenLoss()}
