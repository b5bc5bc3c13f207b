"""Simplifies every expression by what the loops and conditions around it tell, and drops dead statements."""

import attrs

from schedules.ir.expr import Const
from schedules.ir.loops import Block, For, If, Kernel, Statement, descend, replace
from schedules.ir.operations import conjunction, conjuncts
from schedules.ir.polynomial import Polynomial
from schedules.ir.ranges import Ranges
from schedules.ir.simplifier import Simplifier


def simplify(kernel: Kernel) -> Kernel:
    return attrs.evolve(kernel, body=simplify_block(kernel.body, kernel.known))


def simplify_block(block: Block, ranges: Ranges) -> Block:
    simplifier = Simplifier(ranges)
    result: list[Statement] = []
    for original in block:
        match statement := original.with_expressions(simplifier):
            case If(Const(holds), then, otherwise):
                result += simplify_block(then if holds else otherwise, ranges)
            case If(condition, then, otherwise):
                match descend(If(conjunction(conjuncts(condition)), then, otherwise), ranges, simplify_block):
                    case If() as branch if branch.then or branch.otherwise:
                        result.append(branch)
            case For(variable, start, stop, body):
                trips = Polynomial.of(stop) - start
                if trips.constant == 1 and not statement.is_bound:
                    result += simplify_block(replace(body, {variable: start}), ranges)
                elif not ranges.is_nonnegative(-trips):
                    match descend(statement, ranges, simplify_block):
                        case For() as loop if loop.body:
                            result.append(loop)
            case _:
                result.append(statement)
    return tuple(result)
