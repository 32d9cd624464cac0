"""A CUDA device on a machine that has none. Uses private torch APIs, and needs its own process.

A CUDA tensor is a `FakeTensor`, so torch selects CUDA branches and autocast rules, and checks devices.
Each fake storage has a CPU storage with its values, and `FakeCudaMode` runs every operation on both.
"""

import ctypes
import sys
import traceback
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from weakref import WeakKeyDictionary, WeakSet

import pytest
import torch
from torch._subclasses.fake_tensor import (
    DataDependentOutputException,
    DynamicOutputShapeException,
    FakeTensor,
    FakeTensorMode,
)
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

CUDA = torch.device("cuda", 0)
SHARED_MEMORY_LIMITS = {80: 166912, 86: 101376, 89: 101376, 90: 232448}  # bytes per block, by architecture

requires_cuda_build = pytest.mark.skipif(
    sys.platform != "linux" or torch.version.cuda is None,
    reason="fake CUDA tensors need a CUDA build of torch for Linux",
)

aten = torch.ops.aten
_MATRIX_PRODUCTS = (aten.mm, aten.addmm, aten.bmm, aten.baddbmm, aten._grouped_mm)
_FAKE_MODE = FakeTensorMode(allow_non_fake_inputs=True)
_cpu_storages = WeakKeyDictionary()  # by fake storage
_pinned_storages = WeakSet()


def get_cpu_view(tensor):
    """Returns the CPU tensor that holds the values of a fake CUDA tensor; any other argument unchanged."""
    if not isinstance(tensor, FakeTensor):
        return tensor
    with _disable_current_modes():
        storage = tensor.untyped_storage()
        if storage not in _cpu_storages:
            _cpu_storages[storage] = torch.UntypedStorage(storage.nbytes())
        layout = tensor.storage_offset(), tensor.shape, tensor.stride()
        return torch.empty(0, dtype=tensor.dtype, device="cpu").set_(_cpu_storages[storage], *layout)


def create_cuda_view(tensor):
    """Returns a fake CUDA tensor whose values are stored in the CPU tensor `tensor`."""
    with _disable_current_modes():
        storage = tensor.untyped_storage()
        with _FAKE_MODE:
            flat = torch.empty(storage.nbytes() // tensor.itemsize, dtype=tensor.dtype, device=CUDA)
            fake = flat.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset()).detach()
        _cpu_storages[fake.untyped_storage()] = storage
        return fake


class FakeCudaMode(TorchDispatchMode):
    """Computes the values of CUDA operations, and records host synchronizations and matrix products."""

    def __init__(self):
        super().__init__()
        self.synchronizations = []  # "operation at file:line"
        self.products = []  # (dtype, output shape)
        self.cpu_product_count = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        has_cuda_input = any(isinstance(leaf, FakeTensor) for leaf in tree_leaves((args, kwargs)))
        device = kwargs.get("device")
        if not has_cuda_input and (device is None or device.type != "cuda"):
            self.cpu_product_count += op.overloadpacket in _MATRIX_PRODUCTS
            return op(*args, **kwargs)
        if op.namespace == "prim" or op.is_view:
            return op(*args, **kwargs)

        cpu_args, cpu_kwargs = tree_map(get_cpu_view, (args, kwargs))
        if device is not None:
            cpu_kwargs["device"] = torch.device("cpu")
        if _is_blocking_transfer(op, args, kwargs):
            self._record_synchronization(op)
        if op is aten._to_copy.default and device is not None and device.type == "cpu":
            return op(*cpu_args, **cpu_kwargs)
        if op is aten.copy_.default:
            op(*cpu_args, **cpu_kwargs)
            return args[0]
        try:
            with _FAKE_MODE:
                outputs = op(*args, **kwargs)
        except (DataDependentOutputException, DynamicOutputShapeException):
            self._record_synchronization(op)
            return tree_map_only(torch.Tensor, create_cuda_view, op(*cpu_args, **cpu_kwargs))
        if op.overloadpacket in _MATRIX_PRODUCTS:
            self.products.append((outputs.dtype, tuple(outputs.shape)))
        if torch.Tag.inplace_view not in op.tags:
            values = op(*cpu_args, **cpu_kwargs)
            for output, value in zip(tree_leaves(outputs), tree_leaves(values), strict=True):
                if isinstance(output, FakeTensor):
                    get_cpu_view(output).copy_(value)
        return outputs

    def _record_synchronization(self, op):
        frames = traceback.extract_stack()
        caller = next(f for f in frames[::-1] if "/torch/" not in f.filename and f.filename != __file__)
        self.synchronizations.append(f"{op.name()} at {Path(caller.filename).name}:{caller.lineno}")


def _is_blocking_transfer(op, args, kwargs):
    """A copy between host and device is asynchronous only with `non_blocking=True` and pinned memory."""
    if op.overloadpacket in (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_):
        return any(index is not None and index.is_cpu for index in args[1])
    if op is aten._to_copy.default:
        source, non_blocking = args[0], kwargs.get("non_blocking")
        to_cuda = kwargs.get("device", source.device).type == "cuda"
    elif op is aten.copy_.default:
        source, non_blocking, to_cuda = args[1], args[2:] == (True,), args[0].is_cuda
    else:
        return False
    return source.is_cuda != to_cuda and not (non_blocking and source.untyped_storage() in _pinned_storages)


@contextmanager
def use_fake_cuda(architecture=89):
    """Yields the active `FakeCudaMode`. The patches to torch remain until the process exits."""
    _patch_torch()
    properties = SimpleNamespace(
        name="fake",
        gcnArchName="fake",
        major=architecture // 10,
        minor=architecture % 10,
        multi_processor_count=108,
        regs_per_multiprocessor=65536,
        max_threads_per_multi_processor=2048,
        warp_size=32,
        total_memory=80 << 30,
        shared_memory_per_block_optin=SHARED_MEMORY_LIMITS[architecture],
        L2_cache_size=40 << 20,
    )
    torch.cuda.get_device_properties = lambda *_: properties
    with torch.autograd.set_multithreading_enabled(False), FakeCudaMode() as mode:
        yield mode


@cache
def _patch_torch():
    # Autograd calls the C++ hook `hasPrimaryContext` (virtual slot 4); redirect it to `isBuilt` (slot 2).
    get_hooks = ctypes.CDLL(f"{torch.__path__[0]}/lib/libtorch_cpu.so")._ZN2at6detail12getCUDAHooksEv
    get_hooks.restype = ctypes.POINTER(ctypes.POINTER(ctypes.c_void_p))
    virtual_table = (ctypes.c_void_p * 80)(*get_hooks()[0][:80])
    virtual_table[4], get_hooks()[0] = virtual_table[2], virtual_table
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(virtual_table))  # it is used until the process exits
    torch._C._ensureCUDADeviceGuardSet()
    torch._C._set_only_lift_cpu_tensors(True)  # so that `torch.tensor(..., device="cuda")` is dispatched

    torch.cuda._lazy_init = lambda: None
    torch.cuda.current_device = lambda: 0
    torch.cuda.device.__enter__ = torch.cuda.device.__exit__ = lambda *_: None
    torch.cuda.is_bf16_supported = lambda *_, **__: True
    torch.cuda.amp.common.amp_definitely_not_available = lambda: False  # or autocast disables itself
    torch.Tensor.pin_memory = _pin_memory


def _pin_memory(tensor):
    pinned = tensor.clone()
    _pinned_storages.add(pinned.untyped_storage())
    return pinned
