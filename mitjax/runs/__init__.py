"""Runs: their folders, their identity, and the path from a config to results."""
