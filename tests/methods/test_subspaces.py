"""Gradients through edits, learned subspaces and causal traces."""

import copy

import numpy as np
import planted_circuit
import pytest
import tiny
import torch

import mechplan as mp
from mechplan.core.intervals import Intervals
from mechplan.methods.subspace import verdict_of

FACTS = {
    "The Eiffel Tower": ("is in the city of", " Paris"),
    "The Space Needle": ("is in downtown", " Seattle"),
    "Steve Jobs": ("was the founder of", " Apple"),
    "LeBron James": ("plays the sport of", " basketball"),
    "Tiger Woods": ("plays the sport of", " golf"),
    "The Colosseum": ("is in the city of", " Rome"),
    "Bill Gates": ("was the founder of", " Microsoft"),
    "Vladimir Putin": ("is the president of", " Russia"),
    "The Great Wall": ("is in the country of", " China"),
    "Mount Fuji": ("is in the country of", " Japan"),
    "Lionel Messi": ("plays the sport of", " soccer"),
    "Big Ben": ("is in the city of", " London"),
}


def learned(*shape):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1)).requires_grad_()


def with_hook(reference, tokens, change):
    layer = reference.base_model.layers[2]
    with layer.register_forward_pre_hook(lambda _, given: (change(given[0]), *given[1:])):
        return reference(torch.tensor([tokens])).logits[0]


def last_only(x):
    return (torch.arange(x.shape[1]) == x.shape[1] - 1)[:, None]


@pytest.mark.parametrize(
    "runtime",
    [mp.Runtime(), mp.Runtime(executor="plain"), mp.Runtime(memory_gb=0.0005)],
    ids=["fast", "plain", "small"],
)
@pytest.mark.parametrize("family", ["llama", "gemma2", "qwen3.5"])
def test_a_vector_and_a_subspace_get_autograds_gradients(family, runtime, tiny_model, tiny_folder):
    model, reference = tiny_model(family), tiny.reference(tiny_folder(family))
    base, donor = mp.Run.paired(model, tiny.pairs(), runtime=runtime)
    vector, rows, weights = learned(32), learned(2, 32), torch.randn(3, model.cfg.d_vocab)
    site = mp.resid(2, "target")
    edits = [mp.patch(site, donor, subspace=rows), mp.steer(mp.resid(2), vector), mp.steer(site, 2 * vector, 0.5)]
    (base.edit(edits)[mp.logits()][:, 0] * weights).sum().backward()
    wanted = 0
    for example, given, own in zip(base.examples, donor[site], weights, strict=True):

        def change(x, given=given):
            onto = rows.T @ torch.linalg.inv(rows @ rows.T) @ rows
            return x + last_only(x) * ((given - x) @ onto + vector) + vector

        wanted += with_hook(reference, example.tokens, change)[-1] @ own
    for found, slope in zip((vector.grad, rows.grad), torch.autograd.grad(wanted, [vector, rows]), strict=True):
        torch.testing.assert_close(found, slope, atol=2e-3 * slope.abs().max(), rtol=0)
    assert rows.grad.abs().max() > 0.01 and all(x.grad is None and x.requires_grad for x in model.parameters())


def test_gradients_reach_answers_sources_and_exported_hooks(tiny_model):
    model = tiny_model("llama")
    run = mp.Run(model, mp.Prompts(tiny.BASES, columns={"answer": [" Mary went to", " Tom", " the cat"]}))
    vectors = learned(3, 1, 32)
    first = run.edit(mp.steer(mp.resid(0, -1), vectors))
    second = run.edit(mp.patch(mp.head(1, pos=-1), first))
    second[mp.answers("answer")].sum().backward()
    step = 0.01 * vectors.grad / vectors.grad.norm()

    def total(moved):
        edited = run.edit(mp.patch(mp.head(1, pos=-1), run.edit(mp.steer(mp.resid(0, -1), moved.detach()))))
        return edited[mp.answers("answer")].sum().item()

    assert (total(vectors + step) - total(vectors - step)) / 0.02 == pytest.approx(vectors.grad.norm().item(), rel=0.02)
    vector = learned(32)
    one = run.subset([0]).edit(mp.steer(mp.resid(1), vector))
    exported = model.run_with_hooks(one.tokens, fwd_hooks=one.fwd_hooks())[0, -1, 7]
    slopes = [torch.autograd.grad(score, vector)[0] for score in (exported, one.read(mp.logits())[0][0, 7])]
    torch.testing.assert_close(*slopes, atol=1e-5, rtol=1e-3)


