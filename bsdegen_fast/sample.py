"""`python -m bsdegen_fast.sample`: draws samples from a trained model."""

import itertools
import math
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
import tyro
from torch import Tensor
from tqdm import tqdm

from .cli import ModelFlags, report_errors
from .evaluation.plots import render_image, render_samples
from .files import add_path_to_errors, write_atomically
from .model import BSDEGen
from .model.config import require
from .model.context import Context, read_context, resolve_context
from .model.file_format import CHECKPOINT_FILE, SETTINGS_FILE
from .model.labels import Labels
from .model.serialization import read_stored_model
from .tabular.dependencies import require_table_libraries
from .tabular.schema import Column, is_table
from .training import read_settings

_DEFAULT_COUNT = 64
_MAX_GRID_VALUES = 1 << 27  # a grid is the only output that is held in memory whole
_MIN_CSV_CELL_BYTES = 2  # one character and a separator
_MIN_FILE_NAME_DIGITS = 6


@dataclass(frozen=True)
class Command(ModelFlags):
    """Draws samples from a trained BSDE-Gen model."""

    count: int | None = None
    """The number of samples. With None, 64, or one for each context if --context has several."""
    out: Path | None = None
    """FILE.png for one grid of all; FILE.npy for an array; FILE.csv, FILE.parquet or FILE.xlsx for rows; a directory
    for one PNG file each. With None, the first unused name of samples.png, samples-2.png and so on."""
    label: str | None = None
    """For a conditional model: the class to draw, by name or index. With None, all, as frequent as in the data."""
    context: Path | None = None
    """For a model that was trained with --context: a .npy file with one context for all samples, or one for each."""


def export_samples(
    model: BSDEGen, count: int, out: Path, seed: int = 0, labels: Labels | None = None, context: Context | None = None
) -> None:
    """Writes samples in the format of the suffix of `out`: .png, .npy, .csv, .parquet, .xlsx, or none for PNG files."""
    require(count > 0, f"count must be at least 1, not {count}")
    # These reject invalid arguments before anything is written.
    model.checked_labels(labels, count)
    resolve_context(model.context_scaler, context, count)
    writers = {
        ".png": _write_grid,
        ".npy": _write_array,
        ".csv": _write_table,
        ".parquet": _write_table,
        ".xlsx": _write_table,
        "": _write_image_directory,
    }
    suffix = "" if out.is_dir() else out.suffix.lower()
    require(suffix in writers, f"{out} must end in .png, .npy, .csv, .parquet or .xlsx, or be a directory")
    with tqdm(total=count, unit="sample", delay=1) as progress_bar:
        chunks = _report_progress(model.export_chunks(count, seed, labels, context=context), progress_bar)
        writers[suffix](model, count, out, chunks)


def _report_progress(chunks: Iterator[Tensor], progress_bar: tqdm) -> Iterator[Tensor]:
    for chunk in chunks:
        yield chunk
        progress_bar.update(len(chunk))


