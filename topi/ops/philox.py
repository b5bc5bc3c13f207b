"""Philox4x32-10, the generator of Salmon, Moraes, Dror and Shaw, and arrays of what it draws.

It is a function from a key of two words and a counter of four to a block of four words. The first two words of
the counter number the block, and the last says what the block is for, so that no key is ever also a drawn number.
"""

import enum
import math
from collections.abc import Callable, Sequence

from genericfunc import ArgumentError, InvalidValueError
from schedules import te
from schedules.generic.inlining import STORED
from schedules.ir import dtypes
from schedules.te.tensor import Size
from topi.core.shapes import same_shape
from topi.ops.stages import flat_index, made, switch

Words = Sequence[te.Expr]
Elements = Callable[..., te.Expr]
"""An array that is no stage: it gives the element at any indices."""

_ROUNDS, _WORD = 10, 0xFFFFFFFF
_MULTIPLIERS = 0xD2511F53, 0xCD9E8D57
_KEY_STEPS = 0x9E3779B9, 0xBB67AE85
_FEW = 64  # So few elements each work out their whole block, which costs less than another kernel.
_PRECISIONS = {"bfloat16": 8, "float16": 11, "float32": 24, "float64": 53}


class Purpose(enum.IntEnum):
    DRAW, SPLIT, FOLD = range(3)


def philox(key: Words, counter: Words) -> Words:
    """The words stay in uint64, with anything in their upper halves, which spares a vector unit two moves a product."""
    (a, b, c, d), (first, second) = ([word.astype("uint64") for word in words] for words in (counter, key))
    for _ in range(_ROUNDS):
        left, right = (a & _WORD) * _MULTIPLIERS[0], (c & _WORD) * _MULTIPLIERS[1]
        a, b, c, d = right >> 32 ^ b ^ first, right, left >> 32 ^ d ^ second, left
        first, second = first + _KEY_STEPS[0], second + _KEY_STEPS[1]
    return [word.astype("uint32") for word in (a, b, c, d)]


def halves(number: te.Expr) -> Words:
    """The low and the high word of an integer, as it is in 64 bits."""
    whole = number.astype("uint64")
    return whole.astype("uint32"), (whole >> 32).astype("uint32")


def joined(block: Words) -> Words:
    """A block as two uint64."""
    return [block[at].astype("uint64") | block[at + 1].astype("uint64") << 32 for at in (0, 2)]


def block_of(key: object, number: te.Expr, purpose: Purpose) -> Words:
    if not isinstance(key, te.Tensor) or key.dtype != "uint32" or not same_shape(key.shape, (2,)):
        given = f"{key.dtype} of the shape {key.shape}" if isinstance(key, te.Tensor) else repr(key)
        raise ArgumentError(
            f"A key is an array of two uint32, not {given}. topi.random.key(seed) makes one, and so is each row "
            "of topi.random.split(key)."
        )
    counter = *halves(number), te.const(0, "uint32"), te.const(purpose.value, "uint32")
    return philox((key(0), key(1)), counter)


def drawn(
    key: object, shape: Sequence[Size], bits: int, shaping: Callable[[Words], Words] = tuple
) -> Elements:
    """The stream of `key` in row-major order, as unsigned integers of 32 or 64 `bits`.

    `shaping` turns the integers of one block into as many numbers. Blocks are a stage of their own, so that each is
    worked out once, however the result is read.
    """
    width, count = 128 // bits, math.prod(shape)

    def at_point(number: te.Expr, place: te.Expr) -> te.Expr:
        block = block_of(key, number, Purpose.DRAW)
        return switch(place, shaping(block if bits == 32 else joined(block)))

    is_few = type(count) is int and count <= _FEW
    blocks = made("philox", ((count + width - 1) // width, width), at_point, "" if is_few else STORED)
    return lambda *at: blocks(flat_index(shape, at) // width, flat_index(shape, at) % width)


def fractions(key: object, shape: Sequence[Size], dtype: str) -> Elements:
    """Evenly spaced numbers in [0, 1) that `dtype` holds exactly, in the type that it is computed in."""
    wide, precision = dtypes.widened(dtype), _PRECISIONS[dtype]
    bits = dtypes.bits(wide)
    words = drawn(key, shape, bits)
    return lambda *at: (words(*at) >> bits - precision).astype(f"int{bits}").astype(wide) * 2.0**-precision


def probability(p: float) -> float:
    """The number `p`, which must be one."""
    if not isinstance(p, te.Expr) and not 0 <= p <= 1:
        raise InvalidValueError(f"A probability is from 0 to 1, not {p}.")
    return p