def test_a_vector_from_any_weights_converts_as_it_always_has(tiny_model):
    model = tiny_model("llama")
    row = next(model.embed.parameters())[5]
    vectors = 2 * row, torch.nn.Parameter(2 * row.detach()[None])[0]
    plain, found = (mp.Run(model, tiny.BASES).edit(mp.steer(mp.resid(1), x))[mp.final()] for x in vectors)
    assert row.requires_grad and found.requires_grad and not plain.requires_grad
    for converted in (found.numpy(), np.asarray(found * 1), copy.deepcopy(found)):
        np.testing.assert_array_equal(converted, plain)


def test_a_mean_by_position_can_be_learned(tiny_model):
    run, site = mp.Run(tiny_model("llama"), tiny.BASES), mp.mlp_out(1)
    mean = run.mean(site, by="position").requires_grad_()
    each = [mean.as_subclass(torch.Tensor)[: len(example.tokens)] for example in run.examples]
    found, wanted = (torch.autograd.grad(run.edit(mp.patch(site, x))[mp.logits()].sum(), mean)[0] for x in (mean, each))
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-3)
    assert wanted.abs().max() > 0.01


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    return planted_circuit.load(planted_circuit.save(tmp_path_factory.mktemp("planted")))


def test_a_subspace_is_learned_on_one_half_and_resumes(planted, tmp_path):
    model, pairs = planted
    site = mp.resid(2, "target")
    directions, report = mp.fit_subspace(model, pairs, site, rank=3, steps=20, out=tmp_path)
    torch.testing.assert_close(directions @ directions.T, torch.eye(3), atol=1e-5, rtol=0)
    base, donor = mp.Run.paired(model, pairs[[row.id in report.reported_pairs for row in pairs.base.rows]])
    again = base.sweep(lambda _: mp.patch(site, donor, subspace=directions), {"x": [0]}, mp.logit_diff(), donor=donor)
    assert report.carried["learned"] == pytest.approx(again.effect.item(), abs=1e-4) and len(base) < len(pairs)
    assert report.verdict == "subspace" and report.carried["random"] < 0.3 < 0.7 < report.carried["learned"]
    assert report.removed["learned"] > 0.7 and report.carried["whole"] == pytest.approx(1, abs=1e-3)
    saved = {path: path.stat().st_mtime_ns for path in tmp_path.glob("pieces/*")}
    assert torch.equal(mp.fit_subspace(model, pairs, site, rank=3, steps=20, out=tmp_path)[0], directions)
    assert saved == {path: path.stat().st_mtime_ns for path in tmp_path.glob("pieces/*")}


def test_a_site_that_carries_nothing_has_no_subspace(planted):
    _, report = mp.fit_subspace(*planted, mp.resid(2, "source"), steps=2)
    assert report.verdict == "no subspace" and report.finding.startswith("No subspace")


def test_a_subspace_is_seldom_found_where_any_would_do():
    random = np.random.default_rng(0)
    leads = (Intervals(12).ratio(random.normal(0, 0.6, 12), random.normal(1, 0.3, 12)) for _ in range(400))
    assert np.mean([verdict_of({"carried": {"over_random": lead}}) == "subspace" for lead in leads]) <= 0.05


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"rank": 33}, "32 wide"),
        ({"rank": 0}, "rank is a whole number"),
        ({"site": mp.pattern(1)}, "no fixed directions"),
        ({"site": mp.resid}, "as the site"),
        ({"metric": mp.Metric(len, mp.Sampling())}, "no gradient"),
        ({"metric": mp.Metric(lambda x: x.sum().item(), mp.final())}, r"without \.item"),
    ],
)
def test_bad_settings_are_refused(settings, words, planted):
    with pytest.raises(mp.InputError, match=words):
        mp.fit_subspace(*planted, **{"site": mp.resid(2, "target"), **settings})


@pytest.mark.slow
def test_one_direction_carries_the_name_in_gpt2(full):
    model = mp.load("openai-community/gpt2", device="cpu")
    site = mp.resid(9, "target")
    size = {"steps": 40 if full else 8}
    directions, report = mp.fit_subspace(model, mp.ioi_pairs(96 if full else 32, model=model), site, **size)
    base, donor = mp.Run.paired(model, mp.ioi_pairs(48 if full else 16, seed=7, model=model))
    spaces = [directions, mp.random_like(directions)]
    fresh = base.sweep(lambda i: mp.patch(site, donor, subspace=spaces[i]), {"i": [0, 1]}, mp.logit_diff(), donor=donor)
    print(report, fresh, sep="\n")
    assert fresh.effect[0] >= 0.6 and abs(fresh.effect[1]) <= 0.05
    assert report.verdict == "subspace" and report.carried["learned"] > report.carried["principal"]


