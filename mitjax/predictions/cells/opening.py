"""Temporary: goes when its users have switched."""

from mitjax.predictions.file_types import is_frame, is_path  # noqa: F401
