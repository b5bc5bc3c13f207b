"""The errors of ONNX's operators and models."""

from genericfunc import Error
from targets.errors import DeviceError, UnsupportedError


class ModelError(Error, ValueError):
    """A file or a proto is no valid ONNX model, or is past a limit."""


class MissingKernelError(UnsupportedError):
    """Nothing implements an operator at this opset, or with these dtypes or attributes."""


class InferenceError(Error, ValueError):
    """An operator's inputs and attributes do not fit together, so its outputs have no type."""


class MixedDevicesError(DeviceError):
    """An operator's inputs are on different devices, or on one where its target does not run."""
