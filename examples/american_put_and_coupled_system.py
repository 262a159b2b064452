"""Solves two problems that need a loop of `fused_euler_step`, and checks each against its known value.

Both learn Y₀ and Z so that the last Y matches its terminal value in mean square (Han, Jentzen and E, PNAS 2018).

The American put is a reflected BSDE: Y must stay above the payoff. Until the holder exercises, Y follows the ordinary
equation, and there it equals the payoff. So a least-squares exercise rule ends each path, and Y₀ is the price.

In the coupled system the diffusion of X depends on Y, so X cannot be computed first, as `fused_euler` does.
"""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from bsdegen_fast import MLP, LinearGenerator, Process, fused_euler_step

# The first put in table 1 of Longstaff and Schwartz (Review of Financial Studies, 2001). It expires at T = 1.
SPOT = 36.0
STRIKE = 40.0
RATE = 0.06
VOLATILITY = 0.2
EXERCISE_DATE_COUNT = 50
PUT_PRICE = 4.478  # by finite differences. Without early exercise it is 3.844
REGRESSION_DEGREE = 3

# The system of Bender and Zhang (Annals of Applied Probability, 2008), for T = 1 and X₀ = (π/2, …, π/2):
#     dXᵢ = σ Y dWᵢ,    f = −r Y + ½ σ² exp(−3r (T − t)) (Σᵢ sin Xᵢ)³,    Y_T = Σᵢ sin Xᵢ.
# Its solution is Y = exp(−r (T − t)) Σᵢ sin Xᵢ.
COUPLED_DIMENSION = 3
COUPLED_RATE = 0.1
COUPLED_VOLATILITY = 0.25
COUPLED_Y0 = COUPLED_DIMENSION * math.exp(-COUPLED_RATE)


def minimize_loss(compute_loss: Callable[[], Tensor], y0: Tensor, z_net: nn.Module, iterations: int) -> None:
    optimizer = torch.optim.Adam(z_net.parameters(), lr=0.02, fused=True)
    optimizer.add_param_group({"params": [y0], "lr": 0.1})
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)
    for _ in range(iterations):
        optimizer.zero_grad()
        compute_loss().backward()
        optimizer.step()
        scheduler.step()


def compute_payoff(x: Tensor) -> Tensor:
    """The state x is log(S / K)."""
    return STRIKE * (1 - x.exp()).relu()


def compute_basis(x: Tensor) -> Tensor:
    """Returns the regression's features, for x of shape (batch, 1)."""
    return (x / VOLATILITY) ** torch.arange(REGRESSION_DEGREE + 1)


def fit_exercise_rule(date_count: int, path_count: int) -> Tensor:
    """Regresses the value of holding the put on `compute_basis`, backward in time. Returns each date's coefficients."""
    h = 1 / date_count
    log_returns = (RATE - VOLATILITY**2 / 2) * h + VOLATILITY * h**0.5 * torch.randn(date_count, path_count, 1)
    x_path = math.log(SPOT / STRIKE) + log_returns.cumsum(0)
    coefficients = torch.zeros(date_count, REGRESSION_DEGREE + 1, 1)  # holding is worth nothing at expiry
    cash_flow = compute_payoff(x_path[-1])
    for date in reversed(range(date_count - 1)):
        cash_flow = cash_flow * math.exp(-RATE * h)
        payoff = compute_payoff(x_path[date])
        basis = compute_basis(x_path[date])
        is_in_the_money = payoff[:, 0] > 0
        fit = torch.linalg.lstsq(basis[is_in_the_money].double(), cash_flow[is_in_the_money].double())
        coefficients[date] = fit.solution
        is_exercised = (payoff > 0) & (payoff > basis @ coefficients[date])
        cash_flow = torch.where(is_exercised, payoff, cash_flow)
    return coefficients


