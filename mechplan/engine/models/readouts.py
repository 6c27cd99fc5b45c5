"""From a hook point's slice to a site's units, and back. Each way is tried on the model before it is relied on."""

from __future__ import annotations

import re
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from mechplan.core.errors import InputError, warn
from mechplan.core.sites import Site
from mechplan.core.units import UnitSite, units_of
from mechplan.engine.models.memory import is_out_of_memory
from mechplan.engine.models.points import Point
from mechplan.engine.models.trial import mismatch, some_tokens, try_out
from mechplan.engine.models.wiring import Wiring
from mechplan.engine.session import Session

PIECE_VALUES = 2**24  # of features at a time; a wide dictionary's are far more than the stream's

Flat = Float[Tensor, "token _unit"]


@dataclass(frozen=True)
class Readout:
    """`shape` is that of one position at the hook point. Of `width` units, `which` are the site's."""

    shape: tuple[int, ...]
    width: int
    which: tuple[int, ...] | None
    coder: Any = None

    @property
    def count(self) -> int:
        return self.width if self.which is None else len(self.which)

    def read(self, x: Tensor) -> Float[Tensor, "... unit"]:
        if self.coder is None:
            return self._picked(x)
        parts = [self._picked(self.coder.encode(some)) for some in self._pieces(x)]
        return torch.cat(parts).to(x.device, torch.float32).unflatten(0, self._leading(x))

    def write(self, x: Tensor, new: Float[Tensor, "... unit"]) -> Tensor:
        if self.coder is None:
            return self._put(x, new)
        pieces = self._pieces(x)
        changes = map(self._change, pieces, new.flatten(0, -2).split(len(pieces[0])))
        return x + torch.cat(list(changes)).to(x.device).reshape(x.shape)

    def _change(self, x: Tensor, new: Flat) -> Tensor:
        # Each decode follows an encode of its own, since a dictionary may keep its input's norm in between.
        before = self.coder.decode(self.coder.encode(x))
        return self.coder.decode(self._put(self.coder.encode(x), new)).float() - before.float()

    def _picked(self, units: Tensor) -> Tensor:
        return units if self.which is None else units[..., list(self.which)]

    def _put(self, units: Tensor, new: Tensor) -> Tensor:
        if self.which is None:
            return new.to(units)
        return units.index_copy(-1, torch.tensor(self.which, device=units.device), new.to(units))

    def _leading(self, x: Tensor) -> tuple[int, ...]:
        return x.shape[: x.ndim - len(self.shape)]

    def _pieces(self, x: Tensor) -> tuple[Tensor, ...]:
        return x.reshape(-1, *self.shape).split(max(1, PIECE_VALUES // self.width))


def readout(session: Session, site: Site) -> Readout | None:
    """None for a site that is a hook point's slice as it is."""
    if not isinstance(site, UnitSite):
        return None
    point = session.point(site)
    shape = point.slice_shape(site.heads, 0)
    if point.keyed:
        raise InputError(f'"{site.hook}" has a weight for each token, and so no fixed units. Use another site.')
    if site.units.kind == "token":
        return Readout(shape, session.survey.vocab, None, _Lens.checked(session))
    coder = _Dictionary(site.units.dictionary, session.adapter.device) if site.units.kind == "feature" else None
    width = shape[-1] if coder is None else coder.checked_width(site, shape)
    if site.units.which is not None and max(site.units.which) >= width:
        found = f"{width:,} {site.units.kind}s, and {max(site.units.which)} was asked for"
        raise InputError(f'"{site.hook}" has {found}. Count from 0.')
    return Readout(shape, width, site.units.which, coder)


def as_seen(point: Point, found: Readout | None) -> Point:
    """The hook point, with the shape that a user's edit or metric sees."""
    return point if found is None else replace(point, shape=(found.count,))


def axes_of(session: Session, site: Site) -> int:
    """How many one position's slice has."""
    return 1 if units_of(site) else len(session.point(site).shape)


class _Lens:
    def __init__(self, session: Session):
        self.session = session
        self.norm = Wiring(session).norm("ln_final")

    @classmethod
    def checked(cls, session: Session) -> _Lens:
        lens = cls(session)
        if session.once("lens", lens._error) > session.survey.precision.tolerance:
            raise InputError(
                "This model does more after its last layer than a norm and the unembedding, so it has no logit lens. "
                "Read resid(layer), and project it yourself."
            )
        return lens

    def _error(self) -> float:
        adapter = self.session.adapter
        last = self.session.point(Site("hook_resid_post", adapter.layers - 1)).name
        trial = try_out(adapter, some_tokens(adapter, 1), [last])
        return mismatch(self.encode(trial.seen[last][0]), trial.logits[0].float())

    def encode(self, x: Float[Tensor, "token width"]) -> Flat:
        return self.session.unembed(self.norm(x))


class _Dictionary:
    """A user's dictionary, given vectors on its own device and in its own dtype."""

    def __init__(self, dictionary: Any, device: torch.device):
        self.dictionary = dictionary
        weights = dictionary.parameters() if isinstance(dictionary, nn.Module) else vars(dictionary).values()
        weight = next((x for x in weights if isinstance(x, Tensor) and x.is_floating_point()), None)
        self.like = torch.empty(0, device=device) if weight is None else weight.new_empty(0).detach()
        self.decode = dictionary.decode

    def encode(self, x: Tensor) -> Flat:
        keeps_heads = getattr(self.dictionary, "hook_z_reshaping_mode", False)  # SAELens then joins them itself
        return self.dictionary.encode((x if keeps_heads else x.flatten(1)).to(self.like))

    @torch.no_grad()
    def checked_width(self, site: Site, shape: tuple[int, ...]) -> int:
        """How many features there are, once a few random vectors have gone through."""
        self._check_purpose(site)
        x = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0), device="cpu")
        x[1:] *= 30
        if self.like.dtype.itemsize < 4:
            warn("The dictionary is in half precision, which can round most of a small edit away. Use its .float().")
        together, alone = (self._tried(site, some) for some in (x, x[:1]))
        if mismatch(together[:1].float(), alone.float()) > max(1e-3, 8 * torch.finfo(alone.dtype).eps):
            raise InputError(
                "The dictionary's features for one token depend on the other tokens, as under BatchTopK in training, "
                "or on chance. Use its form for inference, in eval mode."
            )
        return together.shape[1]

    def _tried(self, site: Site, x: Tensor) -> Flat:
        where = f'At "{site.hook}" a position has shape {tuple(x.shape[1:])}, and the dictionary'
        try:
            found = self.encode(x)
            is_flat = isinstance(found, Tensor) and found.ndim == 2 and len(found) == len(x)
            decoded = self.decode(found) if is_flat else None
        except (RuntimeError, ValueError, TypeError) as error:
            if is_out_of_memory(error):
                raise
            raise InputError(f"{where} fails on it ({error}). Use the site that it was trained at.") from error
        if not isinstance(decoded, Tensor) or decoded.numel() != x.numel():
            raise InputError(
                f"{where} must encode (token, width) to (token, feature), and decode that to (token, width). "
                "Wrap it in an object whose encode and decode do."
            )
        return found

    def _check_purpose(self, site: Site) -> None:
        metadata = getattr(getattr(self.dictionary, "cfg", None), "metadata", None)
        if any("Transcoder" in kind.__name__ for kind in type(self.dictionary).__mro__):
            raise InputError(
                "A transcoder decodes to another place than it reads, so it is no dictionary of one site. "
                "Write an Edit at mlp_out() with run.at(mlp_in()) as its source."
            )
        trained_at = getattr(metadata, "hook_name", None)
        if isinstance(trained_at, str) and _usual_name(trained_at) != _usual_name(site.hook):
            warn(f'This dictionary was trained at "{trained_at}", and is used at "{site.hook}".')


_usual_name = partial(re.sub, r"(\d+)\.hook_resid_post$", lambda found: f"{int(found[1]) + 1}.hook_resid_pre")
