"""The hooks by which a GPU back end offers its instructions for products to the shared schedules."""

from typing import TYPE_CHECKING

from genericfunc import generic_func

if TYPE_CHECKING:
    from schedules.te import Intrinsic


@generic_func("targets.gpu.matrix_instruction")
def matrix_instruction(dtype: str) -> "Intrinsic | None":
    """The target's instruction for products of this half type, summed in float32; None if it has none.

    The intrinsic is one thread's share of a warp's 16 x 16 by 16 x 8 product: ``sums`` of 2 x 2, from ``rows``
    and ``columns`` of 2 x 16 in shared memory. Thread ``4 * g + t`` of 32 has the rows ``g`` and ``g + 8``, and
    the columns ``2 * t`` and ``2 * t + 1``.
    """
    return None


@generic_func("targets.gpu.dot_instruction")
def dot_instruction(first: str, second: str) -> str | None:
    """The statement that adds to ``{sum}`` the dot of the words ``{a}`` and ``{b}``, of four of these integers each."""
    return None
