"""`python -m bsdegen_fast.train`: trains BSDE-Gen, in one process or under torchrun."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from .cli import match_model_shape, read_data_settings, report_errors
from .model import ModelConfig
from .model.config import DERIVED_FIELDS
from .model.file_format import SETTINGS_FILE
from .model.serialization import find_weights_file, is_safetensors, read_stored_model
from .tabular.suffixes import is_table_file
from .training import PRESETS, RunOptions, TrainSettings, read_settings, train
from .training.auto_settings import get_auto_rules
from .training.distributed import init_distributed
from .training.flags import CommandOptions, format_help, parse_flags
from .training.progress import describe_regression
from .training.run_directory import RunDirectory, find_resume_conflicts


@dataclass(frozen=True)
class Command:
    """A parsed command line.

    Attributes:
        preset: the name of the preset, given or default.
        settings_path: the value of `--settings`.
        output_directory: the run directory.
        options: the options of this launch.
        overrides: the values of the flags that set a field of `TrainSettings`.
        explicit_names: the names of all flags that were given, in order.
    """

    preset: str
    settings_path: Path | None
    output_directory: Path
    options: RunOptions
    overrides: dict[str, Any]
    explicit_names: tuple[str, ...]

    def read_base_settings(self) -> TrainSettings:
        return PRESETS[self.preset] if self.settings_path is None else read_settings(self.settings_path)


def parse_command(arguments: Sequence[str]) -> Command:
    values = parse_flags(arguments)
    explicit_names = tuple(values)
    values.pop("help", None)
    settings_path = values.pop("settings", None)
    output_directory = values.pop("out", None)
    preset = values.pop("preset", None)
    option_values = {option.name: values.pop(option.name) for option in fields(RunOptions) if option.name in values}

    if preset and settings_path:
        raise ValueError("give --preset or --settings, not both")
    if not preset:
        preset = "table" if is_table_file(values.get("data") or "") else CommandOptions.preset
    if preset not in PRESETS:
        raise ValueError(f"there is no preset {preset!r}; the presets are {', '.join(PRESETS)}")
    if output_directory is None:
        output_directory = Path("runs", "custom" if settings_path or values.get("init_from") else preset)
    return Command(preset, settings_path, output_directory, RunOptions(**option_values), values, explicit_names)


def resolve_settings(command: Command) -> TrainSettings:
    """Applies the flags to the stored run's settings, or else to the `--init-from` model's, or else to the base."""
    settings = command.read_base_settings().changed(**command.overrides)
    run_directory = RunDirectory(command.output_directory)
    # A run that failed before its first checkpoint may restart with any settings.
    stored_run = run_directory.read() if run_directory.has_checkpoint else None

    if stored_run is not None and command.settings_path is None:
        resumed_settings = stored_run.settings.changed(**command.overrides)
        if _is_preset_ignored(command, settings, resumed_settings) and not command.options.quiet:
            print(f"note: --preset has no effect, since {command.output_directory} resumes with its stored settings")
        return resumed_settings
    if stored_run is None and command.overrides.get("init_from") is not None:
        return _resolve_fine_tuning_settings(command, settings)
    return settings


def _is_preset_ignored(command: Command, preset_settings: TrainSettings, resumed_settings: TrainSettings) -> bool:
    if "preset" not in command.explicit_names or preset_settings.init_from:
        return False
    resolved_names = {*DERIVED_FIELDS, "init_from", *get_auto_rules(preset_settings)}
    return bool(find_resume_conflicts(resumed_settings, preset_settings).keys() - resolved_names)


def _resolve_fine_tuning_settings(command: Command, settings: TrainSettings) -> TrainSettings:
    """The model's configuration and the data's format come from the `--init-from` model."""
    source = Path(command.overrides["init_from"]).expanduser()
    config = read_stored_model(source).config
    if command.settings_path is None and "preset" not in command.explicit_names:
        settings = _read_source_settings(source, config) or settings

    data_settings = read_data_settings(source, config)
    has_data_flag = "data" in command.overrides
    if not (has_data_flag or data_settings.data or settings.data.data):
        raise ValueError(f"{source} does not name its data: pass --data")
    if has_data_flag or data_settings.data is None:  # new data keeps only the settings that fit it to the model
        data_name = command.overrides.get("data", settings.data.data)
        data_settings = replace(data_settings, data=data_name, value_range=None, npz_key=None)
        settings = settings.changed(context=None)  # the source's contexts belong to its own rows
    settings = settings.changed(model=config, data=match_model_shape(data_settings, config))
    return settings.changed(**command.overrides)


def _read_source_settings(source: Path, config: ModelConfig) -> TrainSettings | None:
    """The loss and optimiser for fine-tuning: a run's own, or the preset's for a model that generates pixels."""
    if (source / SETTINGS_FILE).is_file():
        return read_settings(source).changed(feature_start=None)
    if not is_safetensors(find_weights_file(source)):  # a checkpoint of the paper's author
        return PRESETS["paper"]
    if config.is_y_pixels:
        return PRESETS["paper" if config.y0_network == config.z_network == "mlp" else "unet"]
    return None


def main(arguments: Sequence[str] | None = None) -> None:
    with report_errors():
        command = parse_command(sys.argv[1:] if arguments is None else [str(word) for word in arguments])
        if "help" in command.explicit_names:
            print(format_help(command.read_base_settings(), CommandOptions(command.preset)), end="")
            sys.exit(0)

        run_path = command.output_directory
        with init_distributed(command.options) as distributed:
            settings = distributed.run_on_rank_0(lambda: resolve_settings(command))
            train(settings, run_path, command.options, explicit_names=command.explicit_names)
        if distributed.rank == 0 and not command.options.quiet and describe_regression(run_path) is None:
            print(f"Done. Look at {run_path / 'samples.png'}, or draw more: python -m bsdegen_fast.sample {run_path}")


if __name__ == "__main__":
    main()
