"""Turns each legal loop over a vector's lanes into operations on whole vectors.

A condition that differs between lanes becomes a mask: a vector of signed integers, each 0 or -1. What has no
vector form is worked out lane by lane into a small array, and the rest stays vectors.
"""

import functools

import attrs

from schedules import dtypes, loops
from schedules.analysis import cost
from schedules.dtypes import INDEX
from schedules.loops import TRUE, ZERO, Address, Buffer, Call, Const, Expr, Load, Var, call, cast, constant
from schedules.te import const, maximum, minimum
from targets.codegen import Snippets, function_name, stored_type, suffix
from targets.cpu import gathers, shuffles

_COMPARISONS = ("less", "less_equal", "equal", "not_equal")
_OPERATORS = ("add", "subtract", "multiply", "divide", "negative", "quotient", "modulo", "shl", "shr")
_BITWISE = ("and", "or", "xor", "not")
_COSTLY = 20


def vectorize(kernel: loops.Kernel, snippets: Snippets) -> loops.Kernel:
    def rule(loop: loops.Statement, ranges: loops.Ranges) -> loops.Block | None:
        if not isinstance(loop, loops.For) or loop.kind != "lanes":
            return None
        loop = shuffles.with_channels_unrolled(loop)
        is_small = gathers.fits_int32(loop, kernel)
        if is_small is TRUE:
            return _Lanes(loop, snippets).block(loop.body, ranges, None)
        vectors = _Lanes(loop, snippets).block(loop.body, ranges.assuming(is_small), None)
        return (loops.If(is_small, vectors, (attrs.evolve(loop, kind="serial"),)),)

    return loops.transform(kernel, rule)


def _four_bits_behind(node: Call) -> Expr | None:
    """The ``x & 15`` of which `node` makes a float, with nothing but constants. It has one of 16 values."""
    inner: Expr = node
    while node.op == "cast" and node.dtype == "float32":
        match inner:
            case Call("and", (_, Const(15))) if inner.dtype != INDEX:
                return inner
            case Call("cast", (operand,)) | Call("add" | "subtract" | "xor", (operand, Const())):
                inner = operand
            case _:
                break
    return None


class _Lanes:
    """One loop over lanes."""

    def __init__(self, loop: loops.For, snippets: Snippets) -> None:
        self.lane, self.count, self.snippets = loop.variable, int(loop.stop), snippets
        self.loop, self.mask_bits = loop, loops.lane_bits(loop)
        self.variables: dict[Expr, Expr] = {}
        """The vector for each variable that is declared inside."""
        self.buffers: dict[Buffer, Buffer] = {}
        """For each buffer that is declared inside, one with a vector in place of each element."""
        self.active: dict[Expr | None, list[int]] = {None: list(range(self.count))}
        """The lanes that a mask picks, if they are always the same; else none."""

    def block(self, block: loops.Block, ranges: loops.Ranges, mask: Expr | None) -> loops.Block:
        result: list[loops.Statement] = []
        neighbours = gathers.loads_in([root for statement in block for root in statement.expressions])
        interleaved = shuffles.interleaved_stores(block, self.loop) if mask is None else {}
        held: dict[loops.Statement, Expr] = {}
        for statement in block:
            values = _Values(self, ranges, mask, result, neighbours)
            match statement:
                case loops.Store(buffer, _, value) if statement in interleaved and buffer not in self.buffers:
                    run, held[statement] = (
                        interleaved[statement],
                        values.named("channel", values.vector(value)),
                    )
                    if all(store in held for store in run):
                        first = loops.substitute(run[0].index, {self.lane: ZERO})
                        result += shuffles.store_interleaved(buffer, first, [held[store] for store in run])
                case loops.Store():
                    values.store(statement)
                case loops.Let(variable, value):
                    self.variables[variable] = values.named(variable.name, values.vector(value))
                case loops.Allocate(buffer):
                    self.buffers[buffer] = attrs.evolve(
                        buffer, shape=(const(buffer.length * self.count),), strides=None
                    )
                    result.append(loops.Allocate(self.buffers[buffer]))
                case loops.If(condition) if values.varies(condition):
                    self._branch(statement, values)
                case _:
                    inner = loops.descend(statement, ranges, functools.partial(self.block, mask=mask))
                    if isinstance(inner, loops.For) and inner.kind == "parallel":
                        inner = attrs.evolve(inner, kind="serial")
                    result.append(inner)
        return tuple(result)

    def _branch(self, branch: loops.If, values: "_Values") -> None:
        parts = loops.conjuncts(branch.condition)
        shared = [] if branch.otherwise else [part for part in parts if not values.varies(part)]
        own = loops.conjunction(part for part in parts if values.varies(part)) if shared else branch.condition
        holds = values.named("active", values.convert(values.vector(own), f"int{self.mask_bits}"))
        for body, mask in ((branch.then, holds), (branch.otherwise, Call("not", holds.dtype, (holds,)))):
            if not body:
                continue
            # With no lane active, even what all lanes share might be out of bounds.
            simplify = loops.Simplifier(values.ranges)
            first = own if own.reads else simplify(loops.substitute(own, {self.lane: ZERO}))
            has_lane = first is TRUE and mask is holds and values.mask is None
            known = shuffles.by_lane(own, self.lane, self.active[values.mask]) if mask is holds else {}
            mask = values.named("active", values.both(values.mask, mask))
            self.active[mask] = [lane for lane, is_active in known.items() if is_active]
            entry = loops.conjunction([*shared, TRUE if has_lane else Call("any", "bool", (mask,))])
            inner = self.block(body, values.ranges.assuming(*shared), mask)
            values.result += inner if entry is TRUE else [loops.If(entry, inner)]


