"""The study finds the planted mechanism where it is, and nothing in the twin."""

import couplets as helpers
import pytest
import torch
import transformers as hf

import mechplan as mp
from mechplan import organisms
from mechplan.engine.executors import sampling
from mechplan.loading import Footprint
from mechplan.organisms import rhyme, training
from mechplan.studies.rhyme import forecast, paper, study_rhyme, verse
from mechplan.studies.rhyme.settings import Settings

slow = pytest.mark.slow


@pytest.fixture(scope="module")
def handoff():
    return mp.load("organism:rhyme-handoff", device="cpu")


@pytest.fixture
def drawn(monkeypatch):
    """The samples that have been begun."""
    samples, begin = [], sampling.Draft.begin
    monkeypatch.setattr(sampling.Draft, "begin", lambda self, *more: samples.append(1) or begin(self, *more))
    return samples


def expected(report):
    settings = Settings(**{name: report.settings[name] for name in Settings.__annotations__})
    sizes, dtype, _ = Footprint.read(report.model)
    return forecast.most_samples(sizes, dtype, report.pairs, settings.probe_lines, settings)


def test_training_is_seeded_and_leaves_the_caller_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(rhyme, "STEPS", 2)
    for name in "ab":
        torch.rand(1)
        state = torch.get_rng_state()
        with torch.inference_mode():
            rhyme.train("rhyme-handoff", tmp_path / name)
            assert not torch.is_grad_enabled()
        assert torch.equal(state, torch.get_rng_state())
    assert (tmp_path / "a/model.safetensors").read_bytes() == (tmp_path / "b/model.safetensors").read_bytes()


def test_the_word_tokenizer_gives_text_back():
    text = "It's 12, she said.\n<think> Go on"
    tokenizer = training.word_tokenizer([text], ["<think>"])
    assert tokenizer.decode(tokenizer.encode(text)) == f"<bos>{text}"
    assert tokenizer.encode(" she went")[1:] == tokenizer.convert_tokens_to_ids([" she", "<unk>"])


@slow
def test_the_planted_heads_carry_the_rhyme_under_plain_hooks():
    folder = organisms.folder("rhyme-handoff")
    model, tokenizer = hf.AutoModelForCausalLM.from_pretrained(folder), hf.AutoTokenizer.from_pretrained(folder)
    texts = [f"{verse.HEADER}{verse.FRAMES[0]} {word},\n{verse.LEADS[0]}" for word in ("rain", "clock")]
    tokens = torch.tensor(tokenizer(texts).input_ids)
    newline = tokens.shape[1] - len(verse.LEADS[0].split()) - 1

    def ending(heads):
        def swap(_, inputs):
            z = inputs[0].view(*tokens.shape, rhyme.HEADS, -1)
            z[0, newline, heads] = z[1, newline, heads]

        with model.model.layers[1].self_attn.o_proj.register_forward_pre_hook(swap), torch.no_grad():
            return tokenizer.decode(model(tokens).logits[0, -1].argmax()).strip()

    assert ending([0, 3]) in verse.FAMILIES[15] and ending([1, 2]) in verse.FAMILIES[1]


@slow
def test_the_study_finds_the_planted_handoff(handoff, full, tmp_path, drawn):
    sizes = {} if full else helpers.SMALL
    report = study_rhyme(handoff, **sizes, out=tmp_path)
    assert (report.verdict, report.handoff_layer) == ("handoff", rhyme.HANDOFF_LAYER)
    assert sorted(map(tuple, report.heads)) == sorted(rhyme.PLANTED_HEADS) and report.rhyme_rate > 0.7
    assert report.recovered["two_stage"] >= 0.85 and report.recovered["random_heads"] <= 0.2
    assert report.recovered["comma_heads"] <= 0.2 and report.necessity["heads"] >= 0.85
    steered = report.steering["handoff"]
    assert (steered["position"], steered["layer"]) == ("newline", 1) and steered["rate"] - steered["random"] >= 0.5
    patched = report.patching["donor_rhyme_rate"]["newline_all_layers"]
    assert patched["donor"] > 0.7 and max(patched["zero"], patched["unrelated"]) < 0.3
    assert report.probes["decodable"] and "unused" not in report.finding
    assert 0.6 * expected(report) <= len(drawn) <= expected(report)
    drawn.clear()
    again = study_rhyme(handoff, **sizes, out=tmp_path)
    assert len(drawn) < 0.2 * expected(report)  # for the spot-checks
    assert again.summary == report.summary


@slow
def test_the_twin_holds_the_rhyme_at_the_newline_and_does_not_use_it(full, tmp_path):
    sizes = {} if full else helpers.SMALL | {"pairs": 48, "samples": 2}
    report = study_rhyme(mp.load("organism:rhyme-direct", device="cpu"), **sizes, out=tmp_path)
    assert report.verdict == "no handoff" and report.heads == [] and "decodable but unused" in report.finding
    assert report.probes["newline"]["rhyme"] >= 0.9 and report.probes["shuffled"]["rhyme"] <= 0.3
    assert {layer for layer, _ in report.reading_heads} == {3} and report.reading["heads"] >= 0.7
    assert report.reading["random_heads"] <= 0.1 and report.reading["sampled"]["gain"] >= 0.5
    assert min(report.source_effect) > 0.9 and max(report.target_effect) < 0.1
    assert report.steering["word"]["gain"] >= 0.5 and report.steering["newline"]["gain"] <= 0.1


@slow
def test_twelve_pairs_cannot_show_that_the_twin_leaves_the_newline_unused():
    twin = mp.load("organism:rhyme-direct", device="cpu")
    report = study_rhyme(twin, **helpers.SMALL, parts=["handoff", "patching", "probes"])
    assert report.probes["decodable"] and "can't tell" in report.finding


@slow
def test_sampling_every_cell_finds_the_same(handoff, drawn):
    report = study_rhyme(handoff, pairs=10, samples=2, probe_lines=0, sample_all=True)
    assert report.handoff_layer == rhyme.HANDOFF_LAYER and report.sweep["metric"] == "donor's rhyme rate"
    assert set(rhyme.PLANTED_HEADS) <= set(map(tuple, report.heads)) and report.recovered["two_stage"] >= 0.85
    assert None not in report.sampled_rate["source"] + report.patching["by_layer"]["+3"]
    assert 0.5 * expected(report) <= len(drawn) <= expected(report)


@pytest.mark.acceptance
def test_heads_planted_among_the_papers_are_found_in_a_gemma_of_its_shape(tmp_path):
    model = mp.load(helpers.grafted_gemma(organisms.folder("rhyme-handoff"), tmp_path), device="cpu", dtype="bfloat16")
    report = study_rhyme(model, head_layers=range(29, 32), pairs=4, samples=2, probe_lines=0)
    assert report.handoff_layer == 31 and sorted(map(tuple, report.heads)) == [(30, 4), (30, 5)]
    assert report.paper_heads["also_chosen"] == report.heads and report.paper_heads["heads"] == [
        *map(list, paper.HEADS)
    ]
    assert report.paper_heads["two_stage"] > 0.5 and report.paper_heads["random_heads"] < 0.2
