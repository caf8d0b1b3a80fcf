"""A strict accelerator named ``sim``, whose tensors lie in host memory. It needs no GPU and no compiler.

Like CUDA, it refuses mixed operands, host generators and ``numpy()``, has a generator of its own, and delivers a
non-blocking download only once the host has waited. It notes every point at which CUDA would make the host wait.
It cannot show stream races, NCCL, cuDNN, TensorFloat-32, missing kernels, memory or speed.

Registration lasts for the whole process and rests on torch's private names, so use it in a subprocess.
"""

import traceback
import weakref
from contextlib import contextmanager, nullcontext
from functools import reduce
from operator import or_
from types import SimpleNamespace

import torch
from torch import Tensor
from torch._C import DispatchKey, DispatchKeySet
from torch.utils import backend_registration

from plfed.cluster.ranks import Ranks

AVAILABLE = hasattr(backend_registration, "_setup_privateuseone_for_python_backend") and hasattr(torch._C, "_acc")
MEMORY = 2**32
aten = torch.ops.aten

waits = []  # For each time that the host waited: the calls in plfed that led to it, outermost first.
_downloads = []  # Destinations of non-blocking copies, each with what is still on its way to it.
_pinned = weakref.WeakValueDictionary()
_generator = torch.Generator()
_library = []

_CPU = DispatchKeySet(DispatchKey.CPU)
_SKIPPED = ("AutogradCPU", "AutogradPrivateUse1", "ADInplaceOrView", "AutocastCPU", "AutocastPrivateUse1")
_KEYS = reduce(or_, (DispatchKeySet(getattr(DispatchKey, name)) for name in _SKIPPED))
_INDEXING = {"index", "index_put_", "_index_put_impl_"}
_READ_BACK = {"_local_scalar_dense", "equal", "nonzero", "masked_select", "bincount", "_unique2", "unique_dim"}
_READ_BACK |= {"unique_consecutive", "repeat_interleave"}
_IN_16_BITS = ("linear", "matmul", "mm", "bmm", "addmm", "baddbmm", "conv1d", "conv2d")
_IN_32_BITS = ("cross_entropy_loss", "nll_loss", "mse_loss", "softplus", "layer_norm", "group_norm")
_SCALAR_OPERAND = {"fill_", "masked_fill_", "index_fill_", "where", "index_put_", "_index_put_impl_"}


def _wait():
    frames = traceback.StackSummary.extract(traceback.walk_stack(None), lookup_lines=False)
    own = [frame for frame in reversed(frames) if "/plfed/" in frame.filename]
    waits.append(tuple(f"{frame.filename.rpartition('/plfed/')[2]}:{frame.lineno} {frame.name}" for frame in own))
    while _downloads:
        target, values = _downloads.pop()
        target.data.copy_(values)


@contextmanager
def _plainly():
    """Run the host's kernels as they are, whatever modes the caller has entered."""
    with torch._C.DisableTorchFunction(), torch._C._ExcludeDispatchKeyGuard(_KEYS):
        yield


def _is_here(value):
    return isinstance(value, Tensor) and value.device.type == "sim"


def _storage(tensor, device):
    """The memory of ``tensor``, under the name of another device."""
    own = tensor.untyped_storage()
    storage = torch._C._construct_storage_from_data_pointer(own.data_ptr(), torch.device(device), own.nbytes())
    storage.owner = own
    return storage


def _point(tensor, host):
    layout = host.storage_offset(), host.shape, host.stride()
    aten.set_.source_Storage_storage_offset.redispatch(_CPU, tensor, _storage(host, "sim:0"), *layout)
    return tensor


def _wrap(host):
    if not isinstance(host, Tensor):
        return host
    return _point(torch._C._acc.create_empty_tensor((0,), host.dtype), host)


