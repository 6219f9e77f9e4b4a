"""Temporary: goes when its users have switched."""

from mitjax.predictions.fitted_calibrator import ScoreFormat as Inputs  # noqa: F401
