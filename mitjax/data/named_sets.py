"""Moved to `evaluation_set`."""

from mitjax.data.evaluation_set import ImageSet, open_set  # noqa: F401
