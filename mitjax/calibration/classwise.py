"""Bins of each class's probability: class-wise ECE (Kull et al., 2019), and what chance alone gives."""

from typing import NamedTuple

import numpy as np

from mitjax.calibration.bins import equal_width_bins


class ClassBins(NamedTuple):
    """[classes, bins]: the rows in that bin, the sum of their probabilities, and those of that class."""

    rows: np.ndarray
    claimed: np.ndarray
    hits: np.ndarray

    @classmethod
    def empty(cls, num_classes: int, num_bins: int) -> "ClassBins":
        return cls(*np.zeros((3, num_classes, num_bins)))

    def add(self, probabilities: np.ndarray, labels: np.ndarray) -> None:
        num_classes, num_bins = self.rows.shape
        self.rows[:, 0] += len(labels)
        self.claimed[:, 0] += probabilities.sum(axis=0)
        self.hits[:, 0] += np.bincount(labels, minlength=num_classes)
        # Only a few classes of a row can be past the first bin, so they are moved out of it one by one.
        rows, classes = np.divmod(np.flatnonzero(probabilities > 1 / num_bins), num_classes)
        values = np.minimum(probabilities[rows, classes], 1)
        bins = equal_width_bins(values, num_bins)
        for totals, amounts in zip(self, (1.0, values, 1.0 * (labels[rows] == classes)), strict=True):
            np.subtract.at(totals[:, 0], classes, amounts)
            np.add.at(totals.reshape(-1), classes * num_bins + bins, amounts)

    def errors(self) -> np.ndarray:
        """Each class's ECE."""
        return np.abs(self.hits - self.claimed).sum(axis=1) / self.rows[0].sum()

    def floors(self) -> np.ndarray:
        """Each class's mean ECE if it were calibrated, by De Moivre's mean deviation of a binomial count."""
        from scipy.special import gammaln, xlog1py, xlogy  # Slow to import.

        n = np.maximum(self.rows, 1)
        p = np.clip(self.claimed / n, 0, 1) * (self.rows > 0)
        k = np.minimum(np.floor(n * p) + 1, n)
        logs = gammaln(n + 1) - gammaln(k) - gammaln(n - k + 1) + xlogy(k, p) + xlog1py(n - k + 1, -p)
        return 2 * np.exp(logs).sum(axis=1) / self.rows[0].sum()
