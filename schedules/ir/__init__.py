"""Expressions and loops, and the algebra on them that the language and the lowering share."""

from schedules.ir import operations, promotion, symbols, text
from schedules.ir.expr import rules

rules.apply, rules.astype = promotion.apply, promotion.astype
rules.call, rules.fold = operations.call, operations.folded_value
rules.is_known, rules.number = symbols.is_known, symbols.number
rules.show = text.show
