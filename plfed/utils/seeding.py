"""Randomness keyed by what it is for, never by rank or by order of execution."""

import hashlib
import random
import threading
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from plfed.utils.devices import HOST, forked_rng, is_host, seed_device

_GENERATORS = threading.RLock()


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


def seed_globals(seed: int, device: torch.device = HOST) -> None:
    """Seed the global generators that a user's dataset, constructor or step may draw from."""
    seed_device(device, seed)
    np.random.seed(seed % 2**32)
    random.seed(seed)


def global_states() -> tuple[Any, ...]:
    """Where the host's global generators stand, for :func:`restore_globals`."""
    return torch.get_rng_state().numpy(), np.random.get_state(), random.getstate()


def restore_globals(states: tuple[Any, ...]) -> None:
    torch.set_rng_state(torch.from_numpy(states[0]))
    np.random.set_state(states[1])
    random.setstate(states[2])


def python_rng_state() -> tuple[object, ...]:
    """Something that changes whenever NumPy's global generator, or Python's, is drawn from."""
    _, key, *rest = np.random.get_state()
    return key.tobytes(), *rest, random.getstate()  # type: ignore[attr-defined]


def rng_state(device: torch.device) -> tuple[object, ...]:
    """As :func:`python_rng_state`, and for torch's generators too."""
    own = [] if is_host(device) else [torch.get_device_module(device).get_rng_state(device)]
    return *(state.numpy().tobytes() for state in (torch.get_rng_state(), *own)), python_rng_state()


@contextmanager
def preserved_rng(device: torch.device | None = None) -> Iterator[None]:
    """Have the global generators to oneself, and leave them as they were found."""
    if not _GENERATORS.acquire(blocking=False):
        warnings.warn(
            "Two runs in threads of one process take turns, since they share its random generators. Any other thread "
            "that draws from those, as a model's constructor does, changes their results. Use processes instead.",
            stacklevel=1,
        )
        _GENERATORS.acquire()
    numpy_state, python_state = np.random.get_state(), random.getstate()
    try:
        with forked_rng(device):
            yield
    finally:
        np.random.set_state(numpy_state)
        random.setstate(python_state)
        _GENERATORS.release()
