import numpy as np
import pandas as pd
import pytest
import tiny
from hypothesis import given
from hypothesis import strategies as st

import mechplan as mp
from mechplan.core.groups import split

MIRRORS = {"base": tiny.BASES + tiny.DONORS, "donor": tiny.DONORS + tiny.BASES}
ANSWERS = {"base_answer": [" Mary"] * 6, "donor_answer": [" John"] * 6}


def groups(model, pairs):
    return mp.Run(model, pairs.base).measure(mp.log_prob()).provenance.get("groups")


def test_mirror_images_and_duplicates_go_together(tiny_model):
    model = tiny_model("llama")
    assert groups(model, mp.Pairs(**MIRRORS, **ANSWERS)) == [0, 1, 2, 0, 1, 2]
    assert groups(model, tiny.pairs()) is None


@pytest.mark.filterwarnings("ignore:The base scores")
def test_three_pairs_twenty_times_over_are_three_pairs(tiny_model, tmp_path):
    model = tiny_model("llama")
    copies = mp.Pairs(tiny.BASES * 20, tiny.DONORS * 20, *(answers * 20 for answers in tiny.ANSWERS.values()))
    with pytest.warns(mp.MechplanWarning, match="60 pairs in 3 group"):
        mp.patch_heads(model, copies, layers=[1], metric=mp.log_prob(), out=tmp_path)
    many = mp.Result.load(tmp_path)
    with pytest.warns(mp.MechplanWarning, match="3 pairs are unreliable"):
        few = mp.patch_heads(model, tiny.pairs(), layers=[1], metric=mp.log_prob())
    changes = [mp.Result(one.values, one.base, None, one.provenance).interval for one in (many, few)]
    assert np.isfinite(changes[0]).all()
    np.testing.assert_allclose(*changes, atol=1e-4)


def test_some_of_a_results_examples_keep_their_groups(tiny_model):
    whole = mp.Run(tiny_model("llama"), mp.Pairs(**MIRRORS, **ANSWERS).base).measure(mp.log_prob())
    assert "3 examples in 2 groups" in repr(mp.Result(whole.values[[3, 1, 0]], provenance=whole.provenance))


def test_a_users_groups_join_with_mirror_images(tiny_model):
    names = ["a", "b", None, "b", "", float("nan")]
    table = pd.DataFrame({**MIRRORS, **ANSWERS, "group": names})
    for pairs in (mp.Pairs(**MIRRORS, **ANSWERS, groups=names), mp.Pairs.read(table)):
        assert groups(tiny_model("llama"), pairs) == [0, 0, 1, 0, 0, 1]


def test_runs_that_were_paired_by_hand_are_grouped_too(tiny_model):
    base = mp.Run(tiny_model("llama"), mp.Prompts(MIRRORS["base"]))
    metric = mp.Metric(lambda x: x.norm(), mp.resid(1, -1))
    donor = base.on(MIRRORS["donor"]).edit(mp.patch(mp.resid(1, -1), 9))
    with pytest.warns(mp.MechplanWarning, match="3 group"):
        result = base.sweep(lambda i: mp.patch(mp.resid(i, -1), donor), {"i": [0]}, metric, donor=donor)
    assert result.provenance["groups"] == [0, 1, 2, 0, 1, 2]


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:The base scores")
def test_an_analysis_holds_out_whole_groups_and_warns_on_those(tiny_model):
    made = tiny.ragged_pairs(48)
    columns = [[row.content for row in side.rows] for side in (made.base, made.donor)]
    columns += [[row.columns[name] for row in made.base.rows] for name in ANSWERS]
    pairs = mp.Pairs(*columns, groups=[i % 12 for i in range(48)])
    with pytest.warns(mp.MechplanWarning, match="24 held-out pairs in 6 group"):
        report = mp.discover_circuit(tiny_model("llama"), pairs, steps=1, force=True)
    assert len({(int(name) - 1) % 12 for name in report.reported_pairs}) == 6


@given(st.lists(st.integers(0, 9), min_size=3, max_size=40).filter(lambda g: len(set(g)) >= 3), st.integers(0, 99))
def test_a_split_covers_everything_and_keeps_groups_whole(groups, seed):
    parts = split(groups, (0.7, 0.15, 0.15), seed)
    assert sorted(np.concatenate(parts)) == list(range(len(groups))) and all(map(len, parts))
    assert sum(len({groups[i] for i in part}) for part in parts) == len(set(groups))


def test_too_few_groups_says_how_many_more():
    with pytest.raises(mp.InputError, match="Add 1 more"):
        split(["a", "b", "a"], (1, 1, 1))
