"""Measures how often `mmd_test` and its peers reject at the 5% level, all on the same samples."""

from pathlib import Path

import torch
import tyro
from measure import read_json, write_json
from peers.two_sample import run_columnwise_ks_test, run_mmd_agg, run_mmd_fuse
from torch import Tensor
from workloads.two_sample import build_diamond_problems, build_image_problems, build_synthetic_problems

from bsdegen_fast.testing.two_sample import TwoSampleTest, estimate_power, run_adaptive_test, run_median_rbf_test


def _run_standardized_test(x: Tensor, y: Tensor, permutations: int) -> bool:
    std = torch.cat([x, y]).std(0)
    return run_median_rbf_test(x / std, y / std, permutations)


TESTS: dict[str, TwoSampleTest] = {
    "mmd_test": run_adaptive_test,
    "rbf, median": run_median_rbf_test,
    "MMDAgg": run_mmd_agg,
    "MMD-FUSE": run_mmd_fuse,
}
TABLE_TESTS: dict[str, TwoSampleTest] = {
    **TESTS,
    "z-scored first": _run_standardized_test,
    "per-column KS": run_columnwise_ks_test,
}


def main(
    diamonds: Path | None = None,
    only: tuple[str, ...] = (),
    trials: int = 100,
    permutations: int = 200,
    out: Path = Path("runs/mmd_power.json"),
) -> None:
    """Prints the rejection rates and saves them.

    Args:
        diamonds: The path of ggplot2's diamonds.csv. Without it, the tabular problems are omitted.
        only: The names of the problems to run. By default, all run.
        trials: The number of trials for each problem.
        permutations: The number of permutations for each test.
        out: The results file. Its results for other problems are kept.
    """
    table_problems = {} if diamonds is None else build_diamond_problems(diamonds)
    problems = table_problems | build_synthetic_problems() | build_image_problems()
    results = read_json(out) if out.exists() else {}
    for name, problem in problems.items():
        if only and name not in only:
            continue
        tests = TABLE_TESTS if name in table_problems else TESTS
        power = estimate_power(problem, tests, trials, permutations)
        print(f"{name:<32}{power}", flush=True)
        results[name] = {"trials": trials, "permutations": permutations, "power": power}
        write_json(out, results)


if __name__ == "__main__":
    tyro.cli(main)
