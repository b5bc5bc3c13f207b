"""How a graph's outputs make up what a call returns, where some of that is a list or None."""

import itertools
from collections.abc import Sequence
from typing import Any, Literal

import attrs


@attrs.frozen
class Group:
    """One result of a call, which is so many of the outputs."""

    name: str
    kind: Literal["array", "list", "rows", "none"]
    """With ``rows``, one output is given as the list of its rows."""
    count: int


def packed(outputs: Sequence[Any], groups: Sequence[Group], is_single: bool) -> object:
    """With no groups, each result is one output."""
    supply = iter(outputs)
    results = [_result(group, list(itertools.islice(supply, group.count))) for group in groups] or outputs
    return (results[0] if results else None) if is_single else tuple(results)


def _result(group: Group, arrays: list[Any]) -> object:
    if group.kind == "rows":
        return [arrays[0][at, ...] for at in range(arrays[0].shape[0])]
    return arrays if group.kind == "list" else arrays[0] if arrays else None
