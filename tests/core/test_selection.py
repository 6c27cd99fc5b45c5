import numpy as np
import pandas as pd
import pytest
import tiny
import torch
import xarray as xr
from hypothesis import given
from hypothesis import strategies as st

import mechplan as mp

KINDS = [list, tuple, iter, np.array, torch.tensor, pd.Series, pd.array, pd.Index, xr.DataArray]
KINDS += [lambda x: list(np.array(x)), lambda x: list(torch.tensor(x)), lambda x: list(xr.DataArray(x))]
PAIRS = tiny.ragged_pairs(6)
IDS = np.array([row.id for row in PAIRS.base.rows])


def ids(prompts):
    return [row.id for row in prompts.rows]


@given(st.lists(st.booleans(), min_size=6, max_size=6).filter(any) | st.lists(st.integers(-6, 5), min_size=1))
def test_masks_and_numbers_select_as_in_numpy(which):
    for kind in KINDS:
        chosen = PAIRS[kind(which)]
        assert ids(chosen.base) == ids(chosen.donor) == ids(PAIRS.base[kind(which)]) == IDS[which].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_a_mask_cuts_a_run_its_sources_and_a_metric_alike(kind, tiny_model):
    base, donor = tiny.runs(tiny_model("llama"))
    run = base.edit(mp.patch(mp.resid(1, "source"), donor))
    metric = mp.Metric(lambda a, b, c: (a - b - c).norm(), mp.logits(), donor.at(mp.logits()), base.at(mp.logits()))
    mask = [False, False, True]
    found = run.subset(kind(mask)).measure(metric.subset(kind(mask))).values
    assert found.example.values.tolist() == ["3"]
    np.testing.assert_allclose(found, run.measure(metric).values[mask], rtol=1e-4)


@pytest.mark.parametrize(
    ("which", "message"),
    [
        ([True, False], "2 entries for 6 examples"),
        (np.zeros(6, dtype=bool), "none of the 6"),
        ([], "none of the 6"),
        (slice(9, None), "none of the 6"),
        (6, "no example 6"),
        ([0, -7], "no example -7"),
        (True, "found True"),
        ([0, True], "found True"),
        (np.array([0.0, 1.0]), "found 0.0"),
        ("base", "found 'base'"),
        (None, "found None"),
        (np.ones((6, 1), dtype=bool), "flat mask"),
        (pd.array([True, None] * 3), "whole numbers"),
        (slice("a", None), "A slice takes whole numbers"),
    ],
)
def test_a_bad_selection_is_refused(which, message, tiny_model):
    run = mp.Run(tiny_model("llama"), PAIRS.base)
    for select in (PAIRS.__getitem__, PAIRS.base.__getitem__, run.subset, mp.kl(run).subset):
        with pytest.raises(mp.InputError, match=message):
            select(which)


def test_a_loop_over_pairs_ends():
    assert [ids(pair.base) for pair in PAIRS] == IDS[:, None].tolist()