def _write_grid(model: BSDEGen, count: int, path: Path, chunks: Iterator[Tensor]) -> None:
    max_count = max(_MAX_GRID_VALUES // model.config.d_data, _DEFAULT_COUNT)
    require(
        count <= max_count,
        f"one PNG file holds at most {max_count:,} of these samples: write a .npy file or a directory",
    )
    with write_atomically(path) as file:
        samples = torch.cat(list(chunks))
        file.write(render_samples(samples, model.schema))


def _write_array(model: BSDEGen, count: int, path: Path, chunks: Iterator[Tensor]) -> None:
    require(not is_table(model.schema), "this model generates table rows: write a .csv file, or .parquet or .xlsx")
    dtype = np.dtype(np.uint8 if model.config.is_image else np.float32)
    # The schema excludes the indicator columns of missing values.
    sample_shape = (len(model.schema),) if model.schema else model.config.shape
    with write_atomically(path) as file:
        _require_disk_space(count * math.prod(sample_shape) * dtype.itemsize, path)
        header = {"descr": dtype.str, "fortran_order": False, "shape": (count, *sample_shape)}
        np.lib.format.write_array_header_1_0(file, header)
        for chunk in chunks:
            values = chunk[:, : sample_shape[0]].numpy()
            file.write(values.astype(dtype, copy=False).tobytes())


def _write_table(model: BSDEGen, count: int, path: Path, chunks: Iterator[Tensor]) -> None:
    shape = model.config.shape
    require(len(shape) == 1, f"this model generates samples of shape {shape}, not rows: write a .npy file")
    require_table_libraries()

    from .tabular import writing  # imports pandas and PyArrow

    schema = model.schema
    if not schema:
        schema = tuple(Column(str(index), "number", "float32") for index in range(model.config.d_data))
    suffix = path.suffix.lower()
    if suffix == ".xlsx":
        writing.require_worksheet_size(count, len(schema))
    with write_atomically(path) as file:
        if suffix == ".csv":
            _require_disk_space(_MIN_CSV_CELL_BYTES * count * len(schema), path)
        arrays = (chunk.numpy() for chunk in chunks)
        writing.WRITERS[suffix](file, arrays, schema)


def _write_image_directory(model: BSDEGen, count: int, directory: Path, chunks: Iterator[Tensor]) -> None:
    require(model.config.is_image, "this model generates no images: write a .npy or .csv file")
    require(not any(directory.glob("*.png")), f"{directory} already holds images: choose an empty or new directory")
    digit_count = max(len(str(count - 1)), _MIN_FILE_NAME_DIGITS)
    with add_path_to_errors(directory):
        directory.mkdir(parents=True, exist_ok=True)
        for index, image in enumerate(itertools.chain.from_iterable(chunks)):
            path = directory / f"{index:0{digit_count}}.png"
            with path.open("xb") as file:  # exclusive creation makes a concurrent writer fail at its first image
                file.write(render_image(image))


def _require_disk_space(required_bytes: int, path: Path) -> None:
    free_bytes = shutil.disk_usage(path.parent).free
    require(
        required_bytes < free_bytes,
        f"{path} would take {required_bytes / 1e9:,.1f} GB, and its disk has {free_bytes / 1e9:,.1f} GB free",
    )


def _resolve_output_path(command: Command) -> Path:
    """Only a file that the user named is overwritten, and never the run's training data."""
    if command.out is None:
        return _find_unused_path()
    if _is_training_data(command.out, command.run):
        raise ValueError(f"{command.out} is this run's training data: choose another --out")
    if command.context is not None and command.out.is_file() and command.out.samefile(command.context.expanduser()):
        raise ValueError(f"{command.out} is the --context file: choose another --out")
    return command.out


def _find_unused_path() -> Path:
    path = Path("samples.png")
    number = 1
    while path.exists():
        number += 1
        path = Path(f"samples-{number}.png")
    return path


def _is_training_data(path: Path, run: Path) -> bool:
    run_directory = run if run.is_dir() else run.parent
    settings_file = run_directory / SETTINGS_FILE
    is_run = settings_file.is_file() and (run_directory / CHECKPOINT_FILE).is_file()
    if not is_run or not path.is_file():
        return False
    settings = read_settings(settings_file)
    input_paths = [Path(source or "") for source in (settings.data.data, settings.context)]
    return any(input_path.is_file() and input_path.samefile(path) for input_path in input_paths)


def _resolve_count(command: Command, context: np.ndarray | None) -> int:
    if command.count is not None:
        return command.count
    if context is None:
        return _DEFAULT_COUNT
    context_size = read_stored_model(command.run, command.ema).config.context_size
    return context.size // context_size if 0 < context_size < context.size else _DEFAULT_COUNT


def main(arguments: Sequence[str] | None = None) -> None:
    with report_errors():
        command = tyro.cli(Command, prog="python -m bsdegen_fast.sample", args=arguments)
        context = None if command.context is None else read_context(command.context)
        count = _resolve_count(command, context)
        model = command.open_model(count)
        output_path = _resolve_output_path(command)
        export_samples(model, count, output_path, command.seed, command.label, context)
        print(f"Wrote {count:,} samples to {output_path}")


if __name__ == "__main__":
    main()
