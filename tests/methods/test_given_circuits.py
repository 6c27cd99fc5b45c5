"""Circuits that are written by hand or loaded, against plain hooks."""

import json
import re
import zipfile
from pathlib import Path

import numpy as np
import planted_circuit
import pytest
import tiny
import torch
from hypothesis import given
from hypothesis import strategies as st
from typer.testing import CliRunner

import mechplan as mp
from mechplan.cli.main import app
from mechplan.methods.ioi import NAMES, PLACES, TEMPLATES, THINGS

FIXTURES = Path(__file__).parents[1] / "fixtures"
HEADS = {(0, 1): None, (1, 0): "source", (1, 3): mp.span("source") + 1, (2, 2): ["source", "target"], (2, 0): -1}
WANG = {
    "target": "9.9 9.6 10.0 10.7 11.10 7.3 7.9 8.6 8.10 9.0 9.7 10.1 10.2 10.6 10.10 11.2 11.9",
    "source": "5.5 5.8 5.9 6.9 0.1 0.10 3.0",
    "first+1": "2.2 4.11",
}


@torch.no_grad()
def by_hand(model, circuit, example, others, has_heads=True):
    """The logit difference, with all outside the circuit at its mean over some other token rows."""
    layers = range(model.cfg.n_layers)
    kept = {f"blocks.{i}.attn.hook_z": [x for x in circuit.heads if x[0] == i and has_heads] for i in layers}
    kept |= {f"blocks.{i}.hook_mlp_out": [i] * (i in circuit.mlps) for i in layers if circuit.mlps is not None}
    means = {}
    notes = [(name, lambda x, hook, name=name: means.update({name: x.mean(0, keepdim=True)})) for name in kept]
    model.run_with_hooks(torch.tensor(others), fwd_hooks=notes)

    def ablate(x, name):
        new = means[name].clone()
        for part in kept[name]:
            at = list(example.positions(circuit.positions[part])) if part in circuit.positions else slice(None)
            index = (0, at) if isinstance(part, int) else (0, at, part[1])
            new[index] = x[index]
        return new

    hooks = [(name, lambda x, hook, name=name: ablate(x, name)) for name in kept]
    logits = model.run_with_hooks(torch.tensor([example.tokens]), fwd_hooks=hooks)[0, -1]
    return (logits[example.answers("donor_answer")[0][0]] - logits[example.answers("base_answer")[0][0]]).item()


def faithfulness_by_hand(model, circuit, base, others):
    rows = list(zip(base.examples, others, strict=True))
    own, empty = (np.mean([by_hand(model, circuit, *row, has_heads) for row in rows]) for has_heads in (True, False))
    return (own - empty) / (base.measure(mp.logit_diff()).effect.item() - empty)


def renamed(texts):
    return [re.sub("John|Tom|Sid", name, text) for text in texts for name in ("Mary", "James", "Dan")]


@pytest.mark.parametrize("ablation", ["donor", "mean"])
@pytest.mark.parametrize("mlps", [None, {0: None, 2: "target"}], ids=["free", "named"])
@pytest.mark.parametrize("family", ["gemma3", "gpt2"])
def test_a_hand_written_circuit_equals_plain_hooks(family, mlps, ablation, tiny_model):
    model, circuit = tiny_model(family), mp.Circuit(HEADS, mlps)
    base, donor = mp.Run.paired(model, tiny.pairs())
    reference = renamed(tiny.BASES) if ablation == "mean" else None
    others = [[one.tokens] for one in donor.examples]
    if reference:
        others = [
            [x.tokens for x in base.on(reference).examples if len(x.tokens) == len(one.tokens)] for one in base.examples
        ]
    report = mp.evaluate_circuit(model, tiny.pairs(), circuit, ablation, reference=reference)
    assert report.faithfulness == pytest.approx(faithfulness_by_hand(model, circuit, base, others), abs=1e-3)
    smaller = mp.Circuit({head: at for head, at in HEADS.items() if head != (2, 0)}, mlps)
    lost = report.faithfulness - faithfulness_by_hand(model, smaller, base, others)
    assert report.adds["2.0"] == pytest.approx(lost, abs=1e-3) and abs(lost) > 0.005


def all_edges_of(model, heads):
    """Every edge that the input, an MLP or one of these heads sends."""
    effect = mp.score_edges(model, tiny.pairs(), steps=1).effect.to_series().dropna()
    at = {"input": None, **{f"mlp {i}": None for i in range(3)}, **{f"{i}.{one}": x for (i, one), x in heads.items()}}
    return {edge: at[edge[0]] for edge in effect.index if edge[0] in at}


