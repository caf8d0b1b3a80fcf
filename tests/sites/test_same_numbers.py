"""Real sites give the simulation's result, and that of a plain NumPy loop."""

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from plfed import FederatedDataModule, algorithms, models
from plfed.callbacks import EarlyStopping
from plfed.compression import TopK
from plfed.core.packing import pack
from plfed.runs.csv_files import read_csv
from tests.algorithms.catalogue import ALGORITHMS, AROUND
from tests.engine.support import Net, assert_close, datasets, normed
from tests.sites.nearby import Nearby, trainer_of

SITES = ("c0", "c1", "c2")
NOT_POOLED = ("/r2", "/calibration_error")


class Scheduled(Net):
    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.8)]


class Own(Net):
    """Keeps state of its own in training, validation and at the end, and has a schedule of all its steps."""

    def __init__(self):
        super().__init__()
        self.seen, self.threshold = 0, 0.0

    def training_step(self, batch, index):
        self.seen += len(batch[1])
        return nn.functional.cross_entropy(self(batch[0]) * (1 + self.seen / 100 + self.threshold), batch[1])

    def validation_step(self, batch, index):
        loss = nn.functional.cross_entropy(self(batch[0]), batch[1])
        self.threshold = float(loss) / 10
        self.log("loss", loss)
        self.log("seen", float(self.seen), reduce_fx="max")

    def on_train_end(self):
        self.head.bias.data += self.seen / 100

    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), lr=0.05)
        schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.estimated_stepping_batches)
        return [optimizer], [{"scheduler": schedule, "interval": "step"}]


def model_for(kind):
    if kind is algorithms.LinearFedRep:
        return models.Linear(rank=2, bias=False, input_shape=[4], num_targets=1, lr=0.02)
    model = Scheduled(normed() if kind in (algorithms.FedBN, algorithms.FedAvg) else nn.Linear(4, 6))
    return models.GaussianModel(model, 2, 6, 3) if kind is algorithms.FedCR else AROUND.get(kind, lambda m: m)(model)


def ends(kind, model=None, rounds=2, **options):
    """Makes each end's objects. A site gets its own samples alone, and the server none."""

    def make(name):
        held = SITES if name == "all" else [name] if name in SITES else []
        splits = [datasets(sizes, seed=seed) for seed, sizes in enumerate([(9, 14, 22), (5, 6, 7), (7, 6, 5)])]
        splits = [{client: split[client] for client in held} for split in splits]
        if kind is algorithms.LinearFedRep:
            splits = [{c: TensorDataset(x := d.tensors[0], x[:, :1]) for c, d in own.items()} for own in splits]
        data = FederatedDataModule.from_clients(*splits, batch_size=5) if held else FederatedDataModule(5)
        torch.manual_seed(0)
        own = options | {"callbacks": [make() for make in options.get("callbacks", ())]}
        return model() if model else model_for(kind), data, kind(), trainer_of(rounds, **own)

    return make


def simulated(make):
    *parts, trainer = make("all")
    return trainer, trainer.fit(*parts) | trainer.test(verbose=False)


def assert_same_run(federation, scores, trainer, expected):
    assert scores == pytest.approx({k: v for k, v in expected.items() if not k.endswith(NOT_POOLED)}, abs=1e-9)
    for row, wanted in zip(federation.trainer.history, trainer.history, strict=True):
        wanted = {name: value for name, value in wanted.items() if not name.endswith(NOT_POOLED)}
        assert row | {"seconds": 0} == pytest.approx(wanted | {"seconds": 0}, abs=1e-9)
    assert_close(*(pack(own._simulation.server.state, "") for own in (federation.trainer, trainer)), 1e-9)
    for row, own in zip(
        read_csv(trainer.run_dir / "clients.csv"), read_csv(federation.trainer.run_dir / "clients.csv"), strict=True
    ):
        numbers = [
            {name: float(value or "nan") for name, value in found.items() if "/" in name} for found in (row, own)
        ]
        assert numbers[0] == pytest.approx(numbers[1], abs=1e-9, nan_ok=True)
        assert_close(
            federation.opened(site := row["client"]).client_state_dict(site), trainer.client_state_dict(site), 1e-9
        )


CASES = [(kind, {}) for kind in ALGORITHMS if kind is not algorithms.Pooled] + [
    (algorithms.FedAvg, {"clients_per_round": 2, "compression": TopK(0.3), "keep_optimizer_state": True, "rounds": 4}),
    (algorithms.FedRep, {"participation": 0.3, "check_val_every_n_rounds": None}),
    (algorithms.CFL, {"test_last_n_rounds": 2}),
    (algorithms.FedPer, {"model": Own, "participation": 0.7, "rounds": 3}),
    (algorithms.FedAvg, {"callbacks": [lambda: EarlyStopping("loss", 1, min_delta=9)], "rounds": 9}),
]


@pytest.mark.parametrize(("kind", "options"), CASES, ids=lambda own: getattr(own, "__name__", None) or "+".join(own))
def test_real_sites_give_the_simulations_scores_and_models(kind, options):
    federation = Nearby(make := ends(kind, **options), SITES)
    assert_same_run(federation, federation.serve(), *simulated(make))


def test_a_sites_folder_adapts_new_clients_as_the_simulation_does():
    (federation := Nearby(make := ends(algorithms.FedRep), SITES)).serve()
    new = FederatedDataModule.from_clients(datasets([8], seed=5), test=datasets([6], seed=6), batch_size=5)
    trainers = federation.opened("c1"), simulated(make)[0]
    found, expected = (own.adapt(make("all")[0], new, verbose=False) for own in trainers)
    assert found == pytest.approx(expected, abs=1e-9)
