"""Builds the tables of docs/benchmarks.md. Each function takes the rows of a results file."""

from measure import Row

from . import mmd
from .markdown import format_duration, format_error, format_megabytes, format_speedup, format_table

_VARIANT_LABELS = {
    "test-one-kernel": "`mmd_test`, one kernel",
    "test-adaptive": "`mmd_test`, adaptive",
    "pytorch-float32": '`backend="torch"`',
    "lmmd": "`lmmd`",
    "multi-kernel-jmmd": "`multi_kernel_jmmd`",
    "own-kernel": "custom kernel",
    "vmap-grad": "`vmap(grad(...))`",
    "witness": "`mmd_witness`",
}
_LANDMARK_HEADER = (
    "`MMDLoss` with landmarks",
    "Summary",
    "Exact step",
    "Step",
    "Speedup",
    "Gradient's error",
    "`approximation_error`",
)


def _pivot_cells(cells: dict[tuple[str, str], str], corner: str) -> str:
    """Returns the table of `cells`, whose keys are (row label, column label)."""
    row_labels = dict.fromkeys(row_label for row_label, _ in cells)
    column_labels = dict.fromkeys(column_label for _, column_label in cells)
    table_rows = []
    for row_label in row_labels:
        row_cells = [cells.get((row_label, column_label), "") for column_label in column_labels]
        table_rows.append([row_label, *row_cells])
    return format_table([corner, *column_labels], table_rows)


def format_step_table(rows: list[Row], error_rows: list[Row]) -> str:
    seconds = {row["case"]: row["seconds"] for row in rows}
    gradient_errors = {row["case"]: format_error(row["gradient_error"]) for row in error_rows}
    table_rows = []
    for row in rows:
        case = row["case"]
        table_rows.append(
            [
                case.replace("no kappa", "κ = 0"),
                format_duration(row["seconds"]),
                format_speedup(seconds["plain PyTorch"], row["seconds"]),
                f"{row['peak_gb']:.1f}",
                gradient_errors.get(case, ""),
            ]
        )
    return format_table(["Step", "Time", "Speedup over plain PyTorch", "Peak GB", "Gradient error"], table_rows)


def _format_mmd_row(case_rows: dict[str, Row], peer_names: list[str]) -> list[str]:
    ours = case_rows[mmd.FUSED_MMD]
    speedups = []
    for name in peer_names:
        peer = case_rows.get(name)
        speedups.append(format_speedup(peer["seconds"], ours["seconds"]) if peer else "")
    memory = format_megabytes(ours["bytes"])
    error = format_error(ours["gradient_error"])
    fastest_peer = mmd.find_fastest_peer(case_rows)
    if fastest_peer is not None:
        memory += f" ({format_megabytes(fastest_peer['bytes'])})"
        error += f" ({format_error(fastest_peer['gradient_error'])})"
    return [format_duration(ours["seconds"]), *speedups, memory, error]


def format_mmd_table(rows: list[Row]) -> str:
    peer_names = [name for name in mmd.list_implementations(rows) if mmd.is_peer(name)]
    header = ["Kernel, n×d", "`fused_mmd`", *(f"Over {name}" for name in peer_names), "Added MB", "Gradient error"]
    cases = mmd.group_by_case(rows)
    table_rows = [[label, *_format_mmd_row(case_rows, peer_names)] for label, case_rows in cases.items()]
    return format_table(header, table_rows)


def format_rule_table(rows: list[Row]) -> str:
    """A row for each shape, with the speedup over the fastest peer under each bandwidth rule."""
    rules = list(dict.fromkeys(row["rule"] for row in rows))
    speedups_by_shape: dict[str, list[str]] = {}
    for rule in rules:
        rule_rows = [row | {"rule": "fixed"} for row in rows if row["rule"] == rule]  # so that a label omits the rule
        for label, case_rows in mmd.group_by_case(rule_rows).items():
            peer = mmd.find_fastest_peer(case_rows)
            speedup = format_speedup(peer["seconds"], case_rows[mmd.FUSED_MMD]["seconds"]) if peer else ""
            speedups_by_shape.setdefault(label, []).append(speedup)
    header = ["Kernel, n×d", *(rule.capitalize() for rule in rules)]
    return format_table(header, [[label, *speedups] for label, speedups in speedups_by_shape.items()])


def _format_landmark_row(row: Row) -> list[str]:
    durations = [format_duration(row[key]) for key in ("summary_seconds", "exact_seconds", "seconds")]
    speedup = format_speedup(row["exact_seconds"], row["seconds"])
    return [row["name"], *durations, speedup, f"{row['gradient_error']:.1%}", f"{row['approximation_error']:.1%}"]


def format_scale_table(rows: list[Row]) -> str:
    """The rows that compare landmarks with the exact loss form a second table."""
    job_rows = []
    landmark_rows = []
    for row in rows:
        if "approximation_error" in row:
            landmark_rows.append(_format_landmark_row(row))
        else:
            memory = format_megabytes(row["added_bytes"]) if "added_bytes" in row else ""
            job_rows.append([row["name"], format_duration(row["seconds"]), memory])
    job_table = format_table(["Job", "Time", "Added MB"], job_rows)
    if not landmark_rows:
        return job_table
    return f"{job_table}\n\n{format_table(_LANDMARK_HEADER, landmark_rows)}"


def format_hard_data_summary(rows: list[Row]) -> str:
    max_error = max(max(row["value_error"], row["gradient_error"]) for row in rows)
    fastest = min(rows, key=lambda row: row["seconds"])
    slowest = max(rows, key=lambda row: row["seconds"])
    slowdown = format_speedup(slowest["seconds"], fastest["seconds"])
    return (
        f"the largest error is {format_error(max_error)}, "
        f"and the slowest ({slowest['name']}) takes {slowdown} as long as the fastest"
    )


def format_variant_table(rows: list[Row]) -> str:
    """Shows the first and the last case of each job, which are the smallest and the largest."""
    rows_by_job: dict[str, list[Row]] = {}
    for row in rows:
        rows_by_job.setdefault(row["job"], []).append(row)
    table_rows = []
    for job, job_rows in rows_by_job.items():
        cells = [_VARIANT_LABELS.get(job, job)]
        for row in (job_rows[0], job_rows[-1]):
            cells += [row["size"], format_speedup(row["baseline_seconds"], row["seconds"])]
        table_rows.append(cells)
    return format_table(["Job", "Smallest", "Speedup", "Largest", "Speedup"], table_rows)


def format_small_solver_table(rows: list[Row]) -> str:
    cells = {}
    for row in rows:
        sizes = f"{row['batch']}, {row['steps']}, {row['d_w']}"
        cells[sizes, row["case"]] = format_speedup(min(row["baseline_seconds"].values()), row["seconds"])
    return _pivot_cells(cells, corner="Batch, N, d_X")


def format_default_step_table(rows: list[Row]) -> str:
    cells = {(row["name"], str(row["threads"])): format_duration(row["seconds"]) for row in rows}
    return _pivot_cells(cells, corner="Threads")


def format_interface_table(rows: list[Row]) -> str:
    table_rows = [[row["name"], format_duration(row["seconds"])] for row in rows]
    return format_table(["Command or function", "Time"], table_rows)


def format_earlier_table(rows: list[Row]) -> str:
    keys = ("name", "baseline_name", "hardware", "ours", "baseline")
    table_rows = []
    for row in rows:
        table_rows.append([row[key] for key in keys])
    return format_table(["Measurement", "Baseline", "Hardware", "Ours", "Theirs"], table_rows, text_columns=3)
