"""What a researcher writes by hand: a deep copy, a DataLoader and an optimizer for each client, then a mean."""

from copy import deepcopy
from itertools import islice

import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader


class PlainLoop:
    def __init__(self, network, clients, batch_size, device):
        self.model = nn.Sequential(deepcopy(network.body), deepcopy(network.head)).to(device)
        self.network, self.clients, self.batch_size, self.device = network, clients, batch_size, device
        self.heads = {}

    def batches(self, dataset):
        for inputs, labels in DataLoader(dataset, self.batch_size, shuffle=True):
            yield inputs.to(self.device), labels.to(self.device)

    def train(self, model, part, dataset, epochs):
        model.requires_grad_(False)
        part.requires_grad_(True)
        optimizer = self.network.optimizer(part.parameters(), **self.network.options)
        for _ in range(epochs):
            for inputs, labels in self.batches(dataset):
                optimizer.zero_grad()
                F.cross_entropy(model(inputs), labels).backward()
                optimizer.step()

    def average(self, part, states):
        sizes = [len(dataset) for dataset in self.clients.values()]
        total = sum(sizes)
        part.load_state_dict(
            {key: sum(s[key] * (n / total) for s, n in zip(states, sizes, strict=True)) for key in states[0]}
        )

    def fedavg(self):
        states = []
        for dataset in self.clients.values():
            local = deepcopy(self.model)
            self.train(local, local, dataset, epochs=1)
            states.append(local.state_dict())
        self.average(self.model, states)

    def fedrep(self):
        states = []
        for client, dataset in self.clients.items():
            local = deepcopy(self.model)
            local[1] = self.heads.setdefault(client, local[1])
            self.train(local, local[1], dataset, epochs=10)
            self.train(local, local[0], dataset, epochs=1)
            states.append(local[0].state_dict())
        self.average(self.model[0], states)

    def pfedme(self, lam=15, inner_lr=0.01):
        states = []
        for dataset in self.clients.values():
            local, personal = deepcopy(self.model), deepcopy(self.model)
            pairs = list(zip(local.parameters(), personal.parameters(), strict=True))
            optimizer = torch.optim.SGD(personal.parameters(), lr=inner_lr)
            for inputs, labels in islice(self.batches(dataset), 20):
                for _ in range(5):
                    optimizer.zero_grad()
                    F.cross_entropy(personal(inputs), labels).backward()
                    for w, v in pairs:
                        v.grad += lam * (v.data - w.data)
                    optimizer.step()
                for w, v in pairs:
                    w.data -= self.network.options["lr"] * lam * (w.data - v.data)
            states.append(local.state_dict())
        self.average(self.model, states)
