"""Shared by all launchers: the limits of a tensor's GPU, kernel launches on that GPU, and grid arithmetic."""

from functools import cache
from typing import Any, NamedTuple

import torch

COMPILER_OPTIONS = {"enable_fp_fusion": True}  # FMA. Triton warns that it will stop enabling it by default

_AMPERE_CAPABILITY = 80
HOPPER_CAPABILITY = 90


class Gpu(NamedTuple):
    """The device properties from which tile sizes are selected."""

    capability: int  # 90 for sm_90, but also for AMD's gfx90a
    shared_bytes: int  # per block
    processors: int  # the number of streaming multiprocessors (SMs)
    is_nvidia: bool = True

    @property
    def is_hopper(self) -> bool:
        return self.is_nvidia and self.capability == HOPPER_CAPABILITY

    @property
    def has_tensor_cores(self) -> bool:
        """Whether Triton compiles `tl.dot` to tensor-core instructions, which it does from sm_80."""
        return self.capability >= _AMPERE_CAPABILITY


KNOWN_GPUS = {
    "T4": Gpu(capability=75, shared_bytes=65_536, processors=40),
    "A100": Gpu(capability=80, shared_bytes=166_912, processors=108),
    "RTX 3090": Gpu(capability=86, shared_bytes=101_376, processors=82),
    "RTX 4090": Gpu(capability=89, shared_bytes=101_376, processors=128),
    "H100": Gpu(capability=90, shared_bytes=232_448, processors=132),
    "RTX 5090": Gpu(capability=120, shared_bytes=101_376, processors=170),
    "MI250": Gpu(capability=90, shared_bytes=65_536, processors=104, is_nvidia=False),
}


@cache
def _describe(device: torch.device) -> Gpu:
    if device.type != "cuda":
        return KNOWN_GPUS["H100"]  # the interpreter uses the tile sizes of an H100
    properties: Any = torch.cuda.get_device_properties(device)  # its type stub lacks the opt-in limit
    capability = 10 * properties.major + properties.minor
    is_nvidia = torch.version.hip is None
    shared_bytes = properties.shared_memory_per_block_optin if is_nvidia else properties.shared_memory_per_block
    return Gpu(capability, shared_bytes, properties.multi_processor_count, is_nvidia)


def get_gpu(tensor: torch.Tensor) -> Gpu:
    return _describe(tensor.device)


def launch(kernel: Any, grid: tuple[int, ...], *arguments: Any, **options: Any) -> None:
    """Runs `kernel` on the device of its first argument. By default Triton uses the current device."""
    with torch.cuda.device_of(arguments[0]):
        kernel[grid](*arguments, **options, **COMPILER_OPTIONS)


def ceil_div(dividend: int, divisor: int) -> int:
    """Replaces `triton.cdiv`, which on the host takes as long as a tensor allocation."""
    return -(-dividend // divisor)


def round_up_to_power_of_2(number: int) -> int:
    return 1 << (number - 1).bit_length()


def sum_partials(partials: torch.Tensor) -> torch.Tensor:
    """Sums partial results over dimension 0, with no kernel launch if there is only one."""
    if len(partials) == 1:
        return partials[0]
    return partials.sum(0)
