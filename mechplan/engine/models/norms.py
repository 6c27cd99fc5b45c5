"""A model's norms, in a form that attribution can take apart."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

Stream = Float[Tensor, "... width"]


@dataclass(frozen=True)
class Norm:
    """A layer norm, an RMS norm or none, in float32."""

    gain: Float[Tensor, "width"]
    bias: Float[Tensor, "width"]
    centres: bool
    eps: float
    divides: bool = True

    @classmethod
    def of(cls, module: Any, like: Tensor, eps: float) -> Norm:
        """Found from what the module does to a few vectors, so that no convention for its weights matters."""
        signs = torch.where(torch.arange(like.shape[-1], device=like.device) % 2 == 0, 64.0, -64.0)
        with torch.no_grad():
            given = torch.stack([0 * signs, signs.abs(), signs]).to(like)[None]
            found = given if module is None else module.forward(given)
        bias, flat, varied = found[0].float()
        if torch.equal(found, given):
            return cls(torch.ones_like(bias), bias, False, eps, divides=False)
        inner = getattr(module, "original_component", module)
        eps = float(getattr(inner, "eps", None) or getattr(inner, "variance_epsilon", None) or eps)
        bare = cls(torch.ones_like(bias), bias, bool((flat - bias).norm() < (varied - bias).norm() / 2), eps)
        return cls((varied - bias) / bare.unit(signs.to(bias)), bias, bare.centres, eps)

    def centred(self, x: Stream) -> Stream:
        x = x.to(self.gain)
        return x - x.mean(-1, keepdim=True) if self.centres else x

    def scale(self, x: Stream) -> Float[Tensor, "... 1"]:
        if not self.divides:
            return self.gain.new_ones(*x.shape[:-1], 1)
        return (self.centred(x).square().mean(-1, keepdim=True) + self.eps).sqrt()

    def unit(self, x: Stream) -> Stream:
        """The output before the gain and the bias."""
        if not self.divides:
            return x.to(self.gain, copy=True)
        normalise = torch.nn.functional.layer_norm if self.centres else torch.nn.functional.rms_norm
        return normalise(x.to(self.gain), x.shape[-1:], eps=self.eps)

    def __call__(self, x: Stream) -> Stream:
        return self.unit(x) * self.gain + self.bias

    def slope(self, x: Stream, change: Stream) -> Stream:
        """The Jacobian of `unit` at x, which is symmetric, times a vector."""
        change = self.centred(change)
        if not self.divides:
            return change
        unit = self.unit(x)
        return (change - unit * (unit * change).mean(-1, keepdim=True)) / self.scale(x)

    def held(self, x: Stream, direction: Stream) -> Stream:
        """The input direction that gives this output direction, with the scale held at its value for x."""
        return self.centred(direction.to(self.gain) * self.gain) / self.scale(x)
