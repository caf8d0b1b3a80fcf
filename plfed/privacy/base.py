"""What both kinds of privacy share: their settings, their budget, what they refuse, and the secret of their noise."""

import hashlib
import math
import secrets
from abc import ABC, abstractmethod
from collections.abc import Sequence
from importlib.util import find_spec
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim.lr_scheduler import ReduceLROnPlateau

from plfed.backends.simulation import Simulation
from plfed.client import ClientModule, overrides
from plfed.core.channels import Channel, ChannelSetting
from plfed.data import FederatedDataModule, PartitionedDataModule
from plfed.data.clients import first_tensor, take
from plfed.privacy.accounting import Schedule, find_noise_multiplier, largest_epsilon
from plfed.utils.checks import check_count, check_positive, check_range
from plfed.utils.devices import upload
from plfed.utils.seeding import preserved_rng, torch_generator

COMPARED_SHAPES = 32

Key = tuple[int | str, ...]


class Privacy(ChannelSetting):
    """The base of :class:`ClientPrivacy` and :class:`SamplePrivacy`."""

    def __init__(
        self,
        clip_norm: float = 1.0,
        delta: float | None = None,
        noise_multiplier: float | None = None,
        epsilon: float | None = None,
        noise_seed: int | None = None,
    ) -> None:
        name = type(self).__name__
        if (noise_multiplier is None) == (epsilon is None):
            raise ValueError(f"{name} needs a budget `epsilon` or a `noise_multiplier`. Give exactly one.")
        self.clip_norm = check_positive("clip_norm", clip_norm)
        self.delta = None if delta is None else check_range("delta", delta, 0, 1, "()")
        self.noise_seed = None if noise_seed is None else check_count("noise_seed", noise_seed, 0)
        self.noise_multiplier = None if noise_multiplier is None else check_range("noise_multiplier", noise_multiplier)
        self.epsilon = None if epsilon is None else check_positive("epsilon", epsilon)
        if find_spec("opacus") is None:
            raise ModuleNotFoundError(f"{name} needs Opacus to account for ε. Run `pip install 'plfed[privacy]'`.")


