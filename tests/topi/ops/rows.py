"""The form of a row of the table that drives the tests of the built-in operators."""

from collections.abc import Callable

import attrs

FLOATS = ("float16", "bfloat16", "float32", "float64")
INTEGERS = tuple(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64))
NUMBERS = INTEGERS + FLOATS
EVERY = ("bool", *NUMBERS)


@attrs.frozen
class Row:
    """`example(draw)` gives a call's positional and keyword arguments, and `oracle` takes the same.

    ``draw.dtype`` is one of `dtypes`, and ``draw.random`` a seeded `random.Random`. ``draw.shape(least_rank=0,
    most_rank=3, least_size=0)`` gives odd sizes, and ``draw.array(shape, dtype=None, low=None, high=None)`` an
    array in a random layout.
    """

    operator: Callable
    oracle: Callable
    example: Callable
    dtypes: tuple[str, ...] = EVERY
    ulps: int = 0
    """The error allowed in a float result, in last places of that element."""
    accumulates: bool = False
    """If so, the oracle gets floats as float64, and `ulps` counts last places of the largest element."""
