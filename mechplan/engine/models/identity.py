"""All that decides a model's outputs, as a saved run, a cache or a Ray worker knows the model by."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from typing import Any

import numpy as np
from torch.nn.modules import module as torch_modules

from mechplan.core.errors import InputError
from mechplan.core.store.fingerprint import weights_digest
from mechplan.core.store.identity.description import Description
from mechplan.core.store.identity.parts import Parts
from mechplan.engine.models.adapter import Adapter, adapt


def model_identity(adapter: Adapter) -> Parts:
    """Nothing is read until this is described, and then all is: `weight.data` can change with no trace."""
    for_all = [*torch_modules._global_forward_pre_hooks.values(), *torch_modules._global_forward_hooks.values()]
    return Parts(
        {
            "": adapter.model,
            " dtype": str(adapter.dtype),
            " tokenizer": _tokenizer(adapter.model.tokenizer),
            " end tokens": adapter.end_tokens(),
            " hooks on every module": for_all,
        }
    )


def model_digest(adapter: Adapter) -> str:
    with adapter.turn:
        return Description().of(model_identity(adapter))


def model_record(model: Any) -> dict[str, Any]:
    """A model's name, and a signature of its weights that holds in any dtype and on any device."""
    adapter = adapt(model)
    facts = adapter.describe()
    return {"model": facts["model"], "revision": facts["revision"], "signature": adapter.signature()}


def check_model(saved: Mapping[str, Any], model: Any, where: str) -> None:
    """Refuse a saved `model_record` that is another model's."""
    ours = model_record(model)
    theirs = saved.get("signature", ours["signature"])
    if len(theirs) != len(ours["signature"]) or not np.allclose(theirs, ours["signature"], rtol=0.01, atol=1e-6):
        raise InputError(
            f'{where} was fitted on "{saved.get("model")}", and the weights of "{ours["model"]}" differ. '
            "Load that model, or fit it again on this one."
        )


def released_identity(adapter: Adapter) -> list[Any]:
    """What the first release knew a model by: a sample of its weights, and its TransformerLens hooks."""
    points = adapter.model.hook_dict.items()
    hooks = {name: [one.user_hook for one in point.fwd_hooks] for name, point in points if point.fwd_hooks}
    return [adapter.layers, str(adapter.dtype), weights_digest(adapter.model), hooks]


def _tokenizer(tokenizer: Any) -> Parts | None:
    if tokenizer is None:
        return None
    vocabulary = tokenizer.get_vocab()
    words = "\0".join(sorted(vocabulary, key=vocabulary.get)).encode(errors="backslashreplace")
    template = getattr(tokenizer, "chat_template", None)
    return Parts({"'s vocabulary": hashlib.sha256(words).hexdigest(), "'s chat template": template})
