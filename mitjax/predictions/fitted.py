"""Temporary: goes when its users have switched."""

# ruff: noqa: F401
from mitjax.predictions.fitted_calibrator import FittedCalibrator, fitted_on, load_calibrator, open_calibrator
