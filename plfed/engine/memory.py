"""How much memory there is, and how many clients to work on at once."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from plfed.engine.plan import Plan

WORKING_COPIES = 6  # Of a client's weights: the model, its gradient, momentum, state and an algorithm's temporaries.
CACHE_BYTES = 8 * 2**20  # A CPU is fastest while a cohort's weights stay in its last cache.
HOST_COHORT_BYTES = 256 * 2**20
LARGEST_COHORT = 1024


def total_memory(device: torch.device) -> int:
    """The bytes that this process's device has; for the host, within any limit of its container or job."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else 2**33]
    container = Path("/sys/fs/cgroup/memory.max")
    if container.exists() and (text := container.read_text().strip()).isdigit():
        limits.append(int(text))
    if (megabytes := os.environ.get("SLURM_MEM_PER_NODE", "")).isdigit() and int(megabytes):
        limits.append(int(megabytes) * 2**20)
    return min(limits)


def split_into_cohorts(
    clients: Sequence[int], sizes: Sequence[int], plan: Plan, budget: int | None
) -> Iterator[list[int]]:
    """``clients`` by decreasing size, in runs whose weights, samples and activations fit in ``budget``."""
    device, weights = plan.model.device, plan.model.layout.initial.nbytes
    batched = plan.choice.executor is not plan.loop
    most = 1 if plan.requested == "loop" or plan.one_at_a_time else LARGEST_COHORT
    if budget is None:
        budget = total_memory(device) // 4 if device.type == "cuda" else HOST_COHORT_BYTES
        if batched and device.type == "cpu":
            most = min(most, max(2, CACHE_BYTES // weights))
    sample, activations = plan.sample_bytes
    cohort: list[int] = []
    used = 0
    for client in sorted(clients, key=lambda client: (-sizes[client], client)):
        batch = min(plan.feed.data.batch_size or sizes[client], sizes[client])
        cost = WORKING_COPIES * weights + sizes[client] * sample + batched * batch * activations
        if cohort and (used + cost > budget or len(cohort) == most):
            yield cohort
            cohort, used = [], 0
        cohort.append(client)
        used += cost
    if cohort:
        yield cohort
