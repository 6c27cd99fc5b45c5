"""Where a model's files are, and all of them that can be read without its weights."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Any

from mechplan.core.errors import InputError, brief
from mechplan.engine.models.failures import explained

ORGANISM = "organism:"  # begins the name of a model that is trained on this machine
ADAPTER_CONFIG = "adapter_config.json"
TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json")
# TransformerLens knows these by names from before the hub had owners.
_OWNERS = {
    **dict.fromkeys(("gpt2", "gpt2-medium", "gpt2-large", "gpt2-xl"), "openai-community"),
    "distilgpt2": "distilbert",
}


@dataclass(frozen=True)
class Checkpoint:
    """A folder or a hub repository, at one revision. It holds a model, a PEFT adapter, or both."""

    source: str
    revision: str | None = None

    @classmethod
    def named(cls, name: str | PathLike[str], revision: str | None = None) -> Checkpoint:
        check_revision(name, revision)
        return cls(locate(name), revision)

    @property
    def is_folder(self) -> bool:
        return os.path.isdir(self.source)

    def file(self, name: str) -> Path | None:
        from transformers.utils import cached_file

        lenient = {"_raise_exceptions_for_missing_entries": False, "_raise_exceptions_for_connection_errors": False}
        with explained(self.source, self.revision):
            found = cached_file(self.source, name, revision=self.revision, **lenient)
        return None if found is None else Path(found)

    @cached_property
    def adapter(self) -> dict[str, Any] | None:
        """A PEFT adapter's settings."""
        path = self.file(ADAPTER_CONFIG)
        with explained(self.source, self.revision):
            return None if path is None else dict(json.loads(path.read_text(encoding="utf-8")))

    @cached_property
    def base(self) -> Checkpoint:
        """Where the model's own weights are."""
        if self.adapter is None or self._has_own_weights():
            return self
        name = str(self.adapter.get("base_model_name_or_path") or "")
        try:
            base = Checkpoint.named(name, self.adapter.get("revision"))
            read_config(base.source, base.revision)
        except InputError as error:
            raise InputError(
                f'"{self.source}" is an adapter for the model "{name}", which can\'t be used. {error} '
                f"If that model has moved, set base_model_name_or_path in {ADAPTER_CONFIG}."
            ) from None
        return base

    def _has_own_weights(self) -> bool:
        folder = Path(self.source)
        return self.is_folder and any(any(folder.glob(files)) for files in ("model*.safetensors", "pytorch_model*.bin"))

    @cached_property
    def config(self) -> Any:
        return read_config(self.base.source, self.base.revision)

    @cached_property
    def tokenizer(self) -> Any:
        """An adapter's own, or else its base's. Without tokenizer files it is None, or knows no words."""
        if self.base is not self and not self._has_tokenizer():
            return self.base.tokenizer
        try:
            with explained(self.source, self.revision):
                return _read_tokenizer(self.source, self.revision)
        except InputError as error:
            if not self._has_tokenizer():
                return None
            raise InputError(f"{error} The fault is in its tokenizer: mend it, or pass one as tokenizer=.") from error

    def _has_tokenizer(self) -> bool:
        return any(self.file(name) for name in TOKENIZER_FILES)

    @property
    def commit(self) -> str | None:
        """The hub's commit that the revision came to."""
        from huggingface_hub import try_to_load_from_cache

        name = "config.json" if self.adapter is None else ADAPTER_CONFIG
        cached = None if self.is_folder else try_to_load_from_cache(self.source, name, revision=self.revision)
        if isinstance(cached, str):
            return Path(cached).parent.name
        return getattr(self.config, "_commit_hash", None) or (None if self.is_folder else self.revision)


def check_revision(name: str | PathLike[str], revision: str | None) -> None:
    if revision is not None and not (isinstance(revision, str) and revision.strip()):
        raise InputError(f'The revision is a branch, a tag or a commit, such as "step1000": found {brief(revision)}.')
    text = os.fspath(name)
    is_local = text.startswith(ORGANISM) or os.path.isdir(os.path.expanduser(text))
    # In the hub's cache, a folder has its commit's name.
    if is_local and revision not in (None, "main", Path(text).name):
        raise InputError(
            f'"{text}" is on this machine, and has no revision "{revision}". Give a hub name, or leave it out.'
        )


def locate(name: str | PathLike[str]) -> str:
    """A hub name or a folder."""
    text = os.fspath(name)
    path = os.path.expanduser(text)
    if not os.path.exists(path) and text and not text.startswith((".", "/", "~")):
        return hub_name(text)
    if not text or not any(os.path.isfile(os.path.join(path, file)) for file in ("config.json", ADAPTER_CONFIG)):
        raise InputError(
            f'"{text}" is not a model folder: it has no config.json or {ADAPTER_CONFIG}. '
            "Give one that save_pretrained wrote."
        )
    return os.path.abspath(path)  # or TransformerLens could take it for an alias


def hub_name(name: str) -> str:
    """What one of TransformerLens's aliases, such as "gpt2-small", stands for. Any other name is itself."""
    from transformer_lens.supported_models import MODEL_ALIASES

    known = {alias.lower(): official for official, aliases in MODEL_ALIASES.items() for alias in aliases}
    official = known.get(name.lower(), name)
    return f"{_OWNERS[official]}/{official}" if official in _OWNERS else official


def read_config(source: str, revision: str | None = None) -> Any:
    """A model's Hugging Face configuration, without its weights."""
    from transformers import AutoConfig

    with explained(source, revision):
        config = AutoConfig.from_pretrained(source, revision=revision, trust_remote_code=False)
    quantised = getattr(config, "quantization_config", None)
    method = quantised and dict(quantised).get("quant_method", "an unknown method")
    if method and method != "mxfp4":  # GPT-OSS's own format, which TransformerLens expands
        raise InputError(
            f'"{source}" is quantised ({method}), and some methods need exact weights. Use the original checkpoint, '
            "or load this one with transformers and give mp.load the model."
        )
    return config


def _read_tokenizer(source: str, revision: str | None) -> Any:
    """As TransformerLens reads it."""
    from transformer_lens.utilities.hf_utils import autotokenizer_with_special_token_compat as read

    try:
        return read(source, add_bos_token=True, revision=revision, trust_remote_code=False)
    except ValueError:  # it has no first token
        return read(source, revision=revision, trust_remote_code=False)
