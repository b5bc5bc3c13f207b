"""The error of arrays whose chunks do not suit a call."""

from topi.errors import ShapeError


class ChunkError(ShapeError):
    """A call cannot be made chunk by chunk, or a chunk is not what its array declares. The message has the cure."""
