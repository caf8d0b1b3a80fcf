"""The checks of an algorithm, with the small federations and models that they train on."""

import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Literal

import cloudpickle
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.utils.data import TensorDataset

from plfed.algorithms import Algorithm
from plfed.callbacks import Callback
from plfed.client import ClientModule
from plfed.cluster.environment import without_launcher
from plfed.data import FederatedDataModule
from plfed.models import GaussianModel, Linear
from plfed.testing.outcome import Outcome, client_weights, outcome_of, quietly, require, require_same
from plfed.trainer import FederatedTrainer
from plfed.utils.checks import check_choice
from plfed.utils.seeding import preserved_rng, seed_globals, torch_generator

ROUNDS = 3
SIZES = (3, 8, 4, 7, 7, 11, 4, 3)
ROUNDING = 1e-9  # Between float64 runs that add in another order.
PRECISIONS = {"bf16-mixed": 0.1, "16-mixed": 0.02}  # The error allowed, as a share of how far float32 training moved.
INPUTS, FEATURES, CLASSES = 49, 20, 5


class Conformance:
    """The checks for one algorithm. Each trains a small federation on the CPU and raises ``AssertionError`` on a fault.

    Runs have three rounds and eight unequal clients, of which half are sampled unless the algorithm needs everyone.

    Args:
        algorithm: Makes a new instance of the algorithm: its class, or a function without arguments.
        model: What it trains: a ``classifier`` with a body of 1,000 weights and a head of 100; that body in a
            ``gaussian`` model; or a ``linear`` regression of rank 2, which has no BatchNorm. Or a function that is
            told whether to include BatchNorm and makes a client module for 49 inputs and 5 classes.
    """

    def __init__(
        self,
        algorithm: Callable[[], Algorithm],
        model: Literal["classifier", "gaussian", "linear"] | Callable[[bool], ClientModule] = "classifier",
    ) -> None:
        if not callable(algorithm) or not isinstance(example := algorithm(), Algorithm):
            raise TypeError("Pass what makes the algorithm: its class, or a function such as `lambda: Ditto(mu=2)`.")
        self._algorithm, self._name = algorithm, type(example).__name__
        self._needs_everyone, self._regression = example.aggregator.needs_everyone, model == "linear"
        self._model = model if callable(model) else MODELS[check_choice("model", model, MODELS)]
        self._known: Outcome | None = None

    def check_executors(self) -> None:
        """One client at a time gives what all at once does, also when some drop out."""
        options = {"batch_norm": False, "dropout_rate": 0 if self._needs_everyone else 0.2}
        self._require_as_looped(self._run(executor="batched", **options), **options)

    def check_batch_norm(self) -> None:
        """The same holds with BatchNorm, whose statistics are learnt and whose counter stays a scalar integer."""
        self._require_as_looped(self._reference())
        counters = {key: value for key, value in self._reference().items() if key.endswith("num_batches_tracked")}
        for key, counter in counters.items():
            require(counter.dtype == torch.int64 and not counter.shape, f"{self._name}: `{key}` is {counter!r}.")
        hint = "Keep the buffers of the weights that are trained"
        require(not counters or any(counters.values()), f"{self._name}: no model has any BatchNorm statistics. {hint}.")

    def check_unequal_clients(self) -> None:
        """Clients of 1 to 40 samples all train, in batches of 32, whoever shares their cohort."""
        options: dict[str, Any] = {"sizes": (1, 5, 33, 5, 40), "batch_size": 32, "participation": 1, "rounds": 2}
        together = self._run(**options)
        self._require_as_looped(together, **options)
        start = self._make_model(batch_norm=True).state_dict()
        for client, size in enumerate(options["sizes"]):
            moved = any((together[f"client {client}: {key}"] != value).any() for key, value in start.items())
            require(moved, f"{self._name}: the client with {size} samples ends with the initial weights.")

    def check_resume(self) -> None:
        """A run that is stopped and resumed equals an unbroken one, bit for bit."""
        with TemporaryDirectory() as folder:
            self._fit(rounds=ROUNDS - 1, run_dir=folder, enable_checkpointing=True)
            resumed = self._run(run_dir=folder, ckpt_path="last")
        hint = "Keep all state in `cohort.state` and `server.state`, and draw from `cohort.noise` and `server.random`"
        require_same(resumed, self._reference(), 0, f"{self._name}: after resuming, {{}}. {hint}.")

    def check_scoring(self) -> None:
        """Scoring and handing out models between rounds changes nothing, bit for bit."""
        scored = self._run(check_val_every_n_rounds=1, callbacks=_ReadsModels())
        hint = "`personalize` and `message` must leave the server's tensors and their own objects as they are"
        require_same(scored, self._reference(), 0, f"{self._name}: with scoring between rounds, {{}}. {hint}.")

    def check_precision(self) -> None:
        """bfloat16, and float16 with a scaled loss, stay finite and close to float32."""
        exact = client_weights(self._run(batch_norm=False, precision="32-true"))
        start = {f"client: {key}": value for key, value in self._make_model(batch_norm=False).state_dict().items()}
        moved = (exact.view(len(SIZES), -1) - client_weights(start)).norm()
        for precision, allowed in PRECISIONS.items():
            error = (client_weights(self._run(batch_norm=False, precision=precision)) - exact).norm() / moved
            complaint = f"under {precision} the models are off by {error:.1%} of the distance that they moved"
            require(error <= allowed, f"{self._name}: {complaint}.")

    def check_traffic(self, up: int, down: int) -> None:
        """A round after the first sends these numbers of bytes, with five clients in float32 and no BatchNorm."""
        last = self._fit(2, SIZES[:5], batch_norm=False, participation=1, precision="32-true").history[-1]
        found = last["bytes_up"], last["bytes_down"]
        require(found == (up, down), f"{self._name}: a round's bytes up and down are {found}, not {(up, down)}.")

    def check_ranks(self) -> None:
        """Two processes give what one does. To share their start among algorithms, use :func:`check_ranks`."""
        check_ranks([self])

    def _require_as_looped(self, batched: Outcome, **options: Any) -> None:
        hint = "Index a cohort's tensors with `batch.rows`, and never sum or take a norm across its rows"
        looped = self._run(executor="loop", **options)
        require_same(batched, looped, ROUNDING, f"{self._name}: between the executors, {{}}. {hint}.")

    def _reference(self) -> Outcome:
        self._known = self._known or self._run()
        return self._known

    def _make_model(self, batch_norm: bool) -> ClientModule:
        with preserved_rng():
            seed_globals(0)
            return self._model(batch_norm)

    @quietly()
    def _run(self, **options: Any) -> Outcome:
        return outcome_of(self._fit(**options))

    @quietly()
    def _fit(
        self,
        rounds: int = ROUNDS,
        sizes: Sequence[int] = SIZES,
        batch_size: int = 4,
        batch_norm: bool = True,
        ckpt_path: str | None = None,
        **options: Any,
    ) -> FederatedTrainer:
        defaults: dict[str, Any] = {"accelerator": "cpu", "devices": 1, "precision": "64-true"}
        defaults |= {"participation": 1 if self._needs_everyone else 0.5, "check_val_every_n_rounds": None}
        defaults |= {"barebones": "run_dir" not in options, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer, algorithm = FederatedTrainer(rounds, **defaults | options), self._algorithm()
        algorithm._refuses_idle_settings = False  # One model serves every rule, with or without its momentum.
        trainer.fit(self._make_model(batch_norm), federation(sizes, batch_size, self._regression), algorithm, ckpt_path)
        return trainer


class _ReadsModels(Callback):
    def on_round_end(self, trainer: FederatedTrainer, metrics: Mapping[str, Any]) -> None:
        trainer.client_state_dict("0")


def check_ranks(suites: Iterable[Conformance], timeout: float = 600) -> None:
    """Check that two processes give what one does, for several algorithms in one launch.

    Args:
        suites: The algorithms' checks.
        timeout: The seconds to wait for the processes.
    """
    suites = list(suites)
    outcomes = on_two_ranks([suite._run for suite in suites], timeout)
    hint = "A callback's object exists once on each rank, so keep a client's state in `cohort.state`"
    for suite, outcome in zip(suites, outcomes, strict=True):
        require_same(outcome, suite._reference(), ROUNDING, f"{suite._name}: on two ranks, {{}}. {hint}.")


def check_algorithm(
    algorithm: Callable[[], Algorithm],
    model: Literal["classifier", "gaussian", "linear"] | Callable[[bool], ClientModule] = "classifier",
    traffic: tuple[int, int] | None = None,
    ranks: bool = True,
) -> None:
    """Run the checks of :class:`Conformance`, and raise ``AssertionError`` at the first that fails.

    Args:
        algorithm: Makes a new instance of the algorithm: its class, or a function without arguments.
        model: What it trains, as for :class:`Conformance`.
        traffic: The bytes up and down to expect of a round with five clients; FedAvg's are 22,000 each.
        ranks: Whether to compare two processes with one. Starting them takes longer than all the other checks.
    """
    suite = Conformance(algorithm, model)
    suite.check_executors()
    suite.check_batch_norm()
    suite.check_unequal_clients()
    suite.check_resume()
    suite.check_scoring()
    suite.check_precision()
    if traffic is not None:
        suite.check_traffic(*traffic)
    if ranks:
        suite.check_ranks()


class Classifier(ClientModule):
    """A body of 1,000 weights and a head of 100, with momentum, weight decay and a schedule."""

    def __init__(self, batch_norm: bool) -> None:
        super().__init__()
        self.body = nn.Sequential(nn.Linear(INPUTS, FEATURES), *[nn.BatchNorm1d(FEATURES)] * batch_norm, nn.Tanh())
        self.head = nn.Linear(FEATURES, CLASSES, bias=False)

    def configure_optimizers(self) -> Any:
        optimizer = torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.5, weight_decay=1e-3)
        return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)]


