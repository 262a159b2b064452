"""Invalid input raises an error that names the argument."""

import numpy as np
import pytest
import torch

from bsdegen_fast import MMDLoss, fused_mmd, mmd_test, mmd_witness

X = torch.arange(12.0).view(4, 3)
Y = torch.arange(15.0).view(5, 3).sqrt()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"x": X.tolist()}, "x must be a real tensor"),
        ({"y": Y.numpy().astype(str)}, "y must hold real numbers"),
        ({"kernel": torch.sum}, "kernel must return a tensor with a value for each"),
        ({"kernel": torch.cos, "bandwidths": 1}, "takes no bandwidths"),
        ({"kernel": torch.add, "x": (X, X)}, "y must be a tuple"),
        ({"kernel": torch.add, "x": (X, X[:2]), "y": (Y, Y)}, "layers of x must all have the same rows"),
        ({"x_weights": torch.ones(2, 4), "y_weights": torch.ones(3, 5)}, r"y_weights must have shape \(2, 5\)"),
        ({"x_weights": torch.ones(4, 2)}, "x_weights must have shape"),
        ({"x_weights": torch.ones(0, 4)}, "x_weights must have shape"),
        ({"x_weights": torch.ones(1, 2, 4)}, "x_weights must have shape"),
        *(
            (
                {"x_weights": torch.ones(2, 4), "y_weights": torch.ones(2, 5).fill_diagonal_(invalid)},
                "y_weights must be finite",
            )
            for invalid in (-1, torch.nan, torch.inf)
        ),
        ({"y": Y.to(torch.complex64)}, "y must be a real tensor"),
        ({"x": X[0, 0]}, "x must have shape"),
        ({"y": Y[:, :2]}, r"x has features of shape \(3,\), but y has \(2,\)"),
        ({"x": torch.ones(4, 3, 2, 2), "y": torch.ones(4, 2, 2, 3)}, "x has features"),
        ({"x": X[:0]}, "x is empty"),
        ({"y": Y[:0]}, "y is empty"),
        ({"x": X[:, :0], "y": Y[:, :0]}, "x is empty"),
        ({"x": X[:1], "unbiased": True}, "x has 1 row, but the unbiased estimator"),
        ({"batched": True}, "x holds 4 problems, but y holds 5"),
        ({"y": Y.to("meta")}, "y is on meta, but x is on cpu"),
        ({"kernel": "gaussian"}, "kernel must be one of"),
        ({"backend": "cuda"}, "backend must be one of"),
        ({"x": X.double(), "backend": "triton"}, "backend='triton' cannot run"),
        ({"kernel": "energy", "bandwidths": 1.0}, "takes no bandwidths"),
        *(
            ({"bandwidths": invalid}, "bandwidths must")
            for invalid in (0, -1.0, torch.nan, [1, torch.inf], [], "max", [None])
        ),
        ({"bandwidths": torch.tensor([1.0, 0.0])}, "bandwidths must be positive"),
        *(
            ({"bandwidths": invalid}, r"1e-09 to 1e\+09 in torch.float32")
            for invalid in (1e-10, 2e9, torch.tensor([2e-18, 1]))
        ),
        ({"x": 1e16 * X, "bandwidths": "median"}, "this data's distances are not"),
        ({"x": X.double(), "bandwidths": 1e19}, r"1e\+18 in torch.float64"),
        ({"bandwidths": torch.ones(2, 2)}, "bandwidths must have shape"),
        ({"bandwidths": torch.ones(1, device="meta")}, "bandwidths is on meta"),
        ({"bandwidths": [torch.ones((), requires_grad=True)]}, "bandwidths that require a gradient"),
        ({"x_weights": torch.ones(5)}, "x_weights must have shape"),
        ({"x_weights": [1, 1, 1, 1]}, "x_weights must be a real tensor"),
        ({"y_weights": torch.ones(5, device="meta")}, "y_weights is on meta"),
        ({"y_weights": torch.zeros(5)}, "y_weights must be finite"),
        ({"x_weights": torch.tensor([1, 1, -1, 1])}, "x_weights must be finite and not negative"),
        ({"x_weights": torch.tensor([1, 1, torch.nan, 1])}, "x_weights must be finite"),
        ({"x_weights": torch.tensor([0, 0, 1, 0]), "unbiased": True}, "x_weights .* at least two"),
    ],
)
def test_invalid_fused_mmd_arguments_raise(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fused_mmd(**{"x": X, "y": Y} | changes)


@pytest.mark.parametrize("bandwidth", [2, np.float32(2), [2], np.array([2.0]), torch.tensor(2), torch.tensor([[2.0]])])
def test_bandwidth_types_are_equivalent(bandwidth):
    assert fused_mmd(X, Y, "rbf", bandwidths=bandwidth) == fused_mmd(X, Y, "rbf", bandwidths=2.0)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: MMDLoss("gaussian"), "kernel must be"),
        (lambda: MMDLoss(bandwidths=-1), "bandwidths must"),
        (lambda: MMDLoss(reference_weights=torch.ones(5)), "reference_weights were given without"),
        (lambda: MMDLoss()(X), "y is required"),
        (lambda: MMDLoss(reference=Y)(X, Y), "y and y_weights must be None"),
        (lambda: MMDLoss(reference=Y[:, :2])(X), "but reference has"),
        (lambda: MMDLoss(reference=Y[:0])(X), "reference is empty"),
        (lambda: MMDLoss(reference=Y, reference_weights=torch.ones(4))(X), "reference_weights must have shape"),
        (lambda: mmd_witness(X, Y, X[:, :2]), "but points has"),
        (lambda: mmd_test(X, Y, "gaussian"), "kernel must be"),
        (lambda: mmd_test(X, Y, seed=0.5), "seed must be"),
        (lambda: mmd_test(X, Y[:0]), "y is empty"),
        (lambda: mmd_test(X, Y, permutations=0), "permutations must be"),
        (lambda: mmd_test(X, Y, permutations=10.5), "permutations must be"),
        (lambda: mmd_test(X, Y, permutations=10**12), "permutations must be"),
    ],
)
def test_invalid_loss_test_and_witness_arguments_raise(call, message):
    with pytest.raises(ValueError, match=message):
        call()
