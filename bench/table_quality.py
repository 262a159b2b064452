"""Scores generators of tables by how well gradient boosting tells their samples from held-out rows."""

import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import tyro
from measure import describe_machine
from table_peers import PEERS, Sampler, fit_peer, fit_sequential_cart

from bsdegen_fast.data import Dataset, DataSettings, load_data
from bsdegen_fast.evaluation.neighbours import find_nearest
from bsdegen_fast.evaluation.rows import build_standardizer
from bsdegen_fast.tabular.metrics import compute_classifier_auc
from bsdegen_fast.tabular.schema import get_category_indices, get_flag_columns
from bsdegen_fast.tabular.transform import fit_transform
from bsdegen_fast.training import PRESETS, RunOptions, train

METHODS = ("training rows", "ours", "our transform alone", "sequential CART", *PEERS)
DRAW_COUNT = 5
MAX_NEAREST_ROWS = 2000


def fit_method(method: str, data: Dataset, is_category: np.ndarray) -> Sampler:
    rng = np.random.default_rng(0)
    rows = data.values[:, : len(data.schema)].numpy()
    if method == "training rows":
        return lambda count: rng.permutation(rows)[:count]
    if method == "ours":
        with tempfile.TemporaryDirectory() as run_directory:
            model = train(PRESETS["table"].changed(seed=1), run_directory, RunOptions(quiet=True), data=data)
        return lambda count: torch.cat(list(model.export_chunks(count, int(rng.integers(2**31))))).numpy()
    if method == "our transform alone":  # independent noise in place of the BSDE
        transform = fit_transform(data.values, data.schema)
        return lambda count: transform.decode(torch.tensor(rng.normal(size=(count, data.values.shape[1])))).numpy()
    if method == "sequential CART":
        return fit_sequential_cart(rows, is_category)
    return fit_peer(method, rows, is_category)


def score_method(method: str, table: Dataset, split_seed: int) -> dict[str, float]:
    """Holds out a fifth of the rows. The AUC is the mean over DRAW_COUNT sets of samples."""
    order = torch.from_numpy(np.random.default_rng(split_seed).permutation(len(table.values)))
    held_count = len(order) // 5
    held = table.values[order[:held_count]]
    training = table.values[order[held_count:]]
    width = len(table.schema)
    is_category = np.isin(np.arange(width), get_category_indices(table.schema))

    start = time.process_time()
    draw_samples = fit_method(method, Dataset(table.source, "", training, schema=table.schema), is_category)
    cpu_seconds = time.process_time() - start
    draws = [draw_samples(held_count)[:, :width] for _ in range(DRAW_COUNT)]
    auc = np.mean([compute_classifier_auc(rows, held[:, :width].numpy(), is_category.tolist()) for rows in draws])

    samples = torch.from_numpy(np.concatenate(draws)[:MAX_NEAREST_ROWS])
    flags = samples[:, list(get_flag_columns(table.schema).values())].isnan()
    as_points = build_standardizer(training, table.schema)
    sample_distance = find_nearest(torch.cat([samples, flags], dim=1), training, 1, as_points)[0].median()
    held_distance = find_nearest(held[:MAX_NEAREST_ROWS], training, 1, as_points)[0].median()
    return {
        "auc": float(auc),
        "auc_noise": (6 * held_count) ** -0.5,
        "nearest_row": float(sample_distance / held_distance),
        "cpu_seconds": cpu_seconds,
    }


def main(
    files: list[Path],
    /,
    methods: tuple[str, ...] = METHODS,
    split_seed: int = 0,
    out: Path = Path("table_quality.json"),
) -> None:
    """Scores each method on each table. CTGAN and TVAE run at their defaults, and need `pip install ctgan`.

    Args:
        files: The tables.
        methods: Which to run.
        split_seed: Chooses the held-out rows. The docs report seed 0, so tune on another.
        out: The results file. Those that it holds already are kept.
    """
    hardware = describe_machine(torch.device("cpu"))["hardware"]
    for file in files:
        name = file.name.partition(".")[0]
        table = load_data(DataSettings(str(file)))
        for method in methods:
            scores = score_method(method, table, split_seed)
            summary = "AUC {auc:.3f}, nearest row {nearest_row:.2f}, {cpu_seconds:.1f} CPU s".format(**scores)
            print(f"{name:<10} {method:<27} {summary}", flush=True)
            results = json.loads(out.read_text()) if out.exists() else {}
            results.setdefault(name, {})[method] = {**scores, "split_seed": split_seed, "hardware": hardware}
            out.write_text(json.dumps(results, indent=1) + "\n")


if __name__ == "__main__":
    tyro.cli(main)
