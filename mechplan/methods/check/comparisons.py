"""Each method on two short pairs, beside another way to the same numbers. Each gives its error, in logits."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from mechplan.core.edits import patch
from mechplan.core.metrics import Sampling
from mechplan.core.pairs import Pairs
from mechplan.core.runtime import Runtime
from mechplan.core.sites import Site, head, logits, resid
from mechplan.engine.models.trial import some_tokens
from mechplan.engine.run import Run
from mechplan.engine.session import Session
from mechplan.methods.circuits.attribution import attribute_heads
from mechplan.methods.circuits.edges import score_edges
from mechplan.methods.patching import layers_with_heads
from mechplan.methods.paths import patch_paths
from mechplan.results.result import Result

QUIET = Runtime(progress=False)
PLAIN = Runtime("plain", progress=False)
GENERATED = 3


def random_pairs(session: Session, lengths: Sequence[int], seed: int) -> Pairs:
    """Token ids, which need no tokenizer. A pair differs at one token, two thirds of the way along."""
    random = np.random.default_rng(seed)
    adapter = session.adapter
    bases = []
    donors = []
    for length in lengths:
        tokens = some_tokens(adapter, 1, min(length, adapter.context - GENERATED), int(random.integers(2**31)))[0]
        bases.append(tokens.tolist())
        tokens[2 * len(tokens) // 3] += 1
        donors.append((tokens % adapter.vocab).tolist())
    answers = [random.choice(session.survey.vocab, 2, replace=False).tolist() for _ in lengths]
    return Pairs(bases, donors, *zip(*answers, strict=True))


def heads(model: Any, pairs: Pairs) -> float:
    base, donor = Run.paired(model, pairs, runtime=QUIET)
    counts = {layer: base.session.survey.head_count(layer) for layer in layers_with_heads(base)}
    return _against_hooks(base, donor, [head(layer, range(0, max(1, count), 2)) for layer, count in counts.items()])


def residual(model: Any, pairs: Pairs) -> float:
    base, donor = Run.paired(model, pairs, runtime=QUIET)
    return _against_hooks(base, donor, [resid(base.session.adapter.layers // 3, "source")])


def paths(model: Any, pairs: Pairs) -> float:
    layers = layers_with_heads(Run(model, pairs.base))
    senders = [head(layer) for layer in layers[::2]]
    return _against_plain(partial(patch_paths, model, pairs, senders=senders, receivers=logits()))


def attribution(model: Any, pairs: Pairs) -> float:
    direct = attribute_heads(model, pairs, parts="all", within="base", runtime=QUIET).values.sum("part")
    run = Run(model, pairs.base, runtime=PLAIN)
    estimates = _against_plain(partial(attribute_heads, model, pairs, method="patching"))
    if run.session.survey.unembedding.cap:  # the parts sum to the score before it
        return estimates
    scores = [one[-1, x.columns["donor_answer"]] - one[-1, x.columns["base_answer"]] for x, one in _logits(run)]
    return max(estimates, _largest(direct.values - torch.stack(scores).cpu().numpy()))


def edges(model: Any, pairs: Pairs) -> float:
    """To first order, the edges out of a head or an MLP add up to its whole effect."""
    by_edge = score_edges(model, pairs, steps=1, runtime=QUIET)
    by_part = attribute_heads(model, pairs, method="patching", parts="all", runtime=QUIET)
    return _largest(_changes(by_edge).sum(1) - _changes(by_part))


def generation(model: Any, pairs: Pairs) -> float:
    """How far each greedy token is from being the likeliest in a whole pass."""
    base, donor = Run.paired(model, pairs, runtime=QUIET)
    site = resid(base.session.adapter.layers // 3, "source")
    samples = base.edit(patch(site, donor)).generate(Sampling(GENERATED))
    shortfalls = [0.0]
    for index, (sample,) in enumerate(samples):
        for step, token in enumerate(sample.tokens):
            scores = _hooked_logits(base, donor, [site], index, sample.tokens[:step])
            shortfalls.append(float(scores.max() - scores[token]))
    return max(shortfalls)


METHODS = {method.__name__: method for method in (heads, residual, paths, attribution, edges, generation)}


def spread(model: Any, pairs: Pairs) -> float:
    """Of the logits, which an error is judged against."""
    return float(Run(model, pairs.base, runtime=QUIET)[logits()].std(-1).mean())


def _logits(run: Run) -> zip[tuple[Any, Tensor]]:
    return zip(run.examples, run.read(logits()), strict=True)


def _changes(result: Result) -> np.ndarray:
    assert result.base is not None
    return result.values.values - result.base.values


def _largest(differences: np.ndarray) -> float:
    return float(np.nanmax(np.abs(differences)))


def _against_plain(method: Callable[..., Result]) -> float:
    return _largest(method(runtime=QUIET).values.values - method(runtime=PLAIN).values.values)


def _against_hooks(base: Run, donor: Run, sites: Sequence[Site]) -> float:
    ours = base.edit(patch(site, donor) for site in sites)[logits()][:, 0]
    theirs = torch.stack([_hooked_logits(base, donor, sites, index) for index in range(len(base))])
    return float((ours - theirs.to(ours)).square().mean().sqrt())


def _hooked_logits(
    base: Run, donor: Run, sites: Sequence[Site], index: int, more: Sequence[int] = ()
) -> Float[Tensor, "vocab"]:
    """One example's last logits, from two whole passes under ordinary hooks."""
    adapter = base.session.adapter
    example = base.examples[index]
    given: dict[Site, Tensor] = {}

    def note(site: Site, activation: Tensor, hook: Any) -> None:
        given[site] = activation.clone()

    def put(site: Site, activation: Tensor, hook: Any) -> Tensor:
        new = activation.clone()
        which = slice(None) if site.heads is None else list(site.heads)
        for position in example.positions(site.pos):
            new[0, position, which] = given[site][0, position, which]
        return new

    with adapter.evaluating():
        with adapter.hooked((site.hook, partial(note, site)) for site in sites):
            adapter.logits(torch.tensor([donor.examples[index].tokens]))
        with adapter.hooked((site.hook, partial(put, site)) for site in sites):
            return adapter.logits(torch.tensor([[*example.tokens, *more]]))[0, -1].float()
