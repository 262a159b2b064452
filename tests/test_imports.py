"""The commands start quickly."""

import subprocess
import sys

SLOW_LIBRARIES = {"torchvision", "matplotlib", "triton", "huggingface_hub", "pandas", "pyarrow", "sklearn", "pooch"}


def test_commands_defer_slow_imports():
    program = "import sys, bsdegen_fast.train, bsdegen_fast.sample, bsdegen_fast.evaluate; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert "bsdegen_fast.evaluate" in modules
    assert SLOW_LIBRARIES.isdisjoint(modules)
