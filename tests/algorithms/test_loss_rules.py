"""The algorithms that change a client's loss, against loops in plain PyTorch."""
# ruff: noqa: B023 (each loss is used within the turn of the loop that defines it)

import math

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from plfed import algorithms as a
from plfed.algorithms.fedcp import squared_mmd
from plfed.algorithms.fml import distillation
from plfed.algorithms.moon import MOONClient
from plfed.models import FedCPModel, FENDAModel, GPFLModel
from tests.algorithms.networks import SGD, Network, mean
from tests.algorithms.plain import (
    DATA,
    ROUNDS,
    SIZES,
    START,
    STEPS,
    assert_clients,
    assert_close,
    class_means,
    descend,
    network,
    part,
    predictions,
    run,
)

pytestmark = pytest.mark.filterwarnings("ignore:.*only the layers")


def around(kind):
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(2)
        return kind(Network(), input_shape=[4], num_classes=3, **SGD).double()


def test_fedproto():
    models, prototypes = dict.fromkeys(DATA, START), {}
    for _ in range(ROUNDS):
        for client, (x, y) in DATA.items():

            def loss(module):
                z = module.body(x)
                wanted = torch.stack(
                    [prototypes.get(int(label), own.detach()) for own, label in zip(z, y, strict=True)]
                )
                return F.cross_entropy(module.head(z), y) + 0.7 * F.mse_loss(z, wanted)

            models[client] = descend(network(models[client]), loss)
        means = [class_means(models[client], client) for client in DATA]
        prototypes = {label: torch.stack([own[label] for own in means if label in own]).mean(0) for label in range(3)}

    trainer = run(a.FedProto(0.7, steps=STEPS))
    assert_clients(trainer, models)
    for client, (x, _) in DATA.items():
        distances = torch.cdist(network(models[client]).body(x), torch.stack(list(prototypes.values())))
        assert_close(predictions(trainer, client), -distances.square())
    assert_close(predictions(run(a.FedProto(0.7, "head", steps=STEPS)), "b"), network(models["b"])(DATA["b"][0]))


def test_fedprotos_penalty_skips_a_class_without_a_prototype():
    message = {"prototypes": torch.zeros(2, 2), "known": torch.tensor([True, False])}
    penalties = [
        a.alignment(message, 3).penalty(
            a.Evaluation(torch.tensor([[1.0, 2]]), torch.zeros(1, 2), torch.tensor([label]))
        )
        for label in (0, 1)
    ]
    assert penalties == [2.5 * 3, 0]


def deep_head():
    module = Network()
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(1)
        module.head = nn.Sequential(nn.Linear(5, 4), nn.Tanh(), nn.Linear(4, 3)).double()
    return module


@pytest.mark.parametrize("make", [Network, deep_head])
def test_fedrod(make):
    w, heads = make().state_dict(), {client: make().head for client in DATA}
    for _ in range(ROUNDS):
        states = []
        for client, (x, y) in DATA.items():
            second = torch.optim.SGD(heads[client].parameters(), **SGD)

            def loss(module):
                logits = module.head(z := module.body(x))
                second.zero_grad()
                F.cross_entropy(logits.detach() + heads[client](z.detach()), y).backward()
                second.step()
                return F.cross_entropy(logits + y.bincount(minlength=3).double().log(), y)

            states.append(descend(network(w, like=make()), loss))
        w = mean(states, SIZES)

    trainer, shared = run(a.FedRoD(steps=STEPS), make()), network(w, like=make())
    assert_close(trainer.global_state_dict(), w)
    for client, (x, _) in DATA.items():
        assert_close(predictions(trainer, client), shared(x) + heads[client](shared.body(x)))


def test_fedlc():
    w = START
    for _ in range(ROUNDS):
        states = []
        for x, y in DATA.values():
            margins = torch.tensor(
                [2 * (int((y == label).sum()) or 1e-8) ** -0.25 for label in range(3)], dtype=x.dtype
            )
            states.append(descend(network(w), lambda module: F.cross_entropy(module(x) - margins, y)))
        w = mean(states, SIZES)
    assert_clients(run(a.FedLC(2, 1e-8, steps=STEPS)), dict.fromkeys(DATA, w))


