"""Confidence intervals, and how well scores tell right from wrong."""

import math
from collections.abc import Sequence
from statistics import NormalDist

import numpy as np

_Z = NormalDist().inv_cdf(0.975)
_CALIBRATION_BINS = 10


def accuracy_interval(right: Sequence[bool]) -> tuple[float, float]:
    """Wilson's 95% interval."""
    count, hits = len(right), sum(right)
    centre = (hits + _Z**2 / 2) / (count + _Z**2)
    margin = _Z * math.sqrt(hits * (count - hits) / count + _Z**2 / 4) / (count + _Z**2)
    return centre - margin if hits else 0.0, centre + margin if hits < count else 1.0


def paired_difference(right: Sequence[bool], baseline: Sequence[bool]) -> tuple[float, tuple[float, float]]:
    """The gain in accuracy on the same problems, and its 95% interval by Agresti and Min's method.

    That adds half a problem to each cell of the two-by-two table, so few changes don't look like certainty.
    """
    changes = [ours - theirs for ours, theirs in zip(right, baseline, strict=True)]
    count, net, num_changed = len(changes) + 2, sum(changes), sum(map(abs, changes)) + 1
    margin = _Z * math.sqrt(num_changed - net**2 / count) / count
    return net / len(changes), (max(-1.0, net / count - margin), min(1.0, net / count + margin))


def verifier_quality(scores: Sequence[float], right: Sequence[bool]) -> dict[str, float | None]:
    """F1 with "right" as the positive class and 0.5 as the cut, ROC AUC, and expected calibration error.

    A measure that these labels leave undefined is None.
    """
    belief, truth = np.asarray(scores, dtype=float), np.asarray(right, dtype=bool)
    accepted = belief > 0.5
    f1 = float(2 * (accepted & truth).sum() / (accepted.sum() + truth.sum())) if truth.any() else None

    wrong = np.sort(belief[~truth])
    # Taking both sides counts a tie as half a win.
    wins = (wrong.searchsorted(belief[truth], "left") + wrong.searchsorted(belief[truth], "right")).sum() / 2
    num_pairs = truth.sum() * len(wrong)

    gaps, _ = np.histogram(belief, _CALIBRATION_BINS, (0, 1), weights=belief - truth)
    return {
        "right": float(truth.mean()),
        "f1": f1,
        "auc": float(wins / num_pairs) if num_pairs else None,
        "calibration_error": float(np.abs(gaps).sum() / len(belief)),
    }
