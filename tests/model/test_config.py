"""The validation of `ModelConfig`, in Python and in stored settings."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest

from bsdegen_fast import BSDEGen, ModelConfig
from bsdegen_fast.training import read_settings

SMALL = ModelConfig(shape=(3, 5, 9), d_x=3, d_w=3, time_steps=5, y0_widths=(8, 8), z_widths=(8, 16))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"d_x": 0}, "d_x must be positive.*, not 0"),
        ({"d_x": 2.5}, "d_x cannot be 2.5"),
        ({"horizon": math.nan}, "horizon must be positive.*, not nan"),
        ({"horizon": 1e39}, r"horizon must be positive and below .*, not 1e\+39"),
        ({"dropout": 1}, "dropout must be at least 0 and below 1, not 1"),
        ({"z_widths": (8, -1)}, r"z_widths must be positive.*, not \(8, -1\)"),
        ({"alpha": 0.5, "encoder_widths": [0]}, r"encoder_widths must be positive.*, not \[0\]"),
        ({"process": "levy"}, "process must be one of .*, not 'levy'"),
        ({"shape": (2, 3, 4, 5)}, "shape must be"),
        ({"code_size": -2}, "code_size must be"),
        ({"process": "brownian", "reversion": 2.0}, "reversion applies only to"),
        ({"kappa": math.inf}, "kappa must be finite"),
        ({"code_size": 6, "kappa": (1.0,) * 135}, "kappa must be a number or have the shape"),
        ({"conditional": True}, "class_names"),
        ({"code_size": 6, "y0_network": "unet"}, "--code-size 0"),
        ({"shape": (4,), "y0_network": "conv", "z_network": "conv"}, "need images"),
    ],
)
def test_invalid_field_raises_one_line(changes, message):
    with pytest.raises(ValueError, match=message) as error:
        BSDEGen(replace(SMALL, **changes))
    assert "\n" not in str(error.value)


def test_lists_and_numpy_scalars_are_valid():
    replace(SMALL, d_x=np.int64(3), horizon=2, dropout=np.float32(0.5), y0_widths=[8, 8]).validate()


def test_stored_value_out_of_range_raises_with_field_and_value(tmp_path):
    (tmp_path / "settings.json").write_text(json.dumps({"model": {"d_x": -7}}))
    with pytest.raises(ValueError, match=r"settings\.json: .*d_x.*, not -7$"):
        read_settings(tmp_path)
