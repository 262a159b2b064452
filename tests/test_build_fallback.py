"""Each operation falls back to PyTorch if any C++ unit that it uses fails to build, unless backend="cpp"."""

from contextlib import contextmanager
from functools import partial

import pytest
import torch

from bsdegen_fast import MLP, LinearGenerator, fused_euler, fused_mmd, median_distance, mmd_test
from bsdegen_fast.backends import eligibility
from bsdegen_fast.backends.cpp import binding, build
from bsdegen_fast.backends.cpp import mmd as cpp_mmd
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.image.frozen import optimize_frozen_network
from bsdegen_fast.image.residual import Residual
from bsdegen_fast.image.texture import compute_pooled_features
from bsdegen_fast.mmd import loss
from bsdegen_fast.testing.bounds import MMD_TOLERANCE
from bsdegen_fast.testing.euler import Problem, compute_values_and_gradients
from bsdegen_fast.testing.mmd import compute_value_and_gradients

pytestmark = pytest.mark.usefixtures("kernels_at_any_size")

CACHED_FUNCTIONS = (
    binding.c_function,
    build._get_build_failure,
    build.print_notice,
    cpp_mmd._get_workspace_bytes,
    eligibility.resolve_backend,
    loss._plan_call_with_cache,
)


def run_euler(backend, d_y=4, width=40, is_compiled=False, **options):
    net = MLP([4, width, 3 * d_y])
    solver = partial(fused_euler, backend=backend, **options)
    if is_compiled:
        torch.compiler.reset()
        solver = torch.compile(solver, backend="eager", fullgraph=True)
    inputs = Problem(batch=5, steps=3, d_y=d_y, d_w=3).draw_inputs()
    return compute_values_and_gradients(solver, net, inputs, input_gradients=False)


def run_mmd(backend, dtype=torch.float32, weighting_shape=None, **options):
    x, y = torch.randn(2, 9, 3, dtype=dtype)
    if weighting_shape is not None:
        options["x_weights"] = torch.rand(*weighting_shape, 9, dtype=torch.float64)
        options["y_weights"] = torch.rand(*weighting_shape, 9, dtype=torch.float64)
    return compute_value_and_gradients(partial(fused_mmd, backend=backend, **options), x=x, y=y).values()


def run_median(backend):
    return [median_distance(torch.randn(9, 3), backend=backend)]


def run_two_sample_test(backend):
    result = mmd_test(*torch.randn(2, 9, 3), bandwidths=[1, 2], permutations=9, backend=backend)
    return [torch.tensor(result.statistic)]


def run_residual(backend):
    block = Residual(16)
    block.backend = backend
    return compute_value_and_gradients(lambda x: block(x).square().sum(), x=torch.randn(1, 16, 4, 4)).values()


def run_frozen_convolution(backend):
    layer = optimize_frozen_network(torch.nn.Sequential(torch.nn.Conv2d(16, 16, 3, padding=1)), backend)
    return compute_value_and_gradients(lambda x: layer(x).square().sum(), x=torch.randn(6, 16, 4, 4)).values()


def run_texture(backend):
    return compute_pooled_features(torch.randn(1, 3, 4, 4), torch.randn(16, 3, 3, 3), torch.randn(16), backend)


OPERATIONS = {
    "fused head": run_euler,
    "compiled fused head": partial(run_euler, is_compiled=True),
    "narrow layers": partial(run_euler, width=8),
    "one kernel": partial(run_euler, d_y=1),
    "stored z": partial(run_euler, d_y=2, generator=LinearGenerator(kappa=[1, 2])),
    "stepwise": partial(run_euler, generator=lambda t, x, y, z: y.sin()),
    "mmd": run_mmd,
    "mmd, median": partial(run_mmd, bandwidths="median"),
    "mmd, float64": partial(run_mmd, dtype=torch.float64),
    "mmd, weights": partial(run_mmd, weighting_shape=(), bandwidths="median"),
    "mmd, several weightings": partial(run_mmd, weighting_shape=(2,), bandwidths=1),
    "mmd, custom kernel": partial(run_mmd, kernel=lambda r2: 1 / (1 + r2)),
    "median": run_median,
    "two-sample test": run_two_sample_test,
    "residual": run_residual,
    "frozen convolution": run_frozen_convolution,
    "texture": run_texture,
}


def clear_caches():
    eligibility._reported_backends.clear()
    for function in CACHED_FUNCTIONS:
        function.cache_clear()


@contextmanager
def fail_builds(should_fail):
    """Simulates a new process in which a unit fails to build if `should_fail(unit)`. Yields the requested units."""
    load_unit = build.load_unit
    requested_units = []

    def load_or_fail(unit):
        if unit not in requested_units:
            requested_units.append(unit)
        if should_fail(unit):
            raise build.BuildError("No space left on device")
        return load_unit(unit)

    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(build, "load_unit", load_or_fail)
        clear_caches()
        try:
            yield requested_units
        finally:
            clear_caches()


def run_seeded(name, backend):
    torch.manual_seed(0)
    return list(OPERATIONS[name](backend))


@pytest.mark.parametrize("name", OPERATIONS)
def test_operation_survives_failed_builds_with_one_notice(name, capsys):
    with fail_builds(lambda unit: False) as units:
        expected = run_seeded(name, "auto")
    assert units
    capsys.readouterr()

    failures = [unit.__eq__ for unit in units]
    if len(units) > 1:
        failures.append(units[0].__ne__)  # every build after the first, including those of the fallback routes
    for should_fail in failures:
        with fail_builds(should_fail):
            actual = run_seeded(name, "auto")
            (notice,) = [line for line in capsys.readouterr().err.splitlines() if "compiling" not in line]
            assert "PyTorch backend" in notice
            assert max(map(compute_relative_error, actual, expected)) < MMD_TOLERANCE
            if "compiled" not in name:  # the compiler wraps the error
                with pytest.raises(ValueError, match=r"backend='cpp' cannot run.*No space left"):
                    run_seeded(name, "cpp")
