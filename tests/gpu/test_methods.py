"""Every method gives the CPU's values on one GPU, on two, and without float64."""

import functools

import numpy as np
import pytest
import tiny
import torch
from dictionaries import autoencoder
from same_values import assert_same

import mechplan as mp

VECTORS = torch.randn(3, 32, generator=torch.Generator().manual_seed(0))
WORDS = tiny.TEXT.split()
SAMPLINGS = [
    mp.Sampling(4),
    mp.Sampling(4, samples=2, temperature=1.0, top_p=0.8, stop=("a",)),
    mp.Sampling(4, samples=2, temperature=0.7, top_k=5, seed=1),
]


def paths(model):
    return [
        mp.patch_paths(model, tiny.pairs(), receivers=[mp.query(2, 1), mp.mlp_in(1)]),
        mp.patch_paths(model, tiny.pairs(), receivers=mp.logits(), direct=True),
    ]


def reading(model, executor="fast"):
    base, _ = tiny.runs(model, executor)
    return [
        base[mp.resid(2, -1)],
        base.read(mp.pattern(0)),
        list(base.stream(mp.resid(0), mp.head(2, 1), mp.logits(), mp.answers("base_answer"))),
        base.mean(mp.mlp_out(2)),
        base.subset([2, 0]).branch(4, " the cat")[mp.final()],
    ]


def editing(model, executor="fast"):
    base, donor = tiny.runs(model, executor)
    site = mp.resid(2, -1)
    edits = [
        mp.patch(site, 0),
        mp.patch(site, base.mean(site)),
        mp.patch(mp.mlp_out(1), base.subset([0, 1, 1]).mean(mp.mlp_out(1), by="position")),
        mp.noise(mp.head(1, [2, 0]), 0.5),
        mp.patch(site, base.shuffled()),
        mp.patch(site, donor.at(mp.resid(0, 3))),
        mp.patch(mp.resid(0, -1), donor.at(site)),
        mp.patch(mp.resid(2), donor, subspace=VECTORS[:2]),
        mp.steer(mp.resid(2), VECTORS[0], 2.0),
        mp.steer(site, list(VECTORS)),
        mp.Edit(mp.mlp_out(2), lambda x, other, vector: x * other + vector, donor, VECTORS[0]),
        mp.Edit(mp.mlp_out(2), lambda x, other: x - other, donor, batched=True),
    ]
    return base.sweep(edits.__getitem__, {"edit": range(len(edits))}, mp.logit_diff(), donor=donor)


def measuring(model, executor="fast"):
    base, donor = tiny.runs(model, executor)
    metrics = [
        mp.logit_diff(),
        mp.log_prob(),
        mp.token_mass("donor_answer"),
        mp.token_mass([3, 5, 8]),
        mp.kl(donor),
        mp.Metric(lambda x: x[-1].norm(), mp.resid(2)),
        mp.Metric(lambda x: x[:, -1].norm(dim=-1), mp.resid(2), batched=True),
        mp.Metric(lambda early, late: early[-1] @ late[-1], mp.resid(0), mp.resid(2)),
        mp.Metric(lambda scores, logits: (scores - logits[-1, :1]).sum(), mp.answers("base_answer"), mp.logits()),
        mp.Metric(lambda scores: scores.numpy().sum(), mp.answers("base_answer")),
    ]
    run = base.edit(mp.patch(mp.head(0, 1), donor))
    return [run.measure(metric) for metric in metrics]


def sampling(model, executor="fast"):
    base, donor = tiny.runs(model, executor)
    run = base.edit(mp.patch(mp.head(1, 1), donor), mp.steer(mp.resid(2), VECTORS[0]))
    length = mp.Metric(lambda texts: sum(map(len, texts)), SAMPLINGS[1])
    return [run.measure(length), *(run.generate(one) for one in SAMPLINGS)]


def raw_hooks(model):
    return tiny.runs(model, "plain")[0].edit(("blocks.2.hook_mlp_out", lambda x, hook: 2 * x))[mp.logits()]


