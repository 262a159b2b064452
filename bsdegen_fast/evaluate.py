"""`python -m bsdegen_fast.evaluate`: scores a trained model's samples, or any others, against held-out data."""

import signal
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import numpy as np
import tyro

from .cli import ModelFlags, match_model_shape, read_data_settings, report_errors
from .data import Dataset, DataSettings, load_data
from .data.loading import ARRAY_SOURCE
from .data.settings import Layout
from .evaluation import Report, compare_samples, evaluate
from .evaluation.inputs import load_held_out_file, load_real_data, load_samples, load_test_split
from .evaluation.plots import render_image_pairs
from .evaluation.scoring import DEFAULT_SAMPLE_COUNT
from .files import add_path_to_errors, append_json_lines, write_atomically
from .model import BSDEGen
from .model.context import read_context
from .model.serialization import read_stored_model
from .training.distributed import resolve_device
from .training.run_directory import Run, RunDirectory

_LOG_FILE = "evaluations.jsonl"
_NEAREST_IMAGE_FILE = "nearest.png"
_MODEL_FLAGS = ("seed", "ema", "dropout", "time_steps", "precision", "context", "zero_z")
_SAMPLES_FLAGS = ("image_size", "layout", "value_range")


@dataclass(frozen=True)
class Command(ModelFlags):
    """Scores a model's samples, or any others, against held-out data, beside the same metrics for real data."""

    run: tyro.conf.Positional[Path | None] = None  # type: ignore[assignment]
    """A model.safetensors file, a run directory, or a .pt checkpoint of the paper's author."""
    samples: str | None = None
    """Samples to score instead of a model's, in any format that --data takes."""
    count: int | None = None
    """The number of samples. With None, all of --samples, or 10,000 from a model if it has as many training rows."""
    data: str | None = None
    """The training data, if the run does not name it or it has moved. With --samples and no held-out data, all of it
    is the reference."""
    test_data: str | None = None
    """The held-out data. With None, the test split of the training data."""
    context: Path | None = None
    """The .npy file of the training rows' contexts, if the run does not name it or it has moved."""
    image_size: int | tuple[int, int] | None = None
    """With --samples: crops and resizes all images, as in training."""
    layout: Layout = "auto"
    """With --samples: the layout of all arrays, as in training."""
    value_range: tuple[float, float] | None = None
    """With --samples: their values of black and of white, and those of real data whose range is ambiguous."""
    inception: bool = True
    """Adds FID and KID for images, which take a download of 96 MB and minutes on a CPU."""
    dinov2: bool | None = None
    """Adds the DINOv2 distance for images. None adds it with --inception, if the extra `pretrained` is installed."""
    weights: Path | None = None
    """Inception v3's weights, instead of the download: torchvision's, or pytorch-fid's for the standard FID."""
    zero_z: bool = False
    """Also scores the model with Z set to 0."""
    out: Path | None = None
    """The directory for evaluations.jsonl and nearest.png. With None, the run directory if there is one."""


def main(arguments: Sequence[str] | None = None) -> None:
    with report_errors():
        command = tyro.cli(Command, prog="python -m bsdegen_fast.evaluate", args=arguments)
        if command.run is not None and command.samples is None:
            _score_model(command, command.run)
        elif command.run is None and command.samples is not None:
            _score_samples(command)
        else:
            raise ValueError("pass either a run or a model file, or --samples PATH --data PATH")


def _score_model(command: Command, model_path: Path) -> None:
    _require_default_flags(command, _SAMPLES_FLAGS, "applies only to --samples: a model records how its data is read")
    count = DEFAULT_SAMPLE_COUNT if command.count is None else command.count
    model = command.open_model(count)
    stored_model = read_stored_model(model_path)
    run = RunDirectory(model_path).read()

    settings = _resolve_data_settings(command, model_path, model)
    train = _load_training_data(command, settings, model, run)
    test = _load_held_out_data(command, settings, model)
    context = _read_training_context(command, model, run)
    _print_descriptions(train, test)

    with _terminate_on_interrupt():
        report = evaluate(
            model,
            train,
            test,
            count=count,
            seed=command.seed,
            context=context,
            inception=command.inception,
            dinov2=command.dinov2,
            weights=command.weights,
            feature_extractor=stored_model.feature_extractor if run is None else run.settings.loss.feature_extractor,
            zero_z=command.zero_z,
        )
    print(report, flush=True)

    if command.out is None and not model_path.is_dir():
        return
    output_directory = command.out or model_path
    _append_to_log(report, replace(command, count=count), stored_model.step, output_directory)
    if model.config.is_image:
        _write_nearest_image(report, output_directory)


