"""FedAvg and FedPer in NumPy: one full-batch step a round, of a classifier with one hidden layer of ReLUs."""

import numpy as np
import torch


def step(weights, dataset, lr):
    x, y = (torch.stack([torch.as_tensor(sample[i]) for sample in dataset]).numpy() for i in (0, 1))
    names = sorted(weights)
    b1, w1, b2, w2 = (weights[name] for name in names)
    hidden = np.maximum(x @ w1.T + b1, 0)
    exponentials = np.exp(hidden @ w2.T + b2)
    errors = (exponentials / exponentials.sum(1, keepdims=True) - np.eye(len(b2))[y]) / len(y)
    back = errors @ w2 * (hidden > 0)
    gradients = back.sum(0), back.T @ x, errors.sum(0), errors.T @ hidden
    return {name: weights[name] - lr * gradient for name, gradient in zip(names, gradients, strict=True)}


def federated(start, datasets, rounds, lr, personal="nothing", omitted=()):
    """Each client's model. Names that start with ``personal`` stay at home. ``omitted`` has (round, client) pairs."""
    models = {client: {name: tensor.numpy() for name, tensor in start.items()} for client in datasets}
    for round in range(1, rounds + 1):
        present = [client for client in datasets if (round, client) not in omitted]
        models |= {client: step(models[client], datasets[client], lr) for client in present}
        for name in (name for name in start if not name.startswith(personal)):
            mean = np.average([models[c][name] for c in present], 0, [len(datasets[c]) for c in present])
            models = {client: own | {name: mean} for client, own in models.items()}
    return {client: {name: torch.from_numpy(value) for name, value in own.items()} for client, own in models.items()}
