"""Copies between the host and a device that do not make the host wait for the device's queue."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Returns the values as a tensor on the device, without waiting for the copy.

    A copy from ordinary memory would wait for the stream. torch keeps a pinned buffer until it is read.
    """
    host = torch.as_tensor(values, dtype=dtype)
    if device.type == "cpu":
        return host
    if device.type == "cuda":
        host = host.pin_memory()
    return host.to(device, non_blocking=True)


def upload_into(target: Tensor, values: Any) -> Tensor:
    """Copies the values into `target` on the device, without waiting for the copy. Returns `target`."""
    host = torch.as_tensor(values)
    if target.is_cuda:
        host = host.pin_memory()
    return target.copy_(host, non_blocking=True)


class Download:
    """Brings small results to the host together, in one copy. `add` them, `start`, and read them later."""

    def __init__(self) -> None:
        self._parts: list[Tensor] = []
        self._arrived: torch.cuda.Event | None = None

    def add(self, tensor: Tensor) -> Callable[[], Any]:
        """Adds a tensor to the copy. Returns a function that waits for it, and gives the tensor as lists."""
        number = len(self._parts)
        dtype = tensor.dtype
        self._parts.append(tensor)

        def read() -> Any:
            """Waits for the copy, and returns this tensor as lists."""
            if self._arrived:
                self._arrived.synchronize()
            return self._parts[number].to(dtype).tolist()

        return read

    def start(self) -> None:
        """Queues the copy of all that was added. Tensors that are already on the host need none."""
        if not self._parts or self._parts[0].is_cpu:
            return
        joined = torch.cat([part.flatten().double() for part in self._parts])  # token ids stay exact
        pieces = joined.to("cpu", non_blocking=True).split([part.numel() for part in self._parts])
        self._parts = [piece.view(part.shape) for piece, part in zip(pieces, self._parts, strict=True)]
        if joined.is_cuda:
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(joined.device))