@torch.no_grad()
def traced_by_hand(model, example, noise, window):
    """Noise on the subject, and the clean MLP outputs put back at its last token."""
    tokens, subject = torch.tensor([example.tokens]), list(example.spans["subject"])
    names = [f"blocks.{i}.hook_mlp_out" for i in window if 0 <= i < model.cfg.n_layers]
    clean = {}

    def keep(x, hook):
        clean[hook.name] = x.clone()

    def disturb(x, hook):
        x[0, subject] += noise

    def restore(x, hook):
        x[0, subject[-1]] = clean[hook.name][0, subject[-1]]

    model.run_with_hooks(tokens, fwd_hooks=[(name, keep) for name in names])
    logits = model.run_with_hooks(
        tokens, fwd_hooks=[("blocks.0.hook_resid_pre", disturb), *((x, restore) for x in names)]
    )
    return logits[0, -1].log_softmax(-1)[example.answers("answer")[0][0]].item()


@pytest.mark.parametrize("name", ["tiny", pytest.param("openai-community/gpt2", marks=pytest.mark.slow)])
def test_a_causal_trace_equals_hooks_and_is_the_same_at_every_call(name, tiny_model):
    model = tiny_model("gpt2") if name == "tiny" else mp.load(name, device="cpu")
    answers = [" Mary" if name == "tiny" else answer for _, answer in FACTS.values()]
    texts = [f"{subject} {relation}" for subject, (relation, _) in FACTS.items()]
    clean = mp.Run(model, mp.Prompts(texts, spans={"subject": list(FACTS)}, columns={"answer": answers}))
    subject = mp.resid(0, "subject")
    noised = clean.edit(mp.noise(subject, 0.4))
    how = {"positions": [mp.span("subject")[-1]], "site": mp.mlp_out, "window": 3, "metric": mp.log_prob("answer")}
    trace, again = (mp.patch_residual(model, (noised, clean), layers=[0, 2], **how) for _ in range(2))
    np.testing.assert_array_equal(trace.values, again.values)
    noise = [a - b for a, b in zip(noised.read(subject), clean.read(subject), strict=True)]
    assert torch.cat(noise).std() == pytest.approx(0.4, rel=0.05)
    for layer in (0, 2):
        wanted = [
            traced_by_hand(model, *one, range(layer - 1, layer + 2)) for one in zip(clean.examples, noise, strict=True)
        ]
        np.testing.assert_allclose(trace.values.sel(layer=layer)[0], wanted, atol=1e-3)
    assert np.abs(trace.values - trace.base).max() > 0.02


def test_two_runs_serve_as_pairs(tiny_model):
    model = tiny_model("llama")
    runs = mp.Run.paired(model, tiny.pairs())
    for sweep in (mp.patch_heads, lambda *given: mp.patch_paths(*given, receivers=mp.logits())):
        np.testing.assert_array_equal(sweep(model, runs).values, sweep(model, tiny.pairs()).values)
    for wrong in (runs[:1], (runs[0], runs[1].subset([0])), mp.Run.paired(tiny_model("gpt2"), tiny.pairs())):
        with pytest.raises(mp.InputError, match="two runs of this model"):
            mp.patch_residual(model, wrong)


def test_two_runs_keep_duplicates_mirrors_and_draws_of_noise_in_their_groups(tiny_model):
    model = tiny_model("llama")
    columns = {name: answers * 4 for name, answers in tiny.ANSWERS.items()}
    texts = tiny.BASES + tiny.DONORS, tiny.DONORS + tiny.BASES
    runs = tuple(mp.Run(model, mp.Prompts(some * 2, columns=columns)) for some in texts)
    metric = mp.Metric(lambda x: x[-1, 7] * x[-1, 9].exp(), mp.logits())
    with pytest.warns(mp.MechplanWarning, match="12 pairs in 3 group"):
        report = mp.evaluate_circuit(model, runs, mp.Circuit([(1, 0)]), "mean", metric=metric)
    noised = runs[0].edit(mp.noise(mp.resid(0), 0.5))
    assert len(set(report.results["faithfulness"].groups)) == 3
    assert len(set(mp.attribute(model, (noised, runs[0]), mp.head(1)).groups)) == 6
    assert len(set(mp.patch_residual(model, (noised, runs[0]), positions=[-1]).groups)) == 6
    with pytest.raises(mp.InputError, match="raw hook"):
        mp.attribute(model, (runs[0].edit(("blocks.1.hook_resid_pre", lambda x, hook: x)), runs[1]), mp.head(1))