@pytest.mark.parametrize("ablation", ["donor", "mean"])
@pytest.mark.parametrize("family", ["gemma3", "neox"])
def test_all_of_some_heads_edges_do_what_those_heads_do(family, ablation, tiny_model):
    model = tiny_model(family)
    circuits = mp.Circuit(HEADS), mp.Circuit(edges=all_edges_of(model, HEADS))
    heads, edges = (mp.evaluate_circuit(model, tiny.pairs(), circuit, ablation) for circuit in circuits)
    for name in ("circuit", "full"):
        assert edges.scores[name] == pytest.approx(heads.scores[name], abs=1e-3)
    assert abs(heads.scores["circuit"] - heads.scores["full"]) > 0.01
    lost = [report.adds["2.0"] * (report.scores["full"] - report.scores["empty"]) for report in (heads, edges)]
    assert lost[0] == pytest.approx(lost[1], abs=1e-3)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return planted_circuit.save(tmp_path_factory.mktemp("planted"))


def test_the_planted_head_is_a_circuit_and_another_is_not(folder):
    model, pairs = planted_circuit.load(folder)
    right = mp.evaluate_circuit(model, pairs, mp.Circuit(heads=[planted_circuit.HEAD, (0, 0)]))
    assert right.verdict == "circuit" and right.adds == pytest.approx({"1.2": 1, "0.0": 0}, abs=1e-4)
    wrong = mp.evaluate_circuit(model, pairs, mp.Circuit(heads=[(1, 0)]))
    assert wrong.verdict == "no circuit" and wrong.faithfulness == pytest.approx(0, abs=1e-4)
    anything = mp.evaluate_circuit(model, pairs, mp.Circuit(heads=[(1, one) for one in range(4)]))
    assert anything.verdict == "no circuit" and anything.faithfulness == pytest.approx(1, abs=1e-4)


def test_a_released_circuit_gives_its_recorded_faithfulness(tmp_path):
    for name in ("discover", "inputs"):
        zipfile.ZipFile(FIXTURES / "released" / "0.1.0" / f"{name}.zip").extractall(tmp_path)
    (file,) = tmp_path.glob("runs/*/circuit.json")
    circuit, report = mp.Circuit.load(file), mp.Report.load(file.parent)
    pairs = mp.Pairs.read(tmp_path / "pairs.jsonl")
    held_out = pairs[[row.id in report.reported_pairs for row in pairs.base.rows]]
    again = mp.evaluate_circuit(mp.load(tmp_path / report.model, device="cpu"), held_out, circuit)
    assert again.faithfulness == pytest.approx(circuit.provenance["faithfulness"], abs=1e-4)
    assert again.heads == report.heads and again.edges == report.edges
    circuit.save(tmp_path / "copy.json")
    assert json.loads((tmp_path / "copy.json").read_text())["edges"] == json.loads(file.read_text())["edges"]


def test_each_version_of_the_file_opens():
    assert mp.Circuit.load(FIXTURES / "circuit-v1.json") == mp.Circuit(edges=[("1.2", "logits"), ("input", "1.1 v")])
    assert mp.Circuit.load(FIXTURES / "circuit-v2.json") == mp.Circuit(HEADS, {0: None, 2: "target"})


SPANS = st.one_of(
    st.none(),
    st.integers(-9, 9),
    st.builds(lambda name, shift: mp.span(name) + shift, st.sampled_from(["source", "my span"]), st.integers(-3, 3)),
    st.builds(lambda index: mp.span("source")[index], st.integers(-2, 2)),
    st.builds(slice, st.integers(-3, 3), st.none()),
    st.just(["source", -1]),
)


@given(st.dictionaries(st.tuples(st.integers(0, 30), st.integers(0, 30)), SPANS, min_size=1, max_size=4), SPANS)
def test_a_circuit_is_the_same_once_saved(tmp_path_factory, heads, span):
    file = tmp_path_factory.getbasetemp() / "circuit.json"
    for circuit in (mp.Circuit(heads, [(3, span)]), mp.Circuit(edges=[("1.2", "logits", span), ("mlp 0", "1.0 k")])):
        circuit.save(file)
        assert mp.Circuit.load(file) == circuit


def test_overlap():
    found = mp.Circuit(heads=[(9, 9), (9, 6), (1, 1)]).overlap(mp.Circuit(edges=[("9.9", "logits"), ("8.6", "9.9 q")]))
    assert (found["heads"], found["edges"], found["mlps"]) == (0.25, None, None)
    assert (found["shared_heads"], found["only_here"], found["only_there"]) == ([(9, 9)], [(9, 6), (1, 1)], [(8, 6)])