def _alias(tensor):
    if not tensor.numel():
        return torch.empty(tensor.shape, dtype=tensor.dtype)
    layout = tensor.storage_offset(), tensor.shape, tensor.stride()
    return torch.empty(0, dtype=tensor.dtype).set_(_storage(tensor, "cpu"), *layout)


def _leaves(values):
    return [leaf for value in values for leaf in (value if type(value) in (list, tuple) else (value,))]


def _mapped(function, value):
    return type(value)([_mapped(function, own) for own in value]) if type(value) in (list, tuple) else function(value)


def _check(operation, args, kwargs):
    name = operation._schema.name.removeprefix("aten::")
    indices = [index for index in args[1] if index is not None] if name in _INDEXING else []
    elementwise = torch.Tag.pointwise in operation.tags or name in _SCALAR_OPERAND or name.startswith("_foreach")
    for value in _leaves((*args, *kwargs.values())):
        if isinstance(value, torch.Generator):
            raise RuntimeError(f"Expected a 'sim' device type for generator but found 'cpu', in {operation}")
        if not isinstance(value, Tensor) or _is_here(value) or (elementwise and not value.dim()):
            continue
        if not _is_here(args[0]) or not any(value is index for index in indices):
            raise RuntimeError(f"Expected all tensors to be on the same device, but found sim and cpu, in {operation}")
    if name in _READ_BACK or any(not _is_here(index) or index.dtype == torch.bool for index in indices):
        _wait()


@contextmanager
def _own_randomness():
    host = torch.get_rng_state()
    torch.set_rng_state(_generator.get_state())
    try:
        yield
    finally:
        _generator.set_state(torch.get_rng_state())
        torch.set_rng_state(host)


def _run(operation, *args, **kwargs):
    """Any operation: on the host, over the same memory."""
    with _plainly():
        _check(operation, args, kwargs)
        aliased = {}

        def on_host(value):
            if not _is_here(value):
                return torch.device("cpu") if isinstance(value, torch.device) else value
            alias = _alias(value)
            aliased[id(alias)] = value, alias
            return alias

        def on_device(result):
            if id(result) not in aliased:
                return _wrap(result)
            value, alias = aliased[id(result)]
            return value if alias.shape == value.shape else _point(value, alias)  # An `out` that was resized.

        args, kwargs = _mapped(on_host, args), {name: _mapped(on_host, value) for name, value in kwargs.items()}
        with _own_randomness() if torch.Tag.nondeterministic_seeded in operation.tags else nullcontext():
            return _mapped(on_device, operation(*args, **kwargs))


def _copy(target, source, non_blocking=False):
    with _plainly():
        into, values = (_alias(tensor) if _is_here(tensor) else tensor for tensor in (target, source))
        if _is_here(target) and (_is_here(source) or (non_blocking and source.data_ptr() in _pinned)):
            into.copy_(values)
        elif _is_here(source) and non_blocking:
            _downloads.append((into.fill_(torch.nan if into.is_floating_point() else 1), values.clone()))
        else:
            if target.numel():
                _wait()
            into.copy_(values)
    return target


def _to_copy(tensor, non_blocking=False, memory_format=torch.preserve_format, **options):
    """torch's own kernel would ask for pinned memory, which only a compiled backend can give."""
    options = {name: value for name, value in options.items() if name in ("dtype", "device")}
    target = torch.empty_like(tensor, memory_format=memory_format or torch.preserve_format, **options)
    return target.copy_(tensor, non_blocking)


def _pin(tensor):
    if _is_here(tensor):
        raise RuntimeError("Only a host tensor can be pinned.")
    copy = tensor.clone()
    _pinned[copy.data_ptr()] = copy
    return copy


def _lstm_cell(from_input, from_hidden, cell, input_bias=None, hidden_bias=None):
    gates = from_input + from_hidden + (0 if input_bias is None else input_bias + hidden_bias)
    enter, forget, candidate, leave = gates.chunk(4, 1)
    cell = forget.sigmoid() * cell + enter.sigmoid() * candidate.tanh()
    return leave.sigmoid() * cell.tanh(), cell, gates


