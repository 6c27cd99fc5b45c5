"""Vectors that are patched in or added, known to within float32's rounding.

Another machine gives a mean or a steering vector other last bits. Those move a result no more than that
machine's own arithmetic does, so they make no different run. A few random projections show how far two vectors are.
"""

from __future__ import annotations

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from jaxtyping import Float

TOLERANCE = 1e-5  # root mean square, as a share of each entry or of a typical one
PROJECTIONS = 8
MOST_ENTRIES = 2**18


class Vectors:
    """`sketches` holds, by digest, a shape and then a few numbers. With `learning`, new vectors are added."""

    def __init__(self, sketches: dict[str, Any] | None = None, learning: bool = False):
        self.sketches = sketches or {}
        self.learning = learning

    def known_as(self, tensor: torch.Tensor, digest: str) -> str:
        """The digest of the known vector that is nearest, if only rounding parts them. Else the vector's own."""
        if digest in self.sketches or not (self.learning or self.sketches) or (own := _sketch(tensor)) is None:
            return digest
        shape = list(tensor.shape)
        if self.learning:
            self.sketches[digest] = [shape, own.tolist()]
            return digest
        alike = {known: sketch for known, (theirs, sketch) in self.sketches.items() if theirs == shape}
        differences = np.array(list(alike.values())).reshape(-1, len(own)) - own
        distances = np.maximum(np.abs(differences[:, 0]), np.sqrt(np.square(differences[:, 1:]).mean(1)))
        return list(alike)[distances.argmin()] if alike and distances.min() <= TOLERANCE else digest


def _sketch(tensor: torch.Tensor) -> Float[np.ndarray, "number"] | None:
    if not tensor.is_floating_point() or tensor.numel() > MOST_ENTRIES:
        return None
    entries = tensor.detach().cpu().double().numpy().ravel()
    if not entries.any() or not np.isfinite(entries).all():
        return None
    typical = np.median(np.abs(entries[entries != 0]))
    squashed = np.arcsinh(entries / typical)  # or one huge entry would hide a change in the rest
    return np.array([np.log(typical), *_directions(len(entries)) @ squashed])


@lru_cache(maxsize=4)
def _directions(size: int) -> Float[np.ndarray, "projection entry"]:
    # The legacy generator's numbers are the same in every version of numpy.
    return np.random.RandomState(0).standard_normal((PROJECTIONS, size)) / np.sqrt(size)
