"""Several ranks for one client. Each launch runs many cases, which are compared with plain PyTorch or one process.

With PLFED_EVERY_ALGORITHM=1 they include every algorithm, and not just one for each way to run a model.
"""

import os
import signal
from contextlib import chdir
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from lightning.pytorch import LightningModule
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from torch.utils.data import DataLoader, TensorDataset

from plfed import ClientModule, FederatedDataModule, FederatedTrainer, models
from plfed.algorithms import Ditto, FedAvg, FedPer, Local
from plfed.export import export_models
from plfed.privacy import SamplePrivacy
from plfed.testing.outcome import outcome_of
from tests.algorithms.test_conformance import SUITES
from tests.cluster import jobs
from tests.cluster.forks import Job
from tests.runs.federation import Acting, Net, assert_same, checkpoints, federation, fit, outcome

PAIR, MESH = {"devices": 2, "ranks_per_client": 2}, {"devices": 4, "ranks_per_client": 2}
WEIGHTS, LR = torch.tensor([1.0, 5.0, 0.2], dtype=torch.float64), 0.1
SEEN = []  # The sizes of the batches that reach a first layer in training.


class Counted(nn.Conv1d):
    def forward(self, x):
        if torch.is_grad_enabled():
            SEEN.append(len(x))
        return super().forward(x)


class Tagger(ClientModule):
    """BatchNorm, class weights, padded tokens, and a Dice term over the whole batch."""

    def __init__(self, *middle):
        super().__init__()
        torch.manual_seed(0)
        self.body = nn.Sequential(Counted(2, 4, 1), nn.BatchNorm1d(4), nn.Tanh(), *(make() for make in middle))
        self.head = nn.Conv1d(4, 3, 1)
        self.double()

    def loss(self, output, target):
        first = output.softmax(1)[:, 0]
        dice = (first * (target == 0)).sum() / (first.sum() + (target == 0).sum())
        return F.cross_entropy(output, target, WEIGHTS) - dice

    def configure_metrics(self):
        return None

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=LR, momentum=0.5, weight_decay=0.1)


class Wrapper(nn.Module):
    def __init__(self):
        super().__init__()
        self.inner, self.norm = nn.Conv1d(4, 4, 1), nn.BatchNorm1d(4, momentum=None, affine=False)


class Recomputed(Wrapper):
    def forward(self, x):
        return checkpoint(lambda x: self.norm(self.inner(x)).tanh(), x, use_reentrant=False)


class Centred(Wrapper):
    def forward(self, x):
        return self.inner(x - x.mean(0) if self.training else x)


class Positioned(Wrapper):
    """Its rows are told apart, but only once its first step has been taken."""

    def __init__(self):
        super().__init__()
        self.places = nn.Parameter(torch.zeros(8, 1, 6))

    def forward(self, x):
        return self.inner(x) + self.places[: len(x)]


class Summing(Wrapper):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(()))

    def forward(self, x):
        self.total += x.detach().sum()
        return self.inner(x)


class Routed(Wrapper):
    """Few samples reach ``inner``, so often only one replica, or none, has a gradient for it."""

    def forward(self, x):
        return torch.stack([self.inner(own) if own[0, 0] > 0.85 else own for own in x])


LAYERS = {"plain": (), **{kind.__name__: (kind,) for kind in (Recomputed, Centred, Positioned, Summing, Routed)}}


def sequences():
    """Two clients, whose batches have 8 and 5 samples, and 8, 2 and 1."""
    generator, loaders = torch.Generator().manual_seed(0), {}
    for client, sizes in {"a": (8, 5), "b": (8, 2, 1)}.items():
        x = torch.randn(sum(sizes), 2, 6, generator=generator, dtype=torch.float64)
        y = torch.randint(3, (len(x), 6), generator=generator)
        y[torch.arange(6) >= torch.randint(1, 7, (len(x), 1), generator=generator)] = -100
        loaders[client] = DataLoader(
            TensorDataset(x, y), batch_sampler=[r.tolist() for r in torch.arange(len(x)).split(sizes)]
        )
    return loaders


