"""What the kernels' tile sizes depend on, and the one product that they all use."""

import os
from dataclasses import dataclass

import torch
import triton
import triton.language as tl

INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"  # Triton then runs kernels in numpy, on any device
os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # multiply-adds, which 3.10 stops making unasked
os.environ.setdefault("TRITON_CACHE_MANAGER", "sagegen.kernels.triton.cache:OptionalCache")
_WIDENS = tl.constexpr(INTERPRETED)
_VERSION = tuple(map(int, triton.__version__.split(".")[:2]))


@dataclass(frozen=True)
class Target:
    """The card that tile sizes are chosen for."""

    capability: int = 80  # as in sm_80
    processors: int = 4

    @classmethod
    def of(cls, device: torch.device) -> "Target":
        """Returns the device's Target, or a small default one for the interpreter and other devices."""
        if INTERPRETED or device.type != "cuda":
            return cls()
        card = torch.cuda.get_device_properties(device)
        return cls(10 * card.major + card.minor, card.multi_processor_count)

    def has_tensor_cores(self, dtype: torch.dtype) -> bool:
        """Returns whether Triton multiplies this type on the card's tensor cores.

        Without them a product's tiles lie in registers, and must be small. Triton 3.3 dropped a T4's.
        """
        min_capability = 75 if _VERSION < (3, 3) else 80
        return dtype != torch.float32 and self.capability >= min_capability


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, TENSOR_CORES: tl.constexpr) -> tl.tensor:
    """Returns [M, K] times [K, N], summed in float32."""
    if _WIDENS or not TENSOR_CORES:  # the interpreter's bfloat16 is wrong, and 3.3 fails on a T4's float16
        a = a.to(tl.float32)
        b = b.to(tl.float32)
    if a.shape[0] < 16:  # too few rows for tl.dot
        product = tl.sum(a[:, :, None] * b[None, :, :], 1)
    else:
        product = tl.dot(a, b, input_precision="ieee")
    return product
