"""The trainer: fits a federation, scores it and hands out its models."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, Literal

from lightning.fabric.loggers import Logger
from lightning.pytorch import Callback as LightningCallback
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, default_collate

from plfed.backends.simulation import Simulation
from plfed.callbacks import Callback
from plfed.callbacks.reporting import LogToLoggers, print_scores
from plfed.cluster.launch import is_redundant, launch, make_fabric
from plfed.cluster.ranks import Ranks
from plfed.compression import Compression
from plfed.core.algorithm import Algorithm
from plfed.core.batches import Work
from plfed.core.options import Options, Precision, parse_bytes
from plfed.data import FederatedDataModule
from plfed.data.clients import naming_shapes
from plfed.loop import FitLoop
from plfed.metrics import directions
from plfed.models.split import as_client_module
from plfed.privacy import Privacy
from plfed.runs.checkpoint import find_checkpoint
from plfed.runs.folder import RunFolder, lock_run_dir, private_folder
from plfed.runs.run import Run, require_split
from plfed.scoring import accumulation
from plfed.scoring.adaptation import prepare_new_clients
from plfed.scoring.client_models import ClientModels
from plfed.scoring.scoring import Scores, score
from plfed.site.corruption import Corruption
from plfed.site.preparation import check_arguments
from plfed.utils.checks import check_count, check_instance, check_optional_count, check_positive
from plfed.utils.devices import set_deterministic

log = logging.getLogger("plfed")
log.setLevel(log.level or logging.INFO)
if not logging.getLogger().hasHandlers() and not log.handlers:
    log.addHandler(logging.StreamHandler())


class FederatedTrainer:
    """Runs federated rounds on a ``Fabric``. With several ranks, every rank calls every method.

    Args:
        max_rounds: The rounds to train for.
        participation: The share of the clients that is sampled in each round.
        seed: The only seed. It governs sampling, batches, partitions, splits and the weights of ready models.
        accelerator: ``cpu``, ``gpu`` or ``auto``, as in Lightning.
        devices: The devices on each node, or processes on a CPU. Whole clients are shared out over them.
        num_nodes: The number of nodes. Under torchrun or SLURM, ``auto`` takes this and ``devices`` from there.
        precision: ``32-true``, ``64-true``, ``bf16-mixed`` or ``16-mixed``. A float64 model stays in float64.
        executor: ``loop`` runs one client at a time and ``batched`` many at once; ``auto`` batches where that is exact
            and faster.
        gradient_clip_val: The largest norm of a client's gradient, before an algorithm corrects it; 0 is no limit.
            By default only a ready model's regression on standardised targets has one, of 2.
        check_val_every_n_rounds: How often to validate, if there is validation data; ``None`` never does.
        test_last_n_rounds: Also score the test data in this many final rounds, and report their mean as ``test_last``.
        run_dir: The run's folder. The default is a new one under ``runs/``.
        callbacks: plfed's, which act between rounds, and Lightning's.
        logger: Lightning loggers, or ``True`` for TensorBoard. ``metrics.csv`` is written in any case.
        enable_checkpointing: Whether to save checkpoints.
        checkpoint_every_n_rounds: How often to save. The default is as often as 2% of the time allows.
        enable_progress_bar: Whether to show progress.
        keep_optimizer_state: Keep each client's optimizer state between its visits, rather than starting afresh.
        on_divergence: Whether an update that is not finite should ``stop`` the run, or ``skip`` that client.
        dropout_rate: The probability that a sampled client never answers.
        corruption: Simulated corrupt clients.
        cohort_memory: The memory for the clients that are worked on at once, such as ``2GB``.
        state_memory: The memory of each rank for clients' state; the rest spills to disk. The default is its share of
            a quarter of the node's; beside a pretrained base, a quarter of the base's size and at least 64 MiB.
        timeout: The seconds that a rank waits for the others before it ends the job. Preparing data is exempt.
        deterministic: As in Lightning, whether torch must use deterministic algorithms, which a GPU needs to repeat a
            run bit for bit. ``warn`` allows an operation that has none. The default leaves torch's setting as it is.
        clients_per_round: The number of clients that is sampled in each round, in place of ``participation``.
        barebones: Train with no folder, checkpoints or output. The scores are returned, and are in :attr:`history`.
        privacy: Differential privacy, as ``ClientPrivacy`` or ``SamplePrivacy``.
        compression: How uploads are compressed: ``TopK``, ``RandK``, ``QSGD`` or ``Sign``.
        accumulate_grad_batches: The batches whose gradients a client adds up for each step, as in Lightning.
        limit_train_batches: The most batches in a client's epoch, as a number or a share.
        limit_val_batches: The same for validation, which 0 switches off.
        limit_test_batches: The same for testing.
        fast_dev_run: Run one ``barebones`` round of this many batches, to find errors.
        ranks_per_client: The ranks that share each batch of a client. ``batch_size`` stays the whole batch.
        shard: With ``base``, those ranks also divide a frozen pretrained base between them.

    Attributes:
        fabric: The ``Fabric`` that launches the ranks.
        run_dir: The folder of the current run, once there is one.
        finished: Whether the last ``fit`` ran to its end.
        config_text: What is stored as ``config.yaml``. The command line sets it.
        adapted_scores: The scores of the last :meth:`adapt`, ``overall`` and for each of the ``clients``.
    """

    def __init__(
        self,
        max_rounds: int = 30,
        participation: float = 1.0,
        seed: int = 0,
        *,
        accelerator: str = "auto",
        devices: int | str | list[int] = "auto",
        num_nodes: int | Literal["auto"] = "auto",
        precision: int | str = "32-true",
        executor: Literal["auto", "loop", "batched"] = "auto",
        gradient_clip_val: float | None = None,
        check_val_every_n_rounds: int | None = 1,
        test_last_n_rounds: int | None = 0,
        run_dir: str | Path | None = None,
        callbacks: list[Callback | LightningCallback] | Callback | LightningCallback | None = None,
        logger: Logger | list[Logger] | bool | None = None,
        enable_checkpointing: bool = True,
        checkpoint_every_n_rounds: int | None = None,
        enable_progress_bar: bool = True,
        keep_optimizer_state: bool = False,
        on_divergence: Literal["stop", "skip"] = "stop",
        dropout_rate: float = 0.0,
        corruption: Corruption | None = None,
        cohort_memory: int | str | None = None,
        state_memory: int | str | None = None,
        timeout: float = 1800.0,
        deterministic: bool | Literal["warn"] | None = None,
        clients_per_round: int | None = None,
        barebones: bool = False,
        privacy: Privacy | None = None,
        compression: Compression | None = None,
        accumulate_grad_batches: int = 1,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        fast_dev_run: bool | int = False,
        ranks_per_client: int = 1,
        shard: Literal["none", "base"] = "none",
    ) -> None:
        limits = {"train": limit_train_batches, "val": limit_val_batches or None, "test": limit_test_batches}
        if fast_dev_run:
            limits, max_rounds, check_val_every_n_rounds = dict.fromkeys(limits, int(fast_dev_run)), 1, 1
            run_dir, logger, enable_checkpointing, barebones = None, None, False, True
        given = list(callbacks) if isinstance(callbacks, Iterable) else [callbacks] if callbacks else []
        self.callbacks = [callback for callback in given if isinstance(callback, Callback)]
        self._options = Options(
            seed=seed,
            participation=participation,
            precision=Precision.parse(precision),
            executor=executor,
            clip_norm=gradient_clip_val,
            keep_optimizer_state=keep_optimizer_state,
            on_divergence=on_divergence,
            dropout_rate=dropout_rate,
            corruption=corruption,
            cohort_memory=parse_bytes("cohort_memory", cohort_memory),
            state_memory=parse_bytes("state_memory", state_memory),
            clients_per_round=clients_per_round,
            max_rounds=max_rounds,
            accumulate_grad_batches=accumulate_grad_batches,
            callbacks=tuple(callback for callback in given if not isinstance(callback, Callback)),
            limits={split: limit for split, limit in limits.items() if limit is not None},
            ranks_per_client=ranks_per_client,
            shard=shard,
            privacy=check_instance("privacy", privacy, Privacy, "ClientPrivacy(epsilon=4)"),
            compression=check_instance("compression", compression, Compression, "TopK(0.1)"),
        )
        self.max_rounds = check_count("max_rounds", max_rounds, 0)
        every = check_optional_count("check_val_every_n_rounds", check_val_every_n_rounds)
        self.check_val_every_n_rounds = None if limit_val_batches == 0 else every
        self.checkpoint_every_n_rounds = check_optional_count("checkpoint_every_n_rounds", checkpoint_every_n_rounds)
        self.test_last_n_rounds = check_count("test_last_n_rounds", test_last_n_rounds or 0, 0)
        if barebones and (run_dir is not None or logger):
            raise ValueError("A trainer that is `barebones` writes nothing. Remove `run_dir` and `logger`.")
        self.barebones = barebones
        self.enable_checkpointing = enable_checkpointing and not barebones
        self.enable_progress_bar = enable_progress_bar and not barebones
        self.run_dir = self._given_dir = None if run_dir is None else Path(run_dir)
        if wrong := [type(own).__name__ for own in self._options.callbacks if not hasattr(own, "on_train_batch_end")]:
            raise TypeError(f"{wrong[0]} is not a callback. Use those in `plfed.callbacks`, or Lightning's.")
        set_deterministic(deterministic)
        self.fabric = make_fabric(accelerator, devices, num_nodes, check_positive("timeout", timeout))
        self.finished, self._loggers = False, LogToLoggers(logger)
        self.config_text: str | None = None
        self._open: Run | None = None
        self.adapted_scores: Scores | None = None

    def fit(
        self,
        model: nn.Module,
        datamodule: FederatedDataModule,
        algorithm: Algorithm,
        ckpt_path: str | Path | None = None,
    ) -> dict[str, float]:
        """Train, and return the final validation and ``test_last`` scores, where there are any.

        Args:
            model: Any LightningModule. It is everyone's starting point, and is left as it is.
            datamodule: The clients' data. Test data is touched only for ``test_last_n_rounds``.
            algorithm: The algorithm.
            ckpt_path: A checkpoint to continue from. ``last`` starts afresh if there is none yet. A job that
                torchrun or SLURM has restarted continues its own run without being asked.
        """
        check_arguments(datamodule, algorithm)
        model = as_client_module(model)
        if (size := self.fabric.world_size) % (each := self._options.ranks_per_client):
            raise ValueError(f"`ranks_per_client` is {each}, which does not divide {size} rank(s). Set `devices`.")
        ranks, self.finished = self.ranks, False
        if self.barebones:
            own: Any = nullcontext((None, None if ckpt_path is None else find_checkpoint(ckpt_path, None, ranks)))
        else:
            path = self._given_dir or (self.run_dir if ckpt_path in ("last", "best") else None)
            path = private_folder(path) if is_redundant(self.fabric) else path
            own = lock_run_dir(path, ckpt_path, type(algorithm).__name__, ranks)
        with naming_shapes(datamodule), own as (folder, checkpoint):
            self.run_dir, self._open = None if folder is None else folder.path, None
            self._open = Run.open(model, datamodule, algorithm, self._options, ranks, folder, checkpoint, training=True)
            if self.test_last_n_rounds:
                require_split(self._simulation, "test")
            return FitLoop(self, self._open, self._loggers, self.config_text)()

    def load(
        self, model: nn.Module, datamodule: FederatedDataModule, algorithm: Algorithm, ckpt_path: str | Path = "last"
    ) -> None:
        """Reopen a run without training, under the seed that it was saved with.

        Args:
            model: The run's model. Its weights come from the checkpoint.
            datamodule: The run's data.
            algorithm: The run's algorithm.
            ckpt_path: A checkpoint, a run's folder, or ``last`` or ``best`` in ``run_dir``.
        """
        check_arguments(datamodule, algorithm)
        model = as_client_module(model)
        if (redundant := is_redundant(self.fabric)) and self.run_dir and (own := private_folder(self.run_dir)).exists():
            self.run_dir = own
        checkpoint = find_checkpoint(ckpt_path, self.run_dir, self.ranks)
        if checkpoint is None:
            where = "without a `run_dir`" if self.run_dir is None else f"in {self.run_dir}"
            raise FileNotFoundError(f"There is no checkpoint {where}. Train first, or name the run's folder.")
        folder = None
        if (home := checkpoint.path.resolve().parent).name == "checkpoints":
            self.run_dir, folder = home.parent, None if redundant or self.barebones else RunFolder(home.parent)
        options = replace(self._options, seed=checkpoint.identity["fixed"]["seed"])
        self._open = Run.open(model, datamodule, algorithm, options, self.ranks, folder, checkpoint, training=False)

    def validate(
        self,
        model: nn.Module | None = None,
        datamodule: FederatedDataModule | None = None,
        ckpt_path: str | Path | None = None,
        verbose: bool = True,
    ) -> dict[str, float]:
        """Score every client on its validation data, as :meth:`test` does."""
        return self._evaluate("val", model, datamodule, ckpt_path, verbose)

    def test(
        self,
        model: nn.Module | None = None,
        datamodule: FederatedDataModule | None = None,
        ckpt_path: str | Path | None = None,
        verbose: bool = True,
    ) -> dict[str, float]:
        """Score every client on its test data, and add the scores to the run's folder.

        Args:
            model: The run's model, or another instance of it.
            datamodule: The run's data, or the same clients with other test data.
            ckpt_path: A checkpoint to open first, such as ``best``. It stays open afterwards.
            verbose: Whether to print a table.
        """
        return self._evaluate("test", model, datamodule, ckpt_path, verbose)

    def adapt(
        self,
        model: nn.Module,
        datamodule: FederatedDataModule,
        epochs: int | None = None,
        samples: int | None = None,
        new_labels: bool | None = None,
        verbose: bool = True,
        member: str | int | None = None,
    ) -> dict[str, float]:
        """Personalize new clients by the algorithm's own rule, and score them on their test data.

        The trained run is left unchanged. Afterwards :meth:`client_state_dict` knows the new clients too.

        Args:
            model: The run's model; for other labels, one with a head to suit them.
            datamodule: Data with held-out clients, or data that is all new.
            epochs: The epochs of adaptation, in place of the algorithm's own amount.
            samples: The most training samples that a client may use.
            new_labels: Whether the labels mean something else, so that every algorithm fits a fresh head on what is
                shared. By default, they do if the head's shape or the class names differ.
            verbose: Whether to print a table.
            member: In a group, the member that the new clients get. By default they are assigned as in training.
        """
        check_arguments(datamodule, self.algorithm)
        model = as_client_module(model)
        work = None if epochs is None else Work.of(epochs, None)
        with self.ranks.without_timeout():
            how = work, samples, new_labels, member
            self._run.newcomers = prepare_new_clients(self._simulation, model, datamodule, *how)
        self.adapted_scores = score(self._run.newcomers, "test", "new")
        self._show(self.adapted_scores.overall, verbose)
        self.adapted_scores.overall |= self._run.newcomers.simulation.server.channel_figures()
        return self.adapted_scores.overall

    def predict(self, client: str, inputs: Any) -> Any:
        """A client's outputs for ``inputs``, a dataset or its ``DataLoader``, prepared as the run's data is."""
        if isinstance(inputs, DataLoader):
            collate = self._simulation.data.collate_fn or default_collate
            if type(inputs) is not DataLoader or inputs.collate_fn != collate or inputs.batch_sampler is None:
                raise TypeError("This DataLoader makes its batches otherwise than the run's data. Give a dataset.")
            inputs = Subset(inputs.dataset, [row for batch in inputs.batch_sampler for row in batch])
        return self.client_models(client).predict({client: inputs})[client]

    def client_state_dict(self, client: str) -> dict[str, Tensor]:
        """The model that ``client`` would use, which a new instance of the module can load."""
        return self.client_models(client).state_dict(client)

    def client_state_dicts(self, new: bool = False) -> Iterator[tuple[str, dict[str, Tensor]]]:
        """Each client's id and model, or with ``new`` each adapted client's. A rank gets its own share of them."""
        models = self.client_models(new=new)
        yield from models.state_dicts(models.ids)

    def client_models(self, client: str | None = None, new: bool = False) -> ClientModels:
        """The trained clients' models; or the adapted clients', if ``new`` or if only they include ``client``."""
        return self._run.models(client, new)

    def global_state_dict(self) -> dict[str, Tensor]:
        """The server's part of the model, under the model's own keys. Empty if it holds none."""
        shared = self._simulation.server.global_model
        return {} if shared is None else self._simulation.model.layout.state_dict(shared)

    @property
    def algorithm(self) -> Algorithm:
        return self._simulation.algorithm

    @property
    def validates(self) -> bool:
        """Whether ``fit`` scores validation data."""
        return self.check_val_every_n_rounds is not None and bool(self._simulation.clients.val)

    @property
    def seed(self) -> int:
        return (self._options if self._open is None else self._simulation.options).seed

    @property
    def current_round(self) -> int:
        """The number of completed rounds."""
        return 0 if self._open is None else self._simulation.round

    @property
    def history(self) -> Sequence[dict[str, Any]]:
        """The rows of ``metrics.csv``."""
        return [] if self._open is None else self._run.progress.scored

    @property
    def should_stop(self) -> bool:
        """Set it to end the run after this round."""
        return self._run.progress.stopped

    @should_stop.setter
    def should_stop(self, value: bool) -> None:
        self._run.progress.stopped = value

    def keep_as_best(self) -> None:
        """From ``on_round_end``: save this round, and keep it as the checkpoint ``best``."""
        self._run.progress.best_round = self.current_round

    def higher_is_better(self, name: str) -> bool | None:
        """The direction of the score with this full name, or ``None`` if it is neither declared nor a standard one."""
        configured = (accumulation.named_metrics(own.module.configure_metrics()) for own in self._simulation.each)
        metrics = {name: metric for own in configured for name, metric in own.items()}
        plain = directions.OVER_CLIENTS.sub("", name.split("/", 2)[-1])
        seen = {name: higher for own in self._simulation.each for name, higher in own.runtime.directions.items()}
        declared = metrics[plain].higher_is_better if plain in metrics else seen.get(plain)
        return not name.endswith("_std") and (directions.higher_is_better(name) if declared is None else declared)

    @property
    def is_global_zero(self) -> bool:
        return self.fabric.is_global_zero and not is_redundant(self.fabric)

    @cached_property
    def ranks(self) -> Ranks:
        """The job's processes, which are launched when this is first read."""
        return launch(self.fabric, self._options.ranks_per_client)

    @property
    def _run(self) -> Run:
        if self._open is None:
            raise RuntimeError("The trainer has no run yet. Call `fit`, or `load` to reopen one.")
        return self._open

    @property
    def _simulation(self) -> Simulation:
        return self._run.simulation

    def _evaluate(
        self, split: str, model: nn.Module | None, data: FederatedDataModule | None, path: str | Path | None, show: bool
    ) -> dict[str, float]:
        own = self._simulation.model
        model = own.module if model is None or model is own.hooks.target else as_client_module(model)
        data = self._simulation.data if data is None else data
        if path is not None:
            self.load(model, data, self.algorithm, path)
        with naming_shapes(data):
            scores = self._run.with_objects(model, data).score(split, self.test_last_n_rounds)
        self._show(scores, show)
        self._loggers.log_scores(self, scores)
        return scores

    def _show(self, scores: dict[str, float], verbose: bool) -> None:
        if verbose and self.is_global_zero and not self.barebones:
            print_scores(scores, f"{type(self.algorithm).__name__} after round {self.current_round}")