def tagged(name, **options):
    SEEN.clear()
    data = FederatedDataModule.from_clients(sequences())
    fitted = fit(Local(), 1, None, None, Tagger(*LAYERS[name]), data, participation=1, barebones=True, **options)
    return {client: fitted.client_state_dict(client) for client in "ab"}, SEEN[-5:]


def by_hand(model, batches, optimizer):
    for index, batch in enumerate(batches):
        optimizer.zero_grad()
        model.training_step(batch, index).backward()
        optimizer.step()
    return model.state_dict()


class Manual(LightningModule):
    """Manual optimization, and a step that keeps state."""

    automatic_optimization = False

    def __init__(self):
        super().__init__()
        net = Net(dropout=0)
        self.net, self.last, self.seen = net.body, net.head, 0.0

    def forward(self, x):
        return self.last(self.net(x))

    def training_step(self, batch, batch_idx):
        self.seen += batch[0].sum().item()
        self.optimizers().zero_grad()
        self.manual_backward(loss := F.cross_entropy(self(batch[0]), batch[1]) + self.last.weight.square().sum())
        self.log("largest", loss * self.seen, reduce_fx="max")
        self.optimizers().step()

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters(), 0.01)


class Penalised(Net):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss + torch.autograd.grad(loss, self.body[0].weight, create_graph=True)[0].square().sum()


class Flat(ClientModule):
    def __init__(self):
        super().__init__()
        self.body, self.head = nn.Linear(4, 4000), nn.Linear(4000, 3)
        nn.utils.vector_to_parameters(torch.zeros(32_003), self.parameters())

    def loss(self, output, target):
        return 0 * output.sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


def steady(algorithm=Ditto, rounds=2, model=lambda: Net(dropout=0), **options):
    return fit(algorithm(), rounds, None, None, model(), federation(val=False), barebones=True, **options)


def private(noise=0.5, **options):
    privacy = SamplePrivacy(noise_multiplier=noise, clip_norm=0.25, noise_seed=1)
    options = {"model": partial(models.MLP, hidden=[5]), "precision": "64-true"} | options
    return steady(privacy=privacy, **{"algorithm": FedPer} | options)


def noise_of_a_step(**options):
    fitted = private(2, algorithm=partial(Local, steps=1), rounds=1, model=Flat, participation=1, **options)
    return torch.cat([tensor.flatten() for tensor in fitted.client_state_dict("e").values()]).std().item()


def deployed(**options):
    fitted, folder = steady(rounds=1, **options), f"export-{len(options)}"
    export_models(fitted, folder)
    scores, inputs = fitted.test(verbose=False), federation().load_clients().test["a"]
    new = fitted.adapt(Net(dropout=0), federation(False, {"x": 7}), verbose=False)
    return scores, new, fitted.predict("a", inputs), {p.name: load_file(p) for p in Path(folder).rglob("*.safetensors")}


def unlike():
    return models.ModelGroup([models.MLP([5], batch_norm=True), models.MLP([5], momentum=0.5, batch_norm=True)])


def algorithm(name, **options):
    """Some losses have terms that appear only in a second round."""
    return SUITES[name]._run(rounds=1 + (name in ("FedProto", "FedPAC", "MOON")), sizes=(3, 5, 3, 2), **options)


KINDS = ["FedRep", "PFedMe", "FedBN refreshed", "FedRoD", "FedCP", "FedCR", "FedEM", "FedGH", "KNNPer", "Pooled"]
AS_ALONE = {
    "accumulated": lambda **options: outcome_of(steady(accumulate_grad_batches=2, gradient_clip_val=0.1, **options)),
    "manual": lambda **options: outcome_of(steady(FedAvg, model=Manual, **options)),
    "private": lambda **options: outcome_of(private(**options)),
    "deployed": deployed,
    "unlike models": lambda **options: outcome_of(steady(FedPer, model=unlike, precision="64-true", **options)),
    **{name: partial(algorithm, name) for name in (SUITES if "PLFED_EVERY_ALGORITHM" in os.environ else KINDS)},
}


