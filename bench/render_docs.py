"""Writes docs/benchmarks.md from report/benchmarks_template.md and results/*.json: python bench/render_docs.py"""

from pathlib import Path
from string import Template

from measure import read_json
from report import tables

_BENCH_DIRECTORY = Path(__file__).resolve().parent
TEMPLATE_PATH = _BENCH_DIRECTORY / "report/benchmarks_template.md"
RESULTS_DIRECTORY = _BENCH_DIRECTORY / "results"
PAGE_PATH = _BENCH_DIRECTORY.parent / "docs/benchmarks.md"

# For each NAME.json, the template has the fields $NAME_table and $NAME_machine.
_TABLE_FORMATTERS = {
    "mmd_speed": tables.format_mmd_table,
    "mmd_rules": tables.format_rule_table,
    "mmd_scale": tables.format_scale_table,
    "mmd_variants": tables.format_variant_table,
    "step_small": tables.format_small_solver_table,
    "default_step": tables.format_default_step_table,
    "interfaces": tables.format_interface_table,
}


def _format_machine(machine: dict[str, str]) -> str:
    hardware = machine["hardware"].replace(", 1 threads", ", 1 thread")
    return f"{hardware}, torch {machine['torch']}"


def render_page(results_directory: Path = RESULTS_DIRECTORY) -> str:
    results = {path.stem: read_json(path) for path in results_directory.glob("*.json")}
    step_rows = results["step_paper"]["rows"]
    error_rows = results["step_errors"]["rows"]
    fields = {
        "step_table": tables.format_step_table(step_rows, error_rows),
        "step_machine": _format_machine(results["step_paper"]["machine"]),
        "step_batch": step_rows[0]["batch"],
        "error_batch": error_rows[0]["batch"],
        "hard_data_summary": tables.format_hard_data_summary(results["mmd_scale"]["hard_data"]),
        "earlier_table": tables.format_earlier_table(results["earlier"]["rows"]),
        "earlier_version": results["earlier"]["version"],
    }
    for name, format_table in _TABLE_FORMATTERS.items():
        fields[f"{name}_table"] = format_table(results[name]["rows"])
        fields[f"{name}_machine"] = _format_machine(results[name]["machine"])
    return Template(TEMPLATE_PATH.read_text(encoding="utf-8")).substitute(fields)


if __name__ == "__main__":
    PAGE_PATH.write_text(render_page(), encoding="utf-8")
    print(f"Wrote {PAGE_PATH}")