MODELS: dict[str, Callable[[bool], ClientModule]] = {
    "classifier": Classifier,
    "gaussian": lambda batch_norm: GaussianModel(Classifier(batch_norm), 4, FEATURES, CLASSES),
    "linear": lambda batch_norm: Linear(rank=2, bias=False, input_shape=[INPUTS], num_targets=1, lr=0.02),
}


def federation(sizes: Sequence[int], batch_size: int, regression: bool) -> FederatedDataModule:
    """Clients with these numbers of training samples, whose targets follow linear rules that differ a little."""
    generator = torch_generator("conformance")
    common = torch.randn(INPUTS, CLASSES, generator=generator)
    splits: dict[str, Any] = {"train": {}, "val": {}, "test": {}}
    for client, size in enumerate(sizes):
        rule = (common + 0.3 * torch.randn(INPUTS, CLASSES, generator=generator)) / INPUTS**0.5
        for split, count in zip(splits.values(), (size, 3, 4), strict=True):
            inputs = torch.randn(count, INPUTS, generator=generator)
            outputs = inputs @ rule
            split[str(client)] = TensorDataset(inputs, outputs[:, :1] if regression else outputs.argmax(1))
    classes = None if regression else CLASSES
    return FederatedDataModule.from_clients(**splits, batch_size=batch_size, num_classes=classes)