def test_moon():
    w, last = START, {}
    for _ in range(ROUNDS):
        for client, (x, y) in DATA.items():
            z_w, z_old = (network(state).body(x).detach() for state in (w, last.get(client, w)))

            def loss(module):
                z = module.body(x)
                similarities = torch.stack([F.cosine_similarity(z, z_w), F.cosine_similarity(z, z_old)], 1) / 0.4
                return F.cross_entropy(module.head(z), y) + 3 * F.cross_entropy(similarities, torch.zeros_like(y))

            last[client] = descend(network(w), loss)
        w = mean(list(last.values()), SIZES)
    assert_clients(run(a.MOON(3, 0.4, steps=STEPS)), dict.fromkeys(DATA, w))


def test_fml():
    def mutual(module, x, y, teacher, weight):
        logits = module.train()(x)
        divergence = F.kl_div(logits.log_softmax(1), teacher, reduction="batchmean")
        return weight * F.cross_entropy(logits, y) + (1 - weight) * divergence

    own, w = {client: network() for client in DATA}, START
    for _ in range(ROUNDS):
        states = []
        for client, (x, y) in DATA.items():
            pair = own[client], network(w)
            optimizer = torch.optim.SGD([p for module in pair for p in module.parameters()], **SGD)
            for _ in range(STEPS):
                p_v, p_w = (module.eval()(x).softmax(1).detach() for module in pair)
                optimizer.zero_grad()
                (mutual(pair[0], x, y, p_w, 0.3) + mutual(pair[1], x, y, p_v, 0.8)).backward()
                optimizer.step()
            states.append(pair[1].state_dict())
        w = mean(states, [1, 1, 1])
    trainer = run(a.FML(0.3, 0.8, steps=STEPS))
    assert_clients(trainer, {client: module.state_dict() for client, module in own.items()})
    assert_close(trainer.global_state_dict(), w)


def test_values_worked_out_by_hand():
    seen = a.Evaluation(torch.tensor([[2.0, 0]]), torch.zeros(1, 2), torch.tensor([0]))
    contrast = MOONClient(a.Work(epochs=1), 1, 0.5).contrast(seen, away=torch.tensor([[-1.0, 1]]))
    taught = math.log(2) / 2 + distillation(0.5).penalty(seen, teacher=torch.tensor([[0.75, 0.25]]).log())
    distance = squared_mmd(torch.tensor([[0.0]]), torch.tensor([[2.0]]))
    assert [contrast, taught, distance] == pytest.approx([0.126928, 0.411980, 0.880938], abs=1e-6)


def test_fenda():
    model = around(FENDAModel)
    start = model.state_dict()
    assert not torch.equal(start["body.encoder.0.0.weight"], start["head.0.encoder.0.0.weight"])
    body, own = {}, dict.fromkeys(DATA, start)
    for _ in range(ROUNDS):
        for client, (x, y) in DATA.items():

            def loss(module):
                return F.cross_entropy(
                    module.head[1](torch.cat([module.head[0].encoder(x), module.body.encoder(x)], 1)), y
                )

            own[client] = descend(network(own[client], body, like=model), loss)
        body = mean([part(state, "body") for state in own.values()], SIZES)
    assert_clients(run(a.FENDA(steps=STEPS), model), {client: state | body for client, state in own.items()})


def test_fenda_without_a_private_body_is_fedper():
    class Nothing(nn.Module):
        def forward(self, inputs):
            return inputs[:, :0]

    model = FENDAModel(Network(), Nothing(), input_shape=[4], num_classes=3, **SGD).double()
    model.body.encoder[0].load_state_dict(Network().body.state_dict())
    model.head[1].load_state_dict(Network().head.state_dict())
    assert_close(predictions(run(a.FENDA(), model), "a"), predictions(run(a.FedPer()), "a"))


