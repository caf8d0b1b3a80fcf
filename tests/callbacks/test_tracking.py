"""W&B and MLflow, through their real libraries and offline."""

import json
import signal
from pathlib import Path
from unittest import mock

import pytest
from lightning.pytorch.loggers import MLFlowLogger, WandbLogger

from plfed.algorithms import FedAvg, FedProx
from tests.cluster.forks import Job
from tests.cluster.test_schedulers import slurm, stand_in
from tests.runs.federation import After, Net, federation, fit, trainer

OFFLINE = {
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "DO_NOT_TRACK": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_CONSOLE": "off",
    "WANDB_DISABLE_GIT": "true",
}


@pytest.fixture(autouse=True)
def offline(monkeypatch, tmp_path):
    for name, value in (OFFLINE | {f"WANDB_{kind}_DIR": str(tmp_path) for kind in ("CONFIG", "CACHE", "DATA")}).items():
        monkeypatch.setenv(name, value)


def mlflow(store="mlruns", **options):
    pytest.importorskip("mlflow")
    return MLFlowLogger(tracking_uri=Path(store).absolute().as_uri(), **options)


def runs_of(logger):
    """The status of each run in the logger's store and the steps of its losses, oldest first."""
    client = logger.experiment
    runs = sorted(client.search_runs([logger.experiment_id]), key=lambda run: run.info.start_time)
    losses = [client.get_metric_history(run.info.run_id, "train/loss") for run in runs]
    return [(run.info.status, sorted(loss.step for loss in own)) for run, own in zip(runs, losses, strict=True)]


def fail(_):
    raise ZeroDivisionError


def test_mlflow_continues_its_run_after_a_signal_and_a_crash():
    with pytest.raises(SystemExit):
        fit(FedAvg(), 6, logger=(logger := mlflow()), callbacks=After(1, lambda _: signal.raise_signal(signal.SIGTERM)))
    assert runs_of(logger) == [("KILLED", [1])]
    seen = []
    callbacks = [After(2, lambda _: seen.extend(runs_of(logger))), After(5, fail)]
    with pytest.raises(ZeroDivisionError):
        fit(FedAvg(), 6, "run", "last", logger=mlflow(), callbacks=callbacks, checkpoint_every_n_rounds=3)
    assert seen == [("RUNNING", [1])] and runs_of(logger) == [("FAILED", [1, 2, 3, 4])]
    fit(FedAvg(), 6, "run", "last", logger=mlflow())
    assert runs_of(logger) == [("FINISHED", [1, 2, 3, 4, 5, 6])]


def test_mlflow_gets_the_rounds_that_it_missed_and_later_scores():
    fit(FedAvg(), 1, logger=(logger := mlflow()))
    fit(FedAvg(), 2, "run", "last")
    fit(FedAvg(), 3, "run", "last", logger=mlflow())
    (later := trainer(logger=mlflow())).load(Net(), federation(), FedAvg())
    scores = later.test(verbose=False)
    assert runs_of(logger) == [("FINISHED", [1, 2, 3])]
    assert logger.experiment.get_run(logger.run_id).data.metrics["test/personal/loss"] == scores["test/personal/loss"]


def test_mlflow_gets_the_modules_hyperparameters_and_survives_a_change():
    def network(remark):
        (model := Net()).hparams["remark"] = remark
        return model

    fit(FedAvg(), 1, model=network(6), logger=(logger := mlflow()))
    with pytest.warns(UserWarning, match="other settings"):
        fit(FedAvg(), 2, "run", "last", network(7), logger=mlflow())
    found = logger.experiment.get_run(logger.run_id).data.params
    assert found.items() >= {"model/remark": "6", "algorithm/class": "FedAvg", "seed": "0"}.items()
    assert runs_of(logger) == [("FINISHED", [1, 2])]


def test_a_run_without_a_checkpoint_is_continued_only_with_the_same_settings():
    for algorithm in (FedAvg(), FedAvg(), FedProx()):
        with pytest.raises(ZeroDivisionError):
            fit(algorithm, 2, "run", "last", logger=(logger := mlflow()), callbacks=After(1, fail))
    assert runs_of(logger) == [("FAILED", [])] * 2


