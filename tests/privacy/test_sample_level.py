"""DP-SGD, against Opacus and against its definition."""

import math
from copy import deepcopy
from functools import partial

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils import parameters_to_vector
from torch.utils.data import DataLoader, Dataset, TensorDataset, WeightedRandomSampler

from plfed import FederatedDataModule
from plfed import algorithms as a
from plfed.models import MLP
from plfed.privacy import ClientPrivacy, SamplePrivacy, dpsgd
from tests.engine.support import Net, assert_close, datasets, federation, fit, models
from tests.privacy.support import opacus_epsilon
from tests.runs.federation import rows

opacus = pytest.importorskip("opacus")
pytestmark = pytest.mark.filterwarnings("ignore:Full backward hook", "ignore:.*divide by zero")
NO_NOISE = SamplePrivacy(noise_multiplier=0, noise_seed=0)


class Regression(Net):
    def loss(self, output, target):
        return F.mse_loss(output.sum(1), target.to(output))


class Penalised(Net):
    def loss(self, output, target):
        return F.cross_entropy(output, target) + self.head.weight.square().sum()


class Weighted(Net):
    def loss(self, output, target):
        return F.cross_entropy(output, target, torch.tensor([1, 2, 3.0], dtype=torch.float64))


class Hooked(Net):
    def on_after_backward(self):
        pass


class MeanOverTime(nn.Module):
    def forward(self, x):
        return x.mean(1)


NETWORKS = {
    "dense": (lambda: Net(nn.Sequential(nn.Linear(4, 5), nn.Tanh(), nn.Linear(5, 6, bias=False), nn.ReLU())), (4,)),
    "regression": (Regression, (4,)),
    "dense on sequences": (lambda: Net(nn.Sequential(nn.Linear(4, 2), nn.Tanh(), nn.Flatten())), (3, 4)),
    "layer norm": (lambda: Net(nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6), MeanOverTime())), (3, 4)),
    "wide": (lambda: Net(nn.Sequential(nn.Linear(90, 96), nn.LayerNorm(96), nn.Linear(96, 6))), (90,)),
    "convolution": (
        lambda: Net(nn.Sequential(nn.Conv2d(2, 4, 3), nn.GroupNorm(2, 4), nn.ReLU(), nn.Flatten(), nn.Linear(16, 6))),
        (2, 4, 4),
    ),
}


def by_opacus(model, batches, clip_norm, expected):
    """The weights after Opacus's steps without noise, and the share of the samples that it clipped."""
    model, clipped = deepcopy(model).train(), []
    wrapped = opacus.GradSampleModule(model)
    optimizer = opacus.optimizers.DPOptimizer(
        model.configure_optimizers(), noise_multiplier=0, max_grad_norm=clip_norm, expected_batch_size=expected
    )
    for inputs, target in batches:
        optimizer.zero_grad()
        model.loss(wrapped(inputs), target).backward()
        clipped.append(torch.cat([g.flatten(1) for g in optimizer.grad_samples], 1).norm(dim=1) > clip_norm)
        optimizer.step()
    return model.state_dict(), float(torch.cat(clipped).double().mean())


@pytest.fixture
def drawn(monkeypatch):
    """Each client's batches, as they are drawn."""
    seen, draw = {}, dpsgd.PrivateDifferentiator._draw

    def record(self, row):
        seen.setdefault(self.ids[row], []).append(positions := draw(self, row))
        return positions

    monkeypatch.setattr(dpsgd.PrivateDifferentiator, "_draw", record)
    return seen


