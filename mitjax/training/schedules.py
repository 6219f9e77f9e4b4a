"""Moved to `mitjax.training.optimizers`."""

from mitjax.training.optimizers import make_schedule as make_schedule
