"""The runner, the resuming and the summary of bench/gpu_check.py, and its checks at small sizes."""

import importlib
import json
from pathlib import Path

import pytest
from checks import training
from checks.runner import NOT_RUN, run_tasks
from gpu_check import read_finished_outcomes
from measure import get_default_device
from report.gpu_summary import format_summary

ENVIRONMENT = {"hardware": "test GPU", "torch": "2.14", "small": False, "code": "abc"}
TRAINING_CHECKS = training.build_checks(get_default_device(), small=True)


def test_runner_continues_after_failure_and_crash(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    build_tasks = importlib.import_module("failing_tasks").build_tasks
    outcomes = dict(run_tasks(build_tasks, time_limit=120, finished_names=["already finished"]))
    for outcome in outcomes.values():
        outcome.pop("seconds", None)
    assert outcomes == {
        "out of memory": {"status": "skipped", "reason": "out of GPU memory"},
        "skipping": {"status": "skipped", "reason": "needs a GPU"},
        "failing": {"status": "failed", "reason": "AssertionError: two runs differ"},
        "crashing": {"status": "failed", "reason": "the worker process crashed"},
        "passing": {"status": "passed", "result": {"error": 0}},
    }


def test_resume_requires_same_environment(tmp_path):
    path = tmp_path / "results.json"
    assert read_finished_outcomes(path, ENVIRONMENT) == {}

    finished_outcomes = {"first": {"status": "passed"}, "second": {"status": "failed"}}
    path.write_text(json.dumps({**ENVIRONMENT, "tasks": {**finished_outcomes, "third": NOT_RUN}}))
    assert read_finished_outcomes(path, ENVIRONMENT) == finished_outcomes
    assert read_finished_outcomes(path, ENVIRONMENT | {"code": "def"}) == {}


def test_summary_marks_times_unreliable_after_failure():
    outcomes = {"paper's step: ours": {"status": "passed", "result": {"seconds": 0.0123, "peak_gb": 2}}}
    lines = format_summary(ENVIRONMENT, outcomes).splitlines()
    assert lines[0] == "| test GPU |  |"
    assert "| paper's step: ours | 12.3 ms, 2.0 GB |" in lines

    outcomes["head"] = {"status": "failed", "reason": "two runs\ndiffer"}
    summary = format_summary(ENVIRONMENT, outcomes)
    assert "the times are unreliable" in summary
    assert "| **failed**: head | two runs differ |" in summary


@pytest.mark.parametrize("name", TRAINING_CHECKS)
def test_training_check_passes(name):
    assert TRAINING_CHECKS[name]()