@torch.no_grad()
def exported_hooks(model):
    base, donor = tiny.runs(model)
    run = base.edit(mp.patch(mp.head(2, 1), donor), mp.steer(mp.resid(0), VECTORS[0]))
    return model.run_with_hooks(run.tokens, fwd_hooks=run.fwd_hooks())


def features(model):
    base, _ = tiny.runs(model)
    sites = [mp.resid(0, [-2, -1]), mp.resid(2, [-2, -1])]
    return [mp.read_features(base, sites, pool) for pool in ("last", "mean", "concat")]


def probes(model):
    random = np.random.default_rng(0)
    prompts = [" ".join(random.choice(WORDS, 3 + number % 3)) for number in range(30)]
    probe, report = mp.sweep_probes(mp.Run(model, prompts), [float(len(text)) for text in prompts])
    return probe.direction(), report


def probe_direction(model):
    probe = mp.Probe.fit(VECTORS, [0.0, 1.0, 3.0])
    base, donor = tiny.runs(model)
    run = base.edit(
        mp.steer(mp.resid(0), probe.direction()),
        mp.patch(mp.resid(1), donor, subspace=probe.direction()),
        mp.Edit(mp.mlp_out(2), lambda x: x + 2 * probe.direction()),
    )
    return run.measure(mp.Metric(lambda x: x[-1] @ probe.direction(), mp.final()))


def on_pairs(method, /, **options):
    return lambda model: method(model, tiny.pairs(), **options)


def units(model):
    """One dictionary lies where the tokens do, and one on the CPU."""
    base, donor = tiny.runs(model)
    near, far = autoencoder().to(base.tokens.device), autoencoder()
    sites = [mp.neurons(2, [3, 7]), mp.features(mp.resid(2), near, range(9)), mp.features(mp.head(1), far)]
    return [
        base.sweep(lambda i: mp.patch(sites[i], donor), {"site": range(3)}, mp.logit_diff()),
        base.edit(mp.steer(sites[1], torch.ones(9)), mp.noise(sites[0], 1))[mp.lens(2)],
        base.top_tokens().probabilities,
        mp.attribute(model, tiny.pairs(), [*sites, mp.head(2)], check=0),
        [row["exact"][0] for row in mp.attribute(model, tiny.pairs(), mp.neurons, check=2).provenance["checked"]],
    ]


def gradients(model, executor="fast"):
    base, donor = tiny.runs(model, executor)
    vector, rows = VECTORS[0].clone().requires_grad_(), VECTORS[1:].to(base.tokens.device).clone().requires_grad_()
    edited = base.edit(mp.steer(mp.resid(2), vector), mp.patch(mp.resid(1), donor, subspace=rows))
    (edited[mp.logits()].square().mean().cpu() + edited[mp.answers("base_answer")].sum()).backward()
    return [vector.grad, rows.grad]


def subspace(model):
    directions, report = mp.fit_subspace(model, tiny.ragged_pairs(8), mp.resid(2, "target"), rank=2, steps=2)
    return [directions.T @ directions, report.carried, report.removed]


def given_circuits(model):
    heads = mp.Circuit({(0, 1): None, (2, 2): "target"}, [1])
    edges = mp.Circuit(edges=[("input", "1.0 v", "source"), ("1.0", "logits"), ("input", "mlp 2"), ("mlp 2", "logits")])
    return [mp.evaluate_circuit(model, tiny.pairs(), one, how) for one in (heads, edges) for how in ("donor", "mean")]


def trace(model):
    clean, _ = tiny.runs(model)
    noised = clean.edit(mp.noise(mp.resid(0, "source"), 0.5))
    found = mp.patch_residual(model, (noised, clean), positions=["source", "target"], site=mp.mlp_out, window=2)
    return [found, mp.attention(noised, [(0, 1), (2, 3)]).blocks[0]["props"]["attention"]]


