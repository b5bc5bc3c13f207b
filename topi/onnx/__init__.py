"""ONNX: one operator eagerly, and whole models as graphs."""

import importlib.util

from genericfunc import UnavailableError

if importlib.util.find_spec("onnx") is None:
    raise UnavailableError("topi.onnx needs the package onnx. Run `pip install 'onnx>=1.19'`.")

from topi.onnx import backend
from topi.onnx.eager import dispatch
from topi.onnx.errors import InferenceError, MissingKernelError, MixedDevicesError, ModelError
from topi.onnx.loader import load
from topi.onnx.partial_eval import measured, numbers
from topi.onnx.registry import default_opset, register, set_default_opset

__all__ = [
    "InferenceError", "MissingKernelError", "MixedDevicesError", "ModelError", "backend", "default_opset",
    "dispatch", "load", "measured", "numbers", "register", "set_default_opset",
]  # fmt: skip
