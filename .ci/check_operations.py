"""Calls each operation in an environment that has only torch, NumPy and platformdirs."""

from importlib.util import find_spec

import torch

from bsdegen_fast import MLP, MMDLoss, fused_euler, fused_euler_step, fused_mmd, mmd_test, mmd_witness

for library in ("pandas", "scipy", "pydantic", "safetensors", "psutil", "torchvision"):
    assert find_spec(library) is None, f"{library} is installed, so this check shows nothing"

torch.manual_seed(0)
x = torch.randn(100, 20, requires_grad=True)
y = torch.randn(80, 20) + 0.5

mmd = fused_mmd(x, y, backend="cpp")
mmd.backward()
torch.testing.assert_close(mmd, fused_mmd(x, y, backend="torch"))
assert MMDLoss(reference=y)(x) > 0
assert mmd_test(x.detach(), y).p_value < 0.01
assert mmd_witness(x.detach(), y, y).mean() < 0

x0 = torch.randn(100, 4)
dw = torch.randn(100, 10, 4) / 10**0.5
z_net = MLP([5, 64, 20 * 4], dropout=0)
_, y_final = fused_euler(x0, x, z_net, dw, backend="cpp")
y_final.sum().backward()
torch.testing.assert_close(y_final, fused_euler(x0, x, z_net, dw, backend="torch")[1], rtol=1e-4, atol=1e-4)

_, y_next = fused_euler_step(x0, x, torch.zeros(100, 20, 4), dw[:, 0], 0.1)
torch.testing.assert_close(y_next, 1.1 * x)
print("The operations run with torch, NumPy and platformdirs alone.")
