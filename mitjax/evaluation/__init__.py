"""Scores finished runs on other images: what `mitjax evaluate` does."""
