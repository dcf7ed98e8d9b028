"""Copies between the host and a device that do not make the host wait for the device's queue."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A copy from ordinary memory would wait for the stream. torch keeps a pinned buffer until it is read."""
    host = torch.as_tensor(values, dtype=dtype)
    if device.type == "cpu":
        return host
    return (host.pin_memory() if device.type == "cuda" else host).to(device, non_blocking=True)


def upload_into(target: Tensor, values: Any) -> Tensor:
    """As `upload`, but into memory that is already on the device, which it returns."""
    host = torch.as_tensor(values)
    return target.copy_(host.pin_memory() if target.is_cuda else host, non_blocking=True)


class Download:
    """Small results that go to the host together, in one copy. `add` them, `start`, and read them later."""

    def __init__(self) -> None:
        self._parts: list[Tensor] = []
        self._arrived: torch.cuda.Event | None = None

    def add(self, tensor: Tensor) -> Callable[[], Any]:
        """Returns a function that waits for the copy, and gives the tensor as lists."""
        number, dtype = len(self._parts), tensor.dtype
        self._parts.append(tensor)

        def read() -> Any:
            if self._arrived:
                self._arrived.synchronize()
            return self._parts[number].to(dtype).tolist()

        return read

    def start(self) -> None:
        if not self._parts or self._parts[0].is_cpu:
            return
        joined = torch.cat([part.flatten().double() for part in self._parts])  # token ids stay exact
        pieces = joined.to("cpu", non_blocking=True).split([part.numel() for part in self._parts])
        self._parts = [piece.view(part.shape) for piece, part in zip(pieces, self._parts, strict=True)]
        if joined.is_cuda:
            self._arrived = torch.cuda.Event()
            self._arrived.record(torch.cuda.current_stream(joined.device))
