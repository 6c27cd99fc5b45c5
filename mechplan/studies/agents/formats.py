"""How a model opens its reasoning, ends it, and begins its answer."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace

from mechplan import InputError
from mechplan.toolkit import Chat, brief

FINAL_JSON = re.compile(r'(```(json)?\s*)?\{[^{}]*"(action|answer)"\s*:[^{}]*\}\s*(```)?[\s.]*\Z', re.IGNORECASE)


@dataclass(frozen=True)
class Format:
    """The text before the reasoning, the text that ends it, and the answer's key in the JSON that follows."""

    name: str
    opening: str
    closing: str
    key: str = "action"
    custom: str | None = None

    @property
    def suffix(self) -> str:
        """What is appended to a cut, so that the next tokens are an option."""
        return self.custom or f'{self.closing}{{\n  "{self.key}": "'

    def asking(self, question: str) -> str:
        """What is appended to a cut, so that the next tokens answer a question."""
        return f'\n\nQuestion: {question}{self.closing}{{\n  "answer": "'

    def split(self, response: str) -> tuple[str, str]:
        """A response's reasoning and what follows it. Reasoning that never ends is followed by nothing."""
        opening = self.opening.strip()
        if opening and response.lstrip().startswith(opening):
            response = response.lstrip().removeprefix(opening).lstrip()
        if end := self.closing.strip():
            reasoning, _, final = response.partition(end)
            return without_final_json(reasoning), final
        reasoning = without_final_json(response)
        return reasoning, response[len(reasoning) :].strip()


PRESETS = {
    "harmony": Format(
        "harmony", "<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"
    ),
    "think": Format("think", "<think>\n", "\n</think>\n\n"),
    "chat": Format("chat", "", "\n\n"),
}


def choose_format(chat: Chat, preset: str, suffix: str | None, key: str) -> Format:
    """A preset by name, or the one that the chat template suggests. `suffix` replaces its forcing text."""
    thinks = "think>" in chat.template and chat.options.get("enable_thinking", True)
    if preset == "auto":
        preset = "harmony" if "<|channel|>" in chat.template else "think" if thinks else "chat"
    if preset not in PRESETS:
        raise InputError(f'The preset is "auto" or one of {", ".join(PRESETS)}: found {brief(preset)}.')
    if suffix is not None and not suffix.strip():
        raise InputError("The suffix is empty. Give the text that ends the reasoning and opens the answer.")
    return replace(PRESETS[preset], key=key, custom=suffix)


def without_final_json(reasoning: str) -> str:
    """A final answer would give the action away. JSON within the reasoning stays."""
    return FINAL_JSON.sub("", reasoning).rstrip()
