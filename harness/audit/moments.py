"""Running estimates of variance and bias, which keep no sample vectors."""

import numpy as np
import torch
from scipy.stats import t as student_t
from torch import Tensor

CONFIDENCE = 0.95
# A relative variance below this is float32 rounding.
ROUNDING_VARIANCE = 1e-8


def estimate_mean(samples: np.ndarray, confidence: float = CONFIDENCE) -> tuple[float, float]:
    """Return the mean, and the half-width of its Student's t interval."""
    count = len(samples)
    quantile = student_t.ppf((1 + confidence) / 2, count - 1)
    return float(samples.mean()), float(quantile * samples.std(ddof=1) / count**0.5)


class RunningVariance:
    """The total variance of a random vector, in units of `scale`.

    Each of Welford's increments is an unbiased sample of the variance, and their mean is the
    sample variance. So they give it a confidence interval, and can be paired between methods.
    """

    def __init__(self, scale: float) -> None:
        self.samples: list[float] = []
        self._scale, self._count, self._mean = scale, 0, torch.zeros(())

    def add(self, vector: Tensor) -> None:
        self._count += 1
        delta = vector - self._mean
        self._mean = self._mean + delta / self._count
        if self._count > 1:
            self.samples.append(float(delta @ delta) * (1 - 1 / self._count) / self._scale)

    def estimate(self) -> tuple[float, float]:
        """Return the variance, and the half-width of its confidence interval."""
        variance, margin = estimate_mean(np.array(self.samples))
        return (0.0, 0.0) if variance < ROUNDING_VARIANCE else (variance, margin)

    def estimate_bias(self) -> float:
        """Return the norm of the mean, less what the variance adds to its square."""
        squared = float(self._mean @ self._mean) / self._scale - self.estimate()[0] / self._count
        return 0.0 if squared < ROUNDING_VARIANCE else squared**0.5


class RowErrors:
    """The bias and variance of estimates of some rows of `exact`, relative to their squared sum."""

    def __init__(self, exact: Tensor) -> None:
        self._exact = exact.cpu().double()
        self._sums = torch.zeros_like(self._exact)
        self._counts, self._squares = torch.zeros(2, len(exact), dtype=torch.float64)

    def add(self, rows: Tensor, estimates: Tensor) -> None:
        """Add one draw. A row that it repeats counts once, since the repeats are dependent."""
        unique_rows, indices = map(torch.from_numpy, np.unique(rows.cpu(), return_index=True))
        errors = estimates.cpu()[indices].double() - self._exact[unique_rows]
        self._sums.index_add_(0, unique_rows, errors)
        self._counts[unique_rows] += 1
        self._squares.index_add_(0, unique_rows, errors.square().sum(1))

    def estimate(self) -> tuple[float, float]:
        """Return the bias and the variance."""
        # The product of two draws' errors has the squared bias as its mean.
        num_pairs = self._counts * (self._counts - 1)
        is_paired = num_pairs > 0
        scale = self._exact[is_paired].square().sum()
        products = (self._sums.square().sum(1) - self._squares) / num_pairs
        squared_error = (self._squares / self._counts)[is_paired].sum() / scale
        squared_bias = (products[is_paired].sum() / scale).clamp(min=0).minimum(squared_error)
        return float(squared_bias.sqrt()), float(squared_error - squared_bias)
