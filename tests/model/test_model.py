"""The equations of `BSDEGen`, its units and its argument checks."""

import copy
import math
from dataclasses import replace

import pytest
import torch

from bsdegen_fast import MLP, BSDEGen, ModelConfig
from bsdegen_fast.backends.first_use import compute_relative_error
from bsdegen_fast.model.autoencoder import normalize_rms

SMALL = ModelConfig(shape=(1, 2, 3), d_x=3, d_w=3, time_steps=5, y0_widths=(8, 8), z_widths=(8, 16))


def make_random_matrix(row_count, column_count, diagonal=0.0):
    rng = torch.Generator().manual_seed(row_count * 10 + column_count)
    matrix = 0.3 * torch.randn(row_count, column_count, generator=rng) + diagonal * torch.eye(row_count, column_count)
    return tuple(tuple(row) for row in matrix.tolist())


def expand_to_matrix(coefficient, row_count, column_count):
    tensor = torch.tensor(coefficient, dtype=torch.float64)
    if tensor.dim() == 2:
        return tensor
    return tensor.reshape(-1, 1) * torch.eye(row_count, column_count, dtype=torch.float64)


def run_reference_scheme(model, x, dw):
    """Runs the equations directly from the configuration."""
    config = model.config
    is_ou = config.process == "ou"
    default_volatility = math.sqrt(2) if is_ou else 1.0
    reversion = expand_to_matrix(config.reversion if is_ou else 0.0, config.d_x, config.d_x)
    volatility = expand_to_matrix(config.volatility or default_volatility, config.d_x, config.d_w)
    a = expand_to_matrix(config.generator_a, config.d_y, config.d_x)
    b = expand_to_matrix(config.generator_b, config.d_y, config.d_y)
    kappa = torch.tensor(config.kappa, dtype=torch.float64)
    times = config.times or [config.horizon * step / config.time_steps for step in range(config.time_steps + 1)]

    y = model.y0_net(x)
    for step, t in enumerate(times[:-1]):
        h = times[step + 1] - t
        time_column = torch.full_like(x[:, :1], t)
        z = model.z_net(torch.cat([x, time_column], dim=1)).view(-1, config.d_y, config.d_w)
        f = x @ a.T + y @ b.T + kappa * z.abs().sum(2)
        y = y - f * h + (z @ dw[:, step, :, None])[..., 0]
        x = x - x @ reversion.T * h + dw[:, step] @ volatility.T
    return x, y


def compute_gradients(outputs, x0, model):
    loss = sum(output.square().sum() for output in outputs)
    return torch.autograd.grad(loss, [x0, *model.parameters()])


def test_default_model_has_paper_parameters():
    model = BSDEGen()
    assert sum(parameter.numel() for parameter in model.parameters()) == 12_948_560
    expected_keys = set()
    for net_name in ("y0_net", "z_net"):
        for index in (0, 2, 5, 8):
            expected_keys |= {f"{net_name}.{index}.weight", f"{net_name}.{index}.bias"}
    assert model.state_dict().keys() == expected_keys


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"process": "brownian", "horizon": 2.0, "activation": "tanh"},
        {"reversion": make_random_matrix(3, 3, 1.0), "volatility": make_random_matrix(3, 5, 1.0), "d_w": 5},
        {"reversion": (1.0, 2.0, 0.5), "volatility": (0.5, 1.0, 2.0)},
        {"d_w": 2},
        {"d_w": 5, "process": "brownian"},
        {
            "generator_a": make_random_matrix(6, 3),
            "generator_b": make_random_matrix(6, 6),
            "kappa": (0.0, 1.0, 2.0, -1.0, 0.5, 1.0),
        },
        {"generator_b": (0.0, 1.0, -2.0, -1.0, 0.5, 1.0), "kappa": 0.0},
        {"times": (0.0, 0.1, 0.5, 1.5)},
        {"y0_widths": (), "z_widths": (), "time_steps": 1},
    ],
    ids=",".join,
)
def test_outputs_and_gradients_match_equations(changes):
    model = BSDEGen(replace(SMALL, **changes)).eval()
    reference_model = copy.deepcopy(model).double()
    x0 = torch.randn(7, 3, requires_grad=True)
    dw = 0.4 * torch.randn(7, model.config.n_steps, model.config.d_w)

    outputs = model(x0, dw)
    expected_outputs = run_reference_scheme(reference_model, x0.double(), dw.double())
    for actual, expected in zip(outputs, expected_outputs, strict=True):
        assert compute_relative_error(actual, expected) < 1e-5

    gradients = compute_gradients(outputs, x0, model)
    expected_gradients = compute_gradients(expected_outputs, x0, reference_model)
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert compute_relative_error(actual, expected) < 1e-3