def half(precision, **options):
    return outcome_of(steady(model=lambda: Net(dropout=0).float(), precision=precision, **options))


def masks():
    """What dropout makes of equal samples, in two passes."""

    class Dropping(Net):
        def training_step(self, batch, batch_idx):
            found.extend(self.body(batch[0].new_ones(4, 4)) == 0 for _ in range(2))
            return super().training_step(batch, batch_idx)

    found, model = [], Dropping(64, dropout=0.5)
    del model.body[1]
    steady(FedAvg, 1, lambda: model, **PAIR)
    return torch.cat(found[:2])


def refusal(**options):
    with pytest.raises(ValueError) as caught:
        steady(**PAIR | options)
    return str(caught.value)


def failure():
    def fail(_):
        if jobs.rank() == 1:
            raise ZeroDivisionError("a fault on rank 1")

    with pytest.raises((ZeroDivisionError, ConnectionError)) as caught:
        steady(rounds=3, model=lambda: acting(fail), **PAIR)
    return str(caught.value)


def on_a_pair():
    found = {
        "failure": failure(),
        "refusals": [refusal(model=Penalised), refusal(executor="batched"), refusal(shard="base")],
        "noise": noise_of_a_step(**PAIR),
        "masks": masks(),
    }
    found |= {precision: half(precision, **PAIR) for precision in ("16-mixed", "bf16-mixed")}
    found |= {name: tagged(name, **PAIR) for name in LAYERS}
    return found | {name: case(**PAIR) for name, case in AS_ALONE.items()}


def launched(function, size, folder):
    with chdir(folder):
        return Job(function, size=size).results()


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    return launched(on_a_pair, 2, tmp_path_factory.mktemp("pair"))


@pytest.mark.parametrize("name", LAYERS)
def test_replicas_match_a_plain_loop(pair, name):
    made = {client: Tagger(*LAYERS[name]) for client in "ab"}
    expected = {c: by_hand(made[c], own, made[c].configure_optimizers()) for c, own in sequences().items()}
    for found in pair:
        assert_same(found[name][0], expected, 1e-9)


def test_each_replica_runs_its_share_of_a_batch(pair):
    for name in LAYERS:
        assert [found[name][1] for found in pair] == [[4, 2, 4, 1, 1], [4, 3, 4, 1, 1]]


