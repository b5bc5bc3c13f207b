"""The error of arrays whose chunks do not suit a call."""

from topi.errors import ShapeError


class ChunkError(ShapeError):
    """A call cannot be made chunk by chunk. The message says how to rechunk."""
