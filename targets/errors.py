"""The errors of building and running kernels."""

from genericfunc import Error, UnavailableError


class CompileError(Error, RuntimeError):
    """A target's compiler refused the source or its options."""


class DeviceError(Error, RuntimeError):
    """A device could not do what was asked, or an array is on the wrong one."""


class OutOfMemoryError(Error, MemoryError):
    """A device has no room for an array."""


class UnsupportedError(Error, NotImplementedError):
    """A target that works cannot run this program, such as one with a dtype that it lacks."""


class NoCompilerError(UnavailableError):
    """This machine has no C compiler that runs."""
