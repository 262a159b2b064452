"""Runs tasks in a worker process, so that a failure, a crash or a hang in one does not stop the others."""

import gc
import multiprocessing
import threading
import time
import traceback
from collections.abc import Callable, Collection, Generator, Iterator
from contextlib import contextmanager, suppress
from multiprocessing.connection import Connection
from typing import Any
from unittest import SkipTest

import psutil
import torch
from tqdm import tqdm

Tasks = dict[str, Callable[[], object]]
# "status" is "passed", with a "result", or "failed", "skipped" or "not run", with a "reason".
Outcome = dict[str, Any]

NOT_RUN: Outcome = {"status": "not run", "reason": "the time limit was reached"}
WORKER_STARTUP = "worker startup"

_STARTUP_TIMEOUT_SECONDS = 120
_TASK_TIMEOUT_FRACTION = 0.75  # of the time limit for all tasks


def _run_task(task: Callable[[], object]) -> Outcome:
    start = time.perf_counter()
    try:
        outcome = {"status": "passed", "result": task()}
    except SkipTest as reason:
        outcome = {"status": "skipped", "reason": str(reason)}
    except torch.OutOfMemoryError:
        outcome = {"status": "skipped", "reason": "out of GPU memory"}
    except Exception as error:
        message = "".join(traceback.format_exception_only(error)).strip()
        outcome = {"status": "failed", "reason": message}
    outcome["seconds"] = round(time.perf_counter() - start, 1)
    return outcome


def _run_worker(connection: Connection, build_tasks: Callable[[], Tasks], finished_names: set[str]) -> None:
    """Sends the names of the pending tasks, and then the outcome of each."""
    tqdm.set_lock(threading.RLock())  # the default is a semaphore, which a killed worker would leak
    tasks = build_tasks()
    pending_names = [name for name in tasks if name not in finished_names]
    connection.send(pending_names)
    for name in pending_names:
        outcome = _run_task(tasks[name])
        connection.send(outcome)
        if outcome["status"] == "failed":
            return  # the CUDA context may be corrupt
        gc.collect()
        torch.cuda.empty_cache()


@contextmanager
def _start_worker(build_tasks: Callable[[], Tasks], finished_names: set[str]) -> Iterator[Connection]:
    """Yields the connection from a new worker. On exit, kills the worker and its descendants."""
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    worker = context.Process(target=_run_worker, args=(sender, build_tasks, finished_names))
    worker.start()
    sender.close()
    try:
        yield receiver
    finally:
        with suppress(psutil.NoSuchProcess):
            for child in psutil.Process(worker.pid).children(recursive=True):
                child.kill()
        worker.kill()
        worker.join()


def _receive_message(connection: Connection, timeout: float, remaining_seconds: float = float("inf")) -> Any:
    """Returns the worker's next message, or an outcome that says why there is none."""
    if remaining_seconds <= 0:
        return NOT_RUN
    if not connection.poll(min(timeout, remaining_seconds)):
        if remaining_seconds < timeout:
            return NOT_RUN
        return {"status": "failed", "reason": f"timed out after {timeout:.0f} s"}
    try:
        return connection.recv()
    except EOFError:
        return {"status": "failed", "reason": "the worker process crashed"}


def run_tasks(
    build_tasks: Callable[[], Tasks], time_limit: float, finished_names: Collection[str] = ()
) -> Generator[tuple[str, Outcome]]:
    """Yields the name and outcome of each unfinished task. A new worker takes over after each failure.

    Args:
        build_tasks: Called in the worker, so it must be picklable.
        time_limit: Seconds for all tasks. Those that it cuts off have the outcome `NOT_RUN`.
        finished_names: The tasks to omit.
    """
    deadline = time.monotonic() + time_limit
    task_timeout = _TASK_TIMEOUT_FRACTION * time_limit
    reported_names = set(finished_names)
    while True:
        with _start_worker(build_tasks, reported_names) as connection:
            message = _receive_message(connection, _STARTUP_TIMEOUT_SECONDS)
            if not isinstance(message, list):
                yield WORKER_STARTUP, message
                return
            pending_names = message
            for name in pending_names:
                outcome = _receive_message(connection, task_timeout, deadline - time.monotonic())
                reported_names.add(name)
                yield name, outcome
                if outcome["status"] == "failed":
                    break
        if reported_names.issuperset(pending_names):
            return
