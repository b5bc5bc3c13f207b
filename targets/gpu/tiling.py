"""Chooses the tile of a contraction's blocks, and the parts of its reduction, by the estimated cycles.

The estimates are expressions in the sizes. So where those are symbolic, a few tiles are compiled, and the launcher
picks one for each call.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

import attrs

from schedules import knob, te
from schedules.analysis import ceil_div, estimate, low_estimate
from schedules.loops import ONE, ZERO, Expr, select
from targets import facts

WARP = 32
SWIZZLED = 64
"""The halves in a row of a swizzled panel, which is also how many rows four warps multiply together."""
_TYPICAL_CORES = 128  # Where no card is at hand.
_MOST_SHARED = 110 << 10
_SHORTEST_PART = 128  # Terms.
_MOST_WARPS = 8  # More would leave each thread too few registers.
_USUAL_RESULTS = 64  # Of a thread.
_MOST_VARIANTS = 3
_WORTH_A_VARIANT = 1.3
# In cycles: a fetch from memory, the start and the end of a block, and one more launch.
_LATENCY, _BLOCK_OVERHEAD, _LAUNCH = 700, 1200, 4000
_BYTES_A_CYCLE = 32  # From the cache, for one multiprocessor.
_SIZES = (
    (128, 128), (128, 64), (64, 128), (64, 64), (32, 128), (128, 32), (32, 64), (64, 32), (32, 32),
    (16, 128), (128, 16), (16, 64), (16, 32), (32, 16), (16, 16), (8, 128), (128, 8), (8, 32),
)  # fmt: skip
# Height, width, stages and lag. A block that is alone on its multiprocessor keeps a step running through each barrier.
_WARPGROUP_TILES = ((128, 256, 4, 1), (128, 128, 3, 0), (128, 64, 4, 1), (64, 128, 4, 1), (64, 64, 4, 1))
_WARPGROUP_PRODUCTS = 2048


def cores() -> int:
    """The multiprocessors to fill."""
    count = facts().cores
    return count if count > 1 else _TYPICAL_CORES


def power_of_two(number: int) -> int:
    """The greatest that is no greater."""
    return 1 << max(number, 1).bit_length() - 1


def power_above(number: int) -> int:
    """The least power of two that is no less."""
    return 1 << max(number - 1, 0).bit_length()


def most_parts() -> int:
    """Of one reduction."""
    return 2 * cores()


def panel_bytes(lines: int, depth: int, size: int) -> int:
    """At most, in either layout, and if `size` is that of several operands together, each with its padding."""
    return lines * depth * size + 16 * max(lines, depth) * max(size // 4, 1)


def most_shared() -> int:
    """The bytes of shared memory that a block may have."""
    limits = facts()
    return max(limits.max_shared_memory_per_block, limits.max_shared_memory_on_request)


def shared_budget() -> int:
    """The bytes of shared memory that a block should keep to. Where there is much, two blocks are to fit."""
    most = most_shared()
    return most if most <= _MOST_SHARED else min(most // 2 - 1024, _MOST_SHARED)


@attrs.frozen
class Tile:
    """What a block computes at each step: `height` x `width` results, over `depth` terms."""

    height: int
    width: int
    depth: int
    warps: tuple[int, int]
    """Down and across."""
    slices: int
    """The sets of such warps, each of which takes a share of a step's terms."""
    stages: int
    """The steps that shared memory holds."""
    by_warpgroups: bool = False
    """Whether it is multiplied by ``wgmma``."""
    lag: int = 0
    """The steps whose products may still be running when the next one starts."""

    @property
    def threads(self) -> int:
        return WARP * self.warps[0] * self.warps[1] * self.slices

    @property
    def label(self) -> str:
        return f"{self.height}x{self.width}x{self.depth} by {self.threads}"


@attrs.frozen
class Rates:
    """How an instruction works."""

    products: int
    """Those that a multiprocessor makes in a cycle."""
    shared_bytes: int
    """Those of distinct operands that it gets from shared memory in a cycle."""
    step: int
    """The terms that a thread takes at once."""
    shortest_side: int


