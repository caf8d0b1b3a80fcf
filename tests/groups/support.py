"""Two small architectures on three clients, and a plain PyTorch loop over them."""

from copy import deepcopy

import torch
from torch import nn

from plfed import ClientModule, FederatedTrainer
from plfed.models import ModelGroup
from tests.algorithms.networks import samples, whole_batches

DATA = samples()
DATA["a"] = DATA["a"][0], DATA["a"][1].clamp(max=1)  # This client lacks a class.
SIZES = {client: len(labels) for client, (_, labels) in DATA.items()}
ROUNDS, STEPS = 3, 2


class Net(ClientModule):
    def __init__(self, *widths, classes=3):
        super().__init__()
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(len(widths))
            pairs = zip((4, *widths), widths, strict=False)
            self.body = nn.Sequential(*(layer for pair in pairs for layer in (nn.Linear(*pair), nn.Tanh())))
            self.head = nn.Linear(widths[-1], classes)
        self.double()


def group(**options):
    """The clients a and c get the first member."""
    return ModelGroup([Net(5), Net(7, 5)], **options)


def fit(model, algorithm, rounds=ROUNDS, data=None, ckpt_path=None, **options):
    quiet = {"enable_progress_bar": False} if "run_dir" in options else {"barebones": True}
    trainer = FederatedTrainer(rounds, accelerator="cpu", **{"precision": "64-true"} | quiet | options)
    trainer.fit(model, data or whole_batches(DATA), algorithm, ckpt_path)
    return trainer


def start(model, algorithm):
    """Each client's module before any training, and that run."""
    trainer = fit(model, algorithm, 0)
    members = trainer.client_models().simulation.members
    modules = {client: deepcopy(members[name].module).double() for client, name in zip(DATA, "010", strict=True)}
    return modules, trainer


def descend(module, loss):
    optimizer = torch.optim.SGD(module.parameters(), lr=0.05)
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss().backward()
        optimizer.step()


def average(parts, weights):
    """Make each of ``parts`` their weighted mean."""
    states = [part.state_dict() for part in parts]
    mean = {key: sum(w * s[key] for s, w in zip(states, weights, strict=True)) / sum(weights) for key in states[0]}
    for part in parts:
        part.load_state_dict(mean)


@torch.no_grad()
def by_class(values, y):
    return {label: values[y == label].mean(0) for label in y.unique().tolist()}


def mean_by_class(sent):
    return {c: torch.stack([own[c] for own in sent if c in own]).mean(0) for c in sorted(set().union(*sent))}


def assert_clients(trainer, modules):
    for client, module in modules.items():
        found, expected = trainer.client_state_dict(client), dict(module.state_dict())
        torch.testing.assert_close({key: found[key] for key in expected}, expected, rtol=0, atol=1e-9)
