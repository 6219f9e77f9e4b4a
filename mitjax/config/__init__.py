"""Configs: their keys, types and ranges, and how they are loaded. Nothing here reads data or weights."""
