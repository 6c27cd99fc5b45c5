"""A run's identity at the start of one call."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from mechplan.core.store.fingerprint import fingerprint
from mechplan.core.store.identity.comparison import Comparison, reached_from
from mechplan.core.store.identity.description import Description, outlined
from mechplan.core.store.identity.outline import Outline
from mechplan.core.store.identity.parts import Parts
from mechplan.core.store.identity.vectors import Vectors

MOST_NAMED = 3


class Snapshot:
    """`parts` are the run's model, inputs and settings, by name. `sketches` are a saved run's vectors."""

    def __init__(self, parts: Mapping[str, Any], sketches: dict[str, Any] | None):
        self._vectors = Vectors(sketches, learning=sketches is None)
        self._parts = {
            name: part if isinstance(part, Parts) else outlined(part, self._vectors) for name, part in parts.items()
        }
        self._vectors.learning = False
        self._places = {id(thing): name + key for name, part in self._parts.items() for key, thing in part.items()}
        self._description = Description()
        self.digests = {name: self._description.of(part) for name, part in self._parts.items()}

    def record(self) -> dict[str, Any]:
        nodes = reached_from(self.digests.values(), self._description.nodes_but_long())
        return {"identity": self.digests, "parts": nodes, "vectors": self._vectors.sketches}

    def name(self, value: Any) -> str:
        """A name for work within the run. A function that the identity covers goes by its place in that."""
        outline = Outline(self._vectors)
        digest = outline.of(value)
        others = Description(self._description)
        names = [self._places.get(id(thing)) or others.of(thing) for thing in outline.foreign]
        return fingerprint([digest, names]) if names else digest

    def differences(self, record: Mapping[str, Any]) -> list[str]:
        """From a saved run. A setting that a later release adds is absent from an earlier release's record."""
        found = []
        for name, digest in sorted(record["identity"].items()):
            comparison = Comparison(record["parts"], self._description.nodes, set(record["scratch"]))
            if paths := set(comparison.changes(digest, self.digests.get(name), name)):
                found.append(_in_words(name, paths))
        return found

    def with_scratch(self, record: Mapping[str, Any]) -> dict[str, Any]:
        """Adds what has changed since the call began. The user's functions did that, as with a count of calls."""
        now = Description(self._description)
        digests = {name: now.of(part) for name, part in self._parts.items()}
        comparison = Comparison(self._description.nodes, now.nodes)
        paths = {path for name in digests for path in comparison.changes(self.digests[name], digests[name], name)}
        # A long table that has scratch entries is recorded entry by entry, so that its others still count.
        nodes = self._description.nodes_but_long(comparison.entered) | record["parts"]
        return {
            "scratch": sorted({*record["scratch"], *paths}),
            "parts": reached_from(record["identity"].values(), nodes),
        }


def _in_words(name: str, paths: set[str]) -> str:
    within = {path.removeprefix(name) if path.startswith((f"{name}.", f"{name} ")) else path for path in paths - {name}}
    shown = sorted({path.replace("._original_component", "").strip(". ") for path in within})
    if "dtype" in shown:  # every weight differs then
        shown = ["dtype"]
    more = f"; and {len(shown) - MOST_NAMED} more" if len(shown) > MOST_NAMED else ""
    return f"{name} [{'; '.join(shown[:MOST_NAMED])}{more}]" if shown else name
