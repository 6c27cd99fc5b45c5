"""How many tokens a model can read. TransformerLens's `n_ctx` ignores rotary scaling, and falls back on 2,048."""

from __future__ import annotations

from collections.abc import Mapping
from numbers import Integral
from typing import Any

from mechplan.core.errors import InputError, brief

NO_LIMIT = 10**9
_FALLBACK = 2048
_LIMITS = ("n_positions", "max_position_embeddings", "max_context_length", "max_seq_len", "max_sequence_length")
_TRAINED_LENGTHS = ("max_length", "seq_length")  # TransformerLens takes these as limits too
# Under the other kinds of scaling (llama3, longrope), the stated limit is already the scaled one.
_STRETCHING = ("linear", "dynamic", "yarn")


def context_length(model: Any) -> int:
    return limit(model.cfg, hugging_face_config(model))


def hugging_face_config(model: Any) -> Any:
    """None for a model that is TransformerLens's own."""
    config = getattr(getattr(model, "original_model", None), "config", None)
    return config if hasattr(config, "get_text_config") else None


def limit(cfg: Any, config: Any) -> int:
    """`cfg` is TransformerLens's configuration, and `config` Hugging Face's."""
    chosen = getattr(cfg, "mechplan_context", None)
    if chosen is not None and chosen == cfg.n_ctx:
        return int(chosen)
    if config is None:
        return int(cfg.n_ctx)
    text = config.get_text_config()
    if cfg.n_ctx != (_first(text, *_LIMITS, *_TRAINED_LENGTHS) or _FALLBACK):  # the user has set it
        return min(int(cfg.n_ctx), _ceiling(cfg, text))
    stated = _first(text, *_LIMITS)
    if stated is None:
        return NO_LIMIT if _has_no_table(cfg, text) else int(cfg.n_ctx)
    return min((_stretched(stated, rope) for rope in _ropes(text)), default=stated)


def set_context(cfg: Any, config: Any, n_ctx: int | None) -> None:
    """Override the limit, unless the model has no positions to give."""
    if n_ctx is None:
        return
    most = cfg.n_ctx if config is None else _ceiling(cfg, config.get_text_config())
    if n_ctx > most:
        raise InputError(f"n_ctx is {n_ctx}, and this model has only {most} positions. Use {most} or fewer.")
    cfg.n_ctx = cfg.mechplan_context = int(n_ctx)


def check_override(n_ctx: Any) -> None:
    if n_ctx is not None and (not isinstance(n_ctx, Integral) or int(n_ctx) < 1):
        raise InputError(f"n_ctx is a number of tokens, 1 or more: found {brief(n_ctx)}.")


def ways_to_fit(model: Any) -> str:
    """Advice on a prompt that is too long."""
    config = hugging_face_config(model)
    if config is not None and _ceiling(model.cfg, config.get_text_config()) > context_length(model):
        return "Shorten it, or raise the limit with n_ctx= in mp.load (--n-ctx) if the model works well past it."
    return "Shorten it, or use a model with a longer context."


def may_rescale(model: Any) -> bool:
    """Whether a prompt may pass the length at which dynamic scaling starts to change every position."""
    config = hugging_face_config(model)
    text = None if config is None else config.get_text_config()
    is_dynamic = any(rope.get("rope_type") == "dynamic" for rope in _ropes(text))
    return is_dynamic and context_length(model) > (_first(text, *_LIMITS) or 0)


def _first(text: Any, *names: str) -> int | None:
    values = (getattr(text, name, None) for name in names)
    return next((value for value in values if isinstance(value, int) and value > 0), None)


def _ropes(text: Any) -> list[Mapping[str, Any]]:
    """The rotary settings: one, or one for each kind of layer."""
    settings = getattr(text, "rope_parameters", None) or {}
    each = [one for one in settings.values() if isinstance(one, Mapping)]
    return each or ([settings] if settings else [])


def _stretched(stated: int, rope: Mapping[str, Any]) -> int:
    if rope.get("rope_type") not in _STRETCHING:
        return stated
    trained = rope.get("original_max_position_embeddings") or stated
    return max(stated, int(trained * (rope.get("factor") or 1)))


def _has_no_table(cfg: Any, text: Any) -> bool:
    """Whether positions are computed as they are needed, or not at all."""
    kind = getattr(cfg, "positional_embedding_type", "standard")
    return bool(_ropes(text)) or kind == "none" or (kind != "standard" and _first(text, *_LIMITS) is None)


def _ceiling(cfg: Any, text: Any) -> int:
    return NO_LIMIT if _has_no_table(cfg, text) else _first(text, *_LIMITS) or int(cfg.n_ctx)
