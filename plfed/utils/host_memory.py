"""How much of the host's memory this process's job may use before it is killed."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
ASSUMED_BYTES = 8 * 2**30  # On Windows, which has no `sysconf`.

# Each limit that SLURM can be given, in MiB, with the count that it is multiplied by.
_SLURM_LIMITS = {
    "SLURM_MEM_PER_NODE": None,
    "SLURM_MEM_PER_CPU": "SLURM_CPUS_ON_NODE",
    "SLURM_MEM_PER_GPU": "SLURM_GPUS_ON_NODE",
}
OWN_LIMITS = Path("/proc/self/limits")


def host_memory() -> int:
    """The bytes of this node that the job has: the least of the machine's, its cgroups', SLURM's and ulimit's."""
    physical = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if hasattr(os, "sysconf") else ASSUMED_BYTES
    ulimits = re.findall(r"^Max address space +(\d+)", _read(OWN_LIMITS), re.MULTILINE)
    return min([physical, *_cgroup_limits(), *_slurm_limits(), *map(int, ulimits)])


def _cgroup_limits() -> Iterator[int]:
    """The limits of this process's cgroup and of all above it, in either version. SLURM sets one on the job's."""
    for line in _read(OWN_CGROUPS).splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        group = PurePosixPath(name.lstrip("/"))
        for level in (group, *group.parents):
            limit = _read(CGROUPS / controllers / level / ("memory.limit_in_bytes" if controllers else "memory.max"))
            if limit.isdigit():
                yield int(limit)


def _slurm_limits() -> Iterator[int]:
    for name, counter in _SLURM_LIMITS.items():
        each, count = os.environ.get(name, ""), os.environ.get(counter, "") if counter else "1"
        if each.isdigit() and count.isdigit() and (megabytes := int(each) * int(count)):  # 0 means all of the node's.
            yield megabytes * 2**20


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace").strip()
    return ""