def _score_samples(command: Command) -> None:
    _require_default_flags(command, _MODEL_FLAGS, "needs a model, and --samples has none")
    if command.data is None:
        raise ValueError("--samples needs --data, the real data to compare them with")
    device = resolve_device(command.device)

    settings = DataSettings(command.data, image_size=command.image_size, layout=command.layout)
    train, reference = load_real_data(settings, command.test_data, command.value_range)
    sample_settings = replace(settings, data=command.samples, value_range=command.value_range)
    samples = load_samples(sample_settings, reference.schema, command.count)
    _print_descriptions(samples, train, reference)

    with _terminate_on_interrupt():
        report = compare_samples(
            samples,
            reference,
            train=train,
            inception=command.inception,
            dinov2=command.dinov2,
            weights=command.weights,
            device=device,
            backend=command.backend,
        )
    print(report, flush=True)

    if command.out is not None:
        _append_to_log(report, command, None, command.out)
        _write_nearest_image(report, command.out)


def _require_default_flags(command: Command, names: tuple[str, ...], reason: str) -> None:
    defaults = Command()
    for name in names:
        if getattr(command, name) != getattr(defaults, name):
            raise ValueError(f"--{name.replace('_', '-')} {reason}")


def _print_descriptions(*datasets: Dataset | None) -> None:
    for dataset in datasets:
        if dataset is not None:
            print(dataset.description, flush=True)


def _resolve_data_settings(command: Command, model_path: Path, model: BSDEGen) -> DataSettings:
    settings = read_data_settings(model_path, model.config)
    if command.data is not None:
        settings = match_model_shape(replace(settings, data=command.data), model.config)
    if settings.data in (None, ARRAY_SOURCE):
        raise ValueError(f"{model_path} does not name its training data: pass --data")
    return settings


def _load_training_data(command: Command, settings: DataSettings, model: BSDEGen, run: Run | None) -> Dataset:
    train = load_data(settings, like=model.schema)
    if command.data is None and run is not None and train.fingerprint() != run.record.data_fingerprint:
        raise ValueError(f"{train.source} has changed since this run was trained: to use it anyway, pass it as --data")
    return train


def _load_held_out_data(command: Command, settings: DataSettings, model: BSDEGen) -> Dataset | None:
    if command.test_data is None:
        return load_test_split(settings, model.schema)
    test_settings = match_model_shape(replace(settings, data=command.test_data), model.config)
    return load_held_out_file(test_settings, model.schema)


def _read_training_context(command: Command, model: BSDEGen, run: Run | None) -> np.ndarray | None:
    if command.context is not None:
        return read_context(command.context)
    if model.context_scaler is None:
        return None
    source = None if run is None else run.settings.context
    if source is None or source == ARRAY_SOURCE:
        raise ValueError(f"{command.run} does not name the contexts of its training rows: pass --context FILE.npy")
    return read_context(source)


@contextmanager
def _terminate_on_interrupt() -> Iterator[None]:
    """Lets SIGINT end the process at once. One LAPACK call could delay Python's handler for seconds."""
    previous_handler = signal.getsignal(signal.SIGINT)
    if previous_handler is not signal.default_int_handler:
        yield
        return
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, previous_handler)


def _append_to_log(report: Report, command: Command, step: int | None, output_directory: Path) -> None:
    """Appends instead of overwriting, since an earlier result may have taken far longer to compute."""
    entry = {"step": step, "flags": asdict(command), "notes": report.notes, "figures": report.figures}
    with add_path_to_errors(output_directory):
        output_directory.mkdir(parents=True, exist_ok=True)
    log_path = output_directory / _LOG_FILE
    append_json_lines(log_path, [entry])
    print(f"\nAdded these figures to {log_path}")


def _write_nearest_image(report: Report, output_directory: Path) -> None:
    if report.closest is None:
        return
    image_path = output_directory / _NEAREST_IMAGE_FILE
    with write_atomically(image_path) as file:
        file.write(render_image_pairs(report.closest))
    print(f"{image_path} has the samples most like copies, above their nearest training images")


if __name__ == "__main__":
    main()
