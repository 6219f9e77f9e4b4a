"""Trains the cells of a sweep in other processes: on this machine, or on a Ray cluster."""
