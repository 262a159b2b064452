"""Maps kernels/ and csrc/ into the package. Nothing is compiled here: the C++ builds at first use."""

from setuptools import find_packages, setup

setup(
    packages=[*find_packages(include=["bsdegen_fast*"]), "bsdegen_fast.kernels", "bsdegen_fast.csrc"],
    package_dir={"bsdegen_fast.kernels": "kernels", "bsdegen_fast.csrc": "csrc"},
    package_data={
        "bsdegen_fast": ["py.typed"],
        "bsdegen_fast.csrc": ["*.h", "*.cpp"],
        "bsdegen_fast.data": ["*.npz", "*.txt"],
    },
)
