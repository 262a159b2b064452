"""Settings for a tiny run, readers of its files, and functions that start it in other processes."""

import itertools
import json
import multiprocessing
import os
import signal
import socket
import sys
import traceback
from contextlib import contextmanager
from typing import NamedTuple

import torch
from safetensors.torch import load_file

from bsdegen_fast import ModelConfig
from bsdegen_fast.train import main
from bsdegen_fast.training import RunOptions, TrainSettings, train
from bsdegen_fast.training.trainer import Trainer

TINY_MODEL = ModelConfig(shape=(1, 6, 6), d_x=3, d_w=3, time_steps=4, y0_widths=(8, 8), z_widths=(8, 8))
TINY = TrainSettings(model=TINY_MODEL, steps=6, batch_size=16, optimizer="adam", learning_rate=1e-2, ema_decay=0.9)
TINY_LATENT = {"code_size": 4, "code_channels": 8, "kept_codes": 24}
QUIET = RunOptions(device="cpu", quiet=True)
TINY_FLAGS = (
    "--d-x 3 --d-w 3 --time-steps 4 --y0-widths 8 8 --z-widths 8 8 --dropout 0.2 --batch-size 16 --device cpu "
    "--lr-schedule constant --learning-rate 3e-3"
)
PROCESS_TIMEOUT_SECONDS = 120

# Child processes fork from a server that has imported everything once, which saves seconds for each.
_process_context = multiprocessing.get_context("forkserver")
_process_context.set_forkserver_preload(["bsdegen_fast.train", "torch._dynamo"])


def make_tiny_settings(**changes):
    return TINY.changed(**changes)


def make_images(count=40, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(256, (count, 1, 6, 6), dtype=torch.uint8, generator=generator)


def train_on_images(run_directory, settings=TINY, **arguments):
    return train(settings, run_directory, QUIET, data=make_images(), **arguments)


def build_flags(data_file, run_directory, *extra_flags):
    return [*TINY_FLAGS.split(), "--data", str(data_file), "--out", str(run_directory), *map(str, extra_flags)]


def read_metrics(run_directory):
    lines = (run_directory / "metrics.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


def read_losses(run_directory):
    return [(entry["step"], entry["loss"]) for entry in read_metrics(run_directory)]


def read_logged_steps(run_directory):
    return [entry["step"] for entry in read_metrics(run_directory)]


def read_checkpoint(run_directory):
    tensors = load_file(run_directory / "checkpoint.safetensors")
    return {name: tensor.clone() for name, tensor in tensors.items()}


def read_checkpoint_step(run_directory):
    return int(read_checkpoint(run_directory)["progress.step"])


def read_directory(directory):
    """The contents of each file under `directory`, except a run's lock."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file() and path.name != ".lock"}


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assert_same_run(actual_directory, expected_directory):
    assert read_losses(actual_directory) == read_losses(expected_directory)
    assert_identical(read_checkpoint(actual_directory), read_checkpoint(expected_directory))


class Fault(NamedTuple):
    """`rank` receives `signal_number` just before call `call_number`, counted from 1, of "step" or "fsync"."""

    function: str
    call_number: int
    signal_number: int
    rank: int = 0


def _inject_fault(fault):
    owner, name = {"step": (Trainer, "train_step"), "fsync": (os, "fsync")}[fault.function]
    original = getattr(owner, name)
    call_numbers = itertools.count(1)

    def call_with_fault(*arguments):
        if next(call_numbers) == fault.call_number:
            signal.raise_signal(fault.signal_number)
        return original(*arguments)

    setattr(owner, name, call_with_fault)


def run_command(arguments, fault=None):
    """Runs the train command. Use it in a child process, since `fault` is not undone."""
    if fault is not None and fault.rank == int(os.environ.get("RANK", 0)):
        _inject_fault(fault)
    main(arguments)


def find_free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def _run_rank(environment, log_path, target, arguments):
    os.environ.update(environment)
    torch.set_num_threads(1)
    with open(log_path, "w", buffering=1) as sys.stderr:
        try:
            target(*arguments)
        except Exception:
            traceback.print_exc()  # while the log is still open
            raise


@contextmanager
def start_ranks(rank_count, log_directory, target, *arguments):
    """Runs `target(*arguments)` in processes with torchrun's environment. Each one's stderr goes to RANK.log."""
    job_environment = {"WORLD_SIZE": str(rank_count), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(find_free_port())}
    processes = []
    try:
        for rank in range(rank_count):
            environment = job_environment | {"RANK": str(rank)}
            log_path = log_directory / f"{rank}.log"
            process = _process_context.Process(target=_run_rank, args=(environment, log_path, target, arguments))
            process.start()
            processes.append(process)
        yield processes
    finally:
        for process in processes:
            process.kill()


def wait_for_exit_codes(rank_count, log_directory, target, *arguments):
    """The exit code of a rank that times out is None."""
    with start_ranks(rank_count, log_directory, target, *arguments) as processes:
        for process in processes:
            process.join(PROCESS_TIMEOUT_SECONDS)
        return [process.exitcode for process in processes]
