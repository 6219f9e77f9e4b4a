"""Prediction files. `cells` opens them, `meaning` decides what they hold, and `load` is the way in."""
