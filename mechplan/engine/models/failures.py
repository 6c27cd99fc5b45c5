"""What the hub and the loaders raise, as one message that says what to do."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager

from mechplan.core.errors import InputError, brief
from mechplan.engine.models.devices import ways_to_fit

_REASONS = {
    "GatedRepo|gated repo": "it is gated. Accept its licence on the Hugging Face hub, then run `hf auth login`.",
    "RevisionNotFound|not a valid git identifier": (
        "the hub has no such revision of it. Give a branch, a tag or a commit from its page."
    ),
    r"RepositoryNotFound|not a valid model identifier|HFValidation|\b404 (Client|Not)": (
        "the hub has no such model, or it is private. Check the spelling (owner/name), or run `hf auth login`."
    ),
    "trust_remote_code": (
        "it needs its own code to be run. If you trust that, load it with transformers and give mp.load the model."
    ),
    "Connect|Offline|offline|couldn't connect|Timeout": (
        "the hub can't be reached, and it is not in the cache. Check the network, or give a local folder."
    ),
    "Weights only load failed": (
        "its pickle holds more than weights, and reading the rest could run code. Save the weights as safetensors."
    ),
    "no file named|does not appear to have a file named": (
        "it has no weights (model.safetensors). Give a folder that save_pretrained wrote."
    ),
    "missing adapter keys": "the adapter lacks weights for layers that it names. Check that this is its base model.",
    "SafetensorError": "its weights file is damaged. Download or save it again.",
    "Could not determine supported architecture": (
        "TransformerLens has no bridge for its architecture. Upgrade transformer-lens, or use another model."
    ),
}
# TransformerLens refuses a device map that spills to the CPU or the disk.
_TOO_LARGE = "out of memory|can't allocate memory|Realized hf_device_map|unsupported offload|offload_folder"


@contextmanager
def explained(name: str, revision: str | None = None) -> Iterator[None]:
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # the hub, its HTTP client and the loaders each have their own
        which = f' at the revision "{revision}"' if revision else ""
        raise InputError(f'The model "{name}"{which} can\'t be loaded: {_reason(error)}') from error


def _reason(error: BaseException) -> str:
    text = " ".join(f"{type(link).__name__} {link}" for link in _chain(error))
    if re.search(_TOO_LARGE, text):
        return f"it doesn't fit in memory. {ways_to_fit()}"
    for pattern, reason in _REASONS.items():
        if re.search(pattern, text):
            return reason
    first_line = str(error).strip().partition("\n")[0]
    return f"{brief(first_line or error, 300)}. Check that TransformerLens supports it."


def _chain(error: BaseException | None) -> list[BaseException]:
    chain: list[BaseException] = []
    while error is not None and error not in chain:
        chain.append(error)
        error = error.__cause__ or error.__context__
    return chain
