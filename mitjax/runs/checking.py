"""Moved to `mitjax.runs.final_config`."""

from mitjax.runs.final_config import checked as checked
