"""Every patch of a dependency. Each lasts for one `with` block, and says why it is needed."""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

import torch

from mechplan.core.errors import InputError

PICKLED = (
    "This model's weights are pickled, which is not safe to read from a stranger. If you trust their source, pass "
    "trust_pickle=True to mp.load, or --trust-pickle to the command."
)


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
    """Transformers and PEFT fall back on pickled weights where there are no others."""
    with mock.patch.object(torch, "load", side_effect=InputError(PICKLED)), _no_conversion():
        yield


@contextmanager
def weights_only() -> Iterator[None]:
    """A loader, or a variable in the environment, may ask torch for the unpickler that runs code."""
    read = torch.load

    def careful(*arguments: Any, **options: Any) -> Any:
        return read(*arguments, **{**options, "weights_only": True})

    with mock.patch.object(torch, "load", careful), _no_conversion():
        yield


def _no_conversion() -> Any:
    """On finding a pickle on the hub, transformers asks a service to convert it, and to open a pull request."""
    return mock.patch.dict(os.environ, DISABLE_SAFETENSORS_CONVERSION="1")


@contextmanager
def whole_checkpoints() -> Iterator[None]:
    """Transformers fills the weights that a checkpoint lacks with random numbers, and only logs it."""
    from transformers import PreTrainedModel

    read = PreTrainedModel.from_pretrained.__func__

    def checked(cls: Any, source: Any, *arguments: Any, **options: Any) -> Any:
        model, found = read(cls, source, *arguments, **{**options, "output_loading_info": True})
        if missing := sorted(set(found["missing_keys"]) & dict(model.named_parameters()).keys()):
            raise InputError(
                f'"{source}" lacks {len(missing)} of the weights of a {cls.__name__}, such as {missing[0]}, '
                "which would be random. Use a checkpoint of the whole language model."
            )
        return (model, found) if options.get("output_loading_info") else model

    with mock.patch.object(PreTrainedModel, "from_pretrained", classmethod(checked)):
        yield


@contextmanager
def fresh_rotary(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Under dynamic scaling, transformers keeps the frequencies of the longest text so far, for shorter ones too."""
    with ExitStack() as stack:
        for module in modules:
            if lengths := [name for name in vars(module) if name.endswith("max_seq_len_cached")]:
                stack.enter_context(mock.patch.dict(module._buffers))
                stack.enter_context(mock.patch.dict(vars(module), dict.fromkeys(lengths, 0)))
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