@attrs.frozen
class Demands:
    """What a contraction and its instruction ask of a tile."""

    rates: Rates
    itemsizes: tuple[int, int]
    """The bytes of shared memory for one term of a row, and of a column."""
    result_bytes: int
    most_results: int
    """For one thread."""
    most_stages: int
    may_slice: bool
    least_lines: tuple[int, int] = (1, 1)
    """The rows and the columns that fill a sector, where those are neighbours in memory."""
    has_warpgroups: bool = False

    def bytes_a_stage(self, height: int, width: int, depth: int) -> int:
        return panel_bytes(height, depth, self.itemsizes[0]) + panel_bytes(width, depth, self.itemsizes[1])


@attrs.frozen(eq=False)
class Sizes:
    batch: Expr
    m: Expr
    n: Expr
    k: Expr


@attrs.frozen(eq=False)
class Variant:
    tile: Tile
    blocks: Expr
    """For each part of the reduction. It is 0 in the calls that another variant serves."""
    parts: Expr


def tiles_for(demands: Demands) -> list[Tile]:
    """Those that the device has room for."""
    plain = (tile for size in _SIZES for tile in itertools.islice(_shapes(*size, demands), 1))
    by_size = {(tile.height, tile.width): tile for tile in (*plain, *_for_warpgroups(demands))}
    # A card that is not full, or that ends on a short wave, is better off with more and lighter threads.
    lighter = attrs.evolve(demands, most_results=min(demands.most_results, _USUAL_RESULTS))
    others = [] if demands.has_warpgroups else itertools.islice(_shapes(*_SIZES[0], lighter), 1)
    return list(dict.fromkeys((*by_size.values(), *others)))


