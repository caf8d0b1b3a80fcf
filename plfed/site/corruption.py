"""Simulated attackers."""

from typing import Any, Literal

import torch
from torch.utils.data import Dataset, StackDataset, TensorDataset

from plfed.core.channels import Transfer
from plfed.core.weights import Weights
from plfed.data import FederatedDataModule
from plfed.data.clients import TARGET_KEYS, tensor_rows
from plfed.utils.checks import check_choice, check_range
from plfed.utils.configured import Configured
from plfed.utils.seeding import numpy_generator, torch_generator


class Corruption(Configured):
    """Simulated corrupt clients (Li et al., 2021). Scores then cover the benign clients alone.

    A fixed random share of the clients has its training labels poisoned once: flipped for two classes, and redrawn
    uniformly for more.

    Args:
        fraction: The share of the clients that are corrupt.
        attack: What they send: with ``labels``, the update that results; with ``noise``, normal noise with the spread
            of that update; with ``replacement``, that update times the number of clients in the round.
    """

    def __init__(self, fraction: float = 0.2, attack: Literal["labels", "noise", "replacement"] = "labels") -> None:
        self.fraction = check_range("fraction", fraction, 0, 1)
        self.attack = check_choice("attack", attack, ("labels", "noise", "replacement"))


class Attackers:
    """The corrupt clients of one run."""

    def __init__(self, corruption: Corruption, data: FederatedDataModule, seed: int, initial: Weights) -> None:
        self._initial = initial
        total = len(data.clients.train)
        count = min(int(corruption.fraction * total + 0.5), total - 1)
        self.clients = frozenset(numpy_generator(seed, "corrupt").permutation(total)[:count].tolist())
        self._attack, self._seed, self._classes = corruption.attack, seed, data.info.num_classes or 0
        if not self._classes:
            raise ValueError("Corrupt clients poison class labels, and this data has none. Remove `corruption`.")

    def poison(self, client: str, dataset: Any) -> Any:
        """``dataset`` with poisoned labels, which are the same at every visit."""
        if (rows := tensor_rows(dataset)) is None:
            return _Poisoned(dataset, self, client)
        columns = rows.sample([column if rows.index is None else column[rows.index] for column in rows.columns])
        columns = self.relabel(columns, client)
        return StackDataset(**columns) if rows.keys else TensorDataset(*columns)

    def relabel(self, sample: Any, *key: int | str) -> Any:
        name = next(name for name in TARGET_KEYS if name in sample) if isinstance(sample, dict) else -1
        labels = torch.as_tensor(sample[name])
        drawn = torch.randint(self._classes, labels.shape, generator=torch_generator(self._seed, "poison", *key))
        labels = 1 - labels if self._classes == 2 else drawn.to(labels)
        return {**sample, name: labels} if isinstance(sample, dict) else (*sample[:-1], labels)

    def send(self, transfer: Transfer) -> None:
        """Replace the corrupt clients' weights. An update is measured from what was sent, or else from the start."""
        if self._attack == "labels" or self.clients.isdisjoint(transfer.members):
            return
        corrupt = torch.tensor([[c in self.clients] for c in transfer.members], device=self._initial.params.device)
        for key, weights in transfer.upload.items():
            if isinstance(weights, Weights):
                start = transfer.start_of(key) or self._initial.select(weights.part)
                update = weights - start
                if self._attack == "replacement":
                    update = transfer.asked * update
                else:
                    noise = transfer.cohort.noise(update.shape[1:], f"attack/{key}")
                    update = update.std(1, correction=0, keepdim=True) * noise
                transfer.upload[key] = weights.with_params(torch.where(corrupt, start.params + update, weights.params))


class _Poisoned(Dataset[Any]):
    def __init__(self, dataset: Any, attackers: Attackers, client: str) -> None:
        self.dataset, self.attackers, self.client = dataset, attackers, client

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.attackers.relabel(self.dataset[index], self.client, index)