def test_a_branch_another_store_and_a_given_run_are_not_the_folders_run():
    fit(FedAvg(), 1, logger=(logger := mlflow()))
    fit(FedAvg(), 2, "branch", "run", logger=mlflow())
    assert runs_of(logger) == [("FINISHED", [1]), ("FINISHED", [2])]
    with pytest.warns(UserWarning, match="gets a new run"):
        fit(FedAvg(), 3, "branch", "last", logger=(elsewhere := mlflow("other")))
    assert runs_of(elsewhere) == [("FINISHED", [3])]
    fit(FedAvg(), 2, "run", "last", logger=mlflow(run_id=mlflow().run_id))
    assert runs_of(logger) == [("FINISHED", [1]), ("FINISHED", [2]), ("FINISHED", [2])]


def test_one_logger_gives_two_fits_two_runs_in_the_local_store(monkeypatch):
    pytest.importorskip("mlflow")
    monkeypatch.delenv("MLFLOW_ALLOW_FILE_STORE")
    logger = MLFlowLogger(tracking_uri=f"sqlite:///{Path('mlflow.db').absolute()}")
    for rounds, folder in ((1, "a"), (2, "b"), (3, "a")):
        fit(FedAvg(), rounds, folder, "last", logger=logger)
    assert runs_of(logger) == [("FINISHED", [1, 2, 3]), ("FINISHED", [1, 2])]


def test_each_folder_has_its_own_wandb_run_unless_the_user_opened_one(monkeypatch):
    wandb, opened = pytest.importorskip("wandb"), []

    def start(id=None, **_):
        opened.append(id or f"new{len(opened)}")
        wandb.run = mock.MagicMock(id=opened[-1])
        return wandb.run

    monkeypatch.setattr(wandb, "run", None)
    monkeypatch.setattr(wandb, "init", start)
    monkeypatch.setattr(wandb, "finish", lambda: setattr(wandb, "run", None))
    first = fit(FedAvg(), 1, "a", logger=(logger := WandbLogger()))
    first.test(verbose=False)
    fit(FedAvg(), 1, "b", logger=WandbLogger())
    fit(FedAvg(), 1, "c", logger=logger)
    first.test(verbose=False)
    start("the user's")
    fit(FedAvg(), 1, "d", logger=WandbLogger())
    assert opened == ["new0", "new1", "new2", "new0", "the user's"]


def with_wandb(stop_after):
    import wandb

    logger = WandbLogger(settings=wandb.Settings(x_disable_stats=True, x_disable_meta=True))
    fit(FedAvg(), 3, None, logger=logger, callbacks=After(stop_after, lambda _: signal.raise_signal(signal.SIGUSR1)))
    logger.experiment.finish()


def wandb_records(path):
    from wandb.proto.wandb_internal_pb2 import Record

    data, position = path.read_bytes(), 7  # A header, and then each record's checksum, length, kind and contents.
    while position < len(data):
        assert data[position + 6] == 1, "A record is split over blocks."
        length = int.from_bytes(data[position + 4 : position + 6], "little")
        yield Record.FromString(data[position + 7 : position + 7 + length])
        position += 7 + length


def test_a_requeued_job_continues_its_wandb_run():
    pytest.importorskip("wandb")
    requeue = stand_in("scontrol", "cp wandb/offline-run-*/*.wandb at-requeue.wandb")
    assert Job(with_wandb, 2, environment=slurm() | requeue).wait() == [128 + signal.SIGUSR1]
    Job(with_wandb, 0, environment=slurm(RESTART_COUNT=1)).results()

    first, second = (list(wandb_records(path)) for path in sorted(Path("wandb").glob("offline-run-*/*.wandb")))
    (saved,) = (json.loads(path.read_text())["runs"]["wandb:1"] for path in Path("runs").glob("*/loggers.json"))
    assert {record.run.run_id for record in first + second if record.HasField("run")} == {saved}
    items = [item for record in first + second for item in record.history.item]
    assert [item.value_json for item in items if "round" in (item.key, *item.nested_key)] == ["1", "2", "3"]
    kinds = {record.WhichOneof("record_type") for record in wandb_records(Path("at-requeue.wandb"))}
    assert kinds >= {"history", "preempting", "exit"}
