"""Without the extra `tables`, a table raises one line with the install command, and other data still works."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from tabular.helpers import encode_columns

from bsdegen_fast import evaluate, load, sample, train
from bsdegen_fast.tabular.dependencies import TABLE_LIBRARIES, MissingLibraryError
from bsdegen_fast.tabular.metrics import compute_classifier_auc, compute_correlation_error

INSTALL_COMMAND = 'pip install -e ".[tables]"'
TABLE_RUN = Path(__file__).parents[1] / "fixtures/format-3-table-reading/run"

IMAGE_COMMANDS_SCRIPT = """
import sys

run_directory, *hidden_modules = sys.argv[1:]
sys.modules.update(dict.fromkeys(hidden_modules))

from bsdegen_fast import evaluate, sample, train

train.main(["--data", "sample", "--image-size", "8", "--steps", "1", "--batch-size", "8", "--out", run_directory])
sample.main([run_directory, "--count", "4", "--out", f"{run_directory}/grid.png"])
evaluate.main([run_directory, "--count", "20", "--no-inception"])
"""


@pytest.fixture
def no_table_libraries(monkeypatch):
    for module in TABLE_LIBRARIES:
        monkeypatch.setitem(sys.modules, module, None)


def assert_prints_install_command(main, arguments, capsys):
    with pytest.raises(SystemExit):
        main([str(argument) for argument in arguments])
    (line,) = capsys.readouterr().err.splitlines()
    assert line.startswith("error: tabular data needs")
    assert line.endswith(INSTALL_COMMAND)


@pytest.mark.usefixtures("no_table_libraries")
@pytest.mark.parametrize("suffix", [".csv", ".parquet", ".xlsx"])
def test_commands_print_install_command_and_create_no_files(write_table, tmp_path, capsys, suffix):
    table_path = write_table("x\n1\n", name=f"a{suffix}")
    assert_prints_install_command(train.main, ["--data", table_path, "--out", tmp_path / "run"], capsys)
    assert_prints_install_command(sample.main, [TABLE_RUN, "--out", tmp_path / f"samples{suffix}"], capsys)
    assert_prints_install_command(evaluate.main, [TABLE_RUN, "--data", table_path, "--out", tmp_path / "out"], capsys)
    assert list(tmp_path.iterdir()) == [table_path]


def test_data_frame_error_names_missing_library(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    with pytest.raises(ModuleNotFoundError, match=r"\(scikit-learn\)"):
        encode_columns({"x": [1, 2]})


@pytest.mark.usefixtures("no_table_libraries")
def test_table_model_sampling_requires_table_libraries():
    model = load(TABLE_RUN)
    with pytest.raises(MissingLibraryError):
        model.sample(1)


@pytest.mark.usefixtures("no_table_libraries")
@pytest.mark.parametrize("compute_metric", [compute_classifier_auc, compute_correlation_error])
def test_metrics_require_table_libraries(compute_metric):
    rows = np.zeros((20, 1))
    with pytest.raises(MissingLibraryError):
        compute_metric(rows, rows, [False])


def test_image_commands_run_without_table_libraries(tmp_path):
    command = [sys.executable, "-c", IMAGE_COMMANDS_SCRIPT, tmp_path / "run", *TABLE_LIBRARIES]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
