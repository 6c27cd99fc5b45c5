"""Beliefs decoded from activations, each by probes that never saw the decision's state."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from functools import partial

import numpy as np
from jaxtyping import Float, Int, Real
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from mechplan import Probe

FOLDS = 5
SHARPNESS = (0.01, 10.0)  # the bounds of 1 / temperature
NEVER = -1  # the fold of a state that can't be held out

Factors = Mapping[str, Int[np.ndarray, "state"]]  # each state's class, counted from 0
Marginals = dict[str, Float[np.ndarray, "_visit _class"]]
Reader = Callable[[np.ndarray, np.ndarray, np.ndarray], Float[np.ndarray, "decision class"]]


def state_folds(factors: Factors, visited: Int[np.ndarray, "decision"], seed: int = 0) -> Int[np.ndarray, "state"]:
    """The fold in which each state is held out. Every class that was visited stays in every training set."""
    table, seen = np.stack(list(factors.values()), axis=1), np.unique(visited)
    folds = np.full(len(table), NEVER)
    for state in np.random.default_rng(seed).permutation(seen):
        others = seen[seen != state]
        for fold in sorted(range(FOLDS), key=lambda fold: (folds == fold).sum()):
            if (table[others[folds[others] != fold]] == table[state]).any(0).all():
                folds[state] = fold
                break
    return folds


def decode(
    activations: Real[np.ndarray, "decision feature"],
    visited: Int[np.ndarray, "decision"],
    factors: Factors,
    folds: Int[np.ndarray, "state"],
    seed: int = 0,
    calibrate: bool = True,
) -> Marginals:
    """Each factor's probabilities, from an MLP where it has over two classes. NaN where never held out."""
    reader = partial(_probed, activations, seed)
    found = {name: _held_out(reader, classes, visited, folds) for name, classes in factors.items()}
    if not calibrate:
        return found
    return {name: _calibrated(found[name], classes[visited], folds[visited]) for name, classes in factors.items()}


def blind(visited: Int[np.ndarray, "decision"], factors: Factors, folds: Int[np.ndarray, "state"]) -> Marginals:
    """The control: what `decode` could say without activations, from each class's frequency in training."""
    return {name: _held_out(_frequencies, classes, visited, folds) for name, classes in factors.items()}


def joint(marginals: Marginals, factors: Factors) -> Float[np.ndarray, "decision state"]:
    """The product of the factors' probabilities, renormalised over the reachable states."""
    product = np.prod([marginals[name][:, classes] for name, classes in factors.items()], axis=0)
    total = product.sum(-1, keepdims=True)
    return product / np.where(total > 0, total, np.nan)


def _held_out(
    reader: Reader,
    classes: Int[np.ndarray, "state"],
    visited: Int[np.ndarray, "decision"],
    folds: Int[np.ndarray, "state"],
) -> Float[np.ndarray, "decision class"]:
    labels, fold_of = classes[visited], folds[visited]
    found = np.full((len(visited), classes.max() + 1), np.nan)
    for fold in np.unique(fold_of[fold_of != NEVER]):
        test, train = np.flatnonzero(fold_of == fold), np.flatnonzero(fold_of != fold)
        seen = np.unique(labels[train])
        found[test] = 0
        found[np.ix_(test, seen)] = reader(labels[train], train, test) if len(seen) > 1 else 1
    return found


def _calibrated(
    probabilities: Float[np.ndarray, "decision class"],
    labels: Int[np.ndarray, "decision"],
    fold_of: Int[np.ndarray, "decision"],
) -> Float[np.ndarray, "decision class"]:
    """Each fold at the temperature that best predicts the other folds' labels.

    An overconfident probe would pass off ignorance as gap, and a timid one knowledge as information.
    """
    possible = np.isin(np.arange(probabilities.shape[1]), labels)
    logs, found = np.where(possible, np.log(np.maximum(probabilities, 1e-300)), -np.inf), probabilities.copy()
    for fold in np.unique(fold_of[fold_of != NEVER]):
        test, others = fold_of == fold, (fold_of != fold) & (fold_of != NEVER)
        if others.any():
            best = minimize_scalar(_surprise, bounds=SHARPNESS, args=(logs[others], labels[others]), method="bounded")
            found[test] = softmax(best.x * logs[test], axis=-1)
    return found


def _surprise(sharpness: float, logs: Float[np.ndarray, "decision class"], labels: np.ndarray) -> float:
    return float(-log_softmax(sharpness * logs, axis=-1)[np.arange(len(labels)), labels].mean())


def _probed(activations: np.ndarray, seed: int, labels: np.ndarray, train: np.ndarray, test: np.ndarray) -> np.ndarray:
    probe = Probe.fit(activations[train], labels, kind="mlp" if len(set(labels)) > 2 else "linear", seed=seed)
    return probe.probabilities(activations[test])


def _frequencies(labels: np.ndarray, train: np.ndarray, test: np.ndarray) -> np.ndarray:
    return np.unique(labels, return_counts=True)[1] / len(labels)
