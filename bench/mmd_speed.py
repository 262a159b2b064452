"""Times the value and the gradient in x of MMD², against the peers that are installed."""

from pathlib import Path

import torch
import tyro
from measure import get_default_device, read_json, write_results
from peers.mmd import MMDCase
from report.mmd import format_detailed_table
from report.mmd_plot import plot_results
from workloads.mmd import CPU_CASES, GPU_CASES, RULE_CASES, SWEEP_CASES, measure_cases


def _select_cases(full: bool, rules: bool, case: tuple[int, int, str] | None, device: torch.device) -> list[MMDCase]:
    if case is not None:
        return [MMDCase(*case)]
    if full:
        return SWEEP_CASES
    if rules:
        return RULE_CASES
    return GPU_CASES if device.type == "cuda" else CPU_CASES


def main(
    full: bool = False,
    rules: bool = False,
    case: tuple[int, int, str] | None = None,
    out: Path = Path("runs/mmd_speed.json"),
    redraw: bool = False,
) -> None:
    """Prints a table, and saves the results and a plot of time, memory and error.

    precision="half" has a column on a GPU, and from 256 features on a CPU with AVX-512 BF16.

    Args:
        full: Run the whole sweep: n from 32 to 100,000, d from 2 to 3,072, every kernel.
        rules: Run each CPU shape with the default bandwidths and with "median", which the peers compute too.
        case: Run one case, given as n d kernel.
        out: The results file. The plot has the same name, with the suffix .png.
        redraw: Show the results that are in `out`, without measuring.
    """
    if not redraw:
        device = get_default_device()
        cases = _select_cases(full, rules, case, device)
        write_results(out, device, measure_cases(cases, device))
    results = read_json(out)
    plot_path = out.with_suffix(".png")
    plot_results(results, plot_path)
    print(results["machine"])
    print(f"\n{format_detailed_table(results['rows'])}\n")
    print(f"Saved {out} and {plot_path}")


if __name__ == "__main__":
    tyro.cli(main)
