"""Comparing what two devices give, whatever its form."""

from collections.abc import Mapping

import numpy as np
import torch

import mechplan as mp

# Where it ran and how finely it rounds; and sentences, in which a figure may be rounded either way.
MAY_DIFFER = {"device", "noise_floor", "finding"}


def leaves(found, path=""):
    """Every array, number and text in a result, a report or any nest of them, under its path."""
    if isinstance(found, mp.Report):
        found = {"summary": found.summary, "results": found.results}
    elif isinstance(found, mp.Result):
        found = {"values": found.values, "base": found.base, "donor": found.donor}
    elif isinstance(found, list | tuple):
        found = dict(enumerate(found))
    if not isinstance(found, Mapping):
        return {path: np.asarray(found.cpu() if isinstance(found, torch.Tensor) else found)}
    parts = [leaves(part, f"{path}/{name}") for name, part in found.items() if name not in MAY_DIFFER]
    return {name: leaf for part in parts for name, leaf in part.items()}


def assert_same(found, expected, tolerance=1e-4):
    found, expected = leaves(found), leaves(expected)
    assert expected and found.keys() == expected.keys()
    for path, leaf in expected.items():
        if leaf.dtype.kind == "f":
            np.testing.assert_allclose(found[path], leaf, rtol=10 * tolerance, atol=tolerance, err_msg=path)
        else:
            np.testing.assert_array_equal(found[path], leaf, err_msg=path)
