"""Sets of answers and other readings of them, against plain Hugging Face logits."""

import warnings
from pathlib import Path

import numpy as np
import pandas as pd
import planted_circuit
import pytest
import tiny
import torch

import mechplan as mp
from mechplan.methods.task import first_pair

CASES = Path(__file__).parents[1] / "fixtures" / "pairs"
# The rows have as many answers in all, split differently. The last has answers of several tokens.
SETS = {
    "base_answer": [[" Mary", " Tom"], " James", [" Dan", " the cat"]],
    "donor_answer": [" John", [" Tom", " Sid"], [" Sid and Tom", " John", " a ball"]],
}
FORMULAS = {
    "logit_diff": lambda base, donor: donor.log() - base.log(),
    "prob_diff": lambda base, donor: donor - base,
    "log_prob": lambda base, donor: donor.log(),
}


def plain_score(model, name, prompt, row):
    words = tiny.tokenizer()
    start = [1, *words.encode(prompt)]

    def probability(answer):
        tokens = words.encode(answer)
        scores = model(torch.tensor([start + tokens])).logits[0, len(start) - 1 : -1]
        return scores.softmax(-1)[range(len(tokens)), tokens].prod()

    return FORMULAS[name](*(sum(map(probability, np.atleast_1d(SETS[side][row]).tolist())) for side in SETS))


@pytest.mark.parametrize("executor", ["fast", "plain"])
@pytest.mark.parametrize("name", FORMULAS)
def test_a_sets_probabilities_add(name, executor, tiny_model, tiny_folder):
    reference = tiny.reference(tiny_folder("llama"))
    with torch.no_grad():
        expected = [plain_score(reference, name, prompt, row) for row, prompt in enumerate(tiny.BASES)]
    run = mp.Run(tiny_model("llama"), tiny.pairs(**SETS).base, runtime=mp.Runtime(executor))
    np.testing.assert_allclose(run.measure(getattr(mp, name)()).values, expected, rtol=1e-4)


@pytest.mark.parametrize("name", FORMULAS)
def test_gradients_go_through_the_whole_set(name, tiny_model, tiny_folder):
    """Attribution patching for layer 1's MLP, which plain hooks move towards the donor's by a small share."""
    reference = tiny.reference(tiny_folder("llama"))
    mlp = reference.model.layers[1].mlp
    expected = []
    for row in range(2):
        donors = []
        with torch.no_grad(), mlp.register_forward_hook(lambda *found, kept=donors: kept.append(found[-1])):
            reference(torch.tensor([[1, *tiny.tokenizer().encode(tiny.DONORS[row])]]))
        share = torch.zeros((), requires_grad=True)

        def moved(module, inputs, output, donor=donors[0], share=share):
            change = donor - output[:, : donor.shape[1]].detach()
            return output + share * torch.nn.functional.pad(change, (0, 0, 0, 1))

        with mlp.register_forward_hook(moved):
            plain_score(reference, name, tiny.BASES[row], row).backward()
        expected.append(share.grad)
    model, pairs, metric = tiny_model("llama"), tiny.pairs(**SETS), getattr(mp, name)()
    found = mp.attribute_heads(model, pairs, method="patching", parts="mlps", metric=metric)
    np.testing.assert_allclose((found.values.sel(layer=1) - found.base)[:2], expected, rtol=2e-3)
    edges = mp.score_edges(model, pairs, steps=1, metric=metric)
    np.testing.assert_allclose(edges.donor, mp.Run(model, pairs.donor).measure(metric).values, rtol=1e-4)
    np.testing.assert_allclose(edges.effect.sel(sender="mlp 1").sum(), found.effect.sel(layer=1), rtol=2e-3)


def test_direct_attribution_refuses_sets(tiny_model):
    with pytest.raises(mp.InputError, match='row 1: found 3 answers.*method="patching"'):
        mp.attribute_heads(tiny_model("llama"), tiny.pairs(**SETS))


def test_cells_from_pandas_and_numpy_give_the_same_answers(tiny_model):
    tokens = [tiny.tokenizer().encode(text)[0] for text in (" Mary", " Tom")]
    cells = {"array": np.array(tokens), "tensor": torch.tensor(tokens), "set": {" Tom", " Mary"}}
    pairs = tiny.pairs(columns={name: [cell] * 3 for name, cell in cells.items()})
    example = mp.Run(tiny_model("llama"), pairs.base).examples[0]
    assert [example.answers(name) for name in cells] == [[(tokens[0],), (tokens[1],)]] * len(cells)


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    model, pairs = planted_circuit.load(planted_circuit.save(tmp_path_factory.mktemp("planted")))
    return model, pairs[:20]


@pytest.mark.parametrize("analyse", [mp.find_handoff, mp.discover_circuit])
def test_a_users_metric_may_have_either_sign(analyse, planted):
    usual = analyse(*planted)
    turned = analyse(*planted, metric=mp.logit_diff("base_answer", "donor_answer"))
    assert turned.verdict == usual.verdict != "cannot do task" and turned.heads == usual.heads
    assert turned.gap == pytest.approx(-usual.gap) and "noise" not in turned.finding
    assert turned.summary.get("accuracy", 1) == 1
    for key in {"faithfulness", "recovered", "target_effect"} & set(usual.summary):
        assert turned.summary[key] == pytest.approx(usual.summary[key], abs=1e-4)


