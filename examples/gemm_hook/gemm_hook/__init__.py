"""The kind `tiled`: a CPU with its own schedule for float32 products, convolutions and other contractions."""

import genericfunc
import targets
from schedules import schedule_contraction_from_existing, te
from schedules.analysis import (
    Gemm,
    ceil_div,
    flat_position,
    match_contraction,
    may_exceed,
    new_axis,
    total_extent,
)

genericfunc.register_kind("tiled", parent="cpu")

HEIGHT = 6  # The rows of a tile.
MOST_TERMS = 2048  # A longer panel would not stay in the second-level cache.


@schedule_contraction_from_existing.register("tiled")
def schedule_in_panels(s: te.Schedule, out: te.Tensor) -> te.Schedule:
    """Each task packs one panel of columns, and takes every tile of rows past it."""
    product = match_contraction(s, s[out])
    assert product is not None
    if out.dtype != "float32" or may_exceed(total_extent(product.reduction.axes), MOST_TERMS):
        return schedule_contraction_from_existing.resolve(genericfunc.Target("cpu"))(s, out)
    vector_bytes = targets.facts().vector_bytes
    width = (
        (4 if vector_bytes == 64 else 2) * vector_bytes // 4
    )  # The tile fills three quarters of the registers.

    # Rewrite it: packed panels, and a product that is padded to whole tiles.
    epilogue = product.epilogue()
    gemm = Gemm(product, epilogue)
    row = new_axis("row", ceil_div(gemm.m, HEIGHT) * HEIGHT)
    column = new_axis("column", ceil_div(gemm.n, width) * width)
    reads, panels = {}, []
    for operand in product.operands(gemm.columns, gemm.rows):
        panel, term, lane = (
            new_axis("panel", ceil_div(gemm.n, width)),
            new_axis("term", gemm.k),
            new_axis("lane", width),
        )
        packed = gemm.pack(operand, gemm.columns, [panel, term, lane], panel * width + lane, term)
        packed.stage.vectorize(lane)
        panels.append(packed.stage)
        reads[operand] = packed[column // width, flat_position(gemm.terms), column % width]
    tile = gemm.tile([row], [column], reads)

    # The epilogue's loops hold everything: threads share the panels.
    store = epilogue.stage
    batch, rows, columns = gemm.fuse_epilogue()
    columns, inner_column = store.split(columns, width, exact=True)
    rows, inner_row = store.split(rows, HEIGHT, exact=True)
    store.reorder(columns, rows, inner_row, inner_column)
    store.parallel(task := store.fuse(*batch, columns))
    store.vectorize(inner_column)
    for stage in panels:
        stage.set_scope("local")
        stage.compute_at(store, task)

    # The tile's accumulators stay in registers while the terms go by.
    tile.compute_at(store, rows)
    tile.reorder(*gemm.terms, row, column)
    tile.unroll(row)
    tile.vectorize(column)
    tile.sum_block = 256
    return s
