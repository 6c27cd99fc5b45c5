"""Where two descriptions differ. A place is a path, such as `score(): TABLE['word']`."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping

# A node's notes, beside its parts.
LABEL = "@"
LOOSE = "?"
LENGTH = "#"
ORDER = "<"
DEFAULT = "="  # what a defaultdict gives a new key

Node = dict[str, str]
Nodes = dict[str, Node]


def reached_from(roots: Iterable[str], nodes: Nodes) -> Nodes:
    found: Nodes = {}
    waiting = list(roots)
    while waiting:
        if (digest := waiting.pop()) in nodes and digest not in found:
            found[digest] = nodes[digest]
            waiting += found[digest].values()
    return found


class Comparison:
    """Paths that are `ignored` are no difference. `entered` gathers the earlier nodes that were looked into."""

    def __init__(self, before: Mapping[str, Node], after: Mapping[str, Node], ignored: Collection[str] = ()):
        self.before = before
        self.after = after
        self.ignored = ignored
        self.entered: set[str] = set()
        self._done: set[tuple[str, str, str]] = set()

    def changes(self, old: str, new: str | None, path: str) -> Iterator[str]:
        if old == new or path in self.ignored:
            return
        if (
            new is None
            or old not in self.before
            or new not in self.after
            or self.before[old].get(LENGTH) != self.after[new].get(LENGTH)
        ):
            yield path
        elif (visit := (old, new, self.after[new].get(LABEL, path))) not in self._done:
            self._done.add(visit)
            self.entered.add(old)
            found = self._within(self.before[old], self.after[new], visit[2])
            yield from (where for where in found if where not in self.ignored)

    def _within(self, old: Node, new: Node, path: str) -> Iterator[str]:
        for name, digest in (old | new).items():
            if name in (LABEL, LOOSE, ORDER):
                continue
            if name in old and name in new:
                yield from self.changes(old[name], new[name], path + ("'s default" if name == DEFAULT else name))
            elif LOOSE not in old and path + name not in self.ignored:
                # Reading a defaultdict adds keys. That must not make scratch of a value that the user gives one later.
                merely_read = name.startswith("[") and digest == old.get(DEFAULT)
                yield path + ("'s keys" if merely_read else name)
        if ORDER in old or ORDER in new:
            kept = {key for key in old.keys() & new.keys() if key.startswith("[") and path + key not in self.ignored}
            if [key for key in old if key in kept] != [key for key in new if key in kept]:
                yield f"{path}'s order"
