"""Attention for a few queries, as in a decoder's step. Each runs along the keys and the values where they lie.

Strips would first pack both, which only many queries repay. Sizes choose between the two kernels at run time.
"""

from collections.abc import Mapping

from schedules import analysis, dtypes, te
from schedules.analysis import RowReduction, SingleQuery, ceil_div, estimate
from schedules.loops import ONE, ZERO, Array, Expr, StageBuilder, Var, cast, select, substitute
from targets import facts
from targets.cpu.gathers import loads_in
from targets.cpu.prefetch import fetch_ahead
from targets.cpu.widths import lanes_for

_FEW_QUERIES = 4
_WIDEST = 512  # Features or columns, which a task keeps in its registers or near them.
_SUM_BLOCK = 64


def write_for_few_queries(stage: te.Stage, query: SingleQuery) -> None:
    """Gives `stage` a second kernel. Call it once its own loops are arranged."""
    if max(estimate(query.feature.extent), estimate(query.column.extent)) <= _WIDEST:
        is_few = query.rows[-1].extent <= _FEW_QUERIES
        stage.write_kernels(_Kernel(query, is_few).write, when=is_few)


class _Kernel:
    def __init__(self, query: SingleQuery, is_few: Expr) -> None:
        self._query, self._is_few, self._lanes = query, is_few, lanes_for(["float32"], facts())
        self._keys = query.key.extent
        self._vectors = ceil_div(self._keys, self._lanes)
        self._known: dict[Expr, Expr] = {}
        """The row's indices, and its statistics so far."""

    def write(self, b: StageBuilder) -> None:
        query, tasks = self._query, analysis.total_extent(self._query.rows)
        shape = select(self._is_few, tasks, ZERO), self._vectors * self._lanes
        scores = b.temporary("scores", "float32", shape)
        with b.kernel("few queries", tasks) as task:
            self._known = analysis.point_at(query.rows, task)
            self._score(b, scores, task)
            for reduction in query.statistics:
                self._reduce(b, reduction, scores, task)
            mixed = self._mix(b, scores, task)
            with b.loop("column", query.column.extent, "vectorized") as column:
                here = {query.column: column, query.mixed: mixed[column]}
                point = {axis: substitute(index, self._known | here) for axis, index in query.point.items()}
                b.store([self._at(b, result, here) for result in query.results], point)

    def _at(self, b: StageBuilder, value: Expr, point: Mapping[Var, Expr]) -> Expr:
        return b.evaluate(b.stage, [value], dict([*self._known.items(), *point.items()]))[0]

    def _score(self, b: StageBuilder, scores: Array, task: Expr) -> None:
        """Each key's products are summed in a vector. Adding neighbours then leaves a lane for each of as many keys."""
        query, lanes, features = self._query, self._lanes, estimate(self._query.feature.extent)
        asked, offered = query.score_factors
        row = b.local("query", "float32", features)
        with b.loop("feature", features, "vectorized") as feature:
            row[feature] = self._at(b, asked, {query.feature: feature})
        with b.loop("keys", self._vectors) as vector:
            sums = b.local("sums", "float32", lanes * lanes)
            with b.loop("key", lanes) as place:
                key = te.minimum(vector * lanes + place, self._keys - 1)
                self._fetch(b, self._at(b, offered, {query.key: key, query.feature: ZERO}), features)
                total = b.local("total", "float32", lanes, is_accumulator=True)
                with b.loop("lane", lanes, "vectorized") as lane:
                    total[lane] = 0
                with (
                    b.unrolled(part=-(-features // lanes)) as (part,),
                    b.loop("lane", lanes, "vectorized") as lane,
                ):
                    feature = part * lanes + lane
                    with b.when(feature < features):
                        term = row[feature] * self._at(b, offered, {query.key: key, query.feature: feature})
                        total[lane] = total[lane] + term
                with b.loop("lane", lanes, "vectorized") as lane:
                    sums[place * lanes + lane] = total[lane]
            for count in (lanes >> halvings for halvings in range(1, lanes.bit_length())):
                pairs, sums = sums, b.local("sums", "float32", count * lanes)
                with b.unrolled(part=count) as (part,), b.loop("lane", lanes, "vectorized") as lane:
                    place = part * lanes + lane
                    sums[place] = pairs[2 * place] + pairs[2 * place + ONE]
            with b.loop("lane", lanes, "vectorized") as lane:
                scores[task, vector * lanes + lane] = sums[lane]

    def _reduce(self, b: StageBuilder, reduction: RowReduction, scores: Array, task: Expr) -> None:
        query, lanes, combiner = self._query, self._lanes, reduction.combiner
        parts = [
            b.local(result.name, wide.dtype, lanes)
            for result, wide in zip(reduction.results, combiner.left, strict=True)
        ]
        with b.loop("lane", lanes, "vectorized") as lane:
            for part, identity in zip(parts, combiner.identities, strict=True):
                part[lane] = cast(identity, part.dtype)
        with b.loop("keys", self._vectors) as vector, b.loop("lane", lanes, "vectorized") as lane:
            key = vector * lanes + lane
            here = {query.key: key, query.score: scores[task, key]}
            with b.when(key < self._keys), b.when(self._at(b, reduction.where, here)):
                terms = [
                    cast(self._at(b, term, here), part.dtype)
                    for term, part in zip(reduction.terms, parts, strict=True)
                ]
                b.accumulate([part[lane] for part in parts], combiner, terms)
        totals = [b.local("total", part.dtype) for part in parts]
        for total, start in zip(totals, reduction.initial, strict=True):
            total[()] = cast(start, total.dtype)
        with b.loop("lane", lanes) as lane:
            b.accumulate([total[()] for total in totals], combiner, [part[lane] for part in parts])
        self._known |= {
            result: cast(total[()], result.dtype)
            for result, total in zip(reduction.results, totals, strict=True)
        }

    def _mix(self, b: StageBuilder, scores: Array, task: Expr) -> Array:
        query, columns = self._query, estimate(self._query.column.extent)
        weight, value = query.result_factors
        with b.loop("key", self._keys, "vectorized") as key:
            scores[task, key] = self._at(b, weight, {query.key: key, query.score: scores[task, key]})
        mixed = b.local("mixed", "float32", columns)
        with b.loop("column", columns, "vectorized") as column:
            mixed[column] = 0
        with b.loop("keys", ceil_div(self._keys, _SUM_BLOCK)) as block:
            part = b.local("part", "float32", columns, is_accumulator=True)
            with b.loop("column", columns, "vectorized") as column:
                part[column] = 0
            with b.loop("key", te.minimum(self._keys - block * _SUM_BLOCK, _SUM_BLOCK)) as place:
                key = block * _SUM_BLOCK + place
                self._fetch(b, self._at(b, value, {query.key: key, query.column: ZERO}), columns)
                with b.loop("column", columns, "vectorized") as column:
                    term = scores[task, key] * self._at(b, value, {query.key: key, query.column: column})
                    part[column] = part[column] + term
            with b.loop("column", columns, "vectorized") as column:
                mixed[column] = mixed[column] + part[column]
        return mixed

    def _fetch(self, b: StageBuilder, first: Expr, length: int) -> None:
        for load in loads_in([first]):
            if load.index.variables:
                fetch_ahead(b, load, length * dtypes.bits(load.dtype) // 8)