@pytest.mark.parametrize("executor", ["loop", "batched"])
@pytest.mark.parametrize("network", NETWORKS)
def test_steps_equal_those_of_opacus(network, executor, drawn):
    torch.manual_seed(0)
    (make, shape), sizes = NETWORKS[network], (9, 30, 24)
    model, data, shares = make(), federation(sizes, shape, batch_size=10), []
    for clip_norm in (1e3, {"wide": 6, "layer norm": 2.5, "convolution": 3, "regression": 3}.get(network, 1.1)):
        drawn.clear()
        privacy = SamplePrivacy(clip_norm, noise_multiplier=0, noise_seed=0)
        found = models(fit(model, data, a.Local(steps=3), 1, privacy=privacy, executor=executor))
        for client, dataset in datasets(sizes, shape).items():
            batches = [dataset[torch.from_numpy(positions)] for positions in drawn[client]]
            expected, share = by_opacus(model, batches, clip_norm, min(10, len(dataset)))
            assert_close(found[client], expected, 1e-6)  # Opacus adds 1e-6 to each norm.
            shares.append(share)
    assert max(shares[:3]) == 0 < sum(shares[3:]) < 3


@pytest.mark.parametrize("kind", [Net, Regression])
def test_a_stack_of_linear_layers_takes_no_gradient_sample_by_sample(kind, monkeypatch):
    monkeypatch.delattr(dpsgd.PrivateDifferentiator, "_add_apart")
    assert fit(kind(), federation(), a.FedRep(head_epochs=1), 1, privacy=NO_NOISE).current_round == 1


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.lstm = nn.Embedding(7, 3, padding_idx=0), nn.LSTM(3, 6, batch_first=True)

    def forward(self, tokens):
        return self.lstm(self.embedding(tokens))[0][:, -1]


def test_a_recurrent_model_follows_the_definition():
    torch.manual_seed(0)
    model, tokens, labels = Net(Reader()), torch.randint(7, (6, 4)), torch.randint(3, (6,))
    data = FederatedDataModule.from_clients({"c": TensorDataset(tokens, labels)}, batch_size=None)
    trainer = fit(model, data, a.Local(steps=1), 1, privacy=SamplePrivacy(0.5, noise_multiplier=0))
    losses = (model.loss(model(x), y) for x, y in zip(tokens.split(1), labels.split(1), strict=True))
    rows = torch.stack([parameters_to_vector(torch.autograd.grad(loss, model.parameters())) for loss in losses])
    expected = -0.1 * (rows * (0.5 / rows.norm(dim=1, keepdim=True)).clamp(max=1)).mean(0)
    assert_close(moved(trainer.client_state_dict("c"), model), expected)


def test_a_loader_lends_its_batch_size_and_its_sampler_is_refused(drawn):
    small, large = datasets((40, 40)).values()
    data = FederatedDataModule.from_clients({"a": DataLoader(small, 4), "b": DataLoader(large, 15, drop_last=True)})
    trainer = fit(Net(), data, a.FedAvg(), 1, privacy=SamplePrivacy(noise_multiplier=8))
    assert [len(drawn[client]) for client in "ab"] == [10, 3]
    found = [float(row["epsilon"]) for row in rows(trainer.run_dir / "clients.csv")]
    assert found == pytest.approx([opacus_epsilon(4 / 40, 8, 10), opacus_epsilon(15 / 40, 8, 3)], abs=1e-3)
    data = FederatedDataModule.from_clients({"a": DataLoader(small, 4, sampler=WeightedRandomSampler([1] * 40, 40))})
    with pytest.raises(ValueError, match=r"^The sampler of client 'a' cannot be used with SamplePrivacy"):
        fit(Net(), data, a.FedAvg(), privacy=NO_NOISE)


def test_a_head_is_clipped_by_its_own_norm_whether_features_are_cached_or_not(drawn):
    torch.manual_seed(0)
    model, privacy = Net(), SamplePrivacy(0.5, noise_multiplier=0)
    for cache in (True, False):
        drawn.clear()
        algorithm = a.FedRep(head_steps=3, body_steps=0, cache_features=cache)
        found = models(fit(model, federation((20,), batch_size=10), algorithm, 1, privacy=privacy))
        frozen = deepcopy(model)
        frozen.body.requires_grad_(False)
        batches = [datasets((20,))["c0"][torch.from_numpy(positions)] for positions in drawn["c0"]]
        assert_close(found["c0"], by_opacus(frozen, batches, 0.5, 10)[0], 1e-6)


