"""Moved to `mitjax.config.defaults`."""

from mitjax.config.defaults import FRACTION as FRACTION
from mitjax.config.defaults import NON_NEGATIVE as NON_NEGATIVE
from mitjax.config.defaults import Rule as Rule
from mitjax.config.defaults import validate as validate
