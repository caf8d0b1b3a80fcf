"""The secret of a private run, and the noise and the samples that follow from it."""

import hashlib
import math
import secrets
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from plfed.utils.devices import upload
from plfed.utils.seeding import torch_generator

Key = tuple[int | str, ...]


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
