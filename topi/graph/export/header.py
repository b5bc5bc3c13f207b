"""Checks the types in a saved module's header, so that a wrong one is refused at loading and not met later.

`targets.runtime.serialization` checks the expressions and the programs' descriptions. Unknown keys are passed over.
"""

import reprlib
from typing import Any

_TEXT_OR_NONE, _PLACES = (str, None), [int]
_PORT = {"name": str, "storage": int, "shape": _PLACES, "strides": (_PLACES, None)}
_STEP = {"kind": str, "name": str, "partition": int, "inputs": [_PLACES], "outputs": [_PLACES]}
_STEPS: dict[str, Any] = {
    "compute": {"operator": str, "program": int, "in_place": _PLACES},
    "delegated": {"target": str, "compiled": _PLACES, "shapes": [_PLACES]},
    "arrive": {"fetch": int},
}
_HEADER = {
    "name": str,
    "target": str,
    "inputs": [_PORT],
    "outputs": [_PORT],
    "is_single": bool,
    "requirements": [list],
    "storages": [
        {"name": str, "home": _TEXT_OR_NONE, "shape": _PLACES, "dtype": str, "data": (_PLACES, None)}
    ],
    "programs": [{"target": str, "description": dict, "binary": _PLACES, "source": _PLACES}],
    "steps": [_STEP],
    "partitions": [{"target": str, "nodes": [str], "reason": str}],
    "choices": [
        {
            **dict.fromkeys(("node", "operator", "target", "implementation"), str),
            **dict.fromkeys(("key", "schedule_key"), _TEXT_OR_NONE),
            "is_tuned": bool,
        }
    ],
    "refusals": dict,
    "origin": str,
    "batchings": [{"inputs": [str], "axes": _PLACES, "problem": _TEXT_OR_NONE}],
}
_OPTIONAL = {"origin": "", "batchings": []}
"""The keys that the first release did not write."""


def checked_header(header: Any) -> dict[str, Any]:
    """Raises `TypeError`, `ValueError` or `LookupError`."""
    header = {**_OPTIONAL, **header}
    _check(header, _HEADER, "header")
    for step in header["steps"]:
        _check(step, _STEPS.get(step["kind"], dict), "steps")
    for place, name in header["requirements"]:
        _check({"place": place, "name": name}, {"place": int, "name": str}, "requirements")
    for reasons in header["refusals"].values():
        _check(reasons, dict, "refusals")
        _check(list(reasons.values()), [str], "refusals")
    return dict(header)


def _check(value: Any, layout: Any, key: str) -> None:
    """A layout is a type, a list of one layout, a dict of them, or a pair of one and None. No int is negative."""
    if type(layout) is tuple:
        if value is not None:
            _check(value, layout[0], key)
        return
    found, wanted = type(value), layout if type(layout) is type else type(layout)
    if found is not wanted or (wanted is int and value < 0):
        raise TypeError(f"{key!r} cannot hold {reprlib.repr(value)}")
    if type(layout) is list:
        for each in value:
            _check(each, layout[0], key)
    elif type(layout) is dict:
        for name, inner in layout.items():
            _check(value[name], inner, name)
