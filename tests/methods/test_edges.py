import edge_oracle
import hooked
import numpy as np
import pytest
import tiny
import torch

import mechplan as mp
from mechplan.methods.circuits.edges import paired_with_edges, run_circuits

ORDINARY = [family for family in (*tiny.FAMILIES, *hooked.FAMILIES) if family != "qwen3.5"]
LONGER = {"base_answer": [" Mary and Tom", " the James", " Dan"], "donor_answer": [" John", " the Tom", " Sid and"]}


def setup(model, pairs=None, metric=None, **runtime):
    return paired_with_edges(model, pairs or edge_oracle.near_pairs(), metric, 0, mp.Runtime(**runtime))


def changes(result):
    return result.values - result.base


@pytest.mark.parametrize("family", ORDINARY)
def test_the_full_circuit_is_the_base_and_the_empty_one_the_donor(tiny_model, family):
    paired, graph = setup(tiny_model(family), tiny.pairs(**LONGER))
    empty, full = run_circuits(paired, graph, [np.arange(0), np.arange(len(graph))])
    assert full == pytest.approx(paired.base.measure(paired.metric).values.values, abs=1e-4)
    assert empty == pytest.approx(paired.donor.measure(paired.metric).values.values, abs=1e-4)
    assert np.abs(full - empty).max() > 1e-2


@pytest.mark.parametrize("family", ORDINARY)
def test_cutting_one_edge_is_direct_path_patching(tiny_model, family):
    model = tiny_model(family)
    paired, graph = setup(model)
    cases = {
        ("0.1", "2.3 q"): (mp.head(0, 1), mp.query(2, 3)),
        ("mlp 0", "1.1 k"): (mp.mlp_out(0), mp.key(1, 1)),
        ("0.2", "2.0 v"): (mp.head(0, 2), mp.value(2, 0)),
        ("0.3", "mlp 1"): (mp.head(0, 3), mp.mlp_in(1)),
        ("1.0", "logits"): (mp.head(1, 0), mp.logits()),
    }
    circuits = [np.array([edge for edge in range(len(graph)) if graph.names(edge) != cut]) for cut in cases]
    for found, (sender, receiver) in zip(run_circuits(paired, graph, circuits), cases.values(), strict=True):
        path = mp.patch_paths(model, edge_oracle.near_pairs(), senders=sender, receivers=receiver, direct=True)
        assert found == pytest.approx(path.values.values, abs=2e-5)
        assert np.abs(changes(path)).max() > 5e-5


@pytest.mark.parametrize("family", ["llama", "gemma2", "gemma3"])
def test_circuits_and_eap_equal_a_written_out_model(tiny_model, tiny_folder, family):
    paired, graph = setup(tiny_model(family))
    base, donor = paired.base.examples[1], paired.donor.examples[1]
    answers = [base.answers(name)[0][0] for name in tiny.ANSWERS]
    inputs = tiny.reference(tiny_folder(family)), graph, base.tokens, donor.tokens, answers
    for share in (0.15, 0.6):  # the smaller circuit has edges that lead nowhere, which are pruned before it runs
        circuit = np.flatnonzero(np.random.default_rng(3).random(len(graph)) < share)
        expected = edge_oracle.score(*inputs, torch.tensor(graph.exists & ~graph.matrix(circuit)).float())
        assert run_circuits(paired, graph, [circuit])[0, 1] == pytest.approx(expected.item(), abs=1e-4)
        assert share > 0.5 or 0 < len(graph.pruned(circuit)) < len(circuit)
    cut = torch.zeros(graph.exists.shape, requires_grad=True)
    slopes = torch.autograd.grad(edge_oracle.score(*inputs, cut), cut)[0].numpy()
    found = changes(mp.score_edges(tiny_model(family), edge_oracle.near_pairs(), steps=1)).values[..., 1]
    assert found[graph.exists] == pytest.approx(slopes[graph.exists], abs=1e-4)
    assert np.isnan(found[~graph.exists]).all() and np.abs(slopes).max() > 1e-2


@pytest.mark.parametrize("family", ORDINARY)
def test_a_senders_edges_sum_to_its_own_estimate(tiny_model, family):
    model, pairs = tiny_model(family), tiny.pairs(**LONGER)
    edges = changes(mp.score_edges(model, pairs, steps=2)).sum("receiver")
    nodes = changes(mp.attribute_heads(model, pairs, method="patching", parts="all", steps=2))
    assert edges.sender.values.tolist() == nodes.part.values.tolist()
    assert edges.values == pytest.approx(nodes.values, abs=2e-4)


def test_integrated_gradients_close_the_gap_that_one_gradient_leaves(tiny_model):
    def missed(steps):
        result = mp.score_edges(tiny_model("llama"), tiny.pairs(), steps=steps)
        return float(np.abs(changes(result).sel(sender="input").sum("receiver") - (result.donor - result.base)).sum())

    assert missed(60) < missed(1) / 10


