"""Temporary: goes when its users have switched."""

# ruff: noqa: F401
from mitjax.predictions.file_types import FileOrArrays as Source
from mitjax.predictions.file_types import as_path, is_path
from mitjax.predictions.question import Hints
from mitjax.predictions.reader import load
