"""Training on several ranks: gradients, the division of the data, and failures."""

import signal
import subprocess
import sys

import pytest
import torch
from training import rank_jobs
from training.helpers import (
    PROCESS_TIMEOUT_SECONDS,
    Fault,
    assert_identical,
    assert_same_run,
    build_flags,
    find_free_port,
    read_checkpoint,
    read_checkpoint_step,
    read_logged_steps,
    run_command,
    start_ranks,
    wait_for_exit_codes,
)

from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.train import main
from bsdegen_fast.training import RunError
from bsdegen_fast.training.distributed import init_distributed


@pytest.fixture(scope="module")
def rank_records(tmp_path_factory):
    directory = tmp_path_factory.mktemp("ranks")
    assert wait_for_exit_codes(2, directory, rank_jobs.record_training, directory) == [0, 0]
    return [torch.load(directory / f"{rank}.pt") for rank in range(2)]


def test_global_mmd_equals_one_rank_on_joined_batch(rank_records):
    loss, gradient = rank_jobs.compute_loss_and_gradient(slice(0, 16), "cpu", global_mmd=False)
    for record in rank_records:
        assert compute_relative_error(record["global_loss"], loss) < 1e-4
        assert compute_relative_error(record["global_gradient"], gradient) < 1e-4
        assert compute_relative_error(record["per_rank_gradient"], gradient) > 1e-2


def test_global_mmd_weights_repulsion_between_ranks(rank_records):
    actual = torch.cat([record["local_mmd_directions"] for record in rank_records])
    assert compute_relative_error(actual, rank_jobs.compute_local_mmd_directions(slice(0, 16), "cpu")) < 1e-4


def test_per_rank_mmd_averages_gradients(rank_records):
    _, first_gradient = rank_jobs.compute_loss_and_gradient(slice(0, 8), "cpu", global_mmd=False)
    _, second_gradient = rank_jobs.compute_loss_and_gradient(slice(8, 16), "cpu", global_mmd=False)
    expected = (first_gradient + second_gradient) / 2
    assert compute_relative_error(rank_records[0]["per_rank_gradient"], expected) < 1e-4


def test_ranks_partition_each_epoch_and_reshuffle(rank_records):
    rows_by_step = torch.cat([record["batches"] for record in rank_records], dim=1)
    first_epoch, second_epoch = rows_by_step.view(2, 32).tolist()
    assert sorted(first_epoch) == sorted(second_epoch) == list(range(32))
    assert first_epoch != second_epoch


def test_ranks_draw_distinct_noise_and_keep_equal_weights(rank_records):
    x0 = torch.cat([record["x0"] for record in rank_records])
    assert len(x0.unique(dim=0)) == len(x0) == 64
    assert_identical(rank_records[0]["state"], rank_records[1]["state"])


def test_killed_rank_ends_job_and_resume_is_exact(tmp_path, data_file):
    """It takes three ranks, since a sum of two is the same in either order."""
    flags = ("--steps", 8, "--checkpoint-every", 2)
    arguments = build_flags(data_file, tmp_path / "resumed", *flags)
    fault = Fault("step", 6, signal.SIGKILL, rank=2)
    assert wait_for_exit_codes(3, tmp_path, run_command, arguments, fault) == [1, 1, -signal.SIGKILL]
    log = (tmp_path / "0.log").read_text()
    assert "another rank exited" in log
    assert "Traceback" not in log
    assert read_checkpoint_step(tmp_path / "resumed") == 4

    assert wait_for_exit_codes(3, tmp_path, run_command, arguments) == [0, 0, 0]
    uninterrupted_arguments = build_flags(data_file, tmp_path / "uninterrupted", *flags)
    assert wait_for_exit_codes(3, tmp_path, run_command, uninterrupted_arguments) == [0, 0, 0]
    assert_same_run(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_unresponsive_rank_ends_job(tmp_path, data_file):
    arguments = build_flags(data_file, tmp_path / "run", "--rank-timeout", 4)
    with start_ranks(2, tmp_path, run_command, arguments, Fault("step", 2, signal.SIGSTOP, rank=1)) as processes:
        processes[0].join(PROCESS_TIMEOUT_SECONDS)
        assert processes[0].exitcode == 1
    assert "exited or timed out" in (tmp_path / "0.log").read_text()


def test_signal_to_one_rank_saves_and_stops_all(tmp_path, data_file):
    arguments = build_flags(data_file, tmp_path / "run")
    fault = Fault("step", 3, signal.SIGTERM, rank=1)
    assert wait_for_exit_codes(2, tmp_path, run_command, arguments, fault) == [143, 143]
    assert read_checkpoint_step(tmp_path / "run") == 3


def test_error_on_rank_0_reaches_every_rank(tmp_path, data_file):
    (tmp_path / "notes.txt").write_text("unrelated")
    assert wait_for_exit_codes(2, tmp_path, run_command, build_flags(data_file, tmp_path)) == [1, 1]
    assert "is not a run directory" in (tmp_path / "1.log").read_text()


def run_torchrun(rank_count, arguments):
    """Returns the job's stdout."""
    command = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={rank_count}"]
    command += ["--master-addr=127.0.0.1", f"--master-port={find_free_port()}"]
    command += ["-m", "bsdegen_fast.train", *arguments]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as job:
        try:
            stdout, _ = job.communicate(timeout=PROCESS_TIMEOUT_SECONDS)
        finally:
            job.terminate()  # on SIGTERM, unlike SIGKILL, torchrun ends its ranks
    assert job.returncode == 0
    return stdout


def test_resume_accepts_other_rank_count(tmp_path, data_file):
    run_directory = tmp_path / "run"
    main(build_flags(data_file, run_directory, "--steps", 2))
    stdout = run_torchrun(2, build_flags(data_file, run_directory, "--steps", 5))
    assert stdout.count("2 ranks") == 1
    main(build_flags(data_file, run_directory, "--steps", 6))
    assert read_logged_steps(run_directory) == [1, 2, 3, 4, 5, 6]
    assert read_checkpoint(run_directory)["progress.samples_seen"] == (2 + 3 * 2 + 1) * 16


def test_process_group_outlives_ddp_reducer(tmp_path):
    """In the other order, a finished rank sometimes hangs as it exits."""
    assert wait_for_exit_codes(2, tmp_path, rank_jobs.check_teardown_order) == [0, 0]


def test_connection_error_reports_its_cause(monkeypatch):
    def raise_backend_error(*_, **__):
        raise torch.distributed.DistBackendError("NCCL error\nDuplicate GPU detected")

    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setattr(torch.distributed, "init_process_group", raise_backend_error)
    with pytest.raises(RunError, match="NCCL error Duplicate GPU detected"), init_distributed(rank_jobs.OPTIONS):
        pass
