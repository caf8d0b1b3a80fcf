"""Plain PyTorch pieces, from which the tests write each rule out a second time."""

from copy import deepcopy

import torch
from torch.nn import functional as F

from tests.algorithms.networks import SGD, Network, samples, whole_batches
from tests.algorithms.quadratics import fit

DATA = samples()
DATA["a"] = DATA["a"][0], DATA["a"][1].clamp(max=1)  # This client lacks a class.
SIZES = [len(labels) for _, labels in DATA.values()]
START = Network().state_dict()
PARAMS = [name for name, _ in Network().named_parameters()]
ROUNDS, STEPS = 3, 2


def run(algorithm, model=None, rounds=ROUNDS, **options):
    return fit(algorithm, rounds, model or Network(), whole_batches(DATA), **options)


def network(*states, like=None):
    """A network in eval mode, with each of ``states`` loaded over the initial weights."""
    module = deepcopy(like) if like is not None else Network()
    for state in states:
        module.load_state_dict(state, strict=False)
    return module.eval()


def descend(module, loss, steps=STEPS, parameters=None, sgd=SGD):
    """The state after steps of a new optimizer on ``loss(module)``, in training mode."""
    optimizer = torch.optim.SGD(parameters or module.parameters(), **sgd)
    module.train()
    for _ in range(steps):
        module.zero_grad()
        loss(module).backward()
        optimizer.step()
    return deepcopy(module.state_dict())


def trained(state, client, steps=STEPS, sgd=SGD):
    x, y = DATA[client]
    return descend(network(state), lambda module: F.cross_entropy(module(x), y), steps, sgd=sgd)


def part(state, prefix):
    return {key: value for key, value in state.items() if key.startswith(prefix)}


def vector(state):
    return torch.cat([state[name].flatten() for name in PARAMS])


def with_vector(state, values):
    pieces = values.split([START[name].numel() for name in PARAMS])
    return state | {name: piece.view(START[name].shape) for name, piece in zip(PARAMS, pieces, strict=True)}


@torch.no_grad()
def class_means(state, client):
    x, y = DATA[client]
    features = network(state).body(x)
    return {label: features[y == label].mean(0) for label in y.unique().tolist()}


def predictions(trainer, client):
    return trainer.predict(client, torch.utils.data.TensorDataset(DATA[client][0]))


def assert_close(found, expected, tolerance=1e-10):
    torch.testing.assert_close(found, expected, rtol=0, atol=tolerance, check_dtype=False)


def assert_clients(trainer, expected):
    """Each client's weights, without those of a rule."""
    found = {client: {key: state[key] for key in expected[client]} for client, state in trainer.client_state_dicts()}
    assert_close(found, {client: dict(state) for client, state in expected.items()})
