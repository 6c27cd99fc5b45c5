"""What the model's own forward pass showed of each assumption, in words."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from mechplan.core.encoder import NO_TOKENIZER, reads_text
from mechplan.core.errors import InputError
from mechplan.core.sites import Site, attn_out, head, key, mlp_in, mlp_out, pattern, query, resid, value
from mechplan.engine.execute import reuse_problem
from mechplan.engine.gradients.circuits import checked_graph
from mechplan.engine.models.parts import Unsplittable
from mechplan.engine.models.wiring import Wiring
from mechplan.engine.run import Run

SITES: dict[str, Callable[[int], Site]] = {
    **{site.__name__: site for site in (resid, attn_out, mlp_in, mlp_out, head, query, key, value, pattern)},
    "hook_resid_mid": partial(Site, "hook_resid_mid"),
}


def findings(run: Run) -> dict[str, str]:
    """Each begins with "yes" or "no"."""
    survey = run.session.survey
    return {
        "It reads text": _unless(None if reads_text(run.model.tokenizer) else NO_TOKENIZER),
        "It is causal": _unless(None if survey.causal else "positions attend to later ones"),
        "Each head is a slice of hook_z": _heads(run),
        "The unembedding gives its logits": _unembedding(run),
        "Every site takes edits": _sites(run),
        "Its parts add up to the stream": _holds(lambda: Wiring(run.session).check_parts()),
        "Its projections apply their weights": _holds(partial(checked_graph, run)),
        "The fast executor is exact": _unless(reuse_problem(run)),
    }


def _unless(problem: str | None, detail: str = "") -> str:
    return f"no: {problem}" if problem else ", ".join(filter(None, ["yes", detail]))


def _holds(check: Callable[[], object]) -> str:
    try:
        check()
    except InputError as refusal:
        return _unless(refusal.reason if isinstance(refusal, Unsplittable) else str(refusal))
    return "yes"


def _heads(run: Run) -> str:
    survey = run.session.survey
    points = list(filter(None, map(survey.heads, range(survey.layers))))
    if not points:
        return _unless("it has none that can be hooked")
    problem = next(filter(None, (survey.miscut.get(point.name) for point in points)), None)
    shapes = dict.fromkeys(" of width ".join(map(str, point.shape)) for point in points)
    return _unless(problem, f"{' or '.join(shapes)}, in {len(points)} of {survey.layers} layers")


def _unembedding(run: Run) -> str:
    scale, cap, problem = run.session.survey.unembedding
    steps = [f"scaled by {scale:.4g}"] * (scale != 1) + [f"capped at {cap:.4g}"] * bool(cap)
    return _unless(problem, " and ".join(steps))


def _sites(run: Run) -> str:
    layer = (run.session.survey.attention_layers or [0])[0]
    lacking = [name for name, site in SITES.items() if _holds(partial(run.session.editable, site(layer))) != "yes"]
    return _unless(f"{', '.join(lacking)} can't be edited" if lacking else None)
