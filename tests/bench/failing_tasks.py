"""Tasks for the runner of bench/gpu_check.py, in a module that its worker process can import."""

import os
from functools import partial
from unittest import SkipTest

import torch


def raise_error(error):
    raise error


def build_tasks():
    return {
        "out of memory": partial(raise_error, torch.OutOfMemoryError()),
        "already finished": partial(raise_error, AssertionError("the task ran again")),
        "skipping": partial(raise_error, SkipTest("needs a GPU")),
        "failing": partial(raise_error, AssertionError("two runs differ")),
        "crashing": partial(os._exit, 1),
        "passing": lambda: {"error": 0},
    }
