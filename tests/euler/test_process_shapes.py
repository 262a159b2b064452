"""The result of a `Process`'s function has the same meaning at every batch size, or raises an error."""

import pytest
import torch
from torch import nn

from bsdegen_fast import BSDEGen, LinearProcess, ModelConfig, Process, fused_euler, fused_euler_step
from bsdegen_fast.reference.euler import reference_euler


def advance_with_fused_euler_step(process, x, dw):
    y = x[:, :1]
    z = dw[:, None]
    x_next, _ = fused_euler_step(x, y, z, dw, 1.0, process=process)
    return x_next


def advance_with_fused_euler(process, x, dw):
    z_net = nn.Linear(x.shape[1] + 1, dw.shape[1])
    y = x[:, :1]
    x_next, _ = fused_euler(x, y, z_net, dw[:, None], process=process)
    return x_next


@pytest.fixture(params=[advance_with_fused_euler_step, advance_with_fused_euler])
def advance_x(request):
    """Returns X after one step of length 1, through each public function."""
    return request.param


def build_diffusion_cases(x):
    """Maps a name to a diffusion and the (batch, d, d) matrices that it represents."""
    batch, d = x.shape
    matrix = torch.randn(d, d)
    scales = torch.rand(batch, 1)
    diagonals = torch.rand(batch, d)
    return {
        "constant matrix": (lambda t, x: matrix, matrix.expand(batch, d, d)),
        "constant matrix with a batch axis": (lambda t, x: matrix[None], matrix.expand(batch, d, d)),
        "constant diagonal": (lambda t, x: matrix[0], matrix[0].diag().expand(batch, d, d)),
        "diagonals of x": (lambda t, x: x.cos(), torch.diag_embed(x.cos())),
        "expanded diagonal": (lambda t, x: matrix[0].expand_as(x), matrix[0].diag().expand(batch, d, d)),
        "scaled diagonals": (lambda t, x: scales * x, torch.diag_embed(scales * x)),
        "constant diagonals": (lambda t, x: diagonals, torch.diag_embed(diagonals)),
        "embedded diagonals": (lambda t, x: torch.diag_embed(diagonals), torch.diag_embed(diagonals)),
    }


@pytest.mark.parametrize("d", [2, 3])
@pytest.mark.parametrize("batch", [1, 2, 3, 4])
def test_diffusion_is_correct_or_raises_if_ambiguous(advance_x, batch, d):
    x, dw = torch.randn(2, batch, d)
    for name, (diffusion, matrices) in build_diffusion_cases(x).items():
        process = Process(lambda t, x: 0, diffusion)
        if batch == d and name in ("constant matrix", "scaled diagonals", "constant diagonals"):
            with pytest.raises(ValueError, match="ambiguous since batch = d_X"):
                advance_x(process, x, dw)
        else:
            shock = (matrices @ dw[:, :, None])[:, :, 0]
            torch.testing.assert_close(advance_x(process, x, dw), x + shock)


@pytest.mark.parametrize("batch", [2, 3, 4])
@pytest.mark.parametrize(
    ("process", "d_w", "message"),
    [
        (Process(lambda t, x: x.norm(dim=1), lambda t, x: 1), 3, "drift must return"),
        (Process(lambda t, x: 0, lambda t, x: x.norm(dim=1)), 3, "diffusion must return"),
        (Process(lambda t, x: 0, lambda t, x: x[:, :2]), 2, "diffusion must return"),
    ],
)
def test_unsupported_per_row_shape_raises_at_any_batch(advance_x, batch, process, d_w, message):
    with pytest.raises(ValueError, match=message):
        advance_x(process, torch.randn(batch, 3), torch.randn(batch, d_w))


@pytest.mark.parametrize("batch", [1, 2, 3])
def test_drift_broadcasts_at_any_batch(advance_x, batch):
    x = torch.randn(batch, 3)
    vector = torch.randn(3)
    for drift in (lambda t, x: vector, lambda t, x: vector[None], lambda t, x: x[:, :1]):
        process = Process(drift, lambda t, x: 0)
        torch.testing.assert_close(advance_x(process, x, x), x + drift(0, x))


@pytest.mark.parametrize("d_w", [2, 3, 5])
@pytest.mark.parametrize("number", [0.5, torch.tensor(0.5)])
def test_scalar_diffusion_scales_rectangular_identity(advance_x, d_w, number):
    x = torch.randn(3, 3)
    dw = torch.randn(3, d_w)
    process = Process(lambda t, x: 0, lambda t, x: number)
    torch.testing.assert_close(advance_x(process, x, dw), x + 0.5 * dw @ torch.eye(d_w, 3))


def test_model_reads_constant_diffusion_as_matrix_at_any_batch():
    matrix = torch.randn(3, 3)
    config = ModelConfig(shape=(2,), d_x=3, d_w=3, time_steps=2, y0_widths=(4,), z_widths=(4,))
    model = BSDEGen(config, process=Process(lambda t, x: -x, lambda t, x: matrix)).eval()
    x0 = torch.randn(3, 3)
    dw = torch.randn(3, 2, 3)
    expected = reference_euler(x0, model.y0_net(x0), model.z_net[:], dw, process=LinearProcess(1, matrix))
    torch.testing.assert_close(model(x0, dw), expected)