@pytest.mark.parametrize("name", AS_ALONE)
def test_replicas_equal_one_process(pair, name):
    torch.testing.assert_close([found[name] for found in pair], [AS_ALONE[name]()] * 2, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize(("precision", "rounding"), [("16-mixed", 2**-10), ("bf16-mixed", 2**-7)])
def test_mixed_precision_differs_by_rounding(pair, precision, rounding):
    assert_same(pair[0][precision], pair[1][precision])
    assert_same(pair[0][precision], half("32-true"), 2 * rounding)


def test_no_two_samples_or_passes_share_a_dropout_mask(pair):
    assert pair[0]["masks"].equal(pair[1]["masks"]) and len(pair[0]["masks"].unique(dim=0)) == 8


def test_an_error_on_one_replica_frees_the_other_and_the_job_goes_on(pair):
    assert "another rank of its client did not" in pair[0]["failure"] and pair[1]["failure"] == "a fault on rank 1"


def test_what_cannot_be_exact_is_refused(pair):
    for found in pair:
        for text, cause in zip(found["refusals"], ("by itself", "share each batch", "no frozen base"), strict=True):
            assert cause in text
    with pytest.raises(ValueError, match="is 2, which does not divide 1 rank"):
        steady(ranks_per_client=2)
    with pytest.raises(ValueError, match="Set `ranks_per_client` too"):
        FederatedTrainer(shard="base")


class Regression(ClientModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.body, self.head = nn.Linear(4, 2, bias=False).double(), nn.Linear(2, 3, bias=False).double()

    def loss(self, output, target):
        return (output - F.one_hot(target, 3)).square().sum(1).mean() / 2


def moving(run_dir, **options):
    """Other clients are sampled in each round, and the run is resumed on the way."""
    for rounds in (2, 3):
        data = federation(sizes=dict(zip("abcde", (7, 3, 5, 4, 9), strict=True)))
        options |= {"keep_optimizer_state": True, "check_val_every_n_rounds": 3}
        fitted = fit(Ditto(), rounds, run_dir, "last", Net(dropout=0), data, **options)
    return outcome(fitted)


def on_a_mesh():
    (data := federation()).batch_size = 64
    fitted = fit(FedPer(), 3, "mesh", None, Regression(), data, participation=1, **MESH)
    return {
        "fedper": {client: fitted.client_state_dict(client) for client in data.clients.train},
        "moving": moving("moving", **MESH),
        "four": tagged("plain", devices=4, ranks_per_client=4)[0],
        "noise": noise_of_a_step(devices=4, ranks_per_client=4),
    }


@pytest.fixture(scope="module")
def mesh(tmp_path_factory):
    return launched(on_a_mesh, 4, tmp_path_factory.mktemp("mesh"))


def test_a_mesh_matches_fedper_in_numpy(mesh):
    clients = {client: [t.numpy() for t in own.tensors] for client, own in federation().load_clients().train.items()}
    body, head = (parameter.detach().numpy() for parameter in Regression().parameters())
    heads, total = dict.fromkeys(clients, head), sum(len(x) for x, _ in clients.values())
    for _ in range(3):
        change = 0
        for client, (x, y) in clients.items():
            error = (x @ body.T @ heads[client].T - np.eye(3)[y]) / len(x)
            change += len(x) / total * heads[client].T @ error.T @ x
            heads[client] = heads[client] - 0.05 * error.T @ x @ body.T
        body = body - 0.05 * change
    expected = {c: {"body.weight": torch.tensor(body), "head.weight": torch.tensor(heads[c])} for c in clients}
    assert_same([found["fedper"] for found in mesh], [expected] * 4, 1e-9)
    assert abs(heads["a"] - heads["b"]).max() > 1e-3


def test_a_mesh_moves_records_between_groups_and_counts_a_client_once(mesh):
    assert_same([found["moving"] for found in mesh], [moving("alone")] * 4, 1e-9)


def test_a_replica_without_a_sample_changes_nothing(mesh):
    assert_same([found["four"] for found in mesh], [tagged("plain")[0]] * 4, 1e-9)


def test_a_private_step_has_the_same_noise_for_every_number_of_replicas(pair, mesh):
    assert [noise_of_a_step(), pair[0]["noise"], mesh[3]["noise"]] == pytest.approx([2 * 0.25 / 8] * 3, rel=0.02)


def failing(how):
    def fail(_):
        if jobs.rank() == 1:
            if how == "error":
                raise ZeroDivisionError("a fault on rank 1")
            os.kill(os.getpid(), how)

    fit(Ditto(), 5, model=acting(fail), data=federation(val=False), checkpoint_every_n_rounds=1, **PAIR)


def acting(action):
    (model := Acting(3, action)).body[3].p = 0
    return model


@pytest.mark.parametrize(
    ("how", "statuses", "said"),
    [("error", [1, 1], "a fault on rank 1"), (signal.SIGKILL, [1, -9], "lost touch"), (signal.SIGTERM, [143] * 2, "")],
)
def test_a_replica_that_ends_leaves_the_last_round_for_one_process_to_continue(how, statuses, said):
    job = Job(failing, how, size=2)
    assert job.wait() == statuses and said in job.output
    assert checkpoints()[-1] == "round-000002"
    with pytest.warns(UserWarning, match="ranks_per_client was 2 and is now 1"):
        resumed = fit(Ditto(), 5, "run", "last", acting(lambda _: None), federation(val=False))
    assert_same(outcome(resumed), outcome(steady(rounds=5)), 1e-9)
