"""Probes of activations: fitted by scikit-learn, and kept as plain arrays."""

from __future__ import annotations

import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from os import PathLike
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch
from jaxtyping import Float, Real
from numpy.typing import ArrayLike
from scipy.special import softmax
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.utils.class_weight import compute_sample_weight
from sklearn.utils.validation import has_fit_parameter

from mechplan.core.errors import InputError, brief
from mechplan.core.portable import Portable
from mechplan.core.sites import Site
from mechplan.core.store.folder import read_tensors, write_tensors
from mechplan.engine.models.identity import check_model, model_record
from mechplan.engine.run import Run

FORMAT_VERSION = 1
HIDDEN_UNITS = 128
_POOLS = {"last": lambda x: x[-1], "mean": lambda x: x.mean(0), "concat": lambda x: x}

Kind = Literal["linear", "mlp"]
Pool = Literal["last", "mean", "concat"]
Features = Real[np.ndarray, "example width"]


def read_features(run: Run, sites: Sequence[Site], pool: Pool = "last") -> Float[np.ndarray, "example site width"]:
    """Activations of a `run` at some `sites`, as a numpy array (example, site, width) to fit probes on.

    `pool` makes one vector of a site's positions: the "last", their "mean", or with "concat" all of them joined, which
    needs spans of one length. Only these vectors are kept in memory.

    >>> mp.read_features(base, [mp.resid(1), mp.resid(2)]).shape
    (24, 2, ...)
    """
    if pool not in _POOLS:
        raise InputError(f"pool is one of {', '.join(_POOLS)}: found {brief(pool)}.")
    rows: list[np.ndarray] = []
    pooled = run.download(*sites, reduce=lambda *slices: [_POOLS[pool](one).flatten() for one in slices])
    for example, vectors in zip(run.examples, pooled, strict=True):
        if len(widths := {len(vector) for vector in vectors} | {row.shape[1] for row in rows[:1]}) > 1:
            raise InputError(
                f"{example.where}: features differ in width ({sorted(widths)}). "
                'Use sites of one kind, and with pool="concat", spans of one length.'
            )
        rows.append(np.stack(vectors))
    return np.stack(rows)


