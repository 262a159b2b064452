"""bench/mmd_speed.py, and the peers of bench/mmd_power.py."""

from functools import partial

import pytest
from measure import CPU
from peers.mmd import MMDCase
from peers.two_sample import run_mmd_agg, run_mmd_fuse
from report.mmd import format_detailed_table
from report.mmd_plot import plot_results
from workloads.mmd import measure_cases

from bsdegen_fast.backends.cpp.toolchain import Toolchain
from bsdegen_fast.testing.bounds import MMD_TOLERANCE
from bsdegen_fast.testing.two_sample import draw_gaussian_mixture, estimate_power


def test_speed_benchmark_measures_tabulates_and_plots(tmp_path):
    cases = [
        MMDCase(32, 16, "rbf"),
        MMDCase(32, 16, "rbf", m=20),
        MMDCase(32, 16, "rbf", rule="default"),
        MMDCase(32, 16, "rbf", rule="median"),
        MMDCase(8, 4, "rbf", batch=3),
    ]
    rows = measure_cases(cases, CPU, ["fused_mmd", "dense"], min_seconds=0)
    assert [row["name"] for row in rows] == ["fused_mmd", "dense"] * len(cases)
    assert all(row["gradient_error"] <= MMD_TOLERANCE for row in rows)
    assert len(format_detailed_table(rows).splitlines()) == 2 + len(cases)

    plot_path = tmp_path / "plot.png"
    plot_results({"rows": rows, "machine": {"hardware": "test CPU"}}, plot_path)
    assert plot_path.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("has_bfloat16", [False, True])
def test_half_precision_is_measured_only_where_it_differs_from_full(monkeypatch, has_bfloat16):
    toolchain = Toolchain([], "#define __AVX512BF16__ 1" if has_bfloat16 else "")
    monkeypatch.setattr("peers.mmd.detect_toolchain", lambda: toolchain)
    cases = [MMDCase(8, 255, "rbf"), MMDCase(8, 256, "rbf")]
    rows = measure_cases(cases, CPU, ["fused_mmd, half"], min_seconds=0)
    assert [row["d"] for row in rows] == ([256] if has_bfloat16 else [])


def test_peer_tests_detect_change_far_below_median_distance():
    problem = partial(draw_gaussian_mixture, n=150, std=4)
    power = estimate_power(problem, {"MMDAgg": run_mmd_agg, "MMD-FUSE": run_mmd_fuse}, trials=4, permutations=99)
    assert min(power.values()) > 0.5
