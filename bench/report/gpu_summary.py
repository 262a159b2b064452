"""Formats the outcomes of gpu_check.py as a Markdown table to paste into a report."""

from collections import Counter
from typing import Any

from measure import Row

from .markdown import format_duration, format_error, format_table
from .mmd import find_fastest_peer, group_by_case, is_peer

DEFAULT_RUN_TASK = "default run"
STEP_TASK_PREFIX = "paper's step: "
MMD_SPEED_TASK = "MMD speed"

_VERSION_KEYS = ("torch", "triton", "cuda", "code")
_MAX_REASON_LENGTH = 160


def _format_mmd_measurement(row: Row) -> str:
    return f"{row['name']} {format_duration(row['seconds'])}, error {format_error(row['gradient_error'])}"


def _format_mmd_rows(rows: list[Row]) -> list[list[str]]:
    table_rows = []
    for label, case_rows in group_by_case(rows).items():
        shown_rows = [row for name, row in case_rows.items() if not is_peer(name)]
        fastest_peer = find_fastest_peer(case_rows)
        if fastest_peer is not None:
            shown_rows.append(fastest_peer)
        table_rows.append([f"MMD, {label}", "; ".join(map(_format_mmd_measurement, shown_rows))])
    return table_rows


def _format_timing_rows(name: str, result: Any) -> list[list[str]]:
    """Returns the table rows of a task that passed. A check has none."""
    if name == DEFAULT_RUN_TASK:
        return [["launch", result["launch"]], [name, f"{result['seconds']:.1f} s for {result['steps']} steps"]]
    if name.startswith(STEP_TASK_PREFIX):
        return [[name, f"{format_duration(result['seconds'])}, {result['peak_gb']:.1f} GB"]]
    if name == MMD_SPEED_TASK:
        return _format_mmd_rows(result)
    return []


def _format_reason(reason: str) -> str:
    single_line = " ".join(reason.split())
    return single_line.replace("|", "/")[:_MAX_REASON_LENGTH]


def _get_warning(small: bool, has_failures: bool) -> str:
    if small:
        return "small sizes: the times are meaningless"
    if has_failures:
        return "a task failed: the times are unreliable"
    return ""


def format_summary(environment: dict[str, Any], outcomes: dict[str, dict[str, Any]]) -> str:
    timing_rows = []
    failure_rows = []
    for name, outcome in outcomes.items():
        if outcome["status"] == "passed":
            timing_rows += _format_timing_rows(name, outcome["result"])
        elif outcome["status"] == "failed":
            failure_rows.append([f"**failed**: {name}", _format_reason(outcome["reason"])])

    versions = ", ".join(f"{key} {environment[key]}" for key in _VERSION_KEYS if key in environment)
    status_counts = Counter(outcome["status"] for outcome in outcomes.values())
    totals = ", ".join(f"{count} {status}" for status, count in status_counts.items())
    header = [environment["hardware"], _get_warning(environment["small"], bool(failure_rows))]
    rows = [["versions", versions], *timing_rows, ["tasks", totals], *failure_rows]
    return format_table(header, rows, text_columns=2)