@pytest.mark.parametrize("tossed", [0, 40])
def test_batches_are_poisson_samples_and_each_gradient_has_its_own(drawn, tossed, monkeypatch):
    monkeypatch.setattr(dpsgd, "MOST_TOSSED", tossed)
    fit(Net(), federation((40,), batch_size=4), a.Ditto(steps=250), 1, privacy=NO_NOISE)
    taken = torch.zeros(500, 40)
    for step, positions in enumerate(drawn["c0"]):
        assert len(set(positions)) == len(positions)
        taken[step, positions] = 1
    assert (taken.mean(0) - 0.1).abs().max() < 0.05
    assert taken.sum(1).var() == pytest.approx(40 * 0.1 * 0.9, rel=0.2)
    assert (taken.sum(1) == 0).any()
    assert (taken[:250] * taken[250:]).mean() == pytest.approx(0.01, abs=0.003)  # Ditto's two passes.


class Flat(Net):
    """Its gradients are zero, and it does not use its body at all."""

    def __init__(self):
        super().__init__(nn.Linear(4, 2000), nn.Linear(4, 2000))

    def forward(self, x):
        return self.head(x)

    def training_step(self, batch, batch_idx):
        return 0 * self(batch[0]).sum()


def moved(state, model):
    return torch.cat([(tensor - model.state_dict()[key]).flatten() for key, tensor in state.items()])


def test_the_noise_has_its_deviation_and_is_never_used_twice():
    """η z C / b a step, on every weight, and on empty batches too. A client of three samples has b = 3."""
    model, data = Flat(), federation((3, 50, 50), batch_size=4)
    trainer = fit(model, data, a.Local(steps=2), 2, privacy=SamplePrivacy(3, noise_multiplier=2, noise_seed=0))
    moves = torch.stack([moved(state, model) for _, state in sorted(models(trainer).items())])
    assert moves.std(1).tolist() == pytest.approx([0.1 * 2 * 3 / b * math.sqrt(4) for b in (3, 4, 4)], rel=0.02)
    assert (torch.corrcoef(moves) - torch.eye(3)).abs().max() < 0.03

    ditto = fit(
        model, federation((50,), batch_size=4), a.Ditto(0, steps=1), 1, privacy=SamplePrivacy(3, 1e-5, 2, noise_seed=0)
    )
    both = torch.stack([moved(ditto.global_state_dict(), model), moved(ditto.client_state_dict("c0"), model)])
    assert torch.corrcoef(both)[0, 1].abs() < 0.03


class Centred(nn.Module):
    """Mixes the samples of a batch, without saying so."""

    def forward(self, x):
        return x + x.mean(0)


class Lazy(Dataset):
    def __init__(self, *tensors):
        self.tensors = tensors

    def __len__(self):
        return len(self.tensors[0])

    def __getitem__(self, index):
        return tuple(tensor[index] for tensor in self.tensors)


def mixing_collate(samples):
    inputs, labels = torch.utils.data.default_collate(samples)
    return Centred()(inputs), labels


@pytest.mark.parametrize("value", [1e3, math.nan, math.inf])
@pytest.mark.parametrize(
    ("body", "kind", "options"),
    [
        (nn.Linear(4, 6), TensorDataset, {}),
        (nn.Sequential(Centred(), nn.Linear(4, 6), nn.Dropout(0.2)), TensorDataset, {}),
        (nn.Linear(4, 6), TensorDataset, {"transform": Centred()}),
        (nn.Linear(4, 6), TensorDataset, {"augment": lambda x, generator: Centred()(x)}),
        (nn.Linear(4, 6), Lazy, {"collate_fn": mixing_collate}),
    ],
    ids=["dense", "layer", "transform", "augment", "collate"],
)
def test_one_sample_moves_a_step_by_no_more_than_the_sensitivity(body, kind, options, value):
    """η C / b for each of the sample that goes and the one that comes, even if the user's code mixes samples."""
    model, (inputs, labels) = Net(body), datasets((12,))["c0"].tensors

    def run(inputs):
        data = FederatedDataModule.from_clients({"c": kind(inputs, labels)}, batch_size=None, **options)
        trainer = fit(model, data, a.Local(steps=1), 1, privacy=SamplePrivacy(0.01, noise_multiplier=0))
        return moved(trainer.client_state_dict("c"), model)

    gap = (run(inputs) - run(inputs.index_fill(0, torch.tensor(0), value))).norm()
    assert 0 < gap <= (2 if math.isfinite(value) else 1) * 0.1 * 0.01 / 12 * (1 + 1e-9)