@dataclass(frozen=True, eq=False, repr=False)
class Probe:
    """A fitted probe, from `Probe.fit` or `Probe.load`. It takes activations as they are, with no scaling.

    `weights` and `biases` have an array for each of its layers. `classes` lists the labels, or is None where it
    predicts a number. `provenance` records how it was fitted.

    >>> import numpy as np
    >>> probe = mp.Probe.fit(np.array([[0, 1], [1, 1], [4, 1], [5, 1]]), ["low", "low", "high", "high"])
    >>> probe.predict([[6, 1]]).tolist()
    ['high']
    >>> probe.direction("high")[0].item()  # all along the first feature
    1.0
    >>> probe.save("probe.safetensors")
    >>> mp.Probe.load("probe.safetensors")
    Probe(linear, 2 features, 2 classes)
    """

    weights: Sequence[Float[np.ndarray, "inputs outputs"]]
    biases: Sequence[Float[np.ndarray, "outputs"]]
    classes: Sequence[Any] | None
    provenance: Mapping[str, Any] = field(default_factory=dict)

    @classmethod
    def fit(
        cls,
        features: Features | torch.Tensor,
        labels: ArrayLike,
        *,
        kind: Kind = "linear",
        l2: float = 1.0,
        balanced: bool = False,
        sample_weight: ArrayLike | None = None,
        seed: int = 0,
    ) -> Probe:
        """A probe that predicts `labels` from `features`, which have a row for each example.

        Floats are numbers to predict, and any other labels are classes. The `kind` "linear" is ridge or logistic
        regression. "mlp" has a hidden layer, whose start `seed` draws: it can read more, and has no `direction`. `l2`
        is the penalty on the weights, after the features are standardised; raise it where examples are few.

        `sample_weight` weighs each example. `balanced` gives each class the same weight, after which scores are not
        calibrated probabilities. Nothing is held out: `sweep_probes` does that, with controls.
        """
        x, y = _matrix(features), np.asarray(labels)
        _check_fit(x, y, kind)
        numeric = y.dtype.kind == "f"
        weight = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight, dtype=float)
        if balanced and not numeric:
            weight = weight * compute_sample_weight("balanced", y)
        centre, scale = x.mean(0), x.std(0)
        # A feature that is constant but for rounding must not be blown up into a signal.
        scale = np.where(scale > 1e-6 * np.abs(x).max(initial=0) + 1e-12, scale, np.inf)
        classes, target = (None, (y - y.mean()) / (y.std() or 1)) if numeric else np.unique(y, return_inverse=True)
        weights, biases = _layers(_fitted((x - centre) / scale, target, weight, kind, l2, numeric, seed))
        biases[0] = biases[0] - (centre / scale) @ weights[0]
        weights[0] = weights[0] / scale[:, None]
        if numeric:
            weights[-1], biases[-1] = weights[-1] * y.std(), biases[-1] * y.std() + y.mean()
        elif weights[-1].shape[1] == 1:  # two classes share one logit
            weights[-1], biases[-1] = weights[-1] * [-0.5, 0.5], biases[-1] * [-0.5, 0.5]
        return cls(
            weights, biases, None if classes is None else classes.tolist(), {"kind": kind, "l2": l2, "seed": seed}
        )

    def _outputs(self, features: ArrayLike | torch.Tensor) -> Float[np.ndarray, "example outputs"]:
        x = _matrix(features)
        if x.shape[1] != len(self.weights[0]):
            raise InputError(f"This probe reads {len(self.weights[0])} features: found {x.shape[1]}. Use its own site.")
        for weight, bias in zip(self.weights[:-1], self.biases, strict=False):
            x = np.maximum(x @ weight + bias, 0)
        return x @ self.weights[-1] + self.biases[-1]

    def probabilities(self, features: ArrayLike | torch.Tensor) -> Float[np.ndarray, "example class"]:
        """For each row of `features`, the probability of each of `classes`."""
        if self.classes is None:
            raise InputError("This probe predicts a number, and has no probabilities. Use predict.")
        return softmax(self._outputs(features), axis=1)

    def predict(self, features: ArrayLike | torch.Tensor) -> np.ndarray:
        """For each row of `features`, the likeliest class, or the predicted number."""
        outputs = self._outputs(features)
        return outputs[:, 0] if self.classes is None else np.asarray(self.classes)[outputs.argmax(1)]

    def direction(self, label: Any = None) -> Float[torch.Tensor, "width"]:
        """A linear probe's unit vector that raises the class `label` over the others, or raises the number.

        With two classes, the default is the second. The vector is among raw activations, so it suits `steer`. It lies
        on the CPU, and can be used as it is with activations on any device.
        """
        if len(self.weights) > 1:
            raise InputError('Only a linear probe has a direction. Fit one with kind="linear".')
        weight = self.weights[0]
        if self.classes is None or (label is None and len(self.classes) == 2):
            vector = weight[:, -1]
        elif label in self.classes:
            vector = weight[:, list(self.classes).index(label)] - weight.mean(1)
        else:
            raise InputError(f"Name one of this probe's classes, {brief(self.classes)}: found {brief(label)}.")
        unit = torch.nn.functional.normalize(torch.tensor(vector, dtype=torch.float32), dim=0)
        return unit.as_subclass(Portable)

    def save(self, path: str | PathLike[str], *, model: Any = None) -> None:
        """Write one safetensors file at `path`. With `model`, it records whose activations the probe reads."""
        probe = self if model is None else replace(self, provenance={**self.provenance, **model_record(model)})
        write_tensors(Path(path), probe.as_record(), FORMAT_VERSION)

    @classmethod
    def load(cls, path: str | PathLike[str], *, model: Any = None) -> Probe:
        """The probe that was saved at `path`. With `model`, one that was saved for another model is refused."""
        record = read_tensors(Path(path), FORMAT_VERSION)
        if "about" not in record:
            raise InputError(f"{path} is not a saved probe. Give the file that Probe.save wrote.")
        probe = cls.from_record(record)
        if model is not None:
            check_model(probe.provenance, model, str(path))
        return probe

    def as_record(self, prefix: str = "") -> dict[str, Any]:
        """The probe as a dict of arrays and plain values, to save yourself. A `prefix` lets one dict hold several."""
        about = {"layers": len(self.weights), "classes": self.classes, "provenance": self.provenance}
        weights = {f"{prefix}weight{i}": weight for i, weight in enumerate(self.weights)}
        biases = {f"{prefix}bias{i}": bias for i, bias in enumerate(self.biases)}
        return {f"{prefix}about": about, **weights, **biases}

    @classmethod
    def from_record(cls, record: Mapping[str, Any], prefix: str = "") -> Probe:
        """The probe that `as_record` put in `record` under `prefix`."""
        about = record[f"{prefix}about"]
        weights = [record[f"{prefix}weight{i}"] for i in range(about["layers"])]
        biases = [record[f"{prefix}bias{i}"] for i in range(about["layers"])]
        return cls(weights, biases, about["classes"], about["provenance"])

    def __repr__(self) -> str:
        target = "a number" if self.classes is None else f"{len(self.classes)} classes"
        return f"Probe({'linear' if len(self.weights) == 1 else 'mlp'}, {len(self.weights[0])} features, {target})"


