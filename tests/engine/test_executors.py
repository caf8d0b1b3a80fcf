"""Every way of running a model gives the loop's results, and `auto` loops whatever it cannot batch exactly."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import Dataset, StackDataset, Subset, TensorDataset

from plfed import FederatedDataModule
from plfed.algorithms import FedAvg, FedPer, FedRep, Local
from plfed.models import MLP
from tests.engine.support import Net, assert_close, convolutional, datasets, federation, fit, models, normed, summary

MOMENTUM = partial(torch.optim.SGD, lr=0.1, momentum=0.5, weight_decay=0.01)
BODIES = {
    "relu": (lambda: nn.Sequential(nn.Linear(4, 5, bias=False), nn.ReLU(inplace=True), nn.Linear(5, 6)), (4,)),
    "smooth": (lambda: nn.Sequential(nn.Linear(2, 3), nn.GELU(), nn.Flatten(), nn.Sequential(nn.Tanh())), (2, 2)),
    "batch_norm": (normed, (4,)),
    "convolution": (convolutional, (2, 4, 4)),
}


@pytest.mark.filterwarnings("ignore:A batch holds a single sample")
@pytest.mark.parametrize("algorithm", [Local, FedAvg, FedPer, partial(FedRep, head_epochs=2)])
@pytest.mark.parametrize("body", BODIES)
def test_batched_equals_loop(body, algorithm):
    make, shape = BODIES[body]
    model = Net(make(), optimizer=MOMENTUM)
    runs = [fit(model, federation(shape=shape), algorithm(), executor=name) for name in ("loop", "batched", "auto")]
    assert [summary(run)["executor"] for run in runs] == ["loop", "batched", "batched"]
    for run in runs[1:]:
        assert_close(models(run), models(runs[0]))
        assert run.history[-1]["train/loss"] == pytest.approx(runs[0].history[-1]["train/loss"], abs=1e-10)


@pytest.mark.parametrize("seed", range(8))
def test_results_do_not_depend_on_how_clients_are_grouped(seed):
    random = np.random.RandomState(seed)
    data = federation(random.randint(1, 25, random.randint(2, 9)).tolist(), batch_size=int(random.randint(1, 9)))
    model, work = Net(optimizer=MOMENTUM), {"epochs": 2} if seed % 2 else {"steps": 4}
    alone = models(fit(model, data, FedPer(**work), executor="loop"))
    for budget in (10_000, None):
        assert_close(models(fit(model, data, FedPer(**work), cohort_memory=budget)), alone)


@pytest.mark.parametrize("classes", [3, 40])
def test_a_ready_classifier_equals_the_loop_with_few_classes_and_many(classes):
    model = MLP(hidden=[5], num_classes=classes, momentum=0.5).double()
    batched, loop = (fit(model, federation(), FedPer(), executor=name) for name in ("batched", "loop"))
    assert_close(models(batched), models(loop))


def test_a_ready_model_with_a_loss_of_its_own_is_trained_on_that():
    class BarelySmoothed(MLP):
        def loss(self, output, target):
            return F.cross_entropy(output, target, label_smoothing=1e-5)  # Too slight for the trial to notice.

    model = BarelySmoothed(hidden=[5]).double()
    batched, loop = (fit(model, federation(), FedPer(), executor=name) for name in ("batched", "loop"))
    assert_close(models(batched), models(loop))


class OwnLoss(Net):
    def loss(self, output, target):
        self.log("spread", output.std())
        return F.cross_entropy(output, target, label_smoothing=0.2)


class PenalisedLoss(Net):
    def loss(self, output, target):
        return F.cross_entropy(output, target) + 1e-6 * sum(p.square().sum() for p in self.parameters())


class OwnStep(Net):
    def training_step(self, batch, batch_idx):
        self.log("index", float(batch_idx))
        return {"loss": F.cross_entropy(self(2 * batch[0]), batch[1])}


class Branches(Net):
    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx)
        return loss if loss.item() > 1 else 2 * loss


class BranchesLater(Branches):
    def training_step(self, batch, batch_idx):
        return (Branches if self.current_round == 2 else Net).training_step(self, batch, batch_idx)


class KnowsItsClient(Net):
    def training_step(self, batch, batch_idx):
        return super().training_step(batch, batch_idx) * (2 if self.client_id == "c1" else 1)


class Counts(Net):
    calls = 0

    def training_step(self, batch, batch_idx):
        self.calls += 1
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("make", "executor", "reason"),
    [
        (OwnLoss, "batched", "linear layers"),
        (PenalisedLoss, "batched", "linear layers"),
        (OwnStep, "batched", "vmap"),
        (Branches, "loop", "cannot be batched at `return loss if"),
        (BranchesLater, "loop", "cannot be batched at `return loss if"),
        (KnowsItsClient, "loop", "client_id"),
        (Counts, "loop", "changes `self.calls`"),
        (lambda: Net(nn.Sequential(nn.Linear(4, 6), nn.Dropout(0.3))), "batched", "vmap"),
    ],
)
def test_auto_changes_nothing_but_rounding(make, executor, reason):
    model = make()
    auto, loop = (fit(model, federation(), FedPer(), executor=name) for name in ("auto", "loop"))
    assert summary(auto)["executor"] == executor
    assert reason in summary(auto)["executor_reason"]
    assert_close(models(auto), models(loop))
    for name, value in loop.history[-1].items():
        assert name == "seconds" or auto.history[-1][name] == pytest.approx(value, abs=1e-10)


class Wide(nn.Module):
    """Layers large enough for their gradients to stay unmultiplied, used in every way that could go wrong."""

    def __init__(self):
        super().__init__()
        self.first, self.shared, self.last = nn.Linear(100, 100, bias=False), nn.Linear(100, 100), nn.Linear(200, 60)
        self.register_buffer("constant", torch.randn(100))

    def forward(self, x):
        x = self.shared(self.first(x)).relu_()
        x = self.shared(x.transpose(0, 1)).transpose(0, 1) + self.shared(self.constant) + self.shared.weight.mean()
        with torch.no_grad():
            offset = self.shared(x).mean()
        return self.last(x.flatten(1))[:, :6] + offset


@pytest.mark.parametrize("algorithm", [FedAvg, partial(FedRep, head_epochs=1)])
def test_large_linear_layers_inside_any_forward_get_exact_gradients(algorithm):
    model, data = Net(Wide(), optimizer=MOMENTUM), federation(shape=(2, 100))
    loop, batched = (fit(model, data, algorithm(), executor=name) for name in ("loop", "batched"))
    assert_close(models(batched), models(loop))
    mixed = fit(model.float(), data, algorithm(), executor="batched", precision="16-mixed")
    torch.testing.assert_close(models(mixed), models(loop), rtol=0, atol=5e-3, check_dtype=False)


def test_no_clients_padding_is_trained():
    model = Net(nn.Sequential(nn.Embedding(5, 2, padding_idx=0), nn.Flatten()))
    clients = {name: TensorDataset(torch.randint(5, (6, 3)), torch.randint(3, (6,))) for name in "abc"}
    trained = models(fit(model, FederatedDataModule.from_clients(clients), Local(), executor="batched"))
    assert all(not state["body.0.weight"][0].any() for state in trained.values())


def test_a_step_that_cannot_be_batched_cannot_be_forced():
    with pytest.raises(ValueError, match=r"cannot be batched exactly.*client_id"):
        fit(KnowsItsClient(), federation(), Local(), executor="batched")


def test_ignored_labels_are_left_out_of_each_clients_mean():
    clients = datasets((6, 6))
    clients["c0"].tensors[1][:2] = -100
    data, model = FederatedDataModule.from_clients(clients), Net()
    assert_close(models(fit(model, data, Local())), models(fit(model, data, Local(), executor="loop")))


def test_a_model_that_views_its_feature_maps_works():
    class Viewer(nn.Module):
        def __init__(self):
            super().__init__()
            self.conv, self.linear = nn.Conv2d(2, 3, 3), nn.Linear(12, 6)

        def forward(self, x):
            return self.linear(self.conv(x).view(len(x), -1))

    viewer = Viewer()
    stock = Net(nn.Sequential(viewer.conv, nn.Flatten(), viewer.linear))
    runs = [fit(m, federation(shape=(2, 4, 4)), FedRep(head_epochs=1)) for m in (stock, Net(viewer, stock.head))]
    assert_close(*(list(run.client_state_dict("c3").values()) for run in runs))


class Lazy(Dataset):
    def __init__(self, dataset):
        self.dataset = dataset

    def __len__(self):
        return len(self.dataset)

    def __getitem__(self, index):
        inputs, label = self.dataset[index]
        return inputs.numpy(), int(label)


def as_subsets(clients):
    whole = TensorDataset(*map(torch.cat, zip(*(d.tensors for d in clients.values()), strict=True)))
    rows = torch.arange(len(whole)).split([len(d) for d in clients.values()])
    return {client: Subset(whole, own) for client, own in zip(clients, rows, strict=True)}


@pytest.mark.parametrize(
    "convert",
    [
        lambda clients: {name: Lazy(d) for name, d in clients.items()},
        lambda clients: {name: StackDataset(label=d.tensors[1], x=d.tensors[0]) for name, d in clients.items()},
        lambda clients: {name: [{"x": x, "y": y, "id": "text"} for x, y in d] for name, d in clients.items()},
        lambda clients: dict(reversed(clients.items())),
        as_subsets,
    ],
)
def test_every_kind_of_dataset_trains_and_scores_alike(convert):
    model, clients = Net(), datasets()
    runs = [
        fit(
            model,
            FederatedDataModule.from_clients(own, test=own, batch_size=5),
            FedRep(head_epochs=2),
            participation=0.6,
        )
        for own in (clients, convert(clients))
    ]
    assert_close(*map(models, runs))
    assert runs[1].test(verbose=False) == pytest.approx(runs[0].test(verbose=False), abs=1e-10)


def test_augmentation_is_the_same_on_every_executor_and_never_scored():
    def augment(inputs, generator):
        return inputs + torch.randn(inputs.shape, generator=generator, dtype=inputs.dtype)

    model = Net()
    loop, batched = (fit(model, federation(augment=augment), FedAvg(), executor=name) for name in ("loop", "batched"))
    assert_close(models(batched), models(loop))
    assert not torch.allclose(
        loop.global_state_dict()["head.bias"], fit(model, federation(), FedAvg()).global_state_dict()["head.bias"]
    )
    assert loop.test(verbose=False) == loop.test(model, federation(), verbose=False)


@pytest.mark.parametrize("executor", ["loop", "batched"])
@pytest.mark.parametrize("body", ["relu", "batch_norm", "convolution"])
@pytest.mark.parametrize(("precision", "tolerance"), [("bf16-mixed", 3e-2), ("16-mixed", 5e-3), ("64-true", 1e-5)])
def test_each_precision_stays_close_to_float32(precision, tolerance, body, executor):
    make, shape = BODIES[body]
    model, data = Net(make()).float(), federation((10, 15, 20), shape)
    exact = fit(model, data, FedRep(head_epochs=2), executor=executor).global_state_dict()
    trainer = fit(model, data, FedRep(head_epochs=2), executor=executor, precision=precision)
    found = trainer.global_state_dict()
    assert summary(trainer)["precision"] == precision
    assert found["body.0.weight"].dtype == (torch.float64 if precision == "64-true" else torch.float32)
    assert not torch.equal(found["body.0.weight"].double(), exact["body.0.weight"].double())
    torch.testing.assert_close(found, exact, rtol=0, atol=tolerance, check_dtype=False)


@pytest.mark.parametrize("executor", ["loop", "batched"])
@pytest.mark.parametrize("factor", [1e-7, 1e3])
@pytest.mark.parametrize("layer", [nn.ReLU, nn.PReLU])
def test_float16_gradients_neither_vanish_nor_overflow(layer, factor, executor):
    class Scaled(Net):
        def loss(self, output, target):
            return factor * F.cross_entropy(output, target)

    model = Scaled(nn.Sequential(nn.Linear(4, 6), layer()), optimizer=partial(torch.optim.SGD, lr=0.1 / factor)).float()
    exact, half = (fit(model, federation(), Local(), executor=executor, precision=p) for p in ("32-true", "16-mixed"))
    assert_close(models(half), models(exact), 2e-3)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("executor", ["loop", "batched"])
@pytest.mark.parametrize("body", BODIES)
def test_a_gpu_gives_the_cpus_results(body, executor):
    make, shape = BODIES[body]
    model, data = Net(make(), optimizer=MOMENTUM), federation((10, 15, 22), shape)
    gpu = fit(model, data, FedRep(head_epochs=2), executor=executor, accelerator="gpu", devices=1)
    assert_close(models(gpu), models(fit(model, data, FedRep(head_epochs=2))), 1e-9)


@pytest.mark.parametrize(
    ("variable", "width", "expected"), [(None, 6, 1), ("OMP_NUM_THREADS", 6, 2), (None, 50_000, 2)]
)
@pytest.mark.parametrize("executor", ["auto", "loop"])
def test_small_work_takes_one_thread_unless_the_user_chose(variable, width, expected, executor, monkeypatch):
    class NotesThreads(Net):
        def loss(self, output, target):
            seen.append(torch.get_num_threads())
            return super().loss(output, target)

    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        monkeypatch.setenv(name, "2") if name == variable else monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr("os.cpu_count", lambda: 2)
    seen, before = [], torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        fit(NotesThreads(nn.Linear(4, width), nn.Linear(width, 3)), federation((5, 5)), FedAvg(), 1, executor=executor)
        assert (seen[-1], torch.get_num_threads()) == (expected, 2)
    finally:
        torch.set_num_threads(before)
