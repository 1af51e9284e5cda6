"""A sequential test of "these deviations have mean zero" that needs no variance estimate.

Under the null hypothesis ∏ (1 + λ d) over the deviations d is a martingale, so it ever reaches
1 / α with probability at most α (a test by betting). Where d ≥ -b and λ b < 1,

    log (1 + λ d) ≥ λ d - ψ(λ b) d² / b²,  with ψ(x) = -log (1 - x) - x,

so Σ d and Σ d² bound the martingale from below. Testing every other mean likewise gives a
confidence interval. The right side falls as b grows, so a bound that is raised later stays valid.
"""

import numpy as np

# The values of λ b.
BET_FRACTIONS = 0.9 / 2 ** np.arange(12)


class SequentialTest:
    """Tests some statistics, one per column, which share the false-alarm rate `alpha`.

    Each draw gives a statistic's deviation, and its mass: the exact value that it deviates from,
    or 0 where it is absent. Biases are relative to that mass. The first round is a pilot, which
    sets the units and the bounds and is not tested.
    """

    def __init__(self, deviations: np.ndarray, masses: np.ndarray, alpha: float) -> None:
        largest = masses.max(0)
        self._is_present = largest > 0
        self._unit = np.where(self._is_present, largest, np.inf)
        self._log_threshold = np.log(2 * len(BET_FRACTIONS) * max(len(largest), 1) / alpha)
        self._sum, self._squares, self._mass = np.zeros((3, len(largest)))
        # How far below and above zero a deviation is assumed to lie.
        self._bounds = _compute_bounds(deviations / self._unit)
        self._is_bound_valid = np.zeros(2, dtype=bool)

    def add(self, deviations: np.ndarray, masses: np.ndarray) -> None:
        deviations = deviations / self._unit
        self._sum += deviations.sum(0)
        self._squares += (deviations**2).sum(0)
        self._mass += masses.sum(0) / self._unit
        # A round that exceeds a bound suspends that side until a round stays within the new one.
        self._is_bound_valid = _get_extremes(deviations) <= self._bounds
        self._bounds = np.maximum(self._bounds, _compute_bounds(deviations))

    @property
    def bias(self) -> np.ndarray:
        return self._sum / np.maximum(self._mass, 1e-300)

    @property
    def margins(self) -> np.ndarray:
        """How far below (row 0) and above (row 1) `bias` the true bias may be."""
        margins = np.full((2, len(self._sum)), np.inf)
        is_drawn = self._mass > 0
        for side in np.flatnonzero(self._is_bound_valid):
            bound = self._bounds[side]
            lambdas = BET_FRACTIONS[:, None] / bound
            penalty = (-np.log1p(-BET_FRACTIONS) - BET_FRACTIONS)[:, None] / bound**2
            slack = (penalty * self._squares[is_drawn] + self._log_threshold) / lambdas
            margins[side, is_drawn] = slack.min(0) / self._mass[is_drawn]
        return margins

    @property
    def evidence(self) -> np.ndarray:
        """Each bias in units of its margin. Above 1 it refutes the claim."""
        below, above = self.margins
        return np.maximum(self.bias / below, -self.bias / above)

    @property
    def detectable_bias(self) -> float:
        """The largest bias, in any statistic that occurs, that the draws do not rule out."""
        below, above = self.margins
        limits = np.maximum(self.bias + above, below - self.bias)[self._is_present]
        return float(limits.max()) if len(limits) else np.inf


def _compute_bounds(deviations: np.ndarray) -> np.ndarray:
    # At least 1, which is the deviation of a weight of zero.
    return np.maximum(2 * _get_extremes(deviations), 1.0)


def _get_extremes(deviations: np.ndarray) -> np.ndarray:
    return np.array([-deviations.min(initial=0), deviations.max(initial=0)])
