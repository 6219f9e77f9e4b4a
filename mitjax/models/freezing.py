"""Moved to `mitjax.models.frozen`."""

from mitjax.models.frozen import parameters_of_head as parameters_of_head
from mitjax.models.frozen import unwrapped as unwrapped
