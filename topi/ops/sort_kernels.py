"""The kernels that order each row, stably: a short one by counting, a long one by radix, its first few by a heap.

They are loops of independent tasks, which any target can run. A GPU overrides them with kernels for its blocks.
"""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from genericfunc import generic_func
from schedules import te
from schedules.ir import dtypes
from schedules.ir.builder import Array, Builder
from schedules.ir.expr import ZERO

_LONGEST_COUNTED = 512  # Up to here, comparing all pairs is quicker than passes over every digit's counter.
_TILE = 16  # Elements that are ranked together, in registers.
_DIGIT_BITS = 8
_DIGITS = 1 << _DIGIT_BITS
_CHUNK = 8192  # Elements that one task takes, so that threads share even a single row.
_BATCH = 64  # Elements whose digits are worked out together, in vectors.
_GLANCE = 32  # Elements that are passed over together if none of them belongs in the heap.
_INFINITY_BITS = {"float16": 0x7C00, "bfloat16": 0x7F80, "float32": 0xFF << 23, "float64": 0x7FF << 52}

_Entry = tuple[te.Expr, te.Expr]
"""A key, and the index of its element."""


def sort_key(value: te.Expr, descending: bool) -> te.Expr:
    """A signed integer that is less if `value` comes first. Both zeros have one key, and so have all NaNs."""
    dtypes.check_arithmetic(value.dtype)
    dtype = f"int{dtypes.bits(value.dtype)}"
    least, most = dtypes.limits(dtype)
    if dtypes.is_float(value.dtype):
        bits = te.reinterpret(dtype, value)
        size = bits & most
        key = te.if_then_else(
            size > _INFINITY_BITS[value.dtype], most, te.if_then_else(bits < 0, -size, size)
        )
    else:
        key = value.astype(dtype) ^ least if dtypes.is_unsigned(value.dtype) else value.astype(dtype)
    return ~key if descending else key


class _Job(NamedTuple):
    x: Array
    out: Array
    descending: bool
    gives_indices: bool


@generic_func("topi.sort_rows")
def sort_rows(b: Builder, x: Array, out: Array, *, descending: bool, gives_indices: bool) -> None:
    """Fills `out` with the elements of each row in order, or with their indices."""
    job = _Job(x.merged(1), out.merged(1), descending, gives_indices)
    rows, length = job.x.shape
    # With a symbolic length both are compiled, and each call leaves one of them with no rows.
    is_short = length <= _LONGEST_COUNTED
    for method, suits in ((_by_counting, is_short), (_by_radix, ~is_short)):
        if (own := te.if_then_else(suits, rows, 0)) is not ZERO:
            method(b, job, own)


def _by_counting(b: Builder, job: _Job, rows: te.Expr) -> None:
    """An element's place is the number of those that come before it."""
    x, length = job.x, te.minimum(job.x.shape[1], _LONGEST_COUNTED)
    dtype, tiles = "int64" if dtypes.bits(x.dtype) == 64 else "int32", (length + _TILE - 1) // _TILE
    with b.kernel("rank", rows) as row:
        keys, ranks = b.local("keys", dtype, _LONGEST_COUNTED), b.local("ranks", dtype, _LONGEST_COUNTED)
        with b.loop("i", tiles * _TILE, "vectorized") as i:
            keys[i] = 0
        with b.loop("i", length, "vectorized") as i:
            keys[i] = sort_key(x[row, i], job.descending)
        with b.loop("tile", tiles) as tile:
            before = b.local("before", dtype, _TILE)
            with b.loop("i", _TILE, "vectorized") as i:
                before[i] = tile * _TILE  # All earlier keys, less those that turn out to be greater.
            # An equal key comes first if it lies earlier, which only within the tile depends on the lane.
            start, stop = tile * _TILE, te.minimum(tile * _TILE + _TILE, length)
            with b.loop("j", start) as j, b.loop("i", _TILE, "vectorized") as i:
                before[i] -= (keys[start + i] < keys[j]).astype(dtype)
            with b.loop("j", stop - start) as j, b.loop("i", _TILE, "vectorized") as i:
                own, other = keys[start + i], keys[start + j]
                is_earlier = j.astype(dtype) < i.astype(dtype)
                before[i] += ((other < own) | ((other == own) & is_earlier)).astype(dtype)
            with b.loop("j", length - stop) as j, b.loop("i", _TILE, "vectorized") as i:
                before[i] += (keys[stop + j] < keys[start + i]).astype(dtype)
            with b.loop("i", _TILE, "vectorized") as i:
                ranks[tile * _TILE + i] = before[i]
        with b.loop("i", length) as i:
            job.out[row, ranks[i]] = i if job.gives_indices else x[row, i]


