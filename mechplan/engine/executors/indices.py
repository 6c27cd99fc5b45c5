"""Index arrays on their way to a device."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor


def upload(array: np.ndarray, device: torch.device) -> Tensor:
    """An ordinary copy would wait for all that the GPU has queued. Only CUDA is safe without that wait."""
    return torch.from_numpy(np.ascontiguousarray(array)).to(device, non_blocking=device.type == "cuda")


class Indices:
    """Arrays of one shape, which go up to a device together, and once."""

    def __init__(self, *arrays: np.ndarray):
        self._stacked = np.stack(arrays)
        self._on: dict[torch.device, tuple[Tensor, ...]] = {}

    def on(self, device: torch.device) -> tuple[Tensor, ...]:
        if device not in self._on:
            self._on[device] = upload(self._stacked, device).unbind()
        return self._on[device]
