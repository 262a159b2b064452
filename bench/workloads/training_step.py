"""The cases of step_speed.py: the paper's training step, sampling, and other sizes and generators."""

from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from measure import Row, TimedCall, measure_median_seconds, measure_seconds
from peers import training_step as baselines
from torch import Tensor

from bsdegen_fast import BSDEGen, ModelConfig, fused_euler
from bsdegen_fast.euler import Precision, fastest_precision
from bsdegen_fast.testing.euler import (
    Problem,
    compute_max_errors,
    compute_reference_results,
    compute_values_and_gradients,
    disable_dropout,
)
from bsdegen_fast.testing.memory import measure_peak_bytes
from bsdegen_fast.training import PRESETS, TrainingStep

GeneratorName = Literal["paper", "no kappa", "diagonal b", "dense b", "callable"]

_PRECISIONS: tuple[Precision, ...] = ("full", "half", "int8")
_STEPWISE_GENERATORS: tuple[GeneratorName, ...] = ("diagonal b", "dense b", "callable")
_UNTUNED_PROBLEMS = [
    Problem(batch=37, steps=20, d_y=24, d_w=8, width=100),
    Problem(batch=37, steps=20, d_y=3072, d_w=48, width=1024),
    Problem(batch=37, steps=200, d_y=3072, d_w=8, width=100),
    Problem(batch=512, steps=20, d_y=24, d_w=48, width=1024),
]
_MAX_ERROR_BATCH = 16  # the float64 loop is slow
# Steps are timed three times after a first step of under 5 s, twice after one of under 20 s, and otherwise once.
_SLOW_STEP_SECONDS = 5
_VERY_SLOW_STEP_SECONDS = 20


@dataclass(frozen=True)
class StepCase:
    implementation: Literal["ours", "literal loop", "plain PyTorch", "matmuls only"]
    problem: Problem
    precision: Precision = "full"
    drift_samples: int | None = None
    generator: GeneratorName = "paper"
    sample_count: int | None = None  # if set, the case samples and does not train

    @property
    def label(self) -> str:
        terms: list[str] = [self.implementation]
        if self.implementation == "ours":
            terms.append(self.precision)
        if self.drift_samples:
            terms.append(f"{self.drift_samples} drift samples")
        if self.generator != "paper":
            terms.append(self.generator)
        if self.sample_count:
            terms.append(f"{self.sample_count} samples")
        return ", ".join(terms)

    def to_row(self) -> Row:
        return {"case": self.label, **asdict(self.problem)}


def build_paper_cases(problem: Problem, device: torch.device) -> list[StepCase]:
    cases = [
        StepCase("matmuls only", problem),
        StepCase("literal loop", problem),
        StepCase("plain PyTorch", problem),
    ]
    for precision in _PRECISIONS:
        if fastest_precision(device, "auto", problem.steps, precision) == precision:
            cases.append(StepCase("ours", problem, precision))
    fastest = fastest_precision(device, steps=problem.steps)
    cases.append(StepCase("ours", problem, fastest, drift_samples=8))
    cases.append(StepCase("ours", problem, fastest, generator="no kappa"))
    return cases


def build_sampling_cases(problem: Problem, device: torch.device) -> list[StepCase]:
    fastest = fastest_precision(device, steps=problem.steps)
    return [
        StepCase("literal loop", problem, sample_count=problem.batch),
        StepCase("ours", problem, fastest, sample_count=problem.batch),
        StepCase("ours", problem, fastest, sample_count=8 * problem.batch),
    ]


def build_scaling_cases(problem: Problem, device: torch.device) -> list[StepCase]:
    fastest = fastest_precision(device, steps=problem.steps)
    problems = [replace(problem, batch=batch) for batch in (128, 512, 3750)]
    problems += [replace(problem, steps=steps) for steps in (50, 400)]
    return [StepCase("ours", scaled_problem, fastest) for scaled_problem in problems]


def build_shape_cases(problem: Problem, device: torch.device) -> list[StepCase]:
    """The shapes are fixed, so `problem` is unused."""
    cases = []
    for untuned_problem in _UNTUNED_PROBLEMS:
        precision = fastest_precision(device, "auto", untuned_problem.steps, "half")
        cases.append(StepCase("plain PyTorch", untuned_problem))
        cases.append(StepCase("ours", untuned_problem, precision))
    return cases


def build_stepwise_cases(problem: Problem, device: torch.device) -> list[StepCase]:
    cases = []
    for generator in _STEPWISE_GENERATORS:
        cases.append(StepCase("literal loop", problem, generator=generator))
        cases.append(StepCase("ours", problem, generator=generator))
    return cases


