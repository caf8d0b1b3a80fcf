"""How the host's processors and memory are used while clients train."""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

LEAST_BYTES_FOR_THREADS = 4_000_000  # Of weights and activations in one step of a cohort.


def is_too_small_for_threads(step_bytes: int) -> bool:
    """Small operations gain nothing from threads, and wait for them whenever another process has one of their cores.

    Always false if the user has chosen a number of threads. torch's own choice is the number of cores.
    """
    cores = os.cpu_count() or 1
    is_default = (
        torch.get_num_threads() in (cores, cores // 2)
        and not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys()
    )
    return is_default and step_bytes < LEAST_BYTES_FOR_THREADS


@contextmanager
def one_thread() -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def keep_freed_memory() -> None:
    """Spare each step the page faults of memory that the last one gave back to the system.

    glibc keeps freed blocks up to the size of the largest that it has seen freed, if that is under 32 MiB.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)
