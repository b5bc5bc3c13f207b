"""The rules of the operators that draw numbers. They draw them again from the key, and keep none."""

from topi import random
from topi.autodiff.rules.table import Gradients, ops, rule, wide
from topi.methods import Methods


@rule(ops.dropout)
def _dropout(
    g: Methods, y: Methods, x: Methods, p: float, training: bool, *, key: Methods | None
) -> Gradients:
    return {"x": ops.dropout(g, p, training, key=key)}


@rule(random.uniform)
def _uniform(g: Methods, y: Methods, key: Methods, *_: object) -> Gradients:
    of_end = wide(g) * random.uniform(key, y.shape, y.dtype.name)
    return {"minval": lambda: g - of_end, "maxval": of_end}
