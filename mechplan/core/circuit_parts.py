"""A circuit's heads, MLPs and edges as people write them, each with its positions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from mechplan.core.errors import InputError, brief
from mechplan.core.positions import Span, as_span

Head = tuple[int, int]
Edge = tuple[str, str]
Kept = dict[Any, Any]  # from each head, MLP or edge to its span, or to None for all positions

MOST_NUMBER = 9999  # of a layer or a head
_NUMBER = r"(?:0|[1-9]\d{0,3})"
_SENDER = re.compile(rf"input|mlp {_NUMBER}|{_NUMBER}\.{_NUMBER}")
_RECEIVER = re.compile(rf"logits|mlp {_NUMBER}|{_NUMBER}\.{_NUMBER} [qkv]")
_STEP = r"\[(-?\d{0,9})(:?)(-?\d{0,9})\]|([+-]\d{1,9})"
_EXAMPLES = {
    "heads": 'A head is (layer, head), as in (9, 6), or with its positions (9, 6, "target")',
    "mlps": 'An MLP is its layer, as in 10, or with its positions (10, "target")',
    "edges": 'An edge is (sender, receiver), as in ("8.6", "9.9 q"), ("mlp 3", "logits") or ("input", "mlp 0")',
}


def read(kind: str, given: Any) -> Kept | None:
    """`kind` is "heads", "mlps" or "edges". A part that is named twice is kept at both sets of positions."""
    if given is None:
        return None
    if isinstance(given, str) or not isinstance(given, Iterable):
        raise InputError(f"{kind} is a list: found {brief(given)}. {_EXAMPLES[kind]}.")
    entries = [[*_items(key), at] for key, at in given.items()] if isinstance(given, Mapping) else given
    kept: Kept = {}
    for number, entry in enumerate(entries, 1):
        part, rest = _part(kind, _items(entry))
        if part is None or len(rest) > 1:
            raise InputError(f"{kind}, entry {number}: found {brief(entry)}. {_EXAMPLES[kind]}.")
        span = position(rest[0]) if rest else None
        if kept.get(part, span) != span:
            span = None if span is None or kept[part] is None else as_span([kept[part], span])
        kept[part] = span
    return kept


def _items(entry: Any) -> list[Any]:
    entry = entry.tolist() if hasattr(entry, "tolist") else entry
    return list(entry) if isinstance(entry, list | tuple) else [entry]


def _part(kind: str, items: list[Any]) -> tuple[Any, list[Any]]:
    """The part that some items begin with, or None, and the rest of them."""
    if kind == "edges":
        ends = [" ".join(end.lower().split()) for end in items[:2] if isinstance(end, str)]
        fits = len(ends) == 2 and _SENDER.fullmatch(ends[0]) and _RECEIVER.fullmatch(ends[1])
        return tuple(ends) if fits else None, items[2:]
    if kind == "heads" and items and isinstance(items[0], str) and re.fullmatch(rf"{_NUMBER}\.{_NUMBER}", items[0]):
        items = [*map(int, items[0].split(".")), *items[1:]]
    count = 2 if kind == "heads" else 1
    numbers = tuple(int(x) for x in items[:count] if _is_number(x))
    return None if len(numbers) < count else numbers if kind == "heads" else numbers[0], items[count:]


def _is_number(given: Any) -> bool:
    return isinstance(given, Integral) and not isinstance(given, bool) and 0 <= int(given) <= MOST_NUMBER


def position(given: Any) -> Span | None:
    """A position, or text such as "source+1", "source[-1]" or "-2", which is how a span prints."""
    if isinstance(given, list | tuple):
        spans = [position(one) for one in given]
        if not spans:
            raise InputError("A part's list of positions is empty. Leave the part out, or name its positions.")
        return None if None in spans else as_span([span for span in spans if span is not None])
    if given is None or (isinstance(given, str) and given == "all"):
        return None
    return _parsed(given) if isinstance(given, str) else as_span(given)


def _parsed(text: str) -> Span:
    found = re.fullmatch(rf"(-?\d{{1,9}}|[^\[\]]*?)((?:{_STEP})*)", text.replace(" + ", "+").strip()[:200])
    if found is None or not text.strip() or "[]" in text or "[-]" in text:
        raise InputError(f'Found the position {brief(text)}. Give one such as "target", "source+1" or -1.')
    span = as_span(int(found[1])) if re.fullmatch(r"-?\d+", found[1]) else Span(found[1] or None)
    for start, colon, stop, shift in re.findall(_STEP, found[2]):
        if shift:
            span += int(shift)
        else:
            span = span[
                slice(*(int(end) if end.strip("-") else None for end in (start, stop))) if colon else int(start)
            ]
    return span


def written(span: Span) -> Any:
    """What `position` reads as this span."""
    is_union = len(span.steps) == 1 and span.steps[0][0] == "union"
    text = [written(one) for one in span.steps[0][1]] if is_union else str(span)
    if position(text) != span:
        raise InputError(f'The position "{span}" can\'t be written in a file. Name it as a span of the prompts.')
    return text


def senders(edges: Sequence[Edge]) -> tuple[list[Head], list[int]]:
    """The heads and the MLPs that send these edges, in the order in which they first do."""
    names = list(dict.fromkeys(sender for sender, _ in edges))
    heads = [(int(layer), int(head)) for layer, _, head in (one.partition(".") for one in names) if head]
    return heads, [int(one.removeprefix("mlp ")) for one in names if one.startswith("mlp ")]


def name(part: Head | int) -> str:
    return f"mlp {part}" if isinstance(part, int) else f"{part[0]}.{part[1]}"


def layer_of(part: Head | int) -> int:
    return part if isinstance(part, int) else part[0]
