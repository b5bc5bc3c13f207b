"""Packs blocks of memory into one arena, so that two that are alive at once never overlap."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

_CLOSE_ENOUGH = 1.02


class Block(NamedTuple):
    nbytes: int
    first: int
    last: int
    """The kernels between which it is alive, both included."""


class Packing(NamedTuple):
    offsets: Sequence[int]
    nbytes: int
    live_bytes: int
    """The most that are alive at once, which no packing can beat."""


def pack(blocks: Sequence[Block]) -> Packing:
    """Each block in turn takes the tightest gap. Several orders are tried, until one comes close to the bound."""
    if not blocks:
        return Packing((), 0, 0)
    sizes, firsts, lasts = np.array(blocks, np.int64).T
    changes = np.zeros(lasts.max() + 2, np.int64)
    np.add.at(changes, firsts, sizes)
    np.add.at(changes, lasts + 1, -sizes)
    live = changes.cumsum()
    crowding = np.maximum.reduceat(live, np.stack([firsts, lasts + 1], 1).ravel())[::2]
    lengths, bound = lasts - firsts + 1, int(live.max())
    tried = []
    for keys in (
        (firsts, -sizes),
        (-sizes, -crowding),
        (-sizes, -lengths, -crowding),
        (-sizes, -lengths),
        (-lasts, -sizes),
        (-sizes, firsts),
        (-sizes * lengths,),
    ):
        offsets = _placed(np.lexsort(keys), sizes, firsts, lasts)
        tried.append(Packing(offsets.tolist(), int((offsets + sizes).max()), bound))
        if tried[-1].nbytes <= bound * _CLOSE_ENOUGH:
            break
    return min(tried, key=lambda packing: packing.nbytes)


def _placed(order: np.ndarray, sizes: np.ndarray, firsts: np.ndarray, lasts: np.ndarray) -> np.ndarray:
    sizes, firsts, lasts = sizes[order], firsts[order].astype(np.int32), lasts[order].astype(np.int32)
    starts = np.zeros_like(sizes)
    for at, (size, first, last) in enumerate(np.stack([sizes, firsts, lasts], 1).tolist()):
        (near,) = ((firsts[:at] <= last) & (lasts[:at] >= first)).nonzero()
        if near.size:
            near = near[starts[near].argsort()]
            ends = np.concatenate(([0], np.maximum.accumulate(starts[near] + sizes[near])))
            spare = starts[near] - ends[:-1] - size
            (gaps,) = (spare >= 0).nonzero()
            starts[at] = ends[gaps[spare[gaps].argmin()] if gaps.size else -1]
    offsets: np.ndarray = np.empty_like(starts)
    offsets[order] = starts
    return offsets
