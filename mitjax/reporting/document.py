"""Temporary: goes when its users have switched."""

from mitjax.reporting.sections import Panel as Plots  # noqa: F401
from mitjax.reporting.sweep_report import compose  # noqa: F401
