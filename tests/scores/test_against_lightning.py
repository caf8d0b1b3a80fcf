"""What a module logs in validation and test is what ``lightning.Trainer`` reports."""

from contextlib import contextmanager

import lightning
import pytest
import torch
from torch.utils.data import ConcatDataset, DataLoader

from plfed import FederatedDataModule
from plfed.algorithms import Local
from tests.engine.support import fit
from tests.scores.modules import CASES, make
from tests.scores.support import scored, short, untrained

pytestmark = pytest.mark.filterwarnings("ignore")

QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)


class Validations(lightning.Callback):
    def __init__(self):
        self.rows = []

    def on_validation_end(self, trainer, module):
        self.rows.append({name: value.item() for name, value in trainer.callback_metrics.items()})


@contextmanager
def lightning_trainer(**options):
    """Some of torchmetrics works in the default type, whatever the trainer's precision is."""
    torch.set_default_dtype(torch.float64)
    try:
        yield lightning.Trainer(accelerator="cpu", precision="64-true", num_sanity_val_steps=0, **QUIET, **options)
    finally:
        torch.set_default_dtype(torch.float32)


def loader(module, dataset, size=4):
    return DataLoader(dataset, size, collate_fn=module.collate_fn)


def assert_agrees(found, expected):
    assert expected
    for name, value in expected.items():
        if not name.endswith(("_step", "_epoch")):
            assert found[name] == pytest.approx(value, rel=0, abs=1e-9), name


@pytest.mark.parametrize("wrapped", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_one_client_is_scored_as_lightning_scores_it_after_each_epoch(name, wrapped):
    (reference, _), (_, model) = make(name, wrapped=True), make(name, wrapped)
    train, val, test = (reference.samples(size, seed) for seed, size in enumerate((6, 10, 11)))
    with lightning_trainer(max_epochs=2, callbacks=(validations := Validations())) as oracle:
        oracle.fit(reference, loader(reference, train, 6), loader(reference, val))
        (tested,) = oracle.test(reference, loader(reference, test), verbose=False)

    splits = ({"a": dataset} for dataset in (train, val, test))
    data = FederatedDataModule.from_clients(*splits, 6, eval_batch_size=4, collate_fn=reference.collate_fn)
    trainer = fit(model, data, Local(), 2)
    for row, expected in zip(trainer.history, validations.rows, strict=True):
        assert_agrees(short(row, "val/personal/"), expected)
    assert_agrees(scored(trainer)[0], tested)


@pytest.mark.parametrize("name", CASES)
def test_each_client_and_the_pool_are_scored_as_lightning_scores_their_samples(name):
    reference, model = make(name, wrapped=True)
    sites = {client: reference.samples(size, size) for client, size in (("a", 12), ("b", 8), ("c", 4))}
    trainer = untrained(model, sites, Local, collate_fn=reference.collate_fn)
    trainer.test(verbose=False)
    overall, rows = scored(trainer)
    for client, dataset in (sites | {"pool": ConcatDataset(sites.values())}).items():
        module = make(name, wrapped=True)[0]
        with lightning_trainer() as oracle:
            oracle.test(module, loader(module, dataset), verbose=False)
            (expected,) = oracle.test(module, loader(module, dataset), verbose=False)
        assert_agrees(rows.get(client, overall), expected)


def test_scoring_leaves_the_module_as_it_was():
    module, model = make("BestSoFar", wrapped=True)
    overall, _ = scored(untrained(model, {client: module.samples(8, seed) for seed, client in enumerate("ab")}))
    assert overall["overall"] == overall["mean"] and module.history == []
    assert not module.mean.update_called and "forward" not in vars(module.mean)
