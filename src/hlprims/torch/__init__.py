"""PyTorch models on hlprims: `optimize` for inference, `convert` and `functional` for training."""

import importlib.util

if importlib.util.find_spec("torch") is None:
    raise ModuleNotFoundError("hlprims.torch needs PyTorch: pip install torch", name="torch")

from hlprims.torch import functional
from hlprims.torch.inference import Optimized, optimize
from hlprims.torch.modules import convert
from hlprims.torch.registered import register

__all__ = ["Optimized", "convert", "functional", "optimize", "register"]
