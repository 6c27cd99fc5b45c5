"""The weights' checksum sees edits that a plain sum of the bits would miss."""

import pytest
import torch

from mechplan.core.store.identity.checksum import checksums


def last_bit(weight):
    weight[77, 5] = torch.nextafter(weight[77, 5], weight.max())


def swap(weight, first, second):
    weight[[first, second]] = weight[[second, first]]


EDITS = {
    "one bit": last_bit,
    "the last entry": lambda weight: weight[-1, -1].zero_(),
    "two rows swapped": lambda weight: swap(weight, 3, 200),
    "two columns swapped": lambda weight: swap(weight.T, 0, 2),
    "a row negated": lambda weight: weight[9].neg_(),
    "two columns negated": lambda weight: weight[:, 4:6].neg_(),
    "all negated": torch.Tensor.neg_,
    "all doubled": lambda weight: weight.mul_(2),
    "one doubled and one halved": lambda weight: (weight[1].mul_(2), weight[2].div_(2)),
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("edit", EDITS)
def test_an_edit_changes_the_checksum_and_a_copy_keeps_it(edit, transposed, dtype):
    weight = torch.randn(1024, 512, generator=torch.Generator().manual_seed(0)).to(dtype)
    weight = weight.T if transposed else weight
    edited = weight.clone()
    assert checksums([edited]) == checksums([weight])
    EDITS[edit](edited)
    assert checksums([edited]) != checksums([weight])
