"""Everything that a run leads to, in a form that can be compared."""

import logging
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import Tensor

from plfed.trainer import FederatedTrainer
from plfed.training.module.rules import PREFIX as RULE_PREFIX

Outcome = dict[str, Tensor]


@contextmanager
def quietly() -> Iterator[None]:
    """Hide what a run reports. The checks provoke warnings on purpose, such as that for a batch of one sample."""
    log = logging.getLogger("plfed")
    level = log.level
    log.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        log.setLevel(level)


def outcome_of(trainer: FederatedTrainer) -> Outcome:
    """The tensors of the server's model and of each client's, and each round's traffic and training figures."""
    states = trainer.client_state_dicts()
    clients = {f"client {client}: {key}": tensor for client, state in states for key, tensor in state.items()}
    outcome = {f"server: {key}": tensor for key, tensor in trainer.global_state_dict().items()}
    for share in trainer.ranks.gather(clients):
        outcome |= share
    for row in trainer.history:
        for name in (name for name in row if name.startswith(("bytes_", "train/"))):
            outcome[f"round {row['round']}: {name}"] = torch.tensor(row[name], dtype=torch.float64)
    return outcome


def client_weights(outcome: Outcome) -> Tensor:
    """All the floating-point values of all the clients' weights, as one vector."""
    keys = sorted(key for key, value in outcome.items() if key.startswith("client") and value.is_floating_point())
    return torch.cat([outcome[key].flatten().double() for key in keys if RULE_PREFIX not in key])


def require(condition: object, complaint: str) -> None:
    """An ``assert`` that ``python -O`` keeps."""
    if not condition:
        raise AssertionError(complaint)


def require_same(found: Mapping[str, Tensor], expected: Mapping[str, Tensor], tolerance: float, complaint: str) -> None:
    """``complaint`` has a ``{}`` for the first difference."""
    if lone := sorted(found.keys() ^ expected.keys()):
        raise AssertionError(complaint.format(f"only one has {lone[:3]}"))
    for key, value in expected.items():
        if not torch.allclose(found[key], value, rtol=tolerance, atol=tolerance):
            raise AssertionError(complaint.format(f"`{key}` differs by {(found[key] - value).abs().max():.2g}"))
