"""What a target's kind says of its back end, with no need of a compiler or a device. A child is as its parent."""

from genericfunc import Target


def is_interpreted(target: Target) -> bool:
    """Whether NumPy evaluates the definition as one step, so that there is no code and no schedule."""
    return "reference" in target.kind.lineage


def is_compiled_to_c(target: Target) -> bool:
    return "cpu" in target.kind.lineage


def is_on_host(target: Target) -> bool:
    """Whether its arrays are NumPy's."""
    return is_compiled_to_c(target) or is_interpreted(target)
