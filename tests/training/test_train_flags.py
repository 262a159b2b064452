"""How the train command parses its flags, resolves its settings and prints its help."""

import json
import math
import re
from dataclasses import fields, replace

import pytest
import torch
from training.helpers import build_flags, read_directory

from bsdegen_fast import ModelConfig
from bsdegen_fast.model.config import DERIVED_FIELDS
from bsdegen_fast.model.file_format import FORMAT_VERSION
from bsdegen_fast.train import main, parse_command, resolve_settings
from bsdegen_fast.training import PRESETS, RunOptions, TrainSettings


@pytest.fixture(autouse=True)
def _empty_working_directory(tmp_path, monkeypatch):
    """A run in ./runs would be resumed."""
    monkeypatch.chdir(tmp_path)


def parse_settings(command_line):
    return resolve_settings(parse_command(command_line.split()))


def get_help(capsys, *arguments):
    with pytest.raises(SystemExit) as exit_info:
        main([*arguments, "--help"])
    assert exit_info.value.code == 0
    return capsys.readouterr().out


def list_flags(help_text):
    return re.findall(r"^  (--[\w-]+)", help_text, re.MULTILINE)


def test_paper_preset_matches_paper():
    assert parse_command(["--preset", "paper"]).output_directory.as_posix() == "runs/paper"
    settings = parse_settings("--preset paper")
    assert settings.model == ModelConfig()
    assert settings.optimizer == "rmsprop"
    assert settings.learning_rate == 1e-4
    assert settings.batch_size == 512
    assert settings.drift_samples is None
    assert settings.ema_decay == 0
    assert settings.steps == 20_000 * math.ceil(60_000 / (8 * 512))

    loss = settings.loss
    assert loss.kernel == "multiscale"
    assert loss.estimator == "unbiased"
    assert not loss.global_mmd
    assert not loss.clip_pixels
    assert loss.bandwidths is None
    assert loss.relative_bandwidths is None


def test_default_preset_depends_on_data():
    assert parse_settings("") == PRESETS["quick"]
    assert parse_settings("--data a.CSV") == PRESETS["table"].changed(data="a.CSV")


@pytest.mark.parametrize(
    ("command_line", "changes"),
    [
        ("--generator-b -0.5 --precision half", {"generator_b": -0.5, "precision": "half"}),
        ("--kappa [1,2]", {"kappa": (1, 2)}),
        ("--volatility [[1,0],[0.5,1]]", {"volatility": ((1, 0), (0.5, 1))}),
        ("--batch_size=8 --no_clip_pixels", {"batch_size": 8, "clip_pixels": False}),
        ("--z-widths 4", {"z_widths": (4,)}),
        ("--z-widths --seed 1", {"z_widths": (), "seed": 1}),
        ("--relative-bandwidths None", {"relative_bandwidths": None}),
        ("--image-size 32", {"image_size": 32}),
        ("--image-size 32 40 --value-range -1 1", {"image_size": (32, 40), "value_range": (-1, 1)}),
        ("--drop-columns None a_b", {"drop_columns": ("None", "a_b")}),
        ("--conditional --seed 1", {"conditional": True, "seed": 1}),
        ("--conditional species", {"conditional": True, "label_column": "species"}),
        ("--conditional --no-conditional", {}),
    ],
)
def test_flags_change_only_their_settings(command_line, changes):
    assert parse_settings(command_line) == PRESETS["quick"].changed(**changes)


@pytest.mark.parametrize(("flag", "expected"), [("", 16), ("--code-size auto", 16), ("--code-size 64", 64)])
def test_auto_setting_is_resolved_unless_flag_gives_value(flag, expected):
    settings = parse_settings(flag).fitted_to(torch.zeros(4, 1, 8, 8))
    assert type(settings) is TrainSettings
    assert settings.model.code_size == expected


def test_auto_setting_survives_replace_unless_it_is_replaced():
    preset = PRESETS["quick"]
    images = torch.zeros(4, 1, 8, 8)
    assert replace(preset, model=replace(preset.model, d_x=5)).fitted_to(images).model.code_size == 16
    assert replace(preset, model=replace(preset.model, code_size=40)).fitted_to(images).model.code_size == 40
    assert preset.changed(model=preset.model).fitted_to(images).model.code_size == 64


