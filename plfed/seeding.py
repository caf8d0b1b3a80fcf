"""Randomness keyed by what it is for, never by rank or by order of execution."""

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch


def derive_seed(*key: int | str) -> int:
    """Hash a key such as ``(seed, round, client, purpose)`` into a 63-bit seed."""
    digest = hashlib.blake2b(repr(key).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def torch_generator(*key: int | str) -> torch.Generator:
    """A CPU generator for ``key``, so that draws are the same on every device."""
    return torch.Generator().manual_seed(derive_seed(*key))


def numpy_generator(*key: int | str) -> np.random.RandomState:
    """A generator for ``key`` whose stream NumPy promises never to change, as stored partitions need."""
    return np.random.RandomState(derive_seed(*key) % 2**32)


def seed_globals(seed: int) -> None:
    """Seed the global generators that a user's dataset or constructor may draw from."""
    torch.default_generator.manual_seed(seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


@contextmanager
def preserved_rng(device: torch.device | None = None) -> Iterator[None]:
    """Leave the global generators as they were found."""
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with torch.random.fork_rng(devices=[device] if device is not None and device.type == "cuda" else []):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
