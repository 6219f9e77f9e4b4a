"""Moved to `mitjax.data.store`."""

from mitjax.data.store import SizeRange  # noqa: F401