def price_american_put(
    date_count: int = EXERCISE_DATE_COUNT, iterations: int = 150, batch_size: int = 512, path_count: int = 100_000
) -> float:
    """Trains the price Y₀ and the hedge Z so that Y equals the payoff at the exercise date."""
    torch.manual_seed(0)
    h = 1 / date_count
    coefficients = fit_exercise_rule(date_count, path_count)
    process = Process(lambda t, x: RATE - VOLATILITY**2 / 2, lambda t, x: VOLATILITY)
    generator = LinearGenerator(b=-math.expm1(RATE * h) / h, kappa=0)  # Y earns the interest of each step
    y0 = nn.Parameter(torch.full((1, 1), STRIKE - SPOT))
    z_net = MLP([2, 16, 1], "tanh", dropout=0.0)

    def compute_loss() -> Tensor:
        x = torch.full((batch_size, 1), math.log(SPOT / STRIKE))
        y = y0.expand(batch_size, 1)
        is_held = torch.ones(batch_size, 1, dtype=torch.bool)
        error = torch.zeros(batch_size, 1)
        for date in range(date_count):
            inputs = torch.cat([x / VOLATILITY, torch.full_like(x, date * h)], dim=1)
            z = STRIKE * VOLATILITY * z_net(inputs)[:, :, None]
            dw = torch.randn(batch_size, 1) * h**0.5
            x, y = fused_euler_step(x, y, z, dw, h, t=date * h, process=process, generator=generator)

            # A held path records its discounted error at each date, so that of its last date remains.
            payoff = compute_payoff(x)
            error = torch.where(is_held, (y - payoff) * math.exp(-RATE * (date + 1) * h), error)
            is_exercised = (payoff > 0) & (payoff > compute_basis(x) @ coefficients[date])
            is_held = is_held & ~is_exercised
        return error.square().mean()

    minimize_loss(compute_loss, y0, z_net, iterations)
    return y0.item()


def evaluate_coupled_generator(t: float, x: Tensor, y: Tensor, z: Tensor) -> Tensor:
    scale = COUPLED_VOLATILITY**2 / 2 * math.exp(-3 * COUPLED_RATE * (1 - t))
    return scale * x.sin().sum(1, keepdim=True) ** 3 - COUPLED_RATE * y


def build_coupled_process(y: Tensor) -> Process:
    """Returns the forward process of one step. Its diffusion matrix is σ Y I, with the current Y of each path."""
    diffusion = COUPLED_VOLATILITY * y[:, :, None] * torch.eye(COUPLED_DIMENSION)
    return Process(lambda t, x: 0.0, lambda t, x: diffusion)


def solve_coupled_system(time_steps: int = 40, iterations: int = 150, batch_size: int = 256) -> float:
    """Returns Y₀. Gradients reach it through both Y and X."""
    torch.manual_seed(0)
    h = 1 / time_steps
    y0 = nn.Parameter(torch.full((1, 1), 2.0))
    z_net = MLP([COUPLED_DIMENSION + 1, 32, COUPLED_DIMENSION], "tanh", dropout=0.0)

    def compute_loss() -> Tensor:
        x = torch.full((batch_size, COUPLED_DIMENSION), math.pi / 2)
        y = y0.expand(batch_size, 1)
        for step in range(time_steps):
            t = step * h
            z = z_net(torch.cat([x - math.pi / 2, torch.full_like(y, t)], dim=1))[:, None]
            dw = torch.randn(batch_size, COUPLED_DIMENSION) * h**0.5
            process = build_coupled_process(y)
            x, y = fused_euler_step(x, y, z, dw, h, t=t, process=process, generator=evaluate_coupled_generator)
        return (y - x.sin().sum(1, keepdim=True)).square().mean()

    minimize_loss(compute_loss, y0, z_net, iterations)
    return y0.item()


def check_result(name: str, actual: float, expected: float, tolerance: float) -> None:
    error = abs(actual / expected - 1)
    print(f"{name}: Y₀ = {actual:.3f}, known value {expected:.3f}, relative error {error:.2%}")
    if not error < tolerance:
        raise SystemExit(f"{name}: the relative error exceeds {tolerance:.0%}")


def main() -> None:
    check_result("American put", price_american_put(), PUT_PRICE, tolerance=0.01)
    check_result("Coupled system", solve_coupled_system(), COUPLED_Y0, tolerance=0.01)


if __name__ == "__main__":
    main()
