"""Runs the code that Inductor generates for fake CUDA tensors. Uses private APIs, and needs its own process.

With TRITON_INTERPRET=1 the kernels run in Triton's interpreter. Otherwise the attention kernels are compiled
for the architecture of the fake device, and no kernel runs. Neither detects races or measures speed.
"""

import os
import re
import runpy
from contextlib import contextmanager, nullcontext
from functools import partial
from pathlib import Path
from tempfile import mkstemp
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import torch
import torch._inductor.compile_fx
import triton
import triton.language as tl
from torch._dynamo.device_interface import CudaInterface
from torch._inductor.runtime import triton_helpers
from torch.utils._python_dispatch import _disable_current_modes
from torch.utils._pytree import tree_map_only
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import TensorHandle

from tests.fake_gpu.fake_cuda import create_cuda_view, get_cpu_view, use_fake_cuda

_IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
_BLOCK_SIZE = 256  # of pointwise and reduction kernels
_SOURCE_REPLACEMENTS = {
    r"@triton_heuristics\.\w+": "@Kernel",
    r"async_compile\.triton\(": "load_kernel(",
    r"async_compile\.wait\(.*": "",
    r"guards\._empty_strided_cuda": "guards._empty_strided_cpu",
    r"torch\.cuda\._DeviceGuard\(0\)": "nullcontext()",
    r"torch\.cuda\.set_device\(0\)|get_raw_stream\(0\)": "None",
    r"type='cuda', index=0\)": "type='cpu')",
}
_attention_launches = []
_original_compile = torch.compile


@contextmanager
def use_triton_backend(source_directory, architecture=89):
    """Yields a list with an entry per attention kernel launch: its shared memory, or None if interpreted."""
    with use_fake_cuda(architecture):
        get_properties = staticmethod(torch.cuda.get_device_properties)
        CudaInterface.get_device_properties = CudaInterface.Worker.get_device_properties = get_properties
        CudaInterface.is_available = CudaInterface.is_bf16_supported = staticmethod(lambda *_, **__: True)
        CudaInterface.current_device = staticmethod(lambda: 0)
        target = GPUTarget("cuda", architecture, 32)
        triton.runtime.driver.set_active(SimpleNamespace(get_current_target=lambda: target))
        triton_helpers.set_driver_to_gpu = lambda: None
        torch._inductor.config.fx_graph_cache = torch._functorch.config.enable_autograd_cache = False
        torch._inductor.config.compile_threads = 1
        torch._inductor.graph.GraphLowering.compile_to_module = lambda graph: _load(graph, source_directory)
        if _IS_INTERPRETED:  # the interpreter has no libdevice
            for name in ("tanh", "exp", "exp2", "log", "log2", "log1p"):
                setattr(triton_helpers.libdevice, name, partial(_apply_ufunc, getattr(np, name)))
        _attention_launches.clear()
        with patch("torch.compile", _compile_outside_dispatch_mode):
            yield _attention_launches


def _compile_outside_dispatch_mode(function, **options):
    """Dynamo falls back to eager execution under a dispatch mode."""
    compiled = _original_compile(function, **options)

    def call(*args, **kwargs):
        with _disable_current_modes(), patch("torch.compile", _original_compile):
            return compiled(*args, **kwargs)

    return call


def _apply_ufunc(ufunc, tensor):
    return tl.tensor(TensorHandle(ufunc(tensor.handle.data), tensor.handle.dtype), tensor.type)


class _Kernel:
    """Replaces the decorators of Inductor's autotuner."""

    def __init__(self, **options):
        self.options = options

    def __call__(self, function):
        self.function = function
        return self

    def run(self, *args, stream):
        signature = self.options["triton_meta"]["signature"]
        if "num_stages" in self.options:  # a template kernel, whose last three arguments are the grid
            if _IS_INTERPRETED:
                self.function[args[-3:]](*args[:-3])
            _attention_launches.append(None if _IS_INTERPRETED else self._compile().metadata.shared)
        elif _IS_INTERPRETED:
            values = dict(zip(signature, args, strict=False))
            grid = [-(-values[f"{axis}numel"] // _BLOCK_SIZE) for axis in "xyz" if f"{axis}numel" in values]
            block_sizes = {name: _BLOCK_SIZE for name in signature if name.endswith("BLOCK")}
            self.function[tuple(grid)](*args, **block_sizes)

    def _compile(self):
        meta = self.options["triton_meta"]
        source = triton.compiler.ASTSource(
            self.function, meta["signature"], meta["constants"], meta["configs"][0]
        )
        options = {name: self.options[name] for name in ("num_warps", "num_stages")}
        return triton.compile(source, triton.runtime.driver.active.get_current_target(), options)


def _execute_source(source, source_directory):
    """Triton reads the source of a kernel from its file."""
    descriptor, path = mkstemp(".py", dir=source_directory)
    os.close(descriptor)
    Path(path).write_text(source)

    def load_kernel(name, kernel_source, **_):
        return _execute_source(kernel_source, source_directory)[name]

    return runpy.run_path(path, {"Kernel": _Kernel, "load_kernel": load_kernel, "nullcontext": nullcontext})


def _load(graph, source_directory):
    """Returns Inductor's module for `graph`, with CPU buffers and `_Kernel` as the launcher."""
    source = graph.codegen()[0].value
    for pattern, replacement in _SOURCE_REPLACEMENTS.items():
        source = re.sub(pattern, replacement, source)
    namespace = _execute_source(source, source_directory)

    def call(inputs):
        with _disable_current_modes():
            outputs = namespace["call"]([get_cpu_view(value) for value in inputs])
        return tree_map_only(torch.Tensor, create_cuda_view, list(outputs))

    graph.cache_key, graph.cache_path, graph.cache_linemap = str(id(graph)), namespace["__file__"], []
    return SimpleNamespace(call=call, __file__=namespace["__file__"])
