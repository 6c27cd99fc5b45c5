"""Loading a model, with safe defaults and clear refusals."""

from __future__ import annotations

import importlib
import re
from collections.abc import Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

import torch

from mechplan.core.errors import InputError, brief
from mechplan.engine.models import patches
from mechplan.engine.models.devices import checked_dtype, choose_device, default_dtype, main_device

ORGANISM = "organism:"


def load(
    name: str | PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    device_map: str | dict[str, Any] | None = None,
    revision: str | None = None,
) -> Any:
    """A `TransformerBridge` from a hub name, a folder or "organism:NAME".

    By default it takes CUDA, else Apple's MPS, else the CPU. The default dtype is float32, but for a model
    of more than a billion parameters on a GPU that has bfloat16.
    Remote code is never run, pickled weights are never read, and nothing is installed.
    """
    from transformer_lens.model_bridge import TransformerBridge

    place = choose_device(device) if device_map is None else main_device(device_map)
    asked = None if dtype is None else checked_dtype(dtype, place)
    source = locate(name)
    config = read_config(source, revision)
    where = {"device": place} if device_map is None else {"device_map": device_map}
    with _explained(source), patches.text_only(), patches.safetensors_only():
        kind = asked or default_dtype(config, place)
        model = TransformerBridge.boot_transformers(source, dtype=kind, revision=revision, **where)
    model.cfg.mechplan_name, model.cfg.mechplan_revision = str(name), _revision(source, revision, config)
    return model.eval()


def locate(name: str | PathLike[str]) -> str:
    """A hub name or a folder. An organism is trained on first use."""
    text = str(name)
    if text.startswith(ORGANISM):
        # Imported by name: organisms are built on the layers above this one.
        return str(importlib.import_module("mechplan.organisms").folder(text.removeprefix(ORGANISM)))
    path = Path(text).expanduser()
    if path.exists() or text.startswith((".", "/", "~")) or not text:
        if not (path / "config.json").is_file():
            raise InputError(
                f'"{text}" is not a model folder: it has no config.json. Give one that save_pretrained wrote.'
            )
        return str(path)
    return text


def read_config(source: str, revision: str | None = None) -> Any:
    """A model's Hugging Face configuration, without its weights."""
    from transformers import AutoConfig

    with _explained(source):
        config = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
    quantised = getattr(config, "quantization_config", None)
    method = quantised and dict(quantised).get("quant_method", "an unknown method")
    if method and method != "mxfp4":  # GPT-OSS's own format, which TransformerLens expands
        raise InputError(
            f'"{source}" is quantised ({method}), and patching needs exact weights. Use the original checkpoint.'
        )
    return config


def _revision(source: str, revision: str | None, config: Any) -> str | None:
    from huggingface_hub import try_to_load_from_cache

    cached = None if Path(source).is_dir() else try_to_load_from_cache(source, "config.json", revision=revision)
    return Path(cached).parent.name if isinstance(cached, str) else getattr(config, "_commit_hash", revision)


@contextmanager
def _explained(source: str) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub, its HTTP client and the loaders each have their own
        raise InputError(f'The model "{source}" can\'t be loaded: {_reason(error)}') from error


def _reason(error: BaseException) -> str:
    chain, link = [], error
    while link is not None and link not in chain:
        chain.append(link)
        link = link.__cause__ or link.__context__  # type: ignore[assignment]
    text = " ".join(f"{type(link).__name__} {link}" for link in chain)
    reasons = {
        "GatedRepo|gated repo": "it is gated. Accept its licence on the Hugging Face hub, then run `hf auth login`.",
        "RepositoryNotFound|not a valid model identifier|HFValidation|404": (
            "the hub has no such model, or it is private. Check the spelling (owner/name), or run `hf auth login`."
        ),
        "trust_remote_code": "it needs its own code to be run. If you trust that, load it with TransformerLens.",
        "Connect|Offline|offline|couldn't connect|Timeout": (
            "the hub can't be reached, and it is not in the cache. Check the network, or give a local folder."
        ),
        "out of memory": 'it doesn\'t fit in memory. Try dtype="bfloat16", or device_map="auto".',
    }
    found = next((reason for pattern, reason in reasons.items() if re.search(pattern, text)), None)
    return (
        found
        or f"{brief(str(error).splitlines()[0] if str(error) else error, 300)}. Check that TransformerLens supports it."
    )
