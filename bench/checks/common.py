"""What the check suites share."""

from collections.abc import Callable
from typing import Any

import torch

# A check returns its measurements. It raises AssertionError if it fails, and SkipTest if it cannot run.
CheckResult = dict[str, Any]
Check = Callable[[], CheckResult]


def assert_bit_identical(actual: object, expected: object) -> None:
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, msg=lambda cause: f"two runs differ: {cause}")


def run_twice[T](function: Callable[[], T]) -> T:
    """Returns the tensors from `function` if a second call gives the same bits. A difference indicates a race."""
    first_result = function()
    assert_bit_identical(function(), first_result)
    return first_result
