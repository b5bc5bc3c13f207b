"""An instruction or a small routine, declared as its meaning beside its spelling."""

import attrs

from schedules.errors import DefinitionError
from schedules.ir.expr import TRUE, Const, reads_in
from schedules.te.tensor import ComputeOp, Tensor


@attrs.frozen(eq=False, repr=False)
class Intrinsic:
    """Made by `intrinsic`, for `Stage.tensorize`."""

    name: str
    """That of its function in generated code."""
    output: Tensor
    """Internal: its meaning."""
    inputs: tuple[Tensor, ...]
    """Internal: the placeholders that its meaning reads."""
    code: str
    """Internal: the body of its function."""
    prelude: str
    """Internal: what stands before that function."""

    def __repr__(self) -> str:
        return f"Intrinsic({self.name!r})"


def intrinsic(meaning: Tensor, code: str, name: str = "intrinsic", *, prelude: str = "") -> Intrinsic:
    """What `Stage.tensorize` takes. `meaning` is a `compute` of fixed shape that reads placeholders.

    `code` is the body of a function in the target's C. It has a pointer for `meaning` and for each placeholder,
    under that tensor's name, and its strides in elements as ``<name>_stride0`` and so on. If `meaning` is a
    reduction, the code joins its terms to what the output already holds. `prelude` stands once before it.
    """
    op = getattr(meaning, "op", None)
    is_plain = type(op) is ComputeOp and op.num_outputs == 1
    if op is None or not is_plain or (op.reduction is not None and op.reduction.where is not TRUE):
        raise DefinitionError(f"The meaning of {name!r} must be one tensor from te.compute, with no where=.")
    if not all(isinstance(axis.extent, Const) for axis in (*op.axis, *op.reduce_axis)):
        raise DefinitionError(f"The meaning of {name!r} must have fixed sizes.")
    inputs = tuple(read.tensor for read in reads_in(*op.body))
    names = [tensor.name for tensor in (meaning, *inputs)]
    are_words = all(word.isascii() and word.isidentifier() for word in (name, *names))
    if len(set(names)) < len(names) or not are_words:
        raise DefinitionError(
            f"The intrinsic {name!r} and its tensors {names} need distinct names that C accepts, and each input is "
            "read once."
        )
    return Intrinsic(name, meaning, inputs, str(code), str(prelude))