def _for_warpgroups(demands: Demands) -> Iterator[Tile]:
    limits = facts()
    for height, width, stages, lag in _WARPGROUP_TILES if demands.has_warpgroups else ():
        if stages > demands.most_stages:
            stages, lag = demands.most_stages, 0
        tile = Tile(height, width, SWIZZLED, (height // 16, 1), 1, stages, by_warpgroups=True, lag=lag)
        has_room = stages * demands.bytes_a_stage(height, width, SWIZZLED) <= most_shared()
        # Operands that pass through registers leave too few of those for the widest tile.
        if has_room and tile.threads <= limits.max_num_threads and (stages > 2 or width <= 128):
            yield tile


def _shapes(height: int, width: int, demands: Demands) -> Iterator[Tile]:
    """The ways to deal out a tile that fit, the best first."""
    results, most_warps = height * width, min(facts().max_num_threads // WARP, _MOST_WARPS)
    if (
        min(height, width) < demands.rates.shortest_side
        or height < demands.least_lines[0]
        or width < demands.least_lines[1]
    ):
        return
    # Four warps keep a multiprocessor's schedulers busy. Below 32 results a thread, they share the terms instead.
    own = min(
        demands.most_results, max(results // (4 * WARP), 32 if demands.may_slice else 8), results // WARP
    )
    warp_width = min(width, max(64 if own >= 64 and width * 2 > height else 32, own * WARP // height))
    warp_height = own * WARP // warp_width
    if warp_height < demands.rates.shortest_side:
        warp_height, warp_width = demands.rates.shortest_side, own * WARP // demands.rates.shortest_side
    if warp_width < demands.rates.shortest_side:
        return
    warps = height // warp_height, width // warp_width
    if (count := warps[0] * warps[1]) > most_warps:
        return
    slices = power_of_two(min(4, most_warps) // count) if demands.may_slice else 1
    for steps, stages in (
        (8 if own > _USUAL_RESULTS else 4, demands.most_stages),
        (4, demands.most_stages),
        (4, min(3, demands.most_stages)),
        (2, demands.most_stages),
        (2, 2),
    ):
        depth = demands.rates.step * steps * slices
        depth = min(depth, max(power_of_two(256 // max(demands.itemsizes)), demands.rates.step * slices))
        staging = slices * warp_height * (width + 16) * demands.result_bytes
        if max(stages * demands.bytes_a_stage(height, width, depth), staging) <= shared_budget():
            yield Tile(height, width, depth, warps, slices, stages)


def choose(demands: Demands, sizes: Sizes) -> list[Variant]:
    """The variants to compile, of which each call runs one."""
    tiles, samples = tiles_for(demands), list(_samples(sizes))
    times = {tile: [int(_plan(tile, demands, sample)[0]) for sample in samples] for tile in tiles}
    best = [min(column) for column in zip(*times.values(), strict=True)]

    def loss(kept: Sequence[Tile]) -> float:
        return sum(min(times[tile][at] for tile in kept) / least for at, least in enumerate(best))

    ranked = sorted(tiles, key=lambda tile: loss([tile]))
    kept = ranked[:1]
    while len(kept) < _MOST_VARIANTS:
        more = min(([*kept, tile] for tile in ranked), key=loss)
        if loss(kept) - loss(more) < _WORTH_A_VARIANT - 1:
            break
        kept = more
    options = {" or ".join(tile.label for tile in each): each for each in (kept, *([x] for x in ranked))}
    kept = options[knob("tile", options)]
    plans = [_plan(tile, demands, sizes) for tile in kept]
    least = functools.reduce(te.minimum, (cycles for cycles, _ in plans))
    variants, is_open = [], ONE > 0
    for tile, (cycles, parts) in zip(kept, plans, strict=True):
        variants.append(Variant(tile, select(is_open & (cycles == least), _count(tile, sizes), ZERO), parts))
        is_open &= cycles != least
    return variants


def _samples(sizes: Sizes) -> Iterator[Sizes]:
    """The sizes of some likely calls, from small to large."""
    given = attrs.astuple(sizes, recurse=False)
    for shift in (-3, 0, 3, 5) if any(size.variables for size in given) else (0,):
        # A batch is more often one than a side is short.
        scales = (2.0**shift / 16, *[2.0**shift] * 3)
        guesses = (
            max(int(low_estimate(size) * scale), 1) if size.variables else estimate(size)
            for size, scale in zip(given, scales, strict=True)
        )
        yield Sizes(*(ZERO + guess for guess in guesses))


def _count(tile: Tile, sizes: Sizes) -> Expr:
    return sizes.batch * ceil_div(sizes.m, tile.height) * ceil_div(sizes.n, tile.width)


def _plan(tile: Tile, demands: Demands, sizes: Sizes) -> tuple[Expr, Expr]:
    """The estimated cycles, and the number of parts with which they are fewest."""
    count, steps, total = te.maximum(_count(tile, sizes), 1), ceil_div(sizes.k, tile.depth), cores()
    down, across = (size * tile.depth for size in demands.itemsizes)
    fetched = tile.height * down + tile.width * across
    reread = tile.height * down * tile.warps[1] + tile.width * across * tile.warps[0]
    busy = (
        tile.height * tile.width * tile.depth // demands.rates.products
        + reread // demands.rates.shared_bytes
        + 80
    )
    step = max(busy + fetched // demands.rates.shared_bytes, fetched // _BYTES_A_CYCLE)
    if tile.by_warpgroups:
        step = max(
            tile.height * tile.width * tile.depth // _WARPGROUP_PRODUCTS + 80, fetched // _BYTES_A_CYCLE
        )
    # With one small block on it, a multiprocessor has no other warp to turn to.
    alone = max(step * 3 // 2 if tile.threads < 256 else step, _LATENCY // (tile.stages - 1 - tile.lag))
    finish = tile.height * tile.width * tile.slices // 8

    def cycles(parts: Expr) -> Expr:
        load = (count * parts + total - 1) // total
        if tile.threads < 256 and tile.height * tile.width > _USUAL_RESULTS * tile.threads:
            load = select(
                load > 1, (load + 1) // 2 * 2, load
            )  # Two fill a multiprocessor, and one is no quicker.
        each = (steps + parts - 1) // parts * te.maximum(load * step, alone) + load * finish + _BLOCK_OVERHEAD
        return select(2 * count * parts < total, each * 3 // 2, each)

    most = steps // -(-_SHORTEST_PART // tile.depth)
    parts = te.maximum(te.minimum((2 if tile.threads < 256 else 1) * total // count, most), 1)
    partials = 2 * parts * sizes.batch * sizes.m * sizes.n * demands.result_bytes
    whole, parted = cycles(ONE), cycles(parts) + _LAUNCH + partials // (_BYTES_A_CYCLE * total) + 30 * parts
    return te.minimum(whole, parted), select(parted < whole, parts, ONE)
