"""Functions that dispatch on a target, and that any package can override for its hardware."""

from genericfunc.errors import (
    ArgumentError,
    Error,
    InvalidValueError,
    PluginError,
    PluginWarning,
    RegistrationError,
    TargetError,
    UnavailableError,
    UnknownNameError,
)
from genericfunc.function import GenericFunc, generic_func, register
from genericfunc.kinds import register_kind, register_tag
from genericfunc.native import get_include
from genericfunc.target import Target
from genericfunc.tracing import trace

__all__ = [
    "ArgumentError",
    "Error",
    "GenericFunc",
    "InvalidValueError",
    "PluginError",
    "PluginWarning",
    "RegistrationError",
    "Target",
    "TargetError",
    "UnavailableError",
    "UnknownNameError",
    "generic_func",
    "get_include",
    "register",
    "register_kind",
    "register_tag",
    "trace",
]
