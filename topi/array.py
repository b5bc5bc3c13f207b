"""`Array`: a handle on memory that a back end owns."""

from targets.dlpack import Exported


class Array(Exported):
    pass
