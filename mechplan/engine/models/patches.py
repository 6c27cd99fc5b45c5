"""Every patch of a dependency. Each lasts for one `with` block, and says why it is needed."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager
from unittest import mock

import torch

from mechplan.core.errors import InputError


@contextmanager
def text_only() -> Iterator[None]:
    """TransformerLens runs `pip install torchvision` when a multimodal model's processor fails to load."""
    from transformers import AutoProcessor

    # On the class, because transformers may replace its own module object while it imports lazily.
    skipped = mock.patch.object(AutoProcessor, "from_pretrained", return_value=None)
    refused = mock.patch.object(subprocess, "check_call", side_effect=PermissionError("loading installs nothing"))
    with skipped, refused:
        yield


@contextmanager
def safetensors_only() -> Iterator[None]:
    """Transformers falls back on pickled weights where a model has no others."""
    refusal = InputError("This model's weights are pickled, which is not safe to read. Save them as safetensors.")
    with mock.patch.object(torch, "load", side_effect=refusal):
        yield


@contextmanager
def ray_without_reports() -> Iterator[None]:
    """Ray's processes inherit this setting, and send no usage statistics."""
    with mock.patch.dict(os.environ, RAY_USAGE_STATS_ENABLED="0"):
        yield


@contextmanager
def ray_on_loopback() -> Iterator[None]:
    """Ray would otherwise listen on the machine's outer address."""
    # Despite its name, this is the switch on every system.
    for_children = mock.patch.dict(os.environ, RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0")
    # This process read the switch when it imported Ray.
    for_us = mock.patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False)
    with for_children, for_us:
        yield


@contextmanager
def ray_without_api_server() -> Iterator[None]:
    """Even with the dashboard and reporting off, that server asks the cloud's metadata service which cloud this is."""
    with mock.patch("ray._private.node.Node.start_api_server"):
        yield
