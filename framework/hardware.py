"""Device capabilities: bf16 support, peak FLOP/s, and efficient matrix shapes."""

from functools import cache

import torch

_TILE_ROWS = (128, 64, 32)
# Dense bf16 FLOP/s from NVIDIA's data sheets. The first name that matches the device's is used.
_PEAK_FLOPS = {
    "H100 PCIe": 756e12,
    "H100 NVL": 835e12,
    "H200 NVL": 835e12,
    "H100": 989e12,
    "H200": 989e12,
    "A100": 312e12,
    "L40S": 362e12,
}


@cache
def is_bf16_fast(device_type: str) -> bool:
    """Returns whether the device has native bf16 instructions."""
    if device_type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return device_type == "cpu" and torch.cpu._is_avx512_bf16_supported()


@cache
def get_peak_flops(device: torch.device) -> float | None:
    """Returns the device's peak bf16 FLOP/s, or None if it is unknown."""
    name = torch.cuda.get_device_name(device) if device.type == "cuda" else ""
    return next((flops for model, flops in _PEAK_FLOPS.items() if model in name), None)


def count_padding_rows(row_count: int) -> int:
    """Returns the number of padding rows to add to a matrix: at most a sixteenth of `row_count`.

    Matrix products are 10-30% faster when the row count is a multiple of the tile size, and a CPU compiles a
    kernel for each new shape.
    """
    return next((-row_count % tile for tile in _TILE_ROWS if row_count > 16 * tile), 0)


def get_compute_dtype(tensor: torch.Tensor) -> torch.dtype:
    """Returns the dtype of a matrix product of `tensor` under the current autocast state."""
    device_type = tensor.device.type
    return torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else tensor.dtype
