"""Workers read ahead, and change no result."""

import multiprocessing
import os
from pathlib import Path

import pytest
import torch
from torch.utils.data import DataLoader, get_worker_info

from plfed import FederatedDataModule, FederatedTrainer
from plfed.algorithms import FedALA, FedAvg, FedRep
from tests.cli.helpers import run
from tests.cluster.forks import wait_until
from tests.engine.support import Net, assert_close, models
from tests.lightning.test_own_batches import Noisy, centring
from tests.runs.federation import After, checkpoints

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create")


class Traced(Noisy):
    """Notes in a file who reads it."""

    shift = 0

    def __init__(self, name):
        super().__init__()
        self.name = name

    def __getitem__(self, row):
        with open(self.name, "a") as file:
            file.write(f"{os.getpid() if get_worker_info() else 'here'}\n")
        inputs, label = super().__getitem__(row)
        return inputs + self.shift, label


def net(kind=Net):
    torch.manual_seed(0)
    return kind()


def train(workers, algorithm=None, model=None, rounds=2, run_dir=None, **options):
    splits = ({client: Traced(client) for client in "abc"} for _ in range(3))
    data = FederatedDataModule.from_clients(*splits, 3, num_workers=workers, transform=lambda x: x + torch.rand(()))
    trainer = FederatedTrainer(rounds, run_dir=run_dir, enable_progress_bar=False, accelerator="cpu", **options)
    trainer.fit(model or net(), data, algorithm or FedAvg(), ckpt_path=run_dir and "last")
    return trainer


@pytest.mark.parametrize(("algorithm", "executor"), [(FedRep, "batched"), (FedALA, "loop")])
def test_random_transforms_give_the_same_run_with_any_number_of_workers(algorithm, executor):
    runs = [train(workers, algorithm(), executor=executor) for workers in (0, 1, 2)]
    found = [(models(own), own.history[-1]["val/personal/loss"], own.test(verbose=False)) for own in runs]
    assert_close(found[1:], found[:1] * 2, 0)


def readers(name):
    return Path(name).read_text().split()


def test_the_same_two_workers_read_every_round_and_end_with_the_fit():
    before = set(multiprocessing.active_children())
    train(2, rounds=3, callbacks=After(1, lambda _: [Path(name).unlink() for name in "abc"]))
    found = [pid for name in "abc" for pid in readers(name) if pid != "here"]
    assert len(set(found)) == 2 and len(found) >= 2 * 3 * 8 * 2
    assert set(multiprocessing.active_children()) <= before


def test_the_next_client_is_read_while_this_one_trains():
    class Waits(Net):
        def training_step(self, batch, batch_idx):
            if self.current_round == 2 and self.client_id == "a" and batch_idx == 2:
                wait_until(Path("b").exists)
            return super().training_step(batch, batch_idx)

    forget = After(1, lambda _: Path("b").unlink())
    assert train(1, model=net(Waits), executor="loop", callbacks=forget).current_round == 2


def test_a_dataset_that_is_changed_during_the_run_reaches_the_workers():
    def trained(workers):
        own = Traced("a")
        data = FederatedDataModule.from_clients({"a": centring(own, 2, batch_size=3, num_workers=workers), "b": own})
        trainer = FederatedTrainer(2, enable_progress_bar=False, callbacks=After(1, lambda _: setattr(own, "shift", 5)))
        trainer.fit(net(), data, FedAvg())
        return models(trainer)

    assert_close(trained(1), trained(0), 0)
    assert set(readers("a")) > {"here"}


def workers():
    """The live processes that have read the first client."""
    return [own for own in multiprocessing.active_children() if str(own.pid) in readers("a")]


def test_a_dead_worker_ends_the_job_and_leaves_the_last_round_whole():
    class Kills(Net):
        armed = True

        def training_step(self, batch, batch_idx):
            if self.current_round == 2 and self.client_id == "a" and Kills.armed:
                Kills.armed = False
                workers()[0].kill()
            return super().training_step(batch, batch_idx)

    with pytest.raises(RuntimeError, match="DataLoader worker"):
        train(1, model=net(Kills), rounds=3, run_dir="run", checkpoint_every_n_rounds=1, executor="loop")
    assert checkpoints()[-1] == "round-000001"
    resumed = train(2, model=net(Kills), rounds=3, run_dir="run", executor="loop")
    assert_close(models(resumed), models(train(0, rounds=3, executor="loop")), 0)


def test_a_worker_outlasts_the_signal_that_a_scheduler_sends_to_every_process():
    def stop(_):  # From another process, as a worker obeys its own rank.
        (worker,) = workers()
        assert os.system(f"kill -TERM {worker.pid} && kill -INT {worker.pid}") == 0

    assert train(1, callbacks=After(1, stop)).current_round == 2


def test_a_samples_error_arrives_as_it_was_raised():
    class Broken(Noisy):
        def __getitem__(self, row):
            if row == 7:
                raise ValueError("Row 7 is damaged.")
            return super().__getitem__(row)

    data = FederatedDataModule.from_clients({"a": DataLoader(Broken(), 1, num_workers=1)})
    with pytest.raises(ValueError, match=r"^Row 7 is damaged"):
        FederatedTrainer(1, barebones=True).fit(net(), data, FedAvg())


def test_a_large_cohort_keeps_few_files_open():
    class Counts(Net):
        most = 0

        def loss(self, output, target):
            Counts.most = max(Counts.most, len(os.listdir("/dev/fd")))
            return super().loss(output, target)

    sites = {str(client): [(torch.ones(4, dtype=torch.float64), 0)] for client in range(100)}
    before, data = len(os.listdir("/dev/fd")), FederatedDataModule.from_clients(sites, num_workers=1)
    FederatedTrainer(1, barebones=True, executor="batched").fit(net(Counts), data, FedAvg())
    assert before < Counts.most < before + 50


def test_a_study_goes_on_with_another_number_of_workers():
    study = "compare --algorithms [Local] --seeds 0 --trainer.max_rounds 1 --output study --data.num_workers"
    assert not run(f"{study} 0").failed
    written = {file: file.stat().st_mtime_ns for file in Path("study").rglob("metrics.csv")}
    assert written and not run(f"{study} 2").failed
    assert {file: file.stat().st_mtime_ns for file in Path("study").rglob("metrics.csv")} == written
