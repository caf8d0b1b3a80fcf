"""Cost follows the cohort, not the population, and state may be larger than memory."""

from collections import Counter

import pytest
import torch
from torch import nn
from torch.utils.data import Dataset

from plfed import FederatedDataModule, FederatedTrainer
from plfed.algorithms import Ditto, FedAvg, FedRep, Work
from plfed.callbacks import Callback
from plfed.core.batches import schedule
from plfed.site.store import record_bytes
from tests.engine.support import Net, assert_close, convolutional, datasets, federation, fit, models


@pytest.mark.parametrize("population", [50, 500])
def test_fedrep_stores_heads_alone_and_only_for_clients_that_it_visited(population):
    trainer = fit(Net(), federation([2] * population), FedRep(head_epochs=1), 1, participation=10 / population)
    store = trainer._simulation.site.visits.store
    assert [record_bytes(store.get(client)) for client in store.owners] == [
        (6 * 3 + 3 + 2) * 8
    ] * 10  # And two counts of steps.


def test_a_round_reads_only_its_own_clients():
    reads = Counter()

    class Counted(Dataset):
        def __init__(self, name):
            self.name = name

        def __len__(self):
            return 2

        def __getitem__(self, index):
            reads[self.name] += 1
            return torch.ones(4), 0

    class Forget(Callback):
        def on_round_start(self, trainer):
            reads.clear()

    data = FederatedDataModule.from_clients({str(client): Counted(client) for client in range(2000)})
    fit(Net(), data, FedAvg(), participation=0.005, callbacks=Forget())
    assert list(reads.values()) == [2] * 10


def test_sampling_is_uniform_without_replacement():
    trainer = fit(Net(), federation([1] * 10), FedAvg(), 0, participation=0.3)
    simulation, counts = trainer._simulation, Counter()
    for simulation.server.round in range(3000):
        counts.update(sample := simulation.server.sample())
        assert len(set(sample)) == 3
    assert all(abs(counts[client] - 900) < 4 * (3000 * 0.3 * 0.7) ** 0.5 for client in range(10))


def test_a_thousand_clients_leave_no_file_or_line_each(capfd, caplog):
    trainer = fit(
        Net(), federation([1] * 1000), FedRep(head_epochs=1), 1, enable_progress_bar=True, enable_checkpointing=True
    )
    assert len(list(trainer.run_dir.rglob("*"))) < 20
    assert len("".join(capfd.readouterr()).splitlines()) + len(caplog.records) < 10


@pytest.mark.parametrize("budget", [0, "1kB"])
def test_state_that_spills_to_disk_gives_the_same_run_and_checkpoint(budget):
    model, options = Net(optimizer=torch.optim.Adam), {"participation": 0.6, "keep_optimizer_state": True}
    spilled = fit(model, federation(), Ditto(), 4, state_memory=budget, enable_checkpointing=True, **options)
    expected = models(fit(model, federation(), Ditto(), 4, **options))
    assert list(spilled.run_dir.glob(".spill-*/*"))
    assert_close(models(spilled), expected, 0)
    reopened = FederatedTrainer(accelerator="cpu", state_memory=budget)
    reopened.load(model, federation(), Ditto(), spilled.run_dir)
    assert_close(models(reopened), expected, 0)


@pytest.mark.parametrize(("budget", "largest"), [(1, 1), ("1GB", 12)])
def test_the_cohort_is_as_large_as_its_budget_allows(budget, largest):
    sizes, algorithm = [], FedAvg()
    update = algorithm.callback.local_update
    algorithm.callback.local_update = lambda cohort, message: sizes.append(len(cohort)) or update(cohort, message)
    fit(Net(), federation([4] * 12), algorithm, 1, cohort_memory=budget)
    assert (max(sizes), sum(sizes)) == (largest, 12)


@pytest.mark.parametrize("batch_size", [1, 4, 50, None])
def test_an_epoch_uses_each_sample_once(batch_size):
    sizes, seen = [13, 9, 9, 8, 1], Counter()
    for batch, positions in schedule(sizes, range(5), batch_size, Work(epochs=2)):
        assert positions.shape == (len(batch), batch.size)
        seen.update((batch.epoch, batch.rows.start + row, p) for row, own in enumerate(positions.tolist()) for p in own)
    assert seen == Counter((epoch, row, p) for epoch in range(2) for row, size in enumerate(sizes) for p in range(size))


@pytest.mark.parametrize("executor", ["loop", "batched"])
@pytest.mark.parametrize(("body", "shape"), [(lambda: nn.Linear(4, 6), (4,)), (convolutional, (2, 4, 4))])
def test_local_steps_never_read_a_value_back(body, shape, executor, monkeypatch):
    """On a GPU each such read waits for the device, so their number must not grow with the steps."""
    reads = Counter()
    for name in ("item", "tolist", "cpu", "numpy", "__bool__", "__float__", "__int__"):
        original = getattr(torch.Tensor, name)
        monkeypatch.setattr(torch.Tensor, name, lambda *a, _f=original, _n=name, **k: reads.update([_n]) or _f(*a, **k))

    def count(epochs):
        reads.clear()
        fit(Net(body()), federation((10, 15), shape), FedRep(epochs, epochs), executor=executor, gradient_clip_val=1)
        return dict(reads)

    count(1)
    assert count(5) == count(1) != {}


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_accelerator_memory_does_not_grow_with_the_clients():
    peaks = []
    for population in (50, 500):
        torch.cuda.reset_peak_memory_stats()
        model = Net(nn.Sequential(nn.Linear(4, 1000), nn.Linear(1000, 1000), nn.Linear(1000, 6)))
        data = FederatedDataModule.from_clients(datasets([4] * population))
        fit(model, data, Ditto(), 20, participation=10 / population, accelerator="gpu", devices=1)
        peaks.append(torch.cuda.max_memory_allocated())
    assert peaks[1] < 1.1 * peaks[0]
