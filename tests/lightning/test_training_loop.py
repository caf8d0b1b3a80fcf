"""Manual optimization under an algorithm's correction, limits on batches, and the hooks outside training."""

from copy import deepcopy

import pytest
import torch
from torch.nn import functional as F

from plfed import FederatedDataModule, FederatedTrainer
from plfed.algorithms import FedAvg, FedNova, FedProx, FedRep, Local
from plfed.callbacks import Callback
from plfed.export import export_models, load_export
from plfed.privacy import SamplePrivacy
from tests.engine.support import assert_close, datasets, federation, fit, models
from tests.lightning import corpus, stateful
from tests.lightning.oracle import assert_as_in_lightning, by_plfed
from tests.lightning.test_callbacks import NormalizesGradients

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.mark.usefixtures("in_float64")
@pytest.mark.parametrize("mu", [0, 0.7])
def test_a_manually_optimized_module_is_averaged_and_corrected_as_by_a_plain_loop(mu):
    module, sizes, algorithm = stateful.Manual(), (4, 9, 6), FedProx(mu=mu, epochs=3) if mu else FedAvg(epochs=3)
    found = fit(module, federation(sizes, (5,), batch_size=9), algorithm, 2).global_state_dict()
    shared = deepcopy(module.state_dict())
    for _ in range(2):
        total = dict.fromkeys(shared, 0)
        for dataset in datasets(sizes, (5,)).values():
            module.load_state_dict(shared)
            for _ in range(3):
                distance = sum((own - shared[key]).square().sum() for key, own in module.named_parameters())
                module.zero_grad()
                (F.cross_entropy(module(dataset.tensors[0]), dataset.tensors[1]) + mu / 2 * distance).backward()
                for optimizer in module.configure_optimizers():
                    optimizer.step()
            total = {key: total[key] + own * len(dataset) / sum(sizes) for key, own in module.state_dict().items()}
        shared = total
    assert_close(found, shared)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (stateful.Manual, {}),
        (stateful.ManualSchedules, {}),
        (corpus.Plain, {"accumulate_grad_batches": 2}),
        (corpus.Plain, {"callbacks": NormalizesGradients()}),
    ],
)
def test_float16_stays_close_to_float32(kind, options):
    torch.manual_seed(0)
    module, data = kind(), federation((13, 20), (5,))
    exact, rough = (models(fit(module, data, FedProx(), precision=name, **options)) for name in ("32", "16-mixed"))
    assert_close(rough, exact, 5e-3)
    assert not torch.equal(rough["c0"]["out.bias"], exact["c0"]["out.bias"])


def test_a_gan_trains_in_float16():
    torch.manual_seed(0)
    module, data = stateful.GAN(), federation((15, 20), (5,))
    exact, rough = (fit(module, data, FedAvg(), precision=name).history[-1] for name in ("32", "16-mixed"))
    assert rough["train/train_forgery"] == pytest.approx(exact["train/train_forgery"], rel=0.01)


@pytest.mark.usefixtures("in_float64")
@pytest.mark.parametrize(("kind", "limit"), [(corpus.OneCycle, 2), (corpus.EpochEnds, 0.7)])
def test_batches_are_limited_as_in_lightning(kind, limit):
    limits = {"limit_train_batches": limit, "limit_val_batches": limit}
    assert_as_in_lightning(by_plfed(kind, **limits), kind, **limits)


def test_datasets_are_limited_too_and_an_algorithm_counts_the_steps_taken():
    class Counts(corpus.Plain):
        def test_step(self, batch, batch_idx):
            self.log("samples", float(len(batch[0])), reduce_fx="sum")

    module, data = Counts().double(), federation((20, 30), (5,))
    data.eval_batch_size, module.configure_optimizers = 2, lambda: torch.optim.SGD(module.parameters(), 0.1)
    runs = [fit(module, data, kind(), limit_train_batches=3, limit_test_batches=0.5) for kind in (FedAvg, FedNova)]
    assert runs[0].history[-1]["trained_samples"] == 2 * 3 * 5
    assert runs[0].test(verbose=False)["test/personal/samples"] == 2 * 2 * 2
    assert_close(*map(models, runs))  # With equal steps, FedNova is FedAvg.


def test_a_fast_run_takes_one_batch_and_writes_nothing(tmp_path):
    trainer = FederatedTrainer(fast_dev_run=True, run_dir="run", accelerator="cpu")
    assert "val/personal/val_loss" in trainer.fit(corpus.Plain(), federation((20, 30), (5,), val_fraction=0.5), Local())
    assert [row["trained_samples"] for row in trainer.history] == [10] and not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    "options",
    [
        {"limit_train_batches": 0},
        {"limit_test_batches": 1.5},
        {"limit_train_batches": 2, "privacy": SamplePrivacy(noise_multiplier=1.0)},
    ],
)
def test_a_limit_without_meaning_is_refused(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        fit(corpus.Plain(), federation((20, 30), (5,)), FedAvg(), **options)


def test_the_hooks_of_prediction_and_teardown_are_called():
    events = ["model_eval", "start", "epoch_start", "batch_start", "batch_end", "epoch_end", "end"]
    hooks, called = ["teardown", *(f"on_predict_{event}" for event in events)], []
    kind = type("Notes", (corpus.Plain,), {hook: lambda *_, hook=hook: called.append(hook) for hook in hooks})
    trainer = fit(kind(), federation((5, 6), (5,)), FedAvg(), 1)
    trainer.predict("c0", torch.ones(2, 5))
    assert called == hooks
    export_models(trainer, "export")
    called.clear()
    load_export("export", kind()).outputs("c0", torch.ones(2, 5))
    assert called == hooks[1:]


@pytest.mark.parametrize(("augments", "reads"), [(False, 1), (True, 11)])
def test_fitting_a_head_reads_a_lazy_dataset_once_where_that_is_exact(augments, reads):
    class Lazy:
        def __init__(self, dataset):
            self.dataset = dataset

        def __len__(self):
            return len(self.dataset)

        def __getitem__(self, row):
            counted.append(row)
            return self.dataset[row][0] + (torch.randn(5) if augments else 0), self.dataset[row][1]

    class Counts(Callback):
        def on_round_start(self, trainer):
            counted.clear()

    module, counted, found = corpus.Plain().double(), [], []
    lazy = {client: Lazy(own) for client, own in datasets((7, 9), (5,)).items()}
    for cache in (False, True):
        data = FederatedDataModule.from_clients(lazy, batch_size=4)
        trainer = fit(module, data, FedRep(head_epochs=10, cache_features=cache), callbacks=Counts())
        count = len(counted)
        found.append(models(trainer))
    assert count == reads * (7 + 9)
    assert_close(*found, 0)