def _autocast(operation, dtype=None):
    """``operation`` in ``dtype``, or else in the autocast's own."""

    def cast(value):
        eligible = _is_here(value) and value.is_floating_point() and value.dtype != torch.float64
        return value.to(dtype or torch.get_autocast_dtype("sim")) if eligible else value

    def run(*args, **kwargs):
        with torch._C._ExcludeDispatchKeyGuard(DispatchKeySet(DispatchKey.AutocastPrivateUse1)):
            return operation(*_mapped(cast, args), **kwargs)

    return run


def _module():
    stream = SimpleNamespace(wait_stream=lambda other: None, synchronize=_wait)
    return SimpleNamespace(
        is_available=lambda: True,
        is_initialized=lambda: True,
        _is_in_bad_fork=lambda: False,
        device_count=lambda: 1,
        current_device=lambda: 0,
        default_generators=[_generator],
        manual_seed_all=_generator.manual_seed,
        get_rng_state=lambda device=None: _generator.get_state(),
        set_rng_state=lambda state, device=None: _generator.set_state(state),
        get_amp_supported_dtype=lambda: [torch.bfloat16, torch.float16],
        get_device_properties=lambda device: SimpleNamespace(name="simulated", uuid="one", total_memory=MEMORY),
        mem_get_info=lambda device: (MEMORY, MEMORY),
        Stream=lambda device: stream,
        current_stream=lambda device=None: stream,
        stream=lambda stream: nullcontext(),
        synchronize=lambda device=None: _wait(),
    )


def install():
    """Register the device, and return it. Autograd counts the devices at its first backward pass, so do this before."""
    if _library:
        return torch.device("sim:0")
    backend_registration._setup_privateuseone_for_python_backend("sim", _module())
    _library.extend([fallback := torch.library.Library("_", "IMPL"), kernels := torch.library.Library("aten", "IMPL")])
    fallback.fallback(_run, "PrivateUse1")
    for view in (aten.as_strided, aten.view, aten._reshape_alias, aten.unfold):
        kernels.impl(view.default, lambda *args, view=view: view.default.redispatch(_CPU, *args), "PrivateUse1")
    whole = (aten.convolution, aten.convolution_backward, aten.native_layer_norm, aten.native_group_norm)
    for operation in (packet.default for packet in whole):
        kernels.impl(operation, lambda *args, operation=operation: _run(operation, *args), "PrivateUse1")
    kernels.impl("copy_", _copy, "PrivateUse1")
    kernels.impl("_to_copy", _to_copy, "PrivateUse1")
    for key in ("PrivateUse1", "AutogradPrivateUse1"):  # As with CUDA, a host tensor's `data` may be set to one here.
        kernels.impl("_has_compatible_shallow_copy_type", lambda first, second: first.layout == second.layout, key)
    kernels.impl("_thnn_fused_lstm_cell", _lstm_cell, "AutogradPrivateUse1")
    fallback.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    for names, dtype in ((_IN_16_BITS, None), (_IN_32_BITS, torch.float32)):
        for name in names:
            kernels.impl(name, _autocast(getattr(aten, name).default, dtype), "AutocastPrivateUse1")
    Tensor.pin_memory, Tensor.record_stream, copy_deeply = _pin, lambda *_: None, Tensor.__deepcopy__
    Tensor.__deepcopy__ = lambda self, memo: self.detach().clone() if _is_here(self) else copy_deeply(self, memo)
    return torch.device("sim:0")


@contextmanager
def in_use():
    """Trainers that start within the block run on the device. Fabric stays on the CPU."""
    device, plain = install(), Ranks.__init__

    def on_device(self, *arguments):
        plain(self, *arguments)
        self.device = device

    Ranks.__init__ = on_device
    try:
        yield device
    finally:
        Ranks.__init__ = plain
