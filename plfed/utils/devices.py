"""Every question about a device, so that the rest of plfed names none.

An accelerator works through a queue while the host runs ahead and fills it. Whenever the host reads a value from the
device, or copies to it in the ordinary way, it waits until the queue is empty, and the device then idles. So data
crosses over with :func:`upload` and :func:`download`.
"""

import logging
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch import Tensor

_say_once = cache(logging.getLogger("plfed").info)

HOST = torch.device("cpu")
PINNED_BYTES = 256 * 2**20  # More than a batch, so that only whole data sets go in pieces.
Determinism = bool | Literal["warn"]
CGROUPS, OWN_CGROUPS, OWN_LIMITS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup"), Path("/proc/self/limits")
ASSUMED_BYTES = 8 * 2**30  # On Windows, which has no `sysconf`.


def is_host(device: torch.device) -> bool:
    return device.type == "cpu"


def has_own_memory(device: torch.device) -> bool:
    """Whether the device has memory and streams of its own. Apple's GPUs share the host's memory."""
    return device.type not in ("cpu", "mps")


def gpu_count() -> int:
    """The CUDA devices that this process can see."""
    return torch.cuda.device_count()


def gpus() -> list[torch.device]:
    return [torch.device("cuda", index) for index in range(gpu_count())]


def is_gpu(accelerator: str) -> bool:
    """Whether this answer of :func:`choose_accelerator` means the devices of :func:`gpus`."""
    return accelerator == "cuda"


def choose_accelerator(requested: str) -> str:
    """Fabric's name for what ``accelerator`` asks for. ``auto`` takes CUDA or else the CPU."""
    if requested in ("gpu", "auto") and gpu_count():
        return "cuda"
    if requested != "auto":
        return requested
    if torch.backends.mps.is_available():
        _say_once("Using the CPU, as Apple's GPU lacks float64 and some operations. `accelerator='mps'` tries it.")
    return "cpu"


def device_name(device: torch.device) -> str:
    """What a person calls the device, such as ``cuda:0 (NVIDIA H100)``."""
    return f"{device} ({_properties(device).name})" if has_own_memory(device) else str(device)


def has_float64(device: torch.device) -> bool:
    return device.type != "mps"


def has_bfloat16(device: torch.device) -> bool:
    return device.type != "cuda" or torch.cuda.is_bf16_supported()


def rounding_slack(device: torch.device) -> int:
    """How many times larger than the host's a float32 error may be. TensorFloat-32 keeps ten bits."""
    return 10 if device.type == "cuda" else 1


def total_memory(device: torch.device) -> int:
    """The bytes that this process's device has; for the host, within any limit of its container or job."""
    return _properties(device).total_memory if has_own_memory(device) else host_memory()


def free_memory(device: torch.device) -> int:
    """The unused bytes of an accelerator's own memory, or 0 for a device that has none."""
    return torch.get_device_module(device).mem_get_info(device)[0] if has_own_memory(device) else 0


def _properties(device: torch.device) -> Any:
    return torch.get_device_module(device).get_device_properties(device)


def upload(tensor: Tensor, device: torch.device) -> Tensor:
    """``tensor`` on ``device``, without waiting for it.

    It is copied from pinned memory on a stream of its own, so the next batches arrive while this one is computed.
    """
    if not has_own_memory(device) or not is_host(tensor.device):
        return tensor.to(device)
    backend, copies = torch.get_device_module(device), _copy_stream(device)
    with backend.stream(copies):
        if tensor.nbytes <= PINNED_BYTES:
            moved = tensor.contiguous().pin_memory().to(device, non_blocking=True)
        else:  # torch keeps pinned blocks for good, and can reuse one only when its copy has ended.
            moved, step = torch.empty(tensor.shape, dtype=tensor.dtype, device=device), PINNED_BYTES // tensor.itemsize
            for target, piece in zip(moved.view(-1).split(step), tensor.reshape(-1).split(step), strict=True):
                target.copy_(piece.pin_memory(), non_blocking=True)
                copies.synchronize()
    (steps := backend.current_stream(device)).wait_stream(copies)
    moved.record_stream(steps)
    return moved


@cache
def _copy_stream(device: torch.device) -> Any:
    return torch.get_device_module(device).Stream(device)


def download(tensors: Sequence[Tensor]) -> list[Tensor]:
    """``tensors`` on the host, for one wait. Those that are there already are not copied. Clone what is to be kept."""
    copies = [tensor.detach().to(HOST, non_blocking=has_own_memory(tensor.device)) for tensor in tensors]
    for device in {tensor.device for tensor in tensors}:
        synchronize(device)
    return copies


