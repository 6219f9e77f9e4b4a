"""Temporary: goes when its users have switched."""

from mitjax.reporting.renderers import html as page  # noqa: F401
from mitjax.reporting.renderers import latex, markdown  # noqa: F401
