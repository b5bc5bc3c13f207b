"""What a schedule hook needs to recognise a stage's structure, and to rewrite it for a target.

- **Any stage:** `access_pattern` says how its loops move through memory.
- **A stencil:** `match_stencil` finds the stages that read each other through windows, and how far those reach.
- **A contraction:** `match_contraction` finds it, and `Gemm` rewrites it as packed operands and a tile of
  accumulators. `pack_int8` prepares one for dot-product instructions, and `match_strips` finds attention.
  `match_stream` plans that with a running maximum. `match_narrow_weights` finds weights of 4 or 8 bits.
- **A reduction:** `match_chain` finds those that can share one kernel, and `split_reduction` cuts a long one up.
- **A scan:** `match_scan` finds it and fuses its stages, and `match_accumulator` finds a running total in it.
- **A scatter:** `match_scatter` finds the points that may meet, and the `Monoid` that joins them in any grouping.
- **A pipeline:** `match_pipelines` finds the stages that can be computed a block of their consumer at a time.
- **Sizes** may be symbolic. `estimate` and `trip_count` give a number to choose by, and never decide a result.
"""

from schedules.analysis.access import AccessPattern, access_pattern, expanded, is_heavy, trip_count
from schedules.analysis.axes import (
    ceil_div,
    flat_position,
    may_exceed,
    new_axis,
    point_at,
    strides_along,
    total_extent,
)
from schedules.analysis.blocking import Cut, Pipeline, match_pipelines
from schedules.analysis.contraction import Contraction, Epilogue, match_contraction, match_vector_product
from schedules.analysis.gemm import Gemm, Packed
from schedules.analysis.int8_packing import Int8Contraction, dot_intrinsic, int8_factors, pack_int8
from schedules.analysis.masked_keys import LiveKeys, live_keys
from schedules.analysis.monoids import Monoid, monoid_of
from schedules.analysis.narrow_weights import NarrowWeights, Panels, is_plain_product, match_narrow_weights
from schedules.analysis.online_softmax import KeyPass, RowReduction, Stream, match_stream
from schedules.analysis.reduction import (
    RaggedReduction,
    ReductionChain,
    distance_along,
    fuse_reduction_axes,
    has_fixed_ranges,
    is_inner_reduction,
    is_unscheduled,
    long_axes,
    match_chain,
    match_ragged,
    needs_order,
    readers_of,
    reduces_all_pairs,
    split_reduction,
    stored_reads,
)
from schedules.analysis.running_totals import Accumulator, match_accumulator
from schedules.analysis.scan import Scan, ScanReader, match_scan
from schedules.analysis.scatter import Scatter, match_scatter
from schedules.analysis.single_queries import SingleQuery, match_single_query
from schedules.analysis.stencil import Stencil, Window, match_stencil, unroll_reduction
from schedules.analysis.strips import Strips, dependents_of, match_one_row, match_strips
from schedules.analysis.window import is_separable, pack_along, separate_window, shared_reads, sliding_taps
from schedules.ir.cost import arithmetic_cycles, cost, estimate, low_estimate, modest_estimate
from schedules.te.totals import compensated_step

__all__ = [
    "AccessPattern",
    "Accumulator",
    "Contraction",
    "Cut",
    "Epilogue",
    "Gemm",
    "Int8Contraction",
    "KeyPass",
    "LiveKeys",
    "Monoid",
    "NarrowWeights",
    "Packed",
    "Panels",
    "Pipeline",
    "RaggedReduction",
    "ReductionChain",
    "RowReduction",
    "Scan",
    "ScanReader",
    "Scatter",
    "SingleQuery",
    "Stencil",
    "Stream",
    "Strips",
    "Window",
    "access_pattern",
    "arithmetic_cycles",
    "ceil_div",
    "compensated_step",
    "cost",
    "dependents_of",
    "distance_along",
    "dot_intrinsic",
    "estimate",
    "expanded",
    "flat_position",
    "fuse_reduction_axes",
    "has_fixed_ranges",
    "int8_factors",
    "is_heavy",
    "is_inner_reduction",
    "is_plain_product",
    "is_separable",
    "is_unscheduled",
    "live_keys",
    "long_axes",
    "low_estimate",
    "match_accumulator",
    "match_chain",
    "match_contraction",
    "match_narrow_weights",
    "match_one_row",
    "match_pipelines",
    "match_ragged",
    "match_scan",
    "match_scatter",
    "match_single_query",
    "match_stencil",
    "match_stream",
    "match_strips",
    "match_vector_product",
    "may_exceed",
    "modest_estimate",
    "monoid_of",
    "needs_order",
    "new_axis",
    "pack_along",
    "pack_int8",
    "point_at",
    "readers_of",
    "reduces_all_pairs",
    "separate_window",
    "shared_reads",
    "sliding_taps",
    "split_reduction",
    "stored_reads",
    "strides_along",
    "total_extent",
    "trip_count",
    "unroll_reduction",
]  # fmt: skip