def on_two_ranks(jobs: Sequence[Callable[..., Outcome]], timeout: float) -> list[Outcome]:
    """The results of calling each job with the trainer's arguments for two ranks, on this machine's loopback.

    They get processes of their own, as launching ranks from the caller would start its program again.
    """
    env = without_launcher() | ({"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else {})
    env |= {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "MASTER_ADDR": "127.0.0.1"}
    with TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "jobs.pkl").write_bytes(cloudpickle.dumps(jobs))
        (script := folder / "run_jobs.py").write_text(f"from {__name__} import run_jobs\nrun_jobs({name!r})\n")
        with (folder / "log.txt").open("w") as log:
            first = subprocess.Popen([sys.executable, script], env=env, stdout=log, stderr=log, start_new_session=True)
        try:
            failure = f"ended with status {first.returncode}" if first.wait(timeout) else None
        except subprocess.TimeoutExpired:
            failure = f"took more than {timeout:g} s"
        finally:
            if first.poll() is None and hasattr(os, "killpg"):  # The second rank is in the group of the first.
                os.killpg(first.pid, signal.SIGKILL)
            first.kill()
            first.wait()
        if failure:
            raise AssertionError(f"The run on two ranks {failure}:\n{(folder / 'log.txt').read_text()[-4000:]}")
        return [load_file(folder / f"{number}.safetensors") for number in range(len(jobs))]


def run_jobs(name: str) -> None:
    """What each rank runs. The pickle is the one that :func:`on_two_ranks` has just put in a private folder."""
    folder = Path(name)
    for number, job in enumerate(cloudpickle.loads((folder / "jobs.pkl").read_bytes())):
        outcome = job(devices=2, run_dir=folder / str(number))
        if os.environ["LOCAL_RANK"] == "0":
            save_file(outcome, folder / f"{number}.safetensors")
