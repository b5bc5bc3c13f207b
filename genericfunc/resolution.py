"""The order in which implementations are tried, and the reasons for the outcome."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import attrs

from genericfunc.explanation import Candidate
from genericfunc.registry import Registration
from genericfunc.target import Target
from genericfunc.tracing import GenericCall, record


@attrs.frozen
class Refusal:
    """A false answer from a `when`, with the reason that `explain` is to give."""

    reason: str

    def __bool__(self) -> bool:
        return False


def in_order(
    target: Target | None, scoped: Sequence[Registration], ranked: Sequence[Registration]
) -> list[Registration]:
    """Return the overrides that apply to `target`, best first."""
    keys = target.keys if target else ()
    by_key = [override for key in keys for override in ranked if override.key == key]
    return [*(override for override in scoped if override.key in keys), *by_key]


def first_accepting(
    chain: Sequence[Registration], args: Sequence[object], kwargs: Mapping[str, object]
) -> Registration:
    """Return the first whose condition holds. The chain ends with the default, which has none."""
    for link in chain:
        if link.when is None or link.when(*args, **kwargs):
            break
    return link


def as_callable(chain: Sequence[Registration]) -> Callable[..., Any]:
    """Return the first implementation itself or, if it has a condition, a function that walks the chain."""
    if chain[0].when is None:
        return chain[0].function

    def first_that_accepts(*args: object, **kwargs: object) -> object:
        return first_accepting(chain, args, kwargs).function(*args, **kwargs)

    return first_that_accepts


def as_traced_callable(chain: Sequence[Registration], name: str, target: Target | None) -> Callable[..., Any]:
    def traced(*args: object, **kwargs: object) -> object:
        winner = first_accepting(chain, args, kwargs)
        record(GenericCall(name, target, winner.key, winner.function))
        return winner.function(*args, **kwargs)

    return traced


def judge(
    target: Target | None,
    chain: Sequence[Registration],
    overrides: Sequence[Registration],
    args: Sequence[object],
    kwargs: Mapping[str, object],
) -> tuple[Candidate, tuple[Candidate, ...]]:
    """Return the chosen implementation and the rejected ones, testing just the conditions a call would."""
    rejected = []
    for winner in chain:
        answer = True if winner.when is None else winner.when(*args, **kwargs)
        if answer:
            break
        reason = answer.reason if isinstance(answer, Refusal) else "its condition (when) is false"
        rejected.append(_candidate(winner, reason))
    rejected += [_candidate(loser, _why_behind(loser, winner)) for loser in chain[len(rejected) + 1 :]]
    for override in overrides:
        if override not in chain:
            reason = f"the target has no key {override.key!r}" if target else "there is no target"
            rejected.append(_candidate(override, reason))
    return _candidate(winner, _why_chosen(winner, target)), tuple(rejected)


def _candidate(link: Registration, reason: str) -> Candidate:
    return Candidate(link.key, link.name, link.function, link.location, reason, link.priority)


def _why_chosen(winner: Registration, target: Target | None) -> str:
    if winner.key is None:
        return "no override applies" if target else "there is no target"
    reason = "it is the innermost scoped override" if winner.scoped else f"it ranks first for {winner.key!r}"
    return reason if winner.when is None else f"{reason} and its condition holds"


def _why_behind(loser: Registration, winner: Registration) -> str:
    if loser.key is None:
        return "an override applies"
    if winner.scoped:
        return f"the scoped override {winner.name} outranks it"
    if loser.key != winner.key:
        return f"the key {winner.key!r} comes before {loser.key!r}"
    if loser.priority != winner.priority:
        return f"its priority {loser.priority} is below {winner.priority}"
    return f"it ties on priority with {winner.name}, which sorts first"