@pytest.mark.parametrize("metric", [mp.logit_diff(), mp.prob_diff()], ids=lambda metric: metric.name)
def test_a_model_that_prefers_the_wrong_answers_still_cannot_do_the_task(metric, planted):
    model, pairs = planted
    rows = zip(pairs.base.rows, pairs.donor.rows, strict=True)
    wrong = mp.Pairs.read([{"base": donor.content, "donor": base.content, **base.columns} for base, donor in rows])
    assert mp.find_handoff(model, wrong, metric=metric).verdict == "cannot do task"


def scored(model, pairs):
    """The mean scores of the bases and of the donors, and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        means = [
            mp.Run(model, side).measure(mp.logit_diff()).values.mean().item() for side in (pairs.base, pairs.donor)
        ]
    return means, [str(one.message) for one in caught if one.category is mp.MechplanWarning]


def test_answers_without_their_spaces_get_one_warning_between_them(tiny_model):
    bare = tiny.pairs(base_answer=["Mary", "James", " Dan"], donor_answer=["John", "Tom", " Sid"])
    (warning,) = scored(tiny_model("llama"), bare)[1]
    assert "row 1" in warning and "space" in warning and "2 of the 3 rows" in warning
    assert scored(tiny_model("llama"), tiny.pairs())[1] == []


def test_the_first_pair_is_shown_with_its_answers_ranks(tiny_model, tiny_folder):
    words, reference = tiny.tokenizer(), tiny.reference(tiny_folder("llama"))
    ranks = []
    for prompt in (tiny.BASES[0], tiny.DONORS[0]):
        order = reference(torch.tensor([[1, *words.encode(prompt)]])).logits[0, -1].argsort(descending=True)
        ranks.append(1 + order.tolist().index(words.encode(" Mary")[0]))
    shown = dict(first_pair(*tiny.runs(tiny_model("llama")), mp.logit_diff()))
    assert shown["base"].startswith("<s>|When| John| and")
    assert shown["base_answer"] == f'" Mary": rank {ranks[0]} after the base, {ranks[1]} after the donor'


@pytest.fixture(scope="module")
def distilgpt2():
    return mp.load("distilbert/distilgpt2", device="cpu")


RIGHT = {
    "pairs-id-columns.csv": [-2.668, 1.942],
    "pairs-answer-sets.csv": [-0.393, 6.582],
    "pairs-wrapped.json": [-1.358, -0.801],
}


@pytest.mark.slow
@pytest.mark.parametrize("name", RIGHT)
def test_a_file_gives_the_scores_of_plain_logits_and_no_warning(name, distilgpt2):
    assert scored(distilgpt2, mp.Pairs.read(CASES / name)) == (pytest.approx(RIGHT[name], abs=1e-3), [])


@pytest.mark.slow
def test_years_after_their_century_get_no_warning_unless_they_are_taken_as_ids(distilgpt2):
    texts = [f"The war lasted from the year 17{year} to the year 17" for year in ("32", "01")]
    rows = [{"clean": texts[0], "corrupted": texts[1], "correct_idx": 32}]
    assert scored(distilgpt2, mp.Pairs.read(rows))[1] == []
    as_ids = mp.Pairs.read([rows[0] | {"incorrect_idx": 31}])
    assert "far likelier as text" in scored(distilgpt2, as_ids)[1][0]


@pytest.mark.slow
def test_bare_ids_stay_text_and_the_warnings_fix_works(distilgpt2):
    means, (warning,) = scored(distilgpt2, mp.Pairs.read(CASES / "pairs-bare-ids.csv"))
    assert means == pytest.approx([0, -0.18], abs=0.01)
    assert 'ids of " he" and " she"' in warning and "base_answer=base_answer_id,donor_answer=donor_answer_id" in warning
    renamed = mp.Pairs.read(CASES / "pairs-bare-ids.csv", rename={name: f"{name}_id" for name in SETS})
    for pairs in (renamed, mp.Pairs.read(pd.read_csv(CASES / "pairs-bare-ids.csv"))):
        assert scored(distilgpt2, pairs) == (pytest.approx(RIGHT["pairs-id-columns.csv"], abs=1e-3), [])


@pytest.mark.slow
def test_each_other_likelier_reading_gets_one_warning(distilgpt2):
    (warning,) = scored(distilgpt2, mp.Pairs.read(CASES / "pairs-no-space.csv"))[1]
    assert 'leading space. Write them as " 1918" and " 1945". 2 of the 2 rows' in warning
    (warning,) = scored(distilgpt2, mp.Pairs.read(pd.read_csv(CASES / "pairs-no-space.csv", nrows=1)))[1]
    assert 'far likelier as text, after a space. Give them as text, as " 1918"' in warning
    foreign = pd.read_csv(CASES / "pairs-id-columns.csv").assign(correct_idx=31000, incorrect_idx=41000)
    (warning,) = scored(distilgpt2, mp.Pairs.read(foreign))[1]
    assert "another tokenizer's" in warning
