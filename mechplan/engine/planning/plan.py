"""Planning, without a model: how little of each job must be computed, and from whose results.

1. An edited job equals its unedited twin before its first changed position and layer. It starts at
   that corner, and stops at the last position that anything reads.
2. Unedited jobs share their common prefixes.
3. Jobs run in waves, each after the jobs that it reads from.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from mechplan.core.edits import patch
from mechplan.core.sites import LOGITS, head, resid
from mechplan.core.tokens import Tokens, common_prefix
from mechplan.engine.executors.hooks import window
from mechplan.engine.planning.graph import Graph
from mechplan.engine.planning.jobs import Change, Job, Read, Tap

SMALLEST_SAVING = 4  # tokens; sharing fewer costs more in passes than it saves
AMPLE_SAVING = 64
_COPY = patch(head(0), 0)  # only its function is used, and that it covers every head


def waves(jobs: Iterable[Job]) -> list[list[Job]]:
    """Jobs in groups that can run together, in order."""
    depths: dict[Job, int] = {}
    pending = list(jobs)[::-1]
    while pending:
        needed = _needs(pending[-1])
        if unknown := [job for job in needed if job not in depths]:
            pending += unknown
        else:
            depths.setdefault(pending.pop(), 1 + max((depths[job] for job in needed), default=-1))
    grouped = defaultdict(list)
    for job, depth in depths.items():
        grouped[depth].append(job)
    return [grouped[depth] for depth in sorted(grouped)]


def _needs(job: Job) -> set[Job]:
    reads = [given for change in job.changes for given in change.inputs] + [job.entry]
    makers = {maker for read in reads if isinstance(read, Read) for maker in read.makers}
    return makers if job.parent is None else makers | {job.parent}


class Plan:
    """The jobs to run. `holders` names the job whose keys and values a sampled job's text goes on from."""

    def __init__(self, graph: Graph):
        self.graph, self.survey = graph, graph.session.survey
        self.recurrent = bool(graph.session.adapter.recurrent_layers)
        self._variants = Counter(job.tokens for job in graph.edited)
        self._wanted: dict[Job, list[Tap]] = defaultdict(list)  # from each unedited job
        self._branches: dict[tuple[Job | None, int, int], Job] = {}
        self._saved: dict[Tokens, Job] = {}
        # Consumers come first, so that a source knows all that is read from it.
        edited = [job for job in reversed(graph.edited) if self._narrow(job)]
        self._ask_for_entries(edited)
        sampled = {generation.job for generation in graph.generations}
        prefixes = {job: job.tokens[: job.start] for job in edited} | {job: job.tokens for job in sampled - set(edited)}
        trunks = self._share(prefixes)
        self.holders = {job: job if job in edited else self._holder(job.tokens, job.where) for job in sampled}
        for job in edited + trunks * self.recurrent:
            job.parent = self._holder(job.tokens if job.sampled and job.layer else job.tokens[: job.start], job.where)
        self._chain_saved()
        self.jobs = trunks + list(self._saved.values()) + edited
        for holder in filter(None, [*self.holders.values(), *(job.parent for job in self.jobs)]):
            holder.keep = True

    def _taps(self, job: Job) -> list[Tap]:
        final = self.survey.final
        return [Tap(r, final if r.point.name == LOGITS else r.point, r.positions) for r in job.reads.values()]

    def _narrow(self, job: Job) -> bool:
        """Shrink an edited job to its corner. Returns whether any of it has to run."""
        root = self.graph.unedited[job.tokens]
        job.start = min(job.first_position, len(job.tokens) - job.sampled)
        for tap in self._taps(job):
            unchanged = (
                len(tap.positions) if tap.point.order < job.first_order else window(tap.positions, 0, job.start)[1]
            )
            if unchanged:
                self._wanted[root].append(tap._replace(positions=tap.positions[:unchanged]))
            if unchanged < len(tap.positions):
                _give(job, tap._replace(positions=tap.positions[unchanged:]))
        if not job.taps:
            return False
        # A lone variant would need its twin run for it, which saves nothing.
        shared = self._variants[job.tokens] > 1 or root.reads
        skips = shared and not (self.recurrent and job.sampled)
        job.layer = max(0, min(job.first_layer, self.survey.layers - 1)) if skips else 0
        _narrow_changes(job)
        return True

    def _ask_for_entries(self, edited: Sequence[Job]) -> None:
        sharing = defaultdict(list)
        for job in edited:
            if job.layer:
                sharing[job.tokens, job.layer].append(job)
        for (tokens, layer), jobs in sharing.items():
            positions = range(min(job.start for job in jobs), max(job.stop for job in jobs))
            root, heads = self.graph.unedited[tokens], self.survey.points.get(head(layer).hook)
            for job in jobs:
                job.entry = root.read(self.survey.point(resid(layer)), None, positions, 0)
                # Where the first change comes after the heads, they need not be computed again.
                if heads is not None and job.first_order >= heads.order and not job.sampled:
                    known = root.read(heads, None, positions, 0)
                    job.changes.insert(0, Change(_COPY, heads, positions, [known], 0, job.where))
                    job.known_heads = True

    def _share(self, prefixes: dict[Job, Tokens]) -> list[Job]:
        """Make the unedited jobs: longest first, each going on from the one that shares most with it."""
        needs: dict[Tokens, list[Tap]] = {}
        names = {}
        for root in self.graph.unedited.values():
            if taps := self._taps(root) + self._wanted[root]:
                tokens = root.tokens[: 1 + max(tap.positions[-1] for tap in taps)]
                needs.setdefault(tokens, []).extend(taps)
                names[tokens] = root.where
        for job, tokens in prefixes.items() if not self.recurrent else ():
            tokens = job.tokens if job.sampled and job.layer else tokens
            if tokens:
                needs.setdefault(tokens, [])
                names.setdefault(tokens, job.where)
        trunks = []
        for tokens in sorted(needs, key=len, reverse=True):
            host, shared = self._longest_match(tokens)
            if host is None or shared < len(tokens):
                trunks.append(_trunk(tokens, names[tokens], host, shared))
                self._branches[host, shared, tokens[shared]] = host = trunks[-1]
            for tap in needs[tokens]:
                _give(host, tap)
        return trunks

    def _longest_match(self, tokens: Tokens) -> tuple[Job | None, int]:
        host, shared = None, 0
        while shared < len(tokens) and (branch := self._branches.get((host, shared, tokens[shared]))):
            host, shared = branch, common_prefix(branch.tokens, tokens)
        return host, shared

    def _holder(self, tokens: Tokens, where: str) -> Job | None:
        """The job that holds these tokens' keys and values."""
        if not tokens or not self.recurrent:
            return self._longest_match(tokens)[0]
        # A recurrent state can't be cut back, so a job has to end at each branch point.
        return self._saved.setdefault(tokens, Job(tokens, where, stop=len(tokens)))

    def _chain_saved(self) -> None:
        stack: list[Job] = []
        for tokens in sorted(self._saved):
            while stack and tokens[: stack[-1].stop] != stack[-1].tokens:
                stack.pop()
            job = self._saved[tokens]
            if stack:
                job.parent, job.start = stack[-1], stack[-1].stop
            stack.append(job)


