"""Running out of memory, which each device reports in its own words."""

from typing import Any

import torch

from mechplan.core.errors import InputError


class DoesNotFit(InputError):
    """There is not the memory for even the least of the work."""

    def __init__(self, device: Any):
        super().__init__(
            f"One prompt doesn't fit in the memory of {device}. "
            "Use shorter prompts, a smaller dtype or a smaller model."
        )


def is_out_of_memory(error: BaseException) -> bool:
    words = ("out of memory", "can't allocate memory", "not enough memory", "ALLOC_FAILED", "Invalid buffer size")
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or any(word in str(error) for word in words)