@pytest.mark.skipif(hooked.AVAILABLE, reason="TransformerLens 3 has no edge attribution")
def test_eap_equals_transformerlens_own(tiny_model):
    from transformer_lens.tools.analysis.attribution_patching import EdgeAttributionConfig, attribution_patch

    model, pairs = tiny_model("gpt2"), tiny.pairs()[2:]
    base, donor = mp.Run(model, pairs.base), mp.Run(model, pairs.donor)
    dan, sid = (base.examples[0].answers(name)[0][0] for name in tiny.ANSWERS)
    theirs = attribution_patch(
        model, donor.tokens, base.tokens, lambda x: x[0, -1, sid] - x[0, -1, dan], EdgeAttributionConfig("edge")
    )

    def name(node):
        head = f"{node.layer}.{node.head}"
        names = {"embed": "input", "logits": "logits", "attn_head_out": head}
        return names.get(node.kind, f"mlp {node.layer}" if "mlp" in node.kind else f"{head} {node.kind[0]}")

    ours = changes(mp.score_edges(model, pairs, steps=1)).isel(example=0).to_series().dropna()
    expected = {}
    for (sender, receiver), score in theirs.edge_scores.items():
        expected[name(sender), name(receiver)] = expected.get((name(sender), name(receiver)), 0) + score
    assert ours.to_dict() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("kind", ["kl", "log_prob", "every position"])
def test_batches_and_cached_prefixes_change_no_value(tiny_model, kind):
    model, pairs = tiny_model("gemma3"), tiny.pairs(**LONGER)
    metric = {
        "kl": mp.kl(mp.Run(model, pairs.base).edit(mp.patch(mp.head(0), 0))),
        "log_prob": mp.log_prob(),
        "every position": mp.Metric(lambda x, text: x[:, len(text)].sum(), mp.logits(None), mp.column("base_answer")),
    }[kind]
    runtimes = [mp.Runtime(), mp.Runtime("plain"), mp.Runtime(memory_gb=1e-5)]
    fast, plain, small = (mp.score_edges(model, pairs, steps=2, metric=metric, runtime=one) for one in runtimes)
    assert [fast.provenance["executor"], plain.provenance["executor"]] == ["fast", "plain"]
    assert fast.base.values == pytest.approx(mp.Run(model, pairs.base).measure(metric).values.values, abs=1e-4)
    for other in (plain, small):
        np.testing.assert_allclose(other.values, fast.values, atol=2e-4)


@pytest.mark.filterwarnings("ignore:Using the plain executor")
def test_gradients_leave_the_model_as_it_was_and_work_in_any_mode(tiny_folder):
    model = mp.load(tiny_folder("gemma3"), device="cpu")
    expected = mp.score_edges(model, tiny.pairs(), steps=1).values
    assert all(weight.grad is None for weight in model.parameters())
    assert not any(point.fwd_hooks for point in model.hook_dict.values())
    with torch.no_grad():
        found = mp.score_edges(model.requires_grad_(False).train(), tiny.pairs(), steps=1).values
    assert found.equals(expected) and model.training
    model.set_use_split_qkv_input(True)
    model.set_use_attn_result(True)
    with torch.inference_mode():
        np.testing.assert_allclose(mp.score_edges(model, tiny.pairs(), steps=1).values, expected, atol=1e-4)


def test_bfloat16_ranks_edges_as_float32_does(tiny_model, tiny_folder):
    models = tiny_model("gemma3"), mp.load(tiny_folder("gemma3"), device="cpu", dtype="bfloat16")
    exact, rough = (changes(mp.score_edges(model, tiny.pairs())).to_series().dropna() for model in models)
    assert exact.corr(rough) > 0.98


@pytest.mark.parametrize(
    ("family", "changed", "metric", "message"),
    [
        ("qwen3.5", {}, None, "layer 0 of this model has no heads"),
        ("llama", {"donor": [*tiny.DONORS[:2], "Then Dan"]}, None, "row 3: the base has 15 tokens and the donor 4"),
        ("llama", {}, mp.Metric(len, mp.Sampling()), "need a metric of the logits"),
        ("llama", {}, mp.Metric(lambda x: x.max().item(), mp.logits()), "can be differentiated"),
        ("llama", {}, mp.Metric(lambda x: (-x.abs()).sqrt().sum(), mp.logits()), "not finite"),
    ],
)
def test_what_has_no_edges_or_no_gradient_is_refused(tiny_model, family, changed, metric, message):
    with pytest.raises(mp.InputError, match=message):
        mp.score_edges(tiny_model(family), tiny.pairs(**changed), metric=metric)


@pytest.mark.skipif(not hooked.AVAILABLE, reason="HookedTransformer needs TransformerLens 3")
def test_a_model_without_mlps_has_edges_between_heads_alone(monkeypatch):
    monkeypatch.setitem(hooked.FAMILIES, "attention only", {"attn_only": True})
    model = hooked.tiny_model("attention only")
    edges = changes(mp.score_edges(model, tiny.pairs(), steps=1)).sum("receiver")
    nodes = changes(mp.attribute_heads(model, tiny.pairs(), method="patching", parts="all"))
    assert len(edges) == 13 and edges.values == pytest.approx(nodes.values, abs=2e-4)
    assert float(mp.attribute_heads(model, tiny.pairs(), parts="all").effect.sum()) == pytest.approx(1, abs=1e-3)