def synchronize(device: torch.device) -> None:
    """Wait until the device has done all that it was given."""
    if has_own_memory(device):
        torch.get_device_module(device).synchronize(device)
    elif not is_host(device):
        torch.mps.synchronize()


def seed_device(device: torch.device, seed: int) -> None:
    """Seed the host's generator and the device's own, which dropout and the like draw from."""
    torch.default_generator.manual_seed(seed)
    if has_own_memory(device):
        torch.get_device_module(device).default_generators[device.index or 0].manual_seed(seed)
    elif not is_host(device):
        torch.mps.manual_seed(seed)


def forked_rng(device: torch.device | None = None) -> AbstractContextManager[Any]:
    """Leave the host's generator, and the device's, as they were found."""
    if device is None or is_host(device):
        return torch.random.fork_rng(devices=[])
    return torch.random.fork_rng(devices=[device], device_type=device.type)


def recurrent_kernels(
    device: torch.device, autocast_dtype: torch.dtype | None, backward_in_eval: bool = False
) -> AbstractContextManager[Any]:
    """Keep recurrent layers away from a library that cannot run this pass.

    cuDNN has no backward pass in eval mode, and under bfloat16 may run in float16, whose loss is then not scaled. On
    most CPUs, oneDNN fails in 16 bits.
    """
    if device.type == "cuda" and (backward_in_eval or autocast_dtype == torch.bfloat16):
        return _switched_off(torch.backends.cudnn)
    return _switched_off(torch.backends.mkldnn) if is_host(device) and autocast_dtype else nullcontext()


@contextmanager
def weights_left_in_place(module: torch.nn.Module) -> Iterator[None]:
    """On CUDA, recurrent layers move new weights into one buffer, which fails for those that ``vmap`` made."""
    layers = [own for own in module.modules() if isinstance(own, torch.nn.RNNBase)]
    for layer in layers:
        vars(layer)["flatten_parameters"] = lambda: None
    try:
        yield
    finally:
        for layer in layers:
            vars(layer).pop("flatten_parameters", None)


@contextmanager
def _switched_off(library: Any) -> Iterator[None]:
    """Touch no other flag. The library's ``flags`` resets them all, and fails once ``fp32_precision`` is set."""
    before, library.enabled = library.enabled, False
    try:
        yield
    finally:
        library.enabled = before


def set_deterministic(mode: Determinism | None) -> None:
    """Set torch's flags for the whole process, as Lightning's ``deterministic`` does. ``None`` leaves them."""
    if mode is None:
        return
    if not isinstance(mode, bool) and mode != "warn":
        raise ValueError(f"`deterministic` is {mode!r}. Choose one of: True, False, 'warn', None.")
    torch.use_deterministic_algorithms(bool(mode), warn_only=mode == "warn")
    if mode:
        torch.backends.cudnn.benchmark = False
        os.environ["CUBLAS_WORKSPACE_CONFIG"] = ":4096:8"


def determinism() -> Determinism:
    """The ``deterministic`` that is in force, whoever set it."""
    if not torch.are_deterministic_algorithms_enabled():
        return False
    return "warn" if torch.is_deterministic_algorithms_warn_only_enabled() else True


def hardware_id(device: torch.device) -> str:
    """A name that is the same for the same accelerator in every process, whatever its index is there."""
    return str(_properties(device).uuid) if has_own_memory(device) else device.type


def collective_backend(device: torch.device, hardware_ids: Sequence[str]) -> str:
    """How ranks with these devices talk. NCCL needs a GPU for each rank, and Windows does not have it."""
    distinct = len(set(hardware_ids)) == len(hardware_ids)
    return "nccl" if device.type == "cuda" and distinct and dist.is_nccl_available() else "gloo"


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
    """SLURM gives MiB for the node, or for each of its CPUs or GPUs."""
    for unit in ("NODE", "CPU", "GPU"):
        each = os.environ.get(f"SLURM_MEM_PER_{unit}", "")
        count = "1" if unit == "NODE" else os.environ.get(f"SLURM_{unit}S_ON_NODE", "")
        if each.isdigit() and count.isdigit() and (megabytes := int(each) * int(count)):  # 0 means all of the node's.
            yield megabytes * 2**20


def _read(path: Path) -> str:
    with suppress(OSError):
        return path.read_text(encoding="utf-8", errors="replace").strip()
    return ""
