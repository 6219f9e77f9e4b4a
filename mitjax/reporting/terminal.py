"""Temporary: goes when its users have switched."""

from typing import Any

from mitjax.reporting import comparison_report, findings, renderers

format_blocks = renderers.terminal


def format_summary(summary: Any, shows_ranking: bool = False) -> str:
    return renderers.terminal(findings.compose(summary, shows_ranking))


def format_results(results: Any) -> str:
    return renderers.terminal(findings.of_run(results))


def format_comparison(result: Any) -> str:
    return renderers.terminal(comparison_report.compose(result))
