"""What differs from one kind of device to another."""

import os
from pathlib import Path

import torch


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