def test_gpfl():
    def conditioned(body, z, context):
        return F.relu(z * (body.gamma(context) + 1) + body.beta(context))

    model = around(GPFLModel)
    body, own = part(model.state_dict(), "body"), dict.fromkeys(DATA, model.state_dict())
    for _ in range(ROUNDS):
        for client, (x, y) in DATA.items():
            table = body["body.table"]

            def loss(module):
                z = module.body.encoder(x)
                z_g, z_p = (conditioned(module.body, z, context) for context in (table.mean(0), table[y].mean(0)))
                cosines = F.cosine_similarity(z_g[:, None], module.body.table, dim=2)
                decayed = [module.body.table, *module.body.gamma.parameters(), *module.body.beta.parameters()]
                penalties = 0.2 * torch.dist(z_g, table[y]) + 0.3 / 2 * sum(p.square().sum() for p in decayed)
                return F.cross_entropy(module.head(z_p), y) + F.cross_entropy(cosines, y) + penalties

            own[client] = descend(network(own[client], body, like=model), loss)
        body = mean([part(state, "body") for state in own.values()], SIZES)

    trainer = run(a.GPFL(0.2, 0.3, steps=STEPS), model)
    for client, (x, y) in DATA.items():
        module = network(own[client], body, like=model)
        z_p = conditioned(module.body, module.body.encoder(x), module.body.table[y].mean(0))
        assert_close(predictions(trainer, client), module.head(z_p))


def test_fedcp(monkeypatch):
    """Every normal draw is 1, so the two Gumbel draws of a feature differ by the logit of Φ(1)."""
    monkeypatch.setattr(a.Cohort, "noise", lambda self, shape, purpose, batch: torch.ones(len(batch), *shape).double())
    phi = (1 + math.erf(0.5**0.5)) / 2

    def logits(module, z, weight, noise):
        pairs = module.body.gate(z * weight.sum(0) / weight.sum(0).norm()).view(len(z), 2, -1)
        shares = (pairs + z.new_tensor([[noise], [0]])).softmax(1)
        return module.head(shares[:, 0] * z) + module.body.shared_head(shares[:, 1] * z)

    def kernel(u, v):
        return sum((-(u[:, None] - v).square().sum(2) / (2 * b)).exp().mean() for b in (10, 15, 20, 50))

    model = around(FedCPModel)
    body, own = part(model.state_dict(), "body"), dict.fromkeys(DATA, model.state_dict())
    for _ in range(ROUNDS):
        sent = []
        for client, (x, y) in DATA.items():
            module = network(own[client], body, like=model)
            anchors, weight = module.body.encoder(x).detach(), own[client]["head.0.weight"]

            def loss(module):
                z = module.body.encoder(x)
                fit = F.cross_entropy(logits(module, z, weight, math.log(phi / (1 - phi))), y)
                return fit + 4 * (kernel(z, z) + kernel(anchors, anchors) - 2 * kernel(z, anchors))

            free = [p for name, p in module.named_parameters() if "shared_head" not in name]
            state = own[client] = descend(module, loss, parameters=free)
            halves = {
                f"body.shared_head.{n}": (state[f"head.0.{n}"] + state[f"body.shared_head.{n}"]) / 2
                for n in ("weight", "bias")
            }
            sent.append(part(state, "body") | halves)
        body = mean(sent, SIZES)

    trainer = run(a.FedCP(4, steps=STEPS), model)
    for client, (x, _) in DATA.items():
        module = network(own[client], body, like=model)
        assert_close(predictions(trainer, client), logits(module, module.body.encoder(x), module.head[0].weight, 0))


def test_fedcp_with_equal_heads_ignores_its_gate():
    model, x = around(FedCPModel).eval(), DATA["a"][0]
    assert_close(model(x), model.head(model.body.encoder(x)) + model.head[0].bias)
