"""A tokenizer's chat template, with its options and a clock that stands still."""

from __future__ import annotations

import datetime
import json
import re
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import Any, TypeAlias

from mechplan.core.errors import InputError, brief, warn
from mechplan.core.messages import Message

Options: TypeAlias = Mapping[str, Any]

DATE = "2024-07-26"  # what Llama 3's templates print where there is no clock
NOT_THE_TEMPLATES = ("tokenize", "padding", "truncation", "max_length", "tokenizer_kwargs", "sanitize_control_tokens")
ALWAYS_READ = ("date", "chat_template", "add_generation_prompt", "continue_final_message")
# Transformers passes a template no functions of ours, so its clock is replaced by a macro.
CLOCK = (
    "{% macro strftime_now(format) %}{% for piece in format.split('%%') %}{% set now = namespace(text=piece) %}"
    "{% for code, part in pinned_date.items() %}{% set now.text = now.text.replace(code, part) %}{% endfor %}"
    "{{ now.text }}{{ '' if loop.last else '%' }}{% endfor %}{% endmacro %}\n"
)


def checked_options(options: Options | None, where: str = "template_options") -> dict[str, Any]:
    """The options as JSON holds them, so that they can be recorded."""
    if options is None:
        return {}
    if not isinstance(options, Mapping) or not all(isinstance(name, str) for name in options):
        raise InputError(f'{where} is a mapping, such as {{"enable_thinking": False}}: found {brief(options)}.')
    if wrong := [name for name in options if name in NOT_THE_TEMPLATES or name.startswith("return_")]:
        raise InputError(f'{where}: "{wrong[0]}" is a setting of the tokenizer, not the template. Leave it out.')
    try:
        found = json.loads(json.dumps(dict(options), default=_as_json))
    except Exception as error:  # a function's schema may fail in many ways
        raise InputError(f"{where} holds what no template can read ({error}). Give plain values.") from None
    if "date" in found:
        _day(found["date"], where)
    return dict(found)


def _as_json(value: Any) -> Any:
    if isinstance(value, datetime.date):
        return value.isoformat()
    if callable(value):
        from transformers.utils import get_json_schema

        return get_json_schema(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"found {brief(value)}")


def _day(date: Any, where: str = "template_options") -> datetime.datetime:
    try:
        return datetime.datetime.fromisoformat(date)
    except (TypeError, ValueError):
        raise InputError(f'{where}: the date is written as "{DATE}": found {brief(date)}.') from None


def template_text(tokenizer: Any, options: Options) -> str:
    """Empty where there is no template. Some tokenizers have several, and choose by the options."""
    if tokenizer is None or not (options.get("chat_template") or getattr(tokenizer, "chat_template", None)):
        return ""
    try:
        return str(tokenizer.get_chat_template(options.get("chat_template"), options.get("tools")))
    except ValueError as error:
        raise InputError(f'{error} Name one with template_options={{"chat_template": NAME}}.') from None


def options_used(tokenizer: Any, options: Options) -> dict[str, Any]:
    """For the record: the given options, and the date if the template prints one."""
    template = template_text(tokenizer, options)
    if options and not template:
        raise InputError("There are template options, and this model has no chat template. Leave them out.")
    for name in options:
        if name not in ALWAYS_READ and not re.search(rf"\b{re.escape(name)}\b", template):
            warn(f'This model\'s chat template never reads the option "{name}", so it changes nothing.')
    return ({"date": DATE} if "strftime_now" in template else {}) | dict(options)


def own_special_tokens(tokenizer: Any) -> Options:
    """TransformerLens makes up a last token, and lends it as the first and the pad. A template must not print those."""
    made_up = {name: "" for name in ("eos_token", "pad_token") if _was_made_up(tokenizer, name)}
    first = tokenizer.bos_token
    is_lent = first == tokenizer.eos_token and first != str(tokenizer.init_kwargs.get("bos_token"))
    return made_up | ({"bos_token": ""} if is_lent else {})


def _was_made_up(tokenizer: Any, name: str) -> bool:
    stand_in = "<|endoftext|>" if name == "eos_token" else tokenizer.eos_token
    return tokenizer.init_kwargs.get(name, "") is None and getattr(tokenizer, name) == stand_in


def recorded(used: Options) -> dict[str, Options]:
    """An entry for a result's provenance or a study's settings, if there is anything to say."""
    return {"template_options": used} if used else {}


def applied(tokenizer: Any, turns: Sequence[Message], options: Options) -> str:
    """The template's own text, ready for the assistant to speak, or to go on if it spoke last."""
    going_on = turns[-1]["role"] == "assistant" and "add_generation_prompt" not in options
    settings = {"continue_final_message": going_on, **options}
    settings.setdefault("add_generation_prompt", not settings["continue_final_message"])
    if "strftime_now" in (template := template_text(tokenizer, options)):
        settings["chat_template"] = CLOCK + template
        settings["pinned_date"] = _date_parts(options.get("date", DATE))
    return str(tokenizer.apply_chat_template(list(turns), tokenize=False, **settings))


@lru_cache
def _date_parts(date: str) -> dict[str, str]:
    """What each of strftime's codes stands for. "%-d" is "%d" without its zero."""
    day = _day(date)
    parts = {code: day.strftime(f"%{code}") for code in "aAbBcCdDefFgGhHIjmMnprRStTuUVwWxXyYzZ"}
    parts |= {"k": f"{day.hour:2}", "l": f"{int(parts['I']):2}", "P": parts["p"].lower()}
    parts["s"] = str(int(day.replace(tzinfo=day.tzinfo or datetime.UTC).timestamp()))  # the same in every time zone
    parts |= {f"-{code}": str(int(parts[code])) for code in "deHIjklmMSUVWy"}
    return {f"%{code}": part for code, part in parts.items()}
