"""The pretend GPU refuses what a real one does, and counts what it should."""

import time

import pretend_gpu
import pytest
import torch


def ones(*shape, device="gpu:0"):
    return torch.ones(shape, device=device)


@pytest.mark.parametrize("other", ["cpu", "gpu:1"])
def test_devices_do_not_mix(other):
    with pytest.raises(RuntimeError, match="same device"):
        ones(2) + ones(2, device=other)
    assert (ones(2) + torch.tensor(1.0)).tolist() == [2, 2]


def test_work_is_counted_by_kind():
    with pretend_gpu.counting() as counts:
        x = torch.ones(4, 3).to("gpu:0")
        y = (x.T @ x)[torch.tensor([0, 1])]
        y.to("gpu:1").cpu()
    assert +counts == {"upload": 2, "launch": 2, "peer": 1, "sync": 1, "bytes down": 24, ("flops", 4, 3): 72}


@pytest.mark.parametrize(
    "work",
    [torch.Tensor.nonzero, lambda x: x[0].item(), lambda x: x[x > 0], lambda x: x.repeat_interleave(x.long())],
)
def test_a_result_that_the_host_needs_is_a_wait(work):
    with pretend_gpu.counting() as counts:
        work(ones(2))
    assert counts["sync"] == 1


def test_the_rules(rules):
    rules.float64, rules.tf32, rules.largest = False, True, 100
    with pytest.raises(TypeError, match="float64"):
        ones(2).double()
    with pytest.raises(torch.OutOfMemoryError):
        ones(26)
    assert (ones(1, 1) @ (ones(1, 1) + 1e-4)).item() == 1


def test_host_time_leaves_out_the_device():
    x = ones(400, 400)
    with pretend_gpu.timing() as busy_device:
        while busy_device.device < 0.1:
            x @ x
    with pretend_gpu.timing() as busy_host:
        end = time.thread_time() + 0.1
        while time.thread_time() < end:
            pass
    assert busy_device.host < 0.05 < busy_host.host


@pytest.mark.parametrize("family", ["gpt2", "neox", "llama"])
def test_a_model_lies_where_it_was_put(gpu_model, tiny_model, family, gpus):
    model, tokens = gpu_model(family, gpus), torch.arange(5)[None]
    assert {str(weight.device) for weight in model.parameters()} == {f"gpu:{index}" for index in range(gpus)}
    with torch.no_grad():
        torch.testing.assert_close(model(tokens.to("gpu:0")).cpu(), tiny_model(family)(tokens))