def test_drawn_increments_have_variances_of_time_grid():
    model = BSDEGen(replace(SMALL, process="brownian", times=(0.0, 0.5, 4.0)))
    x_final, _ = model(torch.zeros(4000, 3))
    assert x_final.var().item() == pytest.approx(4, rel=4 * math.sqrt(2 / x_final.numel()))


def test_ou_process_starts_from_stationary_distribution():
    count = 20_000
    x0 = BSDEGen(replace(SMALL, reversion=(1.0, 2.0, 8.0), volatility=2.0)).draw_x0(count)
    torch.testing.assert_close(x0.var(0), torch.tensor([2.0, 1.0, 0.25]), rtol=4 * math.sqrt(2 / count), atol=0)


def test_drift_samples_apply_only_in_training_mode():
    model = BSDEGen(replace(SMALL, dropout=0.0))
    x0 = torch.randn(4, 3)
    dw = torch.randn(4, 5, 3)
    assert not torch.equal(model(x0, dw, drift_samples=2)[1], model(x0, dw)[1])
    model.eval()
    assert torch.equal(model(x0, dw, drift_samples=2)[1], model(x0, dw)[1])


def test_encode_without_network_returns_noised_sample():
    model = BSDEGen(replace(SMALL, d_x=6, d_w=6, alpha=0.7))
    x0 = model.encode(torch.full((5000, 6), 2.0))
    tolerance = 4 * 0.3 / math.sqrt(x0.numel())
    assert x0.mean().item() == pytest.approx(1.4, abs=tolerance)
    assert x0.std().item() == pytest.approx(0.3, abs=tolerance)


def test_pixels_round_trip_through_paper_range():
    model = BSDEGen(SMALL)
    pixels = torch.tensor([0, 51, 102, 153, 204, 255], dtype=torch.uint8).view(1, 1, 2, 3)
    torch.testing.assert_close(model.to_standard(pixels), torch.linspace(-1, 1, 6)[None])
    torch.testing.assert_close(model.to_data(model.to_standard(pixels / 255)), pixels / 255)


def test_to_data_draws_decoder_noise_from_seed():
    model = BSDEGen(replace(SMALL, code_size=3)).eval()
    y = torch.randn(4, 3)
    assert torch.equal(model.to_data(y, seed=1), model.to_data(y, seed=1))
    assert not torch.equal(model.to_data(y, seed=1), model.to_data(y, seed=2))


def test_normalize_rms_accepts_values_whose_squares_overflow():
    latents = torch.randn(3, 5)
    torch.testing.assert_close(normalize_rms(1e30 * latents), normalize_rms(latents))


def test_infinite_y_gives_nan():
    assert normalize_rms(torch.randn(3, 5) * torch.inf).isnan().all()
    assert BSDEGen(SMALL).to_data(torch.full((1, 6), torch.inf)).isnan().all()


@pytest.mark.parametrize("set_in_constructor", [False, True])
def test_backend_applies_to_every_network(no_cpp, kernels_at_any_size, set_in_constructor):
    config = replace(SMALL, alpha=0.5, encoder_widths=(4,))
    if set_in_constructor:
        model = BSDEGen(config, backend="torch", y0_net=MLP([3, 4, 6]))
    else:
        model = BSDEGen(config)
        model.backend = "torch"
    _, y = model(model.encode(torch.randn(2, 6)))
    y.sum().backward()
    model.backend = "cpp"
    with pytest.raises(AssertionError, match=r"C\+\+"):
        model.sample(1)


def test_copied_model_loads_state_dict_independently():
    model = BSDEGen(SMALL)
    copied_model = copy.deepcopy(model)
    copied_model.load_state_dict(model.state_dict())
    assert copied_model.is_trained
    assert not model.is_trained


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model(torch.zeros(2, 4)), r"x0 must be \(batch, 3\)"),
        (lambda model: model(torch.zeros(2, 3), torch.zeros(2, 4, 3)), r"dw must be \(2, 5, 3\)"),
        (lambda model: model.encode(torch.zeros(2, 6)), "no encoder"),
        (lambda model: model.sample(-1), "cannot draw -1"),
    ],
)
def test_invalid_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call(BSDEGen(SMALL))


def test_unknown_custom_module_raises():
    with pytest.raises(TypeError, match=r"unknown custom modules \['znet'\]"):
        BSDEGen(SMALL, znet=torch.nn.Identity())
