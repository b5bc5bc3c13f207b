"""Expressions, and the algebra on them that the language and the lowering share."""
