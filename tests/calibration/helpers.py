"""Simulated predictions, and slow, plain definitions to check the product against."""

import dataclasses
import itertools
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import minimize_scalar
from scipy.special import log_softmax, softmax

from mitjax.calibration.assessment import Assessor
from mitjax.calibration.predictions import from_logits
from mitjax.reporting import findings, renderers

REAL = Path(__file__).parents[3] / "shared" / "data" / "predictions"
needs_real_predictions = pytest.mark.skipif(not REAL.is_dir(), reason="the real predictions are absent")


def simulate(rows=300, classes=4, *, seed=0, signal=2.0, sharpness=1.0):
    """Logits that are calibrated at T = sharpness. The labels are the same for every seed."""
    labels = np.random.default_rng(rows).integers(classes, size=rows)
    noise = np.random.default_rng(seed).standard_normal((rows, classes))
    return sharpness * signal * (signal * np.eye(classes)[labels] + noise), labels


def splits(rows=300, classes=4, *, seed=0, **recipe):
    test = simulate(rows, classes, seed=2 * seed, **recipe)
    val = simulate(rows // 2, classes, seed=2 * seed + 1, **recipe)
    return {"test_logits": test[0], "test_labels": test[1], "val_logits": val[0], "val_labels": val[1]}


def summarize(test_logits, test_labels, val_logits=(), val_labels=(), num_bins=15, class_names=None):
    val = from_logits(val_logits, val_labels) if len(val_labels) else None
    assessor = dataclasses.replace(Assessor.of(val, class_names), num_bins=num_bins)
    return assessor.assess(from_logits(test_logits, test_labels)).figures_json()


def printed_summary(summary):
    return renderers.terminal(findings.compose(summary, "the model"))


def words_of(summary):
    return " ".join(printed_summary(summary).split())


def plain_ece(logits, labels, num_bins=15):
    probabilities = softmax(np.asarray(logits, np.float64), axis=1)
    confidence, correct = probabilities.max(axis=1), probabilities.argmax(axis=1) == labels
    total = 0.0
    for low, high in itertools.pairwise(np.linspace(0, 1, num_bins + 1)):
        if (inside := (confidence > low) & (confidence <= high)).any():
            total += inside.mean() * abs(correct[inside].mean() - confidence[inside].mean())
    return total


def plain_nll(logits, labels):
    return -log_softmax(np.asarray(logits, np.float64), axis=1)[np.arange(len(labels)), labels].mean()


def plain_temperature(logits, labels):
    found = minimize_scalar(
        lambda log_t: plain_nll(logits / np.exp(log_t), labels), bounds=(-4, 4), options={"xatol": 1e-9}
    )
    return np.exp(found.x)


def rare_positives(rows=3000):
    """6% positives, and a model that was trained as if they were half."""
    random, data = np.random.default_rng(0), {}
    for split in ("test", "val"):
        labels = np.int64(random.random(rows) < 0.06)
        odds = 2 * random.standard_normal(rows) + 4 * labels - 2
        data |= {f"{split}_logits": np.c_[np.zeros(rows), odds], f"{split}_labels": labels}
    return data
