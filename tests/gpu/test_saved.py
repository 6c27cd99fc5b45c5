"""A saved run moves between devices, and its weights are summed where they lie."""

import gpu_costs
import numpy as np
import pytest
import tiny
import torch

import mechplan as mp
from mechplan.core.store.identity.checksum import checksums


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int8])
def test_only_the_sums_of_the_weights_come_down(dtype):
    weights = [(torch.randn(2048, 1023) * 9).to(dtype) for _ in range(4)]
    there = [weight.to("gpu:0") for weight in weights]
    found, counts = gpu_costs.measured(lambda: checksums(there))
    assert found == checksums(weights) and len(set(found)) == 4
    assert counts["sync"] == 1
    assert 0 < counts["bytes down"] < sum(weight.nbytes for weight in weights) / 50


@pytest.mark.parametrize("method", [mp.patch_heads, mp.score_edges])
def test_a_run_resumes_on_other_devices(method, gpu_model, tmp_path):
    first = method(gpu_model("llama", gpus=0), tiny.pairs(), out=tmp_path)
    for gpus in (1, 2):
        np.testing.assert_array_equal(method(gpu_model("llama", gpus), tiny.pairs(), out=tmp_path).values, first.values)
    with pytest.raises(mp.InputError, match="different run"):
        method(gpu_model("qwen3"), tiny.pairs(), out=tmp_path)