class _Values:
    """The vectors of one statement. Statements that they need first are added to `result`."""

    def __init__(
        self,
        lanes: _Lanes,
        ranges: loops.Ranges,
        mask: Expr | None,
        result: list[loops.Statement],
        neighbours: list[Load],
    ) -> None:
        self._neighbours = neighbours
        self._last_loop: loops.For | None = None
        self._widened: dict[Expr, Expr] = {}
        """For each gather of narrow elements, the same numbers as int32, which is how they arrive."""
        self._lanes, self._lane, self._count = lanes, lanes.lane, lanes.count
        self.ranges, self.mask, self.result = ranges.within(lanes.lane, 0, lanes.count), mask, result
        self._vectors: dict[Expr, Expr] = dict(lanes.variables)
        self._varies: dict[Expr, bool] = dict.fromkeys([lanes.lane, *lanes.variables], True)

    def varies(self, root: Expr) -> bool:
        for node in loops.walk(root, skip=self._varies.__contains__):
            is_widened = isinstance(node, Load) and node.buffer in self._lanes.buffers
            self._varies[node] = is_widened or any(self._varies[operand] for operand in node.operands)
        return self._varies[root]

    def vector(self, root: Expr) -> Expr:
        if not self.varies(root):
            return self._splat(root)
        # A load's index stays scalar, and so do the operands of what is linear in the lane.
        stack = [root]
        while stack:
            node = stack[-1]
            operands = () if isinstance(node, Load) or self._is_linear(node) else node.operands
            if node in self._vectors:
                stack.pop()
            elif waiting := [
                operand for operand in operands if operand not in self._vectors and self.varies(operand)
            ]:
                stack += waiting
            else:
                self._vectors[stack.pop()] = self._vector(node)
        return self._vectors[root]

    def store(self, store: loops.Store) -> None:
        buffer, index = self._place(store.buffer, store.index)
        if not self.varies(index) and not self.varies(store.value):
            self.result.append(store)
            return
        value, line = self.vector(store.value), self._line(index)
        if line is None or line[0] != 1:
            active, place = self._is_active(), self._scalar(index)
            one = loops.Store(buffer, place, self._of_lane(self.named("value", value), store.value.dtype))
            body = (one if active is TRUE else loops.If(active, (one,)),)
            self.result.append(loops.For(self._lane, ZERO, const(self._count), body))
        elif self.mask is None:
            self.result.append(loops.Store(buffer, line[1], value))
        elif self._is_own(buffer, index):
            old = Load(buffer, line[1], TRUE, value.dtype)
            self.result.append(loops.Store(buffer, line[1], self._select(self.mask, value, old)))
        else:
            self.result.append(loops.Store(buffer, line[1], value, self._mask_for(self.mask, value.dtype)))

    def named(self, name: str, value: Expr) -> Expr:
        if isinstance(value, Var):
            return value
        self.result.append(loops.Let(variable := Var(name, value.dtype), value))
        return variable

    def both(self, first: Expr | None, second: Expr) -> Expr:
        if first is None:
            return second
        return Call("and", first.dtype, (first, self._mask_for(second, first.dtype)))

    def convert(self, value: Expr, dtype: str) -> Expr:
        """By a snippet, or in steps that at most double or halve the width: compilers take others lane by lane."""
        if isinstance(value, Call) and value.op == "splat":
            return self._splat(cast(value.operands[0], dtype))
        value = value if dtypes.lane(value.dtype) == dtype else self._widened.get(value, value)
        while (source := dtypes.lane(value.dtype)) != dtype:
            have, want = dtypes.bits(source), dtypes.bits(dtype)
            name, ways = (
                f"from_{source}",
                map(self._type, (dtype, "int32") if have < 32 <= want else (dtype,)),
            )
            if way := next((way for way in ways if self._lanes.snippets.has(name, suffix(way))), None):
                value = Call(name, way, (value,))
                continue
            step = dtype
            if dtypes.is_integer(source) and (want > have if dtypes.is_integer(dtype) else have < 32):
                step = dtype if want == 2 * have and dtypes.is_integer(dtype) else f"int{2 * have}"
            elif dtypes.is_integer(source) and dtypes.is_integer(dtype) and 2 * want < have:
                step = f"int{have // 2}"
            value = Call("cast", self._type(step), (value,))
        return value

    def _type(self, dtype: str) -> str:
        return dtypes.vector(dtype, self._count)

    def _index_type(self, *values: Expr) -> str:
        spans = [self.ranges.interval(value) for value in values if value.dtype == INDEX]
        return "int32" if all(low >= -(2**31) and high < 2**31 for low, high in spans) else "int64"

    def _splat(self, value: Expr) -> Expr:
        if value.dtype == "bool":
            value = -cast(value, f"int{self._lanes.mask_bits}")
        elif value.dtype == INDEX:
            value = cast(value, self._index_type(value))
        return Call("splat", self._type(value.dtype), (value,))

    def _steps(self, step: int, dtype: str) -> Expr:
        iota = Call("iota", self._type(dtype), ())
        return iota if step == 1 else Call("multiply", iota.dtype, (iota, self._splat(constant(step, dtype))))

    def _line(self, index: Expr | loops.Polynomial) -> tuple[int, Expr] | None:
        """The constant step of an index from lane to lane, and its value in the first."""
        line = loops.Polynomial.of(index).linear_in(self._lane)
        if line is None or (step := line[0].constant) is None or self.varies(first := line[1].expr()):
            return None
        return step, first

    def _is_linear(self, node: Expr) -> bool:
        if isinstance(node, Call) and node.op in _COMPARISONS and node.operands[0].dtype == INDEX:
            line = self._line(loops.Polynomial.of(node.operands[0]) - node.operands[1])
            return line is not None and abs(line[0]) < 2**20
        return node.dtype == INDEX and self._line(node) is not None

    def _vector(self, node: Expr) -> Expr:
        if isinstance(node, Load):
            return self._load(node)
        if self._is_linear(node):
            return self._ramp(node) if node.dtype == INDEX else self._compare_lanes(node)
        assert isinstance(node, Call)
        op, dtype = node.op, self._index_type(node, *node.operands) if node.dtype == INDEX else node.dtype
        if (field := _four_bits_behind(node)) is not None and self._lanes.snippets.has(
            "look_up", suffix(self._type(dtype))
        ):
            table = self.vector(loops.substitute(node, {field: cast(self._lane, field.dtype)}))
            return Call(
                "look_up", table.dtype, (table, self.convert(self.vector(field.operands[0]), "int32"))
            )
        operands = [self.vector(operand) for operand in node.operands]
        if op == "cast":
            is_mask = node.operands[0].dtype == "bool"
            one, zero = (self._splat(constant(value, dtype)) for value in (1, 0))
            return self._select(operands[0], one, zero) if is_mask else self.convert(operands[0], dtype)
        if op in ("bits", "from_bits"):
            return Call("reinterpret", self._type(dtype), tuple(operands))
        first = int(op == "select")
        if node.operands[first].dtype in (INDEX, "bool"):
            widths = [dtypes.bits(operand.dtype) for operand in operands[first:]]
            common = dtype if node.dtype == INDEX else f"int{max(widths)}"
            operands[first:] = [self.convert(operand, common) for operand in operands[first:]]
        if op in _COMPARISONS:
            return Call(op, self._type(f"int{dtypes.bits(operands[0].dtype)}"), tuple(operands))
        if op == "select":
            # A branch on data may be hard to predict, which only costly work repays.
            is_blend = self.varies(node.operands[0]) or (
                node.operands[0].reads and cost(node.operands[1:]) < _COSTLY
            )
            condition = operands[0] if is_blend else node.operands[0]
            return self._select(condition, operands[1], operands[2])
        if op in _OPERATORS or op in _BITWISE:
            return Call(op, operands[0].dtype, tuple(operands))
        whole = Call(op, self._type(dtype), tuple(operands))
        name, instance = function_name(whole)
        if self._lanes.snippets.has(name, suffix(instance)):
            return whole
        scalars = [
            self._of_lane(self.named("operand", vector), operand.dtype) if self.varies(operand) else operand
            for vector, operand in zip(operands, node.operands, strict=True)
        ]
        return self._lane_by_lane(op, call(op, node.dtype, *scalars), dtype)

    def _ramp(self, index: Expr) -> Expr:
        step, first = self._line(index) or (0, index)
        dtype = self._index_type(index, index - first)
        steps = self._steps(step, dtype)
        return steps if first is ZERO else Call("add", steps.dtype, (steps, self._splat(cast(first, dtype))))

    def _compare_lanes(self, node: Expr) -> Expr:
        """Compares lanes' numbers with one clamped scalar, which needs no vector of 64-bit indices."""
        assert isinstance(node, Call)
        step, first = self._line(loops.Polynomial.of(node.operands[0]) - node.operands[1]) or (0, ZERO)
        low, high = sorted((0, step * (self._count - 1)))
        bits = self._lanes.mask_bits if max(-low, high) < 126 else max(self._lanes.mask_bits, 32)
        limit = loops.Simplifier(self.ranges)(minimum(maximum(-first, low - 1), high + 1))
        operands = self._steps(step, f"int{bits}"), self._splat(cast(limit, f"int{bits}"))
        return Call(node.op, operands[0].dtype, operands)

    def _mask_for(self, mask: Expr, dtype: str) -> Expr:
        return self.convert(mask, f"int{dtypes.bits(dtype)}")

    def _select(self, condition: Expr, chosen: Expr, otherwise: Expr) -> Expr:
        condition = condition if condition.dtype == "bool" else self._mask_for(condition, chosen.dtype)
        return Call("select", chosen.dtype, (condition, chosen, otherwise))

    def _place(self, buffer: Buffer, index: Expr) -> tuple[Buffer, Expr]:
        wide = self._lanes.buffers.get(buffer)
        return (buffer, index) if wide is None else (wide, index * self._count + self._lane)

    def _is_own(self, buffer: Buffer, index: Expr) -> bool:
        """Whether every lane, active or not, is within memory that no other thread touches."""
        if buffer.scope != "local":
            return False
        return self.ranges.is_nonnegative(index) and self.ranges.is_nonnegative(buffer.length - 1 - index)

    def _load(self, load: Load) -> Expr:
        buffer, index = self._place(load.buffer, load.index)
        line, dtype = self._line(index), self._type(load.dtype)
        mask = None if self._is_own(buffer, index) else self.mask
        found = None
        if line is not None and line[0] == 1:
            mask = mask if load.mask is TRUE else self.both(mask, self.vector(load.mask))
            if mask is None:
                return Load(buffer, line[1], TRUE, dtype)
            return shuffles.load_masked(buffer, line[1], self._mask_for(mask, dtype), dtype)
        shared, own = self._parted(index)
        if load.mask is TRUE and (
            offsets := shuffles.by_lane(own.expr(), self._lane, self._lanes.active[mask])
        ):
            found = shuffles.load_shuffled(buffer, shared, offsets, dtype, self.ranges)
        is_array = buffer.scope != "local" or (
            buffer is load.buffer and loops.is_gather(load, self._lanes.loop)
        )
        if found is None and is_array:
            found = self._gather(load)
        return self._lane_by_lane(buffer.name, self._scalar(load), load.dtype) if found is None else found

    def _parted(self, index: Expr) -> tuple[loops.Polynomial, loops.Polynomial]:
        """The terms that all lanes share, and the others."""
        whole = loops.Polynomial.of(index)
        own = loops.Polynomial(term for term in whole if any(map(self.varies, term[0])))
        return whole - own, own

    def _gather(self, load: Load) -> Expr | None:
        buffer, dtype = load.buffer, self._type(load.dtype)
        is_near, is_narrow = gathers.is_within_int32(buffer, self.ranges), dtypes.bits(dtype) < 32
        position = "int32" if is_near else self._index_type(load.index)
        if not (is_near or load.index.reads) or 4 * self._count > self._lanes.snippets.register_bytes:
            return None
        if is_narrow and not (is_near and gathers.holds_a_word(buffer, self.ranges)):
            return None
        if not is_narrow and not self._lanes.snippets.has(f"gather_by_{position}", suffix(dtype)):
            return None
        mask = self._mask_for(self.both(self.mask, self.vector(load.mask)), "int32" if is_narrow else dtype)
        if is_narrow:
            skipped = gathers.place_in_word(load, self._neighbours)
            wide = gathers.gather_narrow(buffer, self._wrapped(load.index - skipped), skipped, mask, dtype)
            self._widened[narrow := self.convert(wide, load.dtype)] = wide
            return narrow
        places = self._wrapped(load.index) if is_near else self.convert(self.vector(load.index), position)
        return Call(f"gather_by_{position}", dtype, (Address(buffer, ZERO), places, mask))

    def _wrapped(self, index: Expr) -> Expr:
        """An index in 32-bit arithmetic, which is exact in the lanes where the result fits."""
        shared, own = self._parted(index)
        total = self._splat(cast(shared.expr(), "int32"))
        for atoms, coefficient in own:
            term = self._splat(constant(coefficient, "int32"))
            for atom in atoms:
                term = Call("multiply", total.dtype, (term, self.convert(self.vector(atom), "int32")))
            total = Call("add", total.dtype, (total, term))
        return total

    def _of_lane(self, vector: Expr, dtype: str) -> Expr:
        value = Call("lane", dtypes.lane(vector.dtype), (vector, self._lane))
        return value != 0 if dtype == "bool" else cast(value, dtype)

    def _is_active(self) -> Expr:
        return TRUE if self.mask is None else self._of_lane(self.mask, "bool")

    def _scalar(self, root: Expr) -> Expr:
        """`root` in one lane, touching no memory if the lane is not active."""
        done: dict[Expr, Expr] = {}
        active = self._is_active()
        for node in loops.walk(root, skip=lambda node: not self.varies(node)):
            value = done[node] = loops.rebuilt(node, done)
            if node in self._lanes.variables:
                done[node] = self._of_lane(self._lanes.variables[node], node.dtype)
            elif isinstance(value, Load):
                done[node] = Load(*self._place(value.buffer, value.index), active & value.mask, value.dtype)
        return done.get(root, root)

    def _is_apart(self, value: Expr, loop: loops.For) -> bool:
        return loops.written_by(loop.body).isdisjoint(load.buffer for load in gathers.loads_in([value]))

    def _lane_by_lane(self, name: str, value: Expr, dtype: str) -> Expr:
        results = Buffer(f"{name}.lanes", stored_type(dtype), (Const(self._count, INDEX),), scope="local")
        body: loops.Block = (loops.Store(results, self._lane, cast(value, dtype)),)
        match self.result[-1:]:  # In one loop, the loads of a stencil's edge share the work on their indices.
            case [loops.For() as last] if last is self._last_loop and self._is_apart(value, last):
                body = last.body + body
                self.result.pop()
        self._last_loop = loops.For(self._lane, ZERO, const(self._count), body)
        self.result += loops.Allocate(results), self._last_loop
        return Load(results, ZERO, TRUE, self._type(dtype))
