"""Direct edges and EAP, beside TransformerLens 4's own."""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from benchmarks.harness import Line, compare, timed
from benchmarks.sweeps import GPT2, QUIET, answer_ids, short_pairs
from transformer_lens import patching

import mechplan as mp


def direct_edges(model: Any, pairs: mp.Pairs, layer: int, head: int) -> Line:
    base, donor = mp.Run(model, pairs.base), mp.Run(model, pairs.donor)
    answers, sender = answer_ids(base), mp.head(layer, head)

    def ours() -> np.ndarray:
        found = mp.patch_paths(model, pairs, senders=sender, receivers=mp.query, direct=True, runtime=QUIET)
        return found.values.mean("example").values[layer + 1 :]

    def metric(logits: torch.Tensor) -> torch.Tensor:
        return -logits[:, -1].gather(1, answers).float().diff().mean()

    @torch.no_grad()
    def theirs() -> np.ndarray:
        caches = [model.run_with_cache(run.tokens, names_filter=sender.hook)[1] for run in (donor, base)]
        found = patching.get_act_patch_direct_path(model, base.tokens, *caches, metric, layer, head, verbose=False)
        return found[layer + 1 :].cpu().numpy()

    name = f"direct edges from {layer}.{head} to every later query, {len(pairs)} pairs"
    return compare(name, timed(ours), timed(theirs), target=8)


def eap(model: Any, pairs: mp.Pairs) -> Line:
    """TransformerLens takes one metric for all pairs, and scores each position apart. Those are summed, untimed."""
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

    base, donor = mp.Run(model, pairs.base), mp.Run(model, pairs.donor)
    first, second = answer_ids(base)[0].tolist()

    def metric(logits: torch.Tensor) -> torch.Tensor:
        return logits[..., -1, first].sum() - logits[..., -1, second].sum()

    ours = timed(lambda: mp.score_edges(model, pairs, steps=1, metric=mp.Metric(metric, mp.logits()), runtime=QUIET))
    theirs = timed(lambda: attribution_patch(model, donor.tokens, base.tokens, metric, EdgeAttributionConfig("edge")))
    means, sums = (ours.value.values - ours.value.base).mean("example").to_series().dropna(), Counter[Any]()
    for (sender, receiver), score in theirs.value.edge_scores.items():
        sums[_name(sender), _name(receiver)] += score
    ours, theirs = ours._replace(value=means.values), theirs._replace(value=[sums[edge] for edge in means.index])
    return compare(f"EAP, {len(means):,} edges, {len(pairs)} pairs", ours, theirs, target=2)


def _name(node: Any) -> str:
    head = f"{node.layer}.{node.head}"
    names = {"embed": "input", "logits": "logits", "attn_head_out": head}
    return names.get(node.kind, f"mlp {node.layer}" if "mlp" in node.kind else f"{head} {node.kind[0]}")


def run(quick: bool) -> Iterator[Line]:
    if not hasattr(patching, "get_act_patch_direct_path"):
        yield Line("circuits", "skipped: the comparison is with TransformerLens 4")
        return
    model = mp.load(GPT2, dtype="float32")
    pairs = short_pairs(8, model)
    direct_edges(model, pairs[:1], 10, 7)  # warms both sides up
    yield direct_edges(model, pairs[:2], 9, 9) if quick else direct_edges(model, pairs, 5, 5)
    yield eap(model, pairs[: 1 if quick else 4])
