"""ECE as a JAX function."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from mitjax.calibration import bins, checks
from mitjax.calibration.predictions import from_logits


def expected_calibration_error(logits: ArrayLike, labels: ArrayLike, num_bins: int = 15) -> jax.Array:
    """The top-label ECE, as a fraction, over `num_bins` equal-width bins (low, high] of confidence.

    `logits` is [examples, classes] and `labels` is [examples]. For probabilities, pass their logarithm.

    Works under `jit`, with `num_bins` static, and under `vmap`. NaN logits or a label out of range raise a
    ValueError that names the row; traced values cannot raise, so there the result is NaN.
    """
    checks.check_num_bins(num_bins)
    if isinstance(logits, jax.core.Tracer) or isinstance(labels, jax.core.Tracer):
        return _traced_ece(jnp.asarray(logits), jnp.asarray(labels), num_bins)
    predictions = from_logits(logits, labels)
    checks.warn_of_probabilities(logits)
    return jnp.asarray(bins.ece(predictions.confidence, predictions.correct, num_bins))


def _traced_ece(logits: jax.Array, labels: jax.Array, num_bins: int) -> jax.Array:
    if labels.ndim == 2 and labels.shape == logits.shape:
        is_one_hot = (jnp.count_nonzero(labels, axis=1) == 1) & (labels.max(axis=1) == 1)
        labels = jnp.where(is_one_hot, labels.argmax(axis=1), -1)
    elif labels.shape[1:] == (1,):
        labels = labels[:, 0]
    checks.check_shapes(logits.shape, labels.shape)
    labels = labels.astype(jnp.promote_types(labels.dtype, jnp.float32))
    logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))

    confidence = jax.nn.softmax(logits).max(axis=1)
    residuals = (logits.argmax(axis=1) == labels) - confidence
    bin_index = ((confidence - bins.EDGE_TOLERANCE) * num_bins).astype(jnp.int32)
    # A masked sum, since a scatter adds its terms one by one and loses digits over many rows.
    in_bin = bin_index[None, :] == jnp.arange(num_bins)[:, None]
    error = jnp.abs(jnp.where(in_bin, residuals[None, :], 0).sum(axis=1)).sum() / len(labels)

    is_valid = (labels >= 0) & (labels < logits.shape[1]) & (labels % 1 == 0) & jnp.isfinite(confidence)
    return jnp.where(is_valid.all(), error, jnp.nan)
