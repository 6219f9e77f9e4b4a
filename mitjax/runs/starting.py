"""Moved to `mitjax.runs.first_weights`."""

from mitjax.runs.first_weights import load_pretrained as load_pretrained
from mitjax.runs.first_weights import loader as loader