CASES = {
    "residual": on_pairs(mp.patch_residual),
    "heads": on_pairs(mp.patch_heads),
    "keys": on_pairs(mp.patch_heads, site=mp.key),
    "patterns": on_pairs(mp.patch_heads, site=mp.pattern),
    "paths": paths,
    "direct attribution": on_pairs(mp.attribute_heads, parts="all"),
    "attribution patching": on_pairs(mp.attribute_heads, method="patching", steps=2),
    "attribution of a divergence": lambda model: mp.attribute_heads(
        model, tiny.pairs(), method="patching", metric=mp.kl(tiny.runs(model)[1])
    ),
    "attention": on_pairs(mp.attribute_heads, method="attention"),
    "edges": on_pairs(mp.score_edges, steps=2),
    "discovery": lambda model: mp.discover_circuit(model, tiny.ragged_pairs(8), steps=1, force=True),
    "handoff": lambda model: mp.find_handoff(model, tiny.ragged_pairs(8), force=True),
    "reading": reading,
    "editing": editing,
    "measuring": measuring,
    "sampling": sampling,
    "plain reading": functools.partial(reading, executor="plain"),
    "plain editing": functools.partial(editing, executor="plain"),
    "plain measuring": functools.partial(measuring, executor="plain"),
    "plain sampling": functools.partial(sampling, executor="plain"),
    "units": units,
    "gradients": gradients,
    "plain gradients": functools.partial(gradients, executor="plain"),
    "subspace": subspace,
    "given circuits": given_circuits,
    "trace": trace,
    "raw hooks": raw_hooks,
    "exported hooks": exported_hooks,
    "features": features,
    "probes": probes,
    "probe direction": probe_direction,
}


@pytest.fixture(scope="module")
def on_cpu(tiny_model):
    return functools.cache(lambda family, case: CASES[case](tiny_model(family)))


# A fast path that fails on a device would give way to the plain one, with the right values.
pytestmark = pytest.mark.filterwarnings("error:.*plain executor")


@pytest.mark.parametrize("case", CASES)
def test_a_method_gives_the_cpus_values(case, gpus, gpu_model, on_cpu):
    assert_same(CASES[case](gpu_model("llama", gpus)), on_cpu("llama", case))


@pytest.mark.parametrize("case", ["residual", "heads", "attribution patching", "sampling"])
@pytest.mark.parametrize("family", ["gpt2", "neox", "gemma3", "gpt-oss", "qwen3.5"])
def test_other_families_on_two_gpus_without_float64(family, case, rules, gpu_model, on_cpu):
    rules.float64 = False
    assert_same(CASES[case](gpu_model(family, 2)), on_cpu(family, case))


@pytest.mark.parametrize("executor", ["fast", "plain"])
def test_where_reads_lie(executor, gpu_model):
    base, _ = tiny.runs(gpu_model("llama", 2), executor)
    site, answers = mp.resid(2, -1), mp.answers("base_answer")
    with_a_site = [base[site], base.mean(site), *base.read(site), *next(base.stream(answers, mp.logits()))]
    assert {str(x.device) for x in with_a_site} == {str(base.tokens.device)} == {"gpu:0"}
    assert base[answers].device.type == "cpu"


@pytest.mark.parametrize("method", [mp.patch_heads, mp.score_edges, mp.find_handoff])
@pytest.mark.parametrize(("first", "then"), [(0, 2), (1, 0)])
def test_a_run_resumes_on_another_device(method, first, then, gpu_model, tmp_path):
    options = {"force": True} if method is mp.find_handoff else {}
    whole = method(gpu_model("llama", first), tiny.ragged_pairs(8), out=tmp_path, **options)
    pieces = sorted((tmp_path / "pieces").iterdir())
    for piece in pieces[1::2]:
        piece.unlink()
    kept = {piece: piece.stat().st_mtime_ns for piece in pieces[::2]}
    assert_same(method(gpu_model("llama", then), tiny.ragged_pairs(8), out=tmp_path, **options), whole)
    assert kept and all(piece.stat().st_mtime_ns == written for piece, written in kept.items())
