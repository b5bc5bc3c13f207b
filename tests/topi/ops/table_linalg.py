"""Products, held against NumPy."""

import numpy as np

import topi
from tests.topi.ops.rows import FLOATS, Row

SUBSCRIPTS = (
    "ij,jk->ik", "ij,kj", "bij,bjk->bik", "...ij,...jk->...ik", "i...,i...", "i,i", "i,j->ji", "ii", "ii->i",
    "ijk->kj", "Ba", "iji->j", "ij,k->i", "ij,ij->ij", ",i->i", "ij,jk,kl->il", "ij,kl,jk,l", "i,i,i->",
    "...i,ij,...j->...", "iij, jk -> ik",
)  # fmt: skip


def factor(draw, shape):
    """Floats are positive, so that no sum cancels and its error can be counted in its own last places."""
    return draw.array(shape, low=0.25, high=2) if draw.dtype in FLOATS else draw.array(shape)


def broadcasting(draw, shape):
    """A shape that broadcasts to `shape`."""
    kept = shape[draw.random.choice([0, draw.random.randint(0, len(shape))]) :]
    return tuple(1 if draw.random.random() < 0.25 else size for size in kept)


def in_numpy(function):
    """NumPy has no products of bfloat16."""

    def oracle(*args, **kwargs):
        dtype = args[-1].dtype
        if dtype.name != "bfloat16":
            return np.asarray(function(*args, **kwargs))
        wide = [each.astype("float32") if isinstance(each, np.ndarray) else each for each in args]
        return np.asarray(function(*wide, **kwargs)).astype(dtype)

    return oracle


def matrices(draw):
    batch, (m, k, n) = tuple(draw.shape(0, 2)), draw.shape(3, 3)
    left = (k,) if draw.random.random() < 0.2 else (*broadcasting(draw, batch), m, k)
    right = (k,) if draw.random.random() < 0.2 else (*broadcasting(draw, batch), k, n)
    return (factor(draw, left), factor(draw, right)), {}


def vectors(draw):
    shape = tuple(draw.shape(1, 3))
    axis = draw.random.randint(-len(shape), -1)
    other = (*broadcasting(draw, shape[:axis]), *shape[axis:])
    return (factor(draw, shape), factor(draw, other)), {"axis": axis}


def paired_axes(draw):
    shared, left, right = (tuple(draw.shape(0, most)) for most in (2, 1, 1))
    a, b = factor(draw, left + shared), factor(draw, shared + right)
    if draw.random.random() < 0.4:
        return (a, b), {"axes": len(shared)}
    first, second = (draw.random.sample(range(each.ndim), each.ndim) for each in (a, b))
    places = range(len(shared))
    axes = [first.index(len(left) + at) - a.ndim for at in places], [second.index(at) for at in places]
    return (a.transpose(first), b.transpose(second)), {"axes": axes}


def subscripts(draw):
    chosen = draw.random.choice(SUBSCRIPTS)
    sizes = {letter: draw.random.choice([0, 1, 2, 3, 3, 5, 5, 7]) for letter in chosen}
    batch = tuple(draw.random.choice([2, 3]) for _ in range(draw.random.randint(0, 2)))
    operands = []
    for term in chosen.replace(" ", "").partition("->")[0].split(","):
        own = {letter: 1 if draw.random.random() < 0.1 else sizes[letter] for letter in term}
        before, dots, after = term.partition("...")
        middle = broadcasting(draw, batch) if dots else ()
        operands.append(factor(draw, (*map(own.get, before), *middle, *map(own.get, after))))
    return (chosen, *operands), {}


ROWS = [
    Row(topi.matmul, in_numpy(np.matmul), matrices, ulps=8, accumulates=True),
    Row(topi.vecdot, in_numpy(np.vecdot), vectors, ulps=8, accumulates=True),
    Row(topi.tensordot, in_numpy(np.tensordot), paired_axes, ulps=16, accumulates=True),
    Row(topi.einsum, in_numpy(np.einsum), subscripts, ulps=16, accumulates=True),
]
