"""The check of shapes, which runs under every other test, can fail."""

import numpy as np
import pytest
from shapes import ShapeError

from mechplan.core.intervals import is_binary
from mechplan.methods.handoff.heads import ranked


def test_a_wrong_number_of_axes_or_a_wrong_dtype_is_caught():
    assert ranked(np.ones((1, 2)), [3]) == [(3, 0), (3, 1)]
    with pytest.raises(ShapeError, match="ranked: scores"):
        ranked(np.ones((1, 2, 1)), [3])
    with pytest.raises(ShapeError, match="is_binary: values"):
        is_binary(np.ones(3, dtype=int))
