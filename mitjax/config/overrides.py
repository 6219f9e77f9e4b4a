"""Moved to `mitjax.config.loading`."""

from mitjax.config.loading import apply_override as apply_override
from mitjax.config.loading import split_overrides as split_overrides