@pytest.mark.parametrize(
    ("command_line", "expected"),
    [
        ("--stepz 3", "did you mean --steps?"),
        ("--steps", "--steps: expected 1 argument"),
        ("--steps many", "--steps cannot be 'many'"),
        ("--kernel gaussian", "'multiscale'"),
        ("--kappa None", "--kappa cannot be 'None'"),
        ("--kappa [1,", "not valid JSON"),
        ("--value-range 1", "--value-range cannot be '1'"),
        ("--shape 3", "unrecognized argument --shape"),
    ],
)
def test_unparsable_flag_exits_with_status_2(capsys, command_line, expected):
    with pytest.raises(SystemExit) as exit_info:
        main(command_line.split())
    assert exit_info.value.code == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert expected in line


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--steps 0", "steps must be positive"),
        ("--batch-size 1", "batch_size must be at least 2"),
        ("--learning-rate nan", "learning_rate must be positive"),
        ("--dropout 1", "dropout must be at least 0 and below 1"),
        ("--drift-samples 0", "drift_samples must be positive"),
        ("--checkpoint-every 0", "checkpoint_every must be positive"),
        ("--kappa [1,2]", "have the shape (16,), not (2,)"),
        ("--volatility [[1],[1,2]]", "volatility must be a number or have the shape"),
        ("--times 0 0.5 0.4", "times must rise from 0"),
        ("--init-from nowhere", "nowhere does not exist"),
        ("--encoder-widths 4", "encoder_widths needs an alpha"),
        ("--preset fast", "no preset 'fast'"),
        ("--preset paper --settings a.json", "not both"),
        ("--settings nowhere.json", "nowhere.json"),
        ("--data nowhere", "'nowhere': no such file"),
        ("--device abacus", "not 'abacus'"),
        ("--device cuda:99", "this machine"),
        ("--batch-size 10000000000", "lower --batch-size"),
        ("--time-steps 100000000000", "time_steps must be at most 1,000,000"),
        ("--code-depth 1000000", "code_depth may give at most 1,000 layers"),
        ("--y0-widths 10000000000 10000000000", "a layer may be"),
        ("--learning-rate 1e39", "learning_rate must be positive and below"),
        ("--generator-b 1e12", "Y overflows"),
        ("--z-widths 8 200000000", "GB is free"),
    ],
)
def test_invalid_value_prints_one_line_and_writes_no_file(tmp_path, data_file, refusal, flags, expected):
    assert expected in refusal(main, build_flags(data_file, tmp_path / "run", *flags.split()))
    assert not read_directory(tmp_path)


@pytest.mark.parametrize(
    ("contents", "expected"),
    [
        ('{"steps": 3,}', "not valid JSON"),
        ("[]", "a JSON object"),
        ('{"stepz": 3}', "stepz: no such setting"),
        ('{"model": {"d_x": "many"}}', "model.d_x: Input should be a valid integer"),
        (json.dumps({"format_version": FORMAT_VERSION + 1}), "upgrade bsdegen-fast"),
    ],
)
def test_invalid_settings_file_prints_one_line(tmp_path, refusal, contents, expected):
    path = tmp_path / "settings.json"
    path.write_text(contents)
    line = refusal(main, ["--settings", path])
    assert expected in line
    assert str(path) in line


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_settings_file_accepts_windows_encodings(tmp_path, encoding):
    (tmp_path / "settings.json").write_text('{"steps": 3}\r\n', encoding)
    assert parse_settings("--settings settings.json").steps == 3


def test_help_opens_with_three_examples_and_ten_flags(capsys):
    introduction, _, flag_groups = get_help(capsys).partition("\ncommon flags:\n")
    examples = re.findall(r"^  python -m bsdegen_fast\.train(.*)", introduction, re.MULTILINE)
    assert len(examples) == 3
    for example in examples:
        parse_settings(example)
    assert not list_flags(introduction)

    common_flags = list_flags(flag_groups.partition("\n\n")[0])
    assert len(common_flags) == 10
    assert common_flags[0] == "--data"


def test_help_describes_each_flag_once(capsys):
    help_text = get_help(capsys)
    names = {*TrainSettings().flatten(), *(option.name for option in fields(RunOptions))} - set(DERIVED_FIELDS)
    expected = ["--" + name.replace("_", "-") for name in (*names, "preset", "settings", "out", "no_conditional")]
    assert sorted(list_flags(help_text)) == sorted(expected)
    assert not re.search(r"  \(default: [^)]*\)\n", help_text.replace("\n" + " " * 24, " ")), "a flag has no docstring"


@pytest.mark.parametrize(
    ("preset", "expected"), [("quick", "(default: auto, at most 64)"), ("paper", "(default: 300000)")]
)
def test_help_shows_values_of_preset(capsys, preset, expected):
    assert expected in " ".join(get_help(capsys, "--preset", preset).split())