@pytest.mark.parametrize(
    ("algorithm", "passes", "finishing"),
    [
        (a.FedAvg(), 1, 0),
        (a.MRMTL(), 1, 0),
        (a.Ditto(), 2, 0),
        (a.APFL(), 2, 0),
        (a.FedRep(head_epochs=3), 4, 0),
        (a.FedAvgFT(finetune_epochs=5), 1, 5),
        (a.PFedMe(epochs=1, inner_steps=3), 3, 3),
    ],
    ids=lambda value: type(value).__name__ if isinstance(value, a.Algorithm) else "",
)
def test_every_pass_over_the_data_is_counted(algorithm, passes, finishing):
    trainer = fit(Net(), federation((4, 12), batch_size=5), algorithm, 2, privacy=NO_NOISE, test_last_n_rounds=2)
    steps = [int(row["private_steps"]) for row in rows(trainer.run_dir / "clients.csv")]
    assert steps == [(2 * passes + finishing) * batches for batches in (1, 3)]


def test_each_client_has_its_own_epsilon_and_the_run_has_the_largest(drawn):
    data, privacy = federation((5, 100, 200), batch_size=5), SamplePrivacy(noise_multiplier=2)
    trainer = fit(Net(), data, a.FedAvg(steps=(2, 5)), 3, privacy=privacy, participation=0.7, dropout_rate=0.2)
    expected = [opacus_epsilon(5 / size, 2, len(drawn[f"c{k}"])) for k, size in enumerate((5, 100, 200))]
    found = [float(row["epsilon"]) for row in rows(trainer.run_dir / "clients.csv")]
    assert found == pytest.approx(expected, abs=1e-3)
    assert trainer.history[-1]["epsilon"] == pytest.approx(max(found))


def test_a_client_that_had_no_visit_pays_for_adapting(drawn):
    data, algorithm = federation((10, 10)), a.FedPer(steps=1)
    trainer = fit(Net(), data, algorithm, 1, privacy=SamplePrivacy(epsilon=2), clients_per_round=1)
    models(trainer)
    counted = {row["client"]: int(row["private_steps"]) for row in rows(trainer.run_dir / "clients.csv")}
    assert counted == {client: len(own) for client, own in drawn.items()}
    assert sorted(counted.values()) == [1, 20]
    assert 1.99 <= trainer.history[-1]["epsilon"] <= 2


def test_a_budget_allows_for_the_most_work_that_a_range_gives():
    data = federation((5,), batch_size=5)
    trainer = fit(Net(), data, a.FedAvg(steps=(1, 4)), 3, privacy=SamplePrivacy(epsilon=2))
    noise = trainer._simulation.channels[-1].noise_multiplier
    assert opacus_epsilon(1, noise, 12) == pytest.approx(2, abs=0.01)
    assert trainer.history[-1]["epsilon"] < 2


def own(update):
    methods = {"privacy_levels": ("sample",), "local_update": lambda self, cohort, message: update(cohort, message)}
    return a.Algorithm(type("Mine", (a.ClientCallback,), methods)(), a.Averaging())


def test_work_that_was_not_foreseen_stops_before_it_breaks_the_budget():
    def growing(cohort, message):
        return {"model": cohort.fit(cohort.model(message["model"]), cohort.batches(a.Work(steps=cohort.round)))}

    with pytest.raises(ValueError, match="round 3 would exceed the budget of ε = 2"):
        fit(Net(), federation((5,)), own(growing), 3, privacy=SamplePrivacy(epsilon=2))


@pytest.mark.parametrize("name", ["samples", "full_batches", "evaluate", "losses", "class_counts", "split"])
def test_an_algorithm_cannot_read_the_data_without_noise(name):
    with pytest.raises(ValueError, match=f"`cohort.{name}` reads the data without noise"):
        fit(Net(), federation(), own(lambda cohort, message: getattr(cohort, name)), privacy=NO_NOISE)


