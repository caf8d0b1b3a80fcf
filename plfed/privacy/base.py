"""What both kinds of privacy share: their settings, their budget and what they refuse."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau
from torchmetrics import Metric

from plfed.backends.simulation import Simulation
from plfed.core.channels import Channel, ChannelSetting
from plfed.privacy.accounting import Schedule, find_noise_multiplier, largest_epsilon
from plfed.training.module.attributes import Attributes, KeepsState
from plfed.utils.checks import check_positive, check_range


class Privacy(ChannelSetting):
    """The base of :class:`ClientPrivacy` and :class:`SamplePrivacy`."""

    def __init__(self, clip_norm: float, delta: float, noise_multiplier: float | None, epsilon: float | None) -> None:
        name = type(self).__name__
        if (noise_multiplier is None) == (epsilon is None):
            raise ValueError(f"{name} needs a budget `epsilon` or a `noise_multiplier`. Give exactly one.")
        self.clip_norm, self.delta = check_positive("clip_norm", clip_norm), check_range("delta", delta, 0, 1, "()")
        self.noise_multiplier = None if noise_multiplier is None else check_range("noise_multiplier", noise_multiplier)
        self.epsilon = None if epsilon is None else check_positive("epsilon", epsilon)
        if find_spec("opacus") is None:
            raise ModuleNotFoundError(f"{name} needs Opacus to account for ε. Run `pip install 'plfed[privacy]'`.")


class PrivateChannel(Channel, ABC):
    """Keeps a run's accounts. Its state holds the ``noise_multiplier``, and the ``rounds`` that it was planned for.

    Attributes:
        level: What is protected, ``client`` or ``sample``, as algorithms declare it in ``privacy_levels``.
    """

    name = "privacy"
    level: str

    def __init__(self, privacy: Privacy, simulation: Simulation) -> None:
        super().__init__()
        self.privacy, self.simulation = privacy, simulation
        self.state = {"noise_multiplier": privacy.noise_multiplier or 0.0, "rounds": 0}
        for half in (simulation.algorithm.callback, simulation.algorithm.aggregator):
            # A subclass may do anything, so it does not inherit the declaration.
            if "privacy_levels" not in vars(type(half)) or self.level not in getattr(half, "privacy_levels", ()):
                raise self.refusal(
                    f"its {type(half).__name__} does not declare that it qualifies, with these settings",
                    "Choose one that the manual's page on privacy lists. In a class of your own that meets the "
                    f"conditions there, set `privacy_levels = [{self.level!r}]`",
                )
        if any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in simulation.runtime.optimizers.schedulers):
            raise self.refusal(
                "it sets the learning rate from scores that have no noise", "Use a fixed schedule", "ReduceLROnPlateau"
            )

    def refusal(self, reason: str, hint: str, culprit: str | None = None) -> ValueError:
        """The error for something that would make ε untrue: the algorithm, unless ``culprit`` names another."""
        culprit = culprit or type(self.simulation.algorithm).__name__
        return ValueError(f"{culprit} cannot be used with {type(self.privacy).__name__}: {reason}. {hint}.")

    @abstractmethod
    def schedules(self) -> list[Schedule]:
        """What has been spent so far."""

    @abstractmethod
    def planned_schedules(self, rounds: int) -> list[Schedule]:
        """What a run of ``rounds`` will spend."""

    @property
    def noise_multiplier(self) -> float:
        return self.state["noise_multiplier"]

    @property
    def epsilon(self) -> float:
        return largest_epsilon(self.schedules(), self.noise_multiplier, self.privacy.delta)

    def plan(self, rounds: int) -> str:
        privacy = self.privacy
        if privacy.epsilon is None:
            self.state["rounds"] = rounds
        elif self.simulation.round:
            self.check_rounds(rounds)
        else:
            schedules, ranks = self.planned_schedules(rounds), self.simulation.ranks
            budget = privacy.epsilon
            noise = ranks.on_first(lambda: find_noise_multiplier(schedules, budget, privacy.delta))
            self.state |= {"noise_multiplier": noise, "rounds": rounds}
        self._warn()
        return (
            f"Privacy: {type(privacy).__name__}, with a noise multiplier of {self.noise_multiplier:g} and "
            f"δ = {privacy.delta:g}. {self.coverage()} It does not cover scores, logs, checkpoints, or what is chosen "
            "by the scores, and it is the ε that a deployment with secret noise would have."
        )

    @abstractmethod
    def coverage(self) -> str:
        """A sentence on what ε covers."""

    @abstractmethod
    def protected(self) -> int:
        """The size of the largest set whose members are protected."""

    def check_rounds(self, rounds: int) -> None:
        if self.privacy.epsilon is not None and rounds > self.state["rounds"]:
            raise ValueError(
                f"This run spends its budget of ε = {self.privacy.epsilon:g} in {self.state['rounds']} rounds, so it "
                f"cannot go on to round {rounds}. Keep `max_rounds`, or start afresh in another `run_dir`."
            )

    def _warn(self) -> None:
        data, delta = self.simulation.data, self.privacy.delta
        if delta * (count := self.protected()) >= 1:
            warnings.warn(
                f"`delta` is {delta:g}, which would allow one of {count} {self.level}s to be given away whole. Keep "
                f"it well below {1 / count:.2g}.",
                stacklevel=1,
            )
        if str(getattr(self.simulation.model.module, "class_weights", None)) == "balanced":
            warnings.warn(
                "`class_weights='balanced'` counts the clients' labels, and ε does not cover that. Give the weights as "
                "numbers that are public.",
                stacklevel=1,
            )
        if data.state_dict().get("rule"):
            warnings.warn(
                f"{type(data).__name__} fits its scaling, categories or vocabulary on the clients' data, and ε does "
                "not cover that. Prepare the inputs with public values if they need protection.",
                stacklevel=1,
            )

    @contextmanager
    def around_training(self) -> Iterator[None]:
        """All clients use one module, so what a step leaves in its attributes would reach others without noise."""
        with ExitStack() as stack:
            for layer in self.simulation.model.module.modules():
                if not isinstance(layer, Metric) and (attributes := Attributes([layer])).has_own_code:
                    stack.enter_context(self._unchanged(attributes, type(layer).__name__))
            yield

    @contextmanager
    def _unchanged(self, attributes: Attributes, name: str) -> Iterator[None]:
        try:
            with attributes.unchanged():
                yield
        except KeepsState:
            reason = "training changes its attributes, which could carry data past the noise"
            raise self.refusal(reason, "Keep nothing on `self` during a step", name) from None

    def depends_on(self) -> dict[str, Any]:
        return {"sampling_rate": self.simulation.sampler.rate}

    def figures(self) -> dict[str, float]:
        """ε takes longer to compute as a run goes on, so rounds with more than two significant digits go without."""
        done = self.simulation.round
        due = len(str(done).rstrip("0")) <= 2 or done == self.state["rounds"]
        return {"epsilon": self.epsilon} if due else {}

    def summary(self) -> dict[str, Any]:
        privacy = self.privacy
        return {
            "privacy": type(privacy).__name__,
            "epsilon": self.epsilon,
            "delta": privacy.delta,
            "noise_multiplier": self.noise_multiplier,
            "clip_norm": self.state.get("clip_norm", privacy.clip_norm),
        }
