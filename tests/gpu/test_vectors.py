"""A probe's direction goes to the GPU when it is used there, and features come down together."""

import pretend_gpu
import pytest
import torch

import mechplan as mp
from mechplan.engine import downloads
from mechplan.engine.cluster.worker import Worker, packed_task

FEATURES = torch.randn(8, 4, generator=torch.Generator().manual_seed(0))


@pytest.fixture
def direction():
    return mp.Probe.fit(FEATURES, FEATURES[:, 0].numpy()).direction()


@pytest.mark.parametrize(
    "use",
    [
        lambda x, d: x @ d,
        lambda x, d: d @ x.T,
        lambda x, d: x - (x @ d)[:, None] * d,
        lambda x, d: x.clone().add_(-2 * d[None] / d.norm()),
        lambda x, d: torch.cat([x, torch.stack([d, d])]),
        lambda x, d: torch.cosine_similarity(x, x2=d),
        lambda x, d: x @ d.to(x.device),
    ],
)
def test_a_direction_meets_activations_on_their_device(use, direction):
    found = use(FEATURES.to("gpu:1"), direction)
    assert str(found.device) == "gpu:1"
    torch.testing.assert_close(found.cpu(), use(FEATURES, torch.tensor(direction.tolist())))


def test_a_direction_is_still_a_cpu_tensor_to_convert_to_and_write_in(direction):
    x = FEATURES[0].to("gpu:0")
    assert x.to(direction).device.type == "cpu"
    assert direction.copy_(x) is direction and direction.tolist() == x.tolist()


def test_a_direction_that_was_sent_to_a_worker_still_travels(direction, tiny_model):
    packed = packed_task(lambda: {"found": (FEATURES.to("gpu:0") @ direction).tolist()}, tiny_model("llama"))
    assert Worker(1, 0, []).run(packed).piece["found"] == (FEATURES @ direction).tolist()


@pytest.mark.parametrize(("batch_bytes", "waits"), [(2**20, 1), (100, 3)])
def test_ragged_rows_come_down_in_batches(batch_bytes, waits, monkeypatch):
    monkeypatch.setattr(downloads, "BATCH_BYTES", batch_bytes)
    rows = [[FEATURES[:count], FEATURES[count, 0]] for count in range(7)]
    with pretend_gpu.counting() as counts:
        found = list(downloads.downloaded([x.to("gpu:0") for x in row] for row in rows))
    torch.testing.assert_close(found, rows)
    assert counts["sync"] == waits
