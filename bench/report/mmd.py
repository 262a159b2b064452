"""Formats the rows of mmd_speed.py."""

from collections.abc import Iterable

from measure import Row

from .markdown import format_duration, format_error, format_megabytes, format_speedup, format_table

FUSED_MMD = "fused_mmd"


def _format_case_label(row: Row) -> str:
    sizes = [row["n"], row["m"], row["d"]] if row.get("m") else [row["n"], row["d"]]
    label = f"{row['kernel']}, " + "×".join(f"{size:,}" for size in sizes)
    if row.get("batch"):
        label += f", batch {row['batch']:,}"
    if row.get("rule", "fixed") != "fixed":
        label += f", {row['rule']} bandwidths"
    return label


def group_by_case(rows: Iterable[Row]) -> dict[str, dict[str, Row]]:
    """Returns the rows by the case's label, and then by the implementation's name."""
    cases: dict[str, dict[str, Row]] = {}
    for row in rows:
        cases.setdefault(_format_case_label(row), {})[row["name"]] = row
    return cases


def list_implementations(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(row["name"] for row in rows))


def is_peer(name: str) -> bool:
    return not name.startswith(FUSED_MMD)


def find_fastest_peer(case_rows: dict[str, Row]) -> Row | None:
    peer_rows = [row for name, row in case_rows.items() if is_peer(name)]
    return min(peer_rows, key=lambda row: row["seconds"], default=None)


def _format_measurement(row: Row | None) -> str:
    if row is None:
        return ""
    duration = format_duration(row["seconds"])
    return f"{duration}, {format_megabytes(row['bytes'])} MB, {format_error(row['gradient_error'])}"


def format_detailed_table(rows: list[Row]) -> str:
    """Returns a table in which a cell has the time, the added memory and the gradient's relative error."""
    names = list_implementations(rows)
    table_rows = []
    for label, case_rows in group_by_case(rows).items():
        cells = [_format_measurement(case_rows.get(name)) for name in names]
        fastest_peer = find_fastest_peer(case_rows)
        speedup = format_speedup(fastest_peer["seconds"], case_rows[FUSED_MMD]["seconds"]) if fastest_peer else ""
        table_rows.append([label, *cells, speedup])
    return format_table(["Kernel, n×d", *names, "Speedup over the fastest peer"], table_rows)
