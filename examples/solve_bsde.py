"""Solves a BSDE whose solution is known, and shows that the error decreases with the number of time steps.

With X = W from 0, f = |z|, T = 1 and the terminal value W_T², Y₀ is the largest mean of X_T² over all drifts of size at
most 1. The optimal drift is sign(X), and it gives about 2.6666; without the generator, Y₀ would be 1.
"""

import torch

from bsdegen_fast import MLP, LinearGenerator, LinearProcess, fused_euler

EXACT_Y0 = 2.6666


def solve_y0(time_steps: int, iterations: int = 1500, batch_size: int = 512, kappa: float = 1.0) -> float:
    """Trains Y₀ and Z so that Y_T matches the terminal value in mean square, and returns Y₀."""
    torch.manual_seed(0)
    y0 = torch.nn.Parameter(torch.ones(1, 1))
    z_net = MLP([2, 32, 32, 1], dropout=0.0)
    process = LinearProcess(reversion=0, volatility=1)
    generator = LinearGenerator(b=0, kappa=kappa)
    optimizer = torch.optim.Adam([y0, *z_net.parameters()], lr=2e-2, fused=True)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, iterations)

    x0 = torch.zeros(batch_size, 1)
    for _ in range(iterations):
        dw = torch.randn(batch_size, time_steps, 1) / time_steps**0.5
        x, y = fused_euler(x0, y0.expand(batch_size, 1), z_net, dw, process=process, generator=generator)
        loss = (y - x**2).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        scheduler.step()
    return y0.item()


def main() -> None:
    for time_steps in (4, 16, 64, 256):
        y0 = solve_y0(time_steps)
        print(f"N = {time_steps:<3}  Y₀ = {y0:.4f}  error = {abs(y0 - EXACT_Y0):.4f}")
    print(f"without the generator, Y₀ = {solve_y0(16, kappa=0):.4f}")


if __name__ == "__main__":
    main()