class PrivateChannel(Channel, ABC):
    """Keeps a run's accounts.

    Its state holds the ``noise_multiplier``, the ``rounds`` that it was planned for, and the ``secret`` behind its
    noise and sampling. A stored run without a secret drew both from the trainer's seed, and states no ε.
    """

    name = "privacy"
    level: str  # What is protected, "client" or "sample", as algorithms declare it in `privacy_levels`.
    coverage: str  # A sentence on what ε covers.
    rehearsing = False  # Steps are only being counted, and no data is read.

    def __init__(self, privacy: Privacy, simulation: Simulation) -> None:
        super().__init__()
        self.privacy, self.simulation = privacy, simulation
        self.state = {"noise_multiplier": privacy.noise_multiplier or 0.0, "rounds": 0}
        self.state["secret"] = simulation.ranks.on_first(lambda: new_secret(privacy.noise_seed))
        self._protected = len(simulation.ids) if self.level == "client" else sum(simulation.sizes)
        self.delta = privacy.delta or min(1e-5, 1 / 10 ** math.ceil(math.log10(10 * self._protected)))
        simulation.model.trainer.refuse_scores = self.refusal
        for half in (simulation.algorithm.callback, simulation.algorithm.aggregator):
            # A subclass may do anything, so it does not inherit the declaration.
            if "privacy_levels" not in vars(type(half)) or self.level not in getattr(half, "privacy_levels", ()):
                reason = f"its {type(half).__name__} does not declare that it qualifies, with these settings"
                own = f"In a class of your own that meets the conditions there, set `privacy_levels = [{self.level!r}]`"
                raise self.refusal(reason, f"Choose one that the manual's page on privacy lists. {own}")
        if any(isinstance(scheduler, ReduceLROnPlateau) for scheduler in simulation.runtime.optimizers.schedulers):
            reason = "it sets the learning rate from scores that have no noise"
            raise self.refusal(reason, "Use a fixed schedule", "ReduceLROnPlateau")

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
    def secret(self) -> str | None:
        return self.state.get("secret")

    @property
    def noise(self) -> str:
        """Who can work the noise out: nobody if it is ``secret``, and anyone if it is ``repeatable`` or ``public``."""
        return "public" if self.secret is None else "secret" if self.privacy.noise_seed is None else "repeatable"

    @property
    def epsilon(self) -> float:
        return largest_epsilon(self.schedules(), self.noise_multiplier, self.delta)

    def plan(self, rounds: int) -> str:
        if self.secret is not None:
            self.check_data()
        if self.privacy.epsilon is None:
            self.state["rounds"] = rounds
        elif self.simulation.round:
            self.check_rounds(rounds)
        else:
            self.calibrate(self.planned_schedules(rounds))
            self.state["rounds"] = rounds
        covered = {
            "secret": f"{self.coverage} It does not cover scores, logs, checkpoints, or choices made by scores.",
            "repeatable": "Whoever knows `noise_seed` can take the noise out, so an export states no ε.",
            "public": "This run's noise follows its seed, so it has no ε. To protect the data, train afresh.",
        }
        amounts = f"a noise multiplier of {self.noise_multiplier:g} and δ = {self.delta:g}"
        return f"Privacy: {type(self.privacy).__name__}, with {amounts}. {covered[self.noise]}"

    def calibrate(self, schedules: list[Schedule]) -> None:
        """Under a budget, take the least noise that keeps ``schedules`` within it."""
        if (budget := self.privacy.epsilon) is not None:
            noise = self.simulation.ranks.on_first(lambda: find_noise_multiplier(schedules, budget, self.delta))
            self.state["noise_multiplier"] = noise

    def check_rounds(self, rounds: int) -> None:
        if self.privacy.epsilon is not None and rounds > self.state["rounds"]:
            why = f"This run spends its budget of ε = {self.privacy.epsilon:g} in {self.state['rounds']} rounds"
            hint = "Keep `max_rounds`, or start afresh in another `run_dir`"
            raise ValueError(f"{why}, so it cannot go on to round {rounds}. {hint}.")

    def check_data(self, known_head: bool = False) -> None:
        """Refuse data, or a module that was built from it, that one protected client or sample could have changed.

        With ``known_head``, the size of the head is public already, as it is for new clients of a trained run.
        """
        data, module, level, count = self.simulation.data, self.simulation.model.module, self.level, self._protected
        if self.delta * count >= 1:
            reason = f"it would allow one of the {count:,} {level}s to be given away whole"
            raise self.refusal(reason, f"Leave it out, or keep it well below {1 / count:.2g}", f"δ = {self.delta:g}")
        source, model = type(data).__name__, type(module).__name__
        if undeclared := data.undeclared():
            reason = f"it takes {' and '.join(undeclared)} from the clients' data, without noise"
            raise self.refusal(reason, f"Declare what is public: {'; '.join(undeclared.values())}", source)
        if not overrides(module, "build") or (targets := data.info.targets) is None:
            return
        if targets.counted:
            reason = "it counts the clients' labels without noise, as `class_weights='balanced'` does"
            raise self.refusal(reason, "Give weights that are public, as numbers", model)
        if not module.reads_text and len(_input_shapes(data, module)) > 1:
            reason = "it is built for the shape of the first sample, and the samples differ in shape"
            raise self.refusal(reason, "Pad or crop them to one public shape", model)
        if known_head:
            return
        stated = data.num_classes if not isinstance(data, PartitionedDataModule) else len(data.class_names or ())
        if (classes := data.info.num_classes or 0) > max(2, stated or 0, getattr(module, "_least_classes", None) or 0):
            holders = targets.holders(classes - 1)
            if sum(map(bool, holders) if level == "client" else holders) == 1:
                reason = f"its number of classes would give away the one {level} that has the largest label"
                raise self.refusal(reason, "Give the model or `from_clients` a public `num_classes`", model)

    def branch(self, changes: list[str]) -> None:
        """Two continuations that shared their noise could be subtracted from one another."""
        if self.secret is not None:
            self.state["secret"] = derive(self.secret, tuple(changes))

    def depends_on(self) -> dict[str, Any]:
        return {"sampling_rate": self.simulation.server.sampler.rate}

    def figures(self) -> dict[str, float]:
        """ε takes longer to compute as a run goes on, so rounds with more than two significant digits go without."""
        done = self.simulation.round
        due = len(str(done).rstrip("0")) <= 2 or done == self.state["rounds"]
        return {"epsilon": self.epsilon} if due and self.secret else {}

    def summary(self) -> dict[str, Any]:
        return {
            "privacy": type(self.privacy).__name__,
            "noise": self.noise,
            "epsilon": self.epsilon if self.secret else None,
            "delta": self.delta,
            "noise_multiplier": self.noise_multiplier,
            "clip_norm": self.state.get("clip_norm", self.privacy.clip_norm),
        }


