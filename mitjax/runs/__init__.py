"""Runs: from a config to a folder of results, and from that folder back to a model."""