def _matrix(features: Any) -> Features:
    array = features.detach().cpu().double().numpy() if isinstance(features, torch.Tensor) else features
    array = np.atleast_2d(np.asarray(array, dtype=float))
    return array.reshape(len(array), int(np.prod(array.shape[1:])))


def _check_fit(x: Features, y: np.ndarray, kind: str) -> None:
    if kind not in ("linear", "mlp"):
        raise InputError(f'kind is "linear" or "mlp": found {brief(kind)}.')
    if y.shape != (len(x),):
        raise InputError(f"Found labels of shape {y.shape} for {len(x)} examples. Give one label for each.")
    if not np.isfinite(x).all() or (y.dtype.kind == "f" and not np.isfinite(y).all()):
        raise InputError("The features or the labels hold NaN or infinity. Leave those examples out.")
    if len(values := set(y.tolist())) < 2:
        raise InputError(f"The labels to fit are all {brief(values)}. A probe needs examples of two or more values.")


def _fitted(x: Features, y: np.ndarray, weight: np.ndarray, kind: str, l2: float, numeric: bool, seed: int) -> Any:
    if kind == "linear":
        model = Ridge(alpha=l2) if numeric else LogisticRegression(C=1 / l2, max_iter=300)
    else:
        network = MLPRegressor if numeric else MLPClassifier
        model = network(
            hidden_layer_sizes=[HIDDEN_UNITS],
            alpha=0.1 * l2,
            learning_rate_init=3e-3,
            tol=1e-3,
            random_state=seed % 2**32,
        )
    with warnings.catch_warnings():
        # A probe is judged on held-out examples, however far its solver got.
        warnings.simplefilter("ignore", ConvergenceWarning)
        warnings.filterwarnings("ignore", "The number of unique classes")
        if has_fit_parameter(model, "sample_weight"):
            return model.fit(x, y, sample_weight=weight)
        rows = _in_proportion(weight)
        return model.fit(x[rows], y[rows])


def _in_proportion(weight: Float[np.ndarray, "example"]) -> np.ndarray:
    """As many rows, each repeated by its weight, for the MLPs of scikit-learn before 1.7. Equal weights keep each."""
    steps = (np.arange(len(weight)) + 0.5) / len(weight)
    return np.searchsorted(np.cumsum(weight) / weight.sum(), steps)


def _layers(model: Any) -> tuple[list[np.ndarray], list[np.ndarray]]:
    if hasattr(model, "coefs_"):
        return list(model.coefs_), list(model.intercepts_)
    return [np.atleast_2d(model.coef_).T], [np.atleast_1d(model.intercept_)]