def _trunk(tokens: Tokens, where: str, host: Job | None, shared: int) -> Job:
    while host is not None and host.parent is not None and shared - host.start < SMALLEST_SAVING:
        host, shared = host.parent, min(shared, host.start)
    if shared < min(AMPLE_SAVING, max(SMALLEST_SAVING, len(tokens) // 4)):
        host, shared = None, 0
    return Job(tokens, where, parent=host, start=shared, stop=len(tokens))


def _give(job: Job, tap: Tap) -> None:
    """Have a job supply a tap, and its parents the positions that it inherits."""
    inherited = window(tap.positions, 0, job.start)[1]
    if inherited:
        assert job.parent is not None
        _give(job.parent, tap._replace(positions=tap.positions[:inherited]))
    if inherited < len(tap.positions):
        job.taps.append(tap._replace(positions=tap.positions[inherited:]))
        tap.read.makers.append(job)


def _narrow_changes(job: Job) -> None:
    """Drop the changes, and the parts of changes, that can't reach anything that is read."""
    last = max(tap.point.order for tap in job.taps)
    changes = [change for change in job.changes if job.first_order <= change.point.order <= last]
    job.stop = 1 + max(tap.positions[-1] for tap in job.taps)
    for change in sorted(changes, key=lambda change: change.positions[0]):
        if not change.divisible and change.positions[0] < job.stop:
            job.stop = max(job.stop, min(change.keys, len(job.tokens)) * change.point.keyed, change.positions[-1] + 1)
    job.changes = []
    for change in changes:
        first, end = window(change.positions, job.start, job.stop)
        if change.stepwise or first < end:
            change.open_reads(first, None if change.stepwise else end)
            job.changes.append(change)
