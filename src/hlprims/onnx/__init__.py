"""ONNX files on hlprims: `compile` gives a `Model`, which runs and can be built into a bundle."""

import importlib.util

if importlib.util.find_spec("onnx") is None:
    raise ModuleNotFoundError("hlprims.onnx needs onnx: pip install 'hlprims[onnx]'", name="onnx")

from hlprims.graph.ir import UnsupportedError
from hlprims.graph.model import Model
from hlprims.onnx.registered import register
from hlprims.onnx.session import InferenceSession
from hlprims.onnx.source import compile

__all__ = ["InferenceSession", "Model", "UnsupportedError", "compile", "register"]
