"""Expressions and loops, and the algebra on them that the language and the lowering share."""

from schedules.ir import operations, promotion, symbols, text
from schedules.ir.expr import rules

rules.apply, rules.astype = promotion.apply, promotion.astype
rules.call, rules.fold = operations.call, operations.folded_value
rules.truth, rules.value_of = symbols.truth, symbols.value_of
rules.show = text.show
