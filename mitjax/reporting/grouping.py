"""Temporary: goes when its users have switched."""

from mitjax.reporting.sections import make_sections  # noqa: F401
