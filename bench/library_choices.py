"""Times the fused RMSprop and the pool of output buffers against torch's optimizer and allocator."""

import statistics
import sys
from unittest.mock import patch

import torch
from measure import CPU, TimedCall, describe_machine, measure_median_seconds, measure_seconds

from bsdegen_fast.backends.cpp import buffers
from bsdegen_fast.training import PRESETS, TrainingStep

_WARM_UP_ROUNDS = 2
_TIMED_ROUNDS = 13


def _build_paper_step() -> TrainingStep:
    settings = PRESETS["paper"].changed(batch_size=128, drift_samples=8)
    return TrainingStep(settings, torch.rand(256, 1, 28, 28), CPU)


def _run_without_buffer_pool(step: TrainingStep) -> None:
    with patch.object(buffers, "_MIN_POOLED_BYTES", sys.maxsize):
        step()


def _compare_steps(steps: dict[str, TimedCall]) -> None:
    durations: dict[str, list[float]] = {name: [] for name in steps}
    for _ in range(_WARM_UP_ROUNDS + _TIMED_ROUNDS):
        for name, step in steps.items():
            durations[name].append(measure_seconds(step, CPU))
    for name in steps:
        seconds = statistics.median(durations[name][_WARM_UP_ROUNDS:])
        print(f"the paper's step with 8 drift samples, {name:<22} {1e3 * seconds:5.0f} ms")


def _time_optimizer(name: str, step: TrainingStep) -> None:
    for parameter in step.model.parameters():
        parameter.grad = torch.randn_like(parameter)
    seconds = measure_median_seconds(step.optimizer.step, CPU)
    print(f"RMSprop alone, {name:<8} {1e3 * seconds:5.0f} ms")


def main() -> None:
    print(describe_machine(CPU))
    fused_step = _build_paper_step()
    torch_step = _build_paper_step()
    # foreach=True is the fastest form of torch's RMSprop.
    learning_rate = PRESETS["paper"].learning_rate
    torch_step.optimizer = torch.optim.RMSprop(torch_step.model.parameters(), learning_rate, foreach=True)
    _compare_steps(
        {
            "unchanged": fused_step,
            "with torch's RMSprop": torch_step,
            "with no buffer pool": lambda: _run_without_buffer_pool(fused_step),
        }
    )
    _time_optimizer("fused", fused_step)
    _time_optimizer("torch's", torch_step)


if __name__ == "__main__":
    main()