@pytest.mark.parametrize(
    ("parts", "settings", "words"),
    [
        ({}, {}, "needs heads"),
        ({"heads": (9, 9)}, {}, "entry 1: found 9"),
        ({"heads": [9.1]}, {}, "entry 1: found 9.1"),
        ({"heads": []}, {}, "the empty one"),
        ({"heads": [(3, 0)]}, {}, "head 3.0, and this model has 3 layers"),
        ({"heads": [(1, 0, "verb")]}, {}, 'no span "verb"'),
        ({"edges": [("1.0", "2.0")]}, {}, "An edge is"),
        ({"edges": [("2.0", "1.0 q")]}, {}, "no edge from"),
        ({"edges": [("1.0", "2.3 k")]}, {}, "count 2 groups"),
        ({"edges": [("1.0", "logits")], "heads": [(2, 2)]}, {}, "Leave heads and mlps out"),
        ({"heads": [(1, 0)]}, {"ablation": "zero"}, '"donor" or "mean"'),
        ({"heads": [(1, 0)]}, {"reference": tiny.BASES}, 'for the ablation "mean"'),
        ({"heads": [(1, 0)]}, {"ablation": "mean", "reference": tiny.BASES[:1]}, "row 2: no reference prompt"),
    ],
)
def test_bad_circuits_and_settings_are_refused(parts, settings, words, tiny_model):
    with pytest.raises(mp.InputError, match=words):
        mp.evaluate_circuit(tiny_model("llama"), tiny.pairs(), mp.Circuit(**parts), **settings)


def test_templates_of_one_length_are_kept_apart_by_their_column(tiny_model):
    model, texts = tiny_model("llama"), ["When John gave the bag to", "When Tom had a drink and"]
    pairs = mp.Pairs(texts, renamed(texts)[::3], [" Mary"] * 2, [" Dan"] * 2, columns={"template": ["a", "b"]})
    reference = mp.Prompts(renamed(texts), columns={"template": list("aaabbb")})

    def scores(pairs, reference):
        report = mp.evaluate_circuit(model, pairs, mp.Circuit([(1, 0)]), "mean", reference=reference, adds=False)
        return report.results["faithfulness"].base.values

    assert scores(pairs, reference)[0] == pytest.approx(scores(pairs[[0]], renamed(texts[:1]))[0], abs=1e-5)
    assert scores(pairs, reference)[0] != pytest.approx(scores(pairs, renamed(texts))[0], abs=1e-3)


@pytest.mark.slow
def test_the_command_tests_a_file_and_resumes(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("mine.json").write_text('\ufeff{"heads": [[1, 2, "target"], "0.1"]}')
    Path("others.txt").write_text("\r\n".join(row.content for row in planted_circuit.load(folder)[1].donor.rows))
    words = ["discover", f"{folder}/pairs.jsonl", "--model", str(folder), "--circuit", "mine.json"]
    for more in ([], [], ["--ablation", "mean", "--reference", "others.txt"]):
        ended = CliRunner().invoke(app, words + more)
        assert ended.exit_code == 0 and "faithfulness 1.00" in ended.stdout, ended.output
    summaries = [json.loads(path.read_text()) for path in Path().glob("runs/*/summary.json")]
    assert sorted(one["ablation"] for one in summaries) == ["donor", "mean"]
    assert all(len(one["reported_pairs"]) == one["pairs"] == 45 for one in summaries)


def three_names(count, seed):
    """Indirect-object runs with the span "first", and the same templates filled with three unrelated names."""
    random, rows = np.random.default_rng(seed), []
    for number in range(count):
        a, b, *others = random.choice(NAMES.split(), 5, replace=False)
        giver, taker = (a, b) if number // len(TEMPLATES) % 2 else (b, a)
        slots = {"place": random.choice(PLACES), "thing": random.choice(THINGS)}
        fills = [(a, b, giver), (a, b, taker), others]
        texts = [TEMPLATES[number % len(TEMPLATES)].format(a=x, b=y, giver=z, **slots) for x, y, z in fills]
        spans = [(start, start + len(giver)) for start in (texts[0].index(giver), texts[0].rindex(giver))]
        rows.append((*texts, *spans, f" {taker}", f" {giver}", number % len(TEMPLATES)))
    base, donor, reference, first, source, *columns = zip(*rows, strict=True)
    columns = dict(zip(("base_answer", "donor_answer", "template"), columns, strict=True))
    return (
        mp.Prompts(base, spans={"first": first, "source": source}, columns=columns),
        mp.Prompts(donor, columns=columns),
        mp.Prompts(reference, columns={"template": columns["template"]}),
    )


@pytest.mark.slow
def test_wang_and_others_heads_are_faithful_in_gpt2_and_equal_plain_hooks(full):
    model = mp.load("openai-community/gpt2", device="cpu")
    circuit = mp.Circuit({head: position for position, heads in WANG.items() for head in heads.split()})
    runs = tuple(mp.Run(model, prompts) for prompts in three_names(48 if full else 6, 0)[:2])
    reference = mp.Run(model, three_names(96 if full else 24, 1)[2])
    report = mp.evaluate_circuit(model, runs, circuit, "mean", reference=reference, adds=full)
    print(report, report.scores)
    low, high = report.intervals["faithfulness"]
    assert len(circuit.heads) == 26 and report.shuffled_faithfulness < 0.2 < low
    assert (report.faithfulness if full else high) >= 0.75  # six pairs place it only to within about 0.3
    others = [
        [other.tokens for other in reference.examples if other.columns["template"] == one.columns["template"]]
        for one in runs[0].examples
    ]
    assert report.faithfulness == pytest.approx(faithfulness_by_hand(model, circuit, runs[0], others), abs=1e-3)
