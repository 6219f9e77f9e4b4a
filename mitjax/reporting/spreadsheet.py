"""Temporary: goes when its users have switched."""

from typing import Any

from mitjax.reporting import renderers, sweep_report


def to_csv(*parts: Any) -> str:
    return renderers.csv(sweep_report.compose(*parts))