def _evaluate_nonlinear_generator(t: float, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    return torch.linalg.vector_norm(z, dim=2) - y.tanh()


def _build_model_config(case: StepCase) -> ModelConfig:
    problem = case.problem
    config = ModelConfig(
        shape=(1, 1, problem.d_y),
        d_x=problem.d_w,
        d_w=problem.d_w,
        time_steps=problem.steps,
        z_widths=(64, 32, problem.width),
    )
    if case.generator == "no kappa":
        return replace(config, kappa=0.0)
    if case.generator == "diagonal b":
        diagonal = torch.linspace(-1, 0, problem.d_y)
        return replace(config, generator_b=tuple(diagonal.tolist()))
    if case.generator == "dense b":
        matrix = 1 / problem.d_y - torch.eye(problem.d_y)
        return replace(config, generator_b=tuple(tuple(row) for row in matrix.tolist()))
    return config


def _build_timed_call(case: StepCase, device: torch.device) -> TimedCall:
    if case.implementation == "matmuls only":
        return baselines.build_head_matmuls(case.problem, device)

    config = _build_model_config(case)
    overrides: dict[str, Any] = {"generator": _evaluate_nonlinear_generator} if case.generator == "callable" else {}
    images = torch.randint(256, (case.problem.batch, *config.shape), dtype=torch.uint8)
    if case.implementation == "ours" and not case.sample_count:
        settings = replace(
            PRESETS["paper"],
            model=config,
            batch_size=case.problem.batch,
            precision=case.precision,
            drift_samples=case.drift_samples,
        )
        return TrainingStep(settings, images, device, **overrides)

    model = BSDEGen(config, precision=case.precision, **overrides).to(device)
    if case.sample_count and case.implementation == "ours":
        return partial(model.sample, case.sample_count)
    if case.sample_count:
        return baselines.build_literal_sampler(model, case.sample_count)
    if case.implementation == "plain PyTorch":
        return baselines.build_plain_pytorch_step(model, images.to(device))
    return baselines.build_literal_step(model, images.to(device))


def _select_repeat_count(case: StepCase, first_seconds: float) -> int:
    if first_seconds < _SLOW_STEP_SECONDS:
        return 3
    if first_seconds < _VERY_SLOW_STEP_SECONDS:
        return 2
    # The literal loop has nothing to compile or warm up, so its first step is representative.
    return 0 if case.implementation == "literal loop" else 1


def measure_case(case: StepCase, device: torch.device, min_seconds: float = 1.0) -> Row:
    """Returns the median time and the peak memory of the steps after the first."""
    run_step = _build_timed_call(case, device)
    row = case.to_row()

    def time_first_step() -> None:
        row["seconds"] = measure_seconds(run_step, device)

    def time_later_steps() -> None:
        row["seconds"] = measure_median_seconds(run_step, device, min_seconds, repeat_count)

    peak_bytes = measure_peak_bytes(time_first_step, device)
    repeat_count = _select_repeat_count(case, row["seconds"])
    if repeat_count > 0:
        peak_bytes = measure_peak_bytes(time_later_steps, device)
    if device.type == "cuda":
        # Replaying a CUDA graph allocates nothing: its memory is in the pool that it reserves.
        torch.cuda.empty_cache()
        peak_bytes = max(peak_bytes, torch.cuda.memory_reserved(device))
    row["peak_gb"] = peak_bytes / 1e9
    return row


def measure_errors(problem: Problem, device: torch.device) -> Iterator[Row]:
    """Yields the largest errors of the values and of the gradients, against the float64 loop on the same noise."""
    problem = replace(problem, batch=min(problem.batch, _MAX_ERROR_BATCH))
    z_net = problem.build_network()
    inputs = [tensor.to(device) for tensor in problem.draw_inputs()]
    expected = compute_reference_results(problem, z_net, device)
    solvers: dict[StepCase, baselines.Solver] = {
        StepCase("plain PyTorch", problem): partial(baselines.solve_with_plain_pytorch, compiled=False)
    }
    for precision in _PRECISIONS:
        solvers[StepCase("ours", problem, precision)] = partial(fused_euler, precision=precision)
    for case, solver in solvers.items():
        actual = compute_values_and_gradients(solver, disable_dropout(z_net).to(device), inputs)
        value_error, gradient_error = compute_max_errors(actual, expected)
        yield {**case.to_row(), "value_error": value_error, "gradient_error": gradient_error}
