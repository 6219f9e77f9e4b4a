"""Prediction files: from bytes to arrays, and back. `load.load` is the way in."""
