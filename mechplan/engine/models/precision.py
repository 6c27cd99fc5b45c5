"""How finely a model computes. Its dtype doesn't tell all: a float32 product may run in TF32."""

from __future__ import annotations

from typing import NamedTuple

import torch


class Precision(NamedTuple):
    name: str
    rounding: float  # the last bit, as a share of a number
    tolerance: float  # how far two ways to one result may differ, as a share of its spread

    @property
    def is_coarse(self) -> bool:
        return self.rounding > FLOAT32.rounding

    @property
    def step_tolerance(self) -> float:
        """The same for one sum or product, as a share of its size."""
        return max(1e-4, 4 * self.rounding)


FLOAT32 = Precision("float32", 2**-23, 1e-3)
TF32 = Precision("TF32", 2**-10, 0.03)
FLOAT16 = Precision("float16", 2**-10, 0.03)
BFLOAT16 = Precision("bfloat16", 2**-7, 0.15)
_OF_DTYPE = {torch.float64: FLOAT32._replace(name="float64"), torch.float16: FLOAT16, torch.bfloat16: BFLOAT16}


def measured(dtype: torch.dtype, device: torch.device) -> Precision:
    """In float32 one product shows it, whichever of PyTorch's or the driver's switches is set."""
    if dtype in _OF_DTYPE:
        return _OF_DTYPE[dtype]
    numbers = torch.zeros(64, 64, dtype=dtype, device="cpu")  # libraries keep full precision for smaller ones
    numbers[0, 0] = 1 + BFLOAT16.rounding / 4
    numbers[1, 1] = 1 + TF32.rounding / 4
    numbers = numbers.to(device)
    coarse, fine = (numbers @ numbers).diagonal()[:2].tolist()
    if coarse == 1:
        return BFLOAT16._replace(name="bfloat16 products")
    return TF32 if fine == 1 else FLOAT32
