"""The BSDE-Gen model, its configuration, and the function that loads a trained one."""

from .bsde import BSDEGen
from .config import ModelConfig
from .custom_modules import CustomModules
from .loading import load
from .sampling import Noise

__all__ = ["BSDEGen", "CustomModules", "ModelConfig", "Noise", "load"]