def _input_shapes(data: FederatedDataModule, module: ClientModule) -> set[tuple[int, ...]]:
    """The shapes of the first client's first samples, and of the first sample of the next clients."""
    first, *others = islice(data.clients.train.values(), COMPARED_SHAPES)
    places = chain(((first, row) for row in range(min(len(first), COMPARED_SHAPES))), ((own, 0) for own in others))
    with preserved_rng():  # A lazy dataset may augment from the global generators.
        inputs = [first_tensor(module.split_batch(take(own, [row], data.collate_fn))[0]) for own, row in places]
        return {tuple((data.transform(own) if data.transform else own).shape) for own in inputs if own is not None}


def statement(*simulations: Simulation) -> dict[str, Any] | None:
    """What an export says of its privacy, given the trained run and any adaptation of it. ``None`` without privacy."""
    channels = [own for simulation in simulations for own in simulation.channels if isinstance(own, PrivateChannel)]
    if not channels:
        return None
    first = channels[0]
    stated: dict[str, Any] = {"kind": type(first.privacy).__name__, "level": first.level, "noise": first.noise}
    if first.noise == "secret" and math.isfinite(epsilon := max(own.epsilon for own in channels)):
        stated |= {"epsilon": epsilon, "delta": max(own.delta for own in channels)}
    return stated


def new_secret(noise_seed: int | None) -> str:
    """256 bits from the operating system, or else from ``noise_seed``. Whoever adds noise holds one of their own."""
    return secrets.token_hex(32) if noise_seed is None else derive("", (noise_seed,))


def derive(secret: str, key: Key) -> str:
    """The secret for ``key``, which tells nothing of ``secret`` or of any other key's."""
    return hashlib.blake2b(repr(key).encode(), key=bytes.fromhex(secret), digest_size=32).hexdigest()


def stream(secret: str, key: Key) -> np.random.Philox:
    """The random bits for ``key``: Philox under 128 bits of key, where torch's CPU generator would take 32."""
    return np.random.Philox(key=int(derive(secret, key)[:32], 16))


class Streams:
    """Noise and a sampler for each of ``keys``. What a row gets never depends on the other rows, or on the device.

    Philox is a function of a key and a counter, and Box–Muller rejects nothing, so every value has a fixed place in its
    stream. The values of all rows can therefore be computed at once, in any order.
    """

    def __init__(self, secret: str, keys: Sequence[Key]) -> None:
        self.samplers = [np.random.Generator(stream(secret, (*key, "samples"))) for key in keys]
        self._noises = [stream(secret, (*key, "noise")) for key in keys]

    def normal(self, rows: range, size: int, like: Tensor) -> Tensor:
        """The next ``size`` standard normal values of each of ``rows``, in the dtype and on the device of ``like``."""
        pairs, wide = (size + 1) // 2, like.dtype == torch.float64
        words = np.stack([self._noises[row].random_raw(pairs * (1 + wide)) for row in rows])
        integers = upload(torch.from_numpy(words.view(np.int64 if wide else np.int32)), like.device)
        values = integers.to(torch.float64 if wide else torch.float32).view(len(rows), 2, pairs)
        (radius, angle), unit = values.unbind(1), 2.0 ** (1 - 8 * integers.element_size())
        radius = radius.abs().clamp_(min=0.5).mul_(unit).log_().mul_(-2).sqrt_()
        torch.cos(angle.mul_(math.pi * unit), out=values[:, 0])
        angle.sin_()
        return values.mul_(radius.unsqueeze(1)).flatten(1)[:, :size].to(like.dtype)


class PublicStreams:
    """As :class:`Streams`, for a stored run that has no secret: its noise followed the trainer's seed."""

    def __init__(self, samplers: Sequence[int], noises: Sequence[Key]) -> None:
        self.samplers = [np.random.default_rng(seed) for seed in samplers]
        self._noises = [torch_generator(*key) for key in noises]

    def normal(self, rows: range, size: int, like: Tensor) -> Tensor:
        draws = [torch.randn(size, generator=self._noises[row], dtype=like.dtype) for row in rows]
        return upload(torch.stack(draws), like.device)