def _by_radix(b: Builder, job: _Job, rows: te.Expr) -> None:
    """One pass for each digit of the keys, from the least. Passes go to and fro between the temporaries' halves."""
    x, length = job.x, job.x.shape[1]
    bits, chunks = dtypes.bits(x.dtype), (length + _CHUNK - 1) // _CHUNK
    passes, carried = bits // _DIGIT_BITS, [values := b.temporary("values", x.dtype, (2, rows, length))]
    carried += [b.temporary("indices", "int64", (2, rows, length))] if job.gives_indices else []
    counts = b.temporary("counts", "int64", (rows, chunks, _DIGITS))

    def span_of(task: te.Expr) -> tuple[te.Expr, te.Expr, te.Expr]:
        """Its row, its chunk, and the number of its elements."""
        return task // chunks, task % chunks, te.minimum(length - task % chunks * _CHUNK, _CHUNK)

    @contextlib.contextmanager
    def batches(task: te.Expr, step: te.Expr) -> Iterator[tuple[te.Expr, te.Expr, Array]]:
        """For each batch of the task's elements: where it starts, its size, and its digits."""
        row, chunk, size = span_of(task)
        with b.loop("batch", (size + _BATCH - 1) // _BATCH) as batch:
            start, left = chunk * _CHUNK + batch * _BATCH, te.minimum(size - batch * _BATCH, _BATCH)
            digits = b.local("digits", f"uint{max(bits, 32)}", _BATCH)
            with b.loop("i", _BATCH, "vectorized") as i, b.when(i < size - batch * _BATCH):
                key = sort_key(values[step % 2, row, start + i], job.descending)
                unsigned = (key ^ dtypes.limits(key.dtype)[0]).astype(digits.dtype)
                digits[i] = (unsigned >> (step * _DIGIT_BITS).astype(digits.dtype)) & (_DIGITS - 1)
            yield start, left, digits

    with b.repeat("pass", passes) as step:
        with b.kernel("count", rows * chunks) as task:
            row, chunk, size = span_of(task)
            with b.when(step == 0):
                for array in carried:
                    with b.loop("i", size, "vectorized") as i:
                        at = chunk * _CHUNK + i
                        array[0, row, at] = x[row, at] if array is values else at
            with b.loop("digit", _DIGITS, "vectorized") as digit:
                counts[row, chunk, digit] = 0
            with batches(task, step) as (_, left, digits), b.loop("i", left) as i:
                counts[row, chunk, digits[i]] += 1

        with b.kernel("offsets", rows) as row:  # Each count becomes the place of the first that it counted.
            total = b.local("total", "int64")
            total[()] = 0
            with b.loop("digit", _DIGITS) as digit, b.loop("chunk", chunks) as chunk:
                count = b.let("count", counts[row, chunk, digit])
                counts[row, chunk, digit] = total[()]
                total[()] += count

        with b.kernel("place", rows * chunks) as task, batches(task, step) as (start, left, digits):
            row, chunk, _ = span_of(task)
            # Apart from the stores, since a processor makes loads wait while it does not know where those go.
            places = b.local("places", "int64", _BATCH)
            with b.loop("i", left) as i:
                places[i] = counts[row, chunk, digits[i]]
                counts[row, chunk, digits[i]] = places[i] + 1
            for array in carried:
                with b.when(step < passes - 1), b.loop("i", left) as i:
                    array[1 - step % 2, row, places[i]] = array[step % 2, row, start + i]
            with b.when(step == passes - 1), b.loop("i", left) as i:
                job.out[row, places[i]] = carried[-1][step % 2, row, start + i]


@generic_func("topi.first_of_rows")
def first_of_rows(b: Builder, x: Array, values: Array, indices: Array, *, descending: bool) -> None:
    """Fills `values` and `indices` with the first elements of each row in order.

    A heap holds the best so far, with the last of them at its root. Few elements come before that one.
    """
    x, values, indices = x.merged(1), values.merged(1), indices.merged(1)
    (rows, length), count = x.shape, values.shape[1]
    dtype = f"int{max(dtypes.bits(x.dtype), 32)}"
    keys, places = b.temporary("keys", dtype, (rows, count)), b.temporary("places", "int64", (rows, count))
    with b.kernel("heap", te.if_then_else(count > 0, rows, 0)) as row:
        with b.loop(
            "slot", count
        ) as slot:  # These come after every element, and so give way to the first ones.
            keys[row, slot], places[row, slot] = te.max_value(dtype), length
        with b.loop("run", (length + _GLANCE - 1) // _GLANCE) as run:
            start, worst = run * _GLANCE, b.let("worst", keys[row, 0])
            found, has_any = b.local("found", dtype, _GLANCE), b.local("has_any", dtype)
            has_any[()] = (places[row, 0] == length).astype(dtype)
            with b.loop("i", _GLANCE, "vectorized") as i, b.when(start + i < length):
                found[i] = sort_key(x[row, start + i], descending)
                with b.when(found[i] < worst):
                    has_any[()] = 1
            with b.when(has_any[()] != 0), b.loop("i", te.minimum(length - start, _GLANCE)) as i:
                entry = found[i], (start + i).astype("int64")
                with b.when(_is_before(entry, (keys[row, 0], places[row, 0]))):
                    _replace_root(b, keys, places, row, entry)
        with b.loop("taken", count) as taken:
            place = b.let("place", places[row, 0])
            values[row, count - 1 - taken], indices[row, count - 1 - taken] = x[row, place], place
            _replace_root(b, keys, places, row, (te.min_value(dtype), te.const(-1, "int64")))


def _is_before(a: _Entry, b: _Entry) -> te.Expr:
    return (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def _replace_root(b: Builder, keys: Array, places: Array, row: te.Expr, entry: _Entry) -> None:
    """Puts `entry` in place of the root of the row's heap, and sifts it down."""

    def entry_at(slot: te.Expr) -> _Entry:
        return keys[row, slot], places[row, slot]

    count, hole = keys.shape[1], b.local("hole", "int64")
    hole[()] = 0
    with b.loop("level", te.log2(count + 0.5).astype("int64")):
        left = b.let("left", 2 * hole[()] + 1)
        with b.when(left < count):
            right = te.minimum(left + 1, count - 1)
            later = b.let("later", left + _is_before(entry_at(left), entry_at(right)).astype("int64"))
            with b.when(_is_before(entry, entry_at(later))):
                keys[row, hole[()]], places[row, hole[()]] = entry_at(later)
                hole[()] = later
    keys[row, hole[()]], places[row, hole[()]] = entry