def test_an_algorithm_sees_neither_samples_nor_losses_and_its_own_loss_is_clipped():
    def update(cohort, message):
        w = cohort.model(message["model"])
        for batch in cohort.batches(a.Work(steps=1)):
            batch.extras["scale"] = torch.full((len(batch),), 1e6, dtype=torch.float64)
            gradient = cohort.grad(
                w[batch.rows], batch, loss=lambda module, data, scale: scale * module.head.bias[0], log=False
            )
            assert batch.data is None and batch.positions is None and not batch.outputs["loss"].any()
            assert gradient.norm(dim=1).tolist() == pytest.approx([1] * len(batch))
        return {"model": w}

    trainer = fit(Net(), federation((3, 4)), own(update), 1, privacy=NO_NOISE)
    assert [row["private_steps"] for row in rows(trainer.run_dir / "clients.csv")] == ["1", "1"]


@pytest.mark.parametrize(
    ("model", "culprit"),
    [
        (Net(optimizer=partial(torch.optim.LBFGS, lr=0.1)), "LBFGS"),
        (Net(nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6, track_running_stats=False))), "BatchNorm1d"),
        (Hooked(), "Hooked"),
        (Weighted(), "Cross-entropy with `class_weights`"),
        (Weighted(nn.Sequential(nn.Linear(4, 6), nn.LayerNorm(6))), "Cross-entropy with `class_weights`"),
        (MLP([4], class_weights=[1, 2, 3]), "Cross-entropy with `class_weights`"),
    ],
)
def test_what_reads_the_data_without_noise_is_refused(model, culprit):
    with pytest.raises(ValueError, match=f"^{culprit} cannot be used with SamplePrivacy"):
        fit(model, federation(), a.FedAvg(), privacy=NO_NOISE)
    if culprit != "BatchNorm1d":  # Clipping a whole update bounds it, however it was made.
        assert fit(model, federation(), a.FedAvg(), 1, privacy=ClientPrivacy(noise_multiplier=0)).current_round == 1


@pytest.mark.parametrize("kind", [Net, Penalised])
@pytest.mark.parametrize("frozen", [nn.Identity(), nn.BatchNorm1d(6).requires_grad_(False)], ids=["dense", "frozen"])
def test_without_noise_or_clipping_whole_batches_give_the_plain_run(kind, frozen):
    model, data = kind(nn.Sequential(nn.Linear(4, 6), frozen)), federation((3, 8), batch_size=None)
    plain, private = (
        fit(model, data, a.Ditto(epochs=2), privacy=privacy, gradient_clip_val=0.3)
        for privacy in (None, SamplePrivacy(1e6, noise_multiplier=0))
    )
    assert_close(models(private), models(plain))
    for name in ("train/loss", "trained_samples"):
        assert private.history[-1][name] == pytest.approx(plain.history[-1][name])


@pytest.mark.parametrize("new_labels", [False, True])
def test_new_clients_adapt_by_dp_sgd_and_spend_the_budget_on_that(new_labels):
    """Their gradients are zero, so a head moves by η z C / b a step. Opacus says what that z spends."""
    trainer = fit(model := Flat(), federation((9,)), a.FedRep(head_epochs=1), 1, privacy=SamplePrivacy(epsilon=2))
    heads = []
    for _ in range(2):
        scores = trainer.adapt(model, federation((20,), batch_size=5), 2, new_labels=new_labels, verbose=False)
        heads.append(dict(trainer.client_state_dicts(new=True))["c0"]["head.weight"] - model.head.weight.detach())
    assert 1.99 <= scores["epsilon"] <= 2
    noise = float(torch.cat(heads).std()) * 5 / (0.1 * math.sqrt(8))
    assert opacus_epsilon(5 / 20, noise, 8) == pytest.approx(2, rel=0.06)
    assert torch.cosine_similarity(*(head.flatten() for head in heads), dim=0).abs() < 0.07
