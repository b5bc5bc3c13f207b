from collections.abc import Callable
from typing import Any

structures: dict[type, Callable[[Any], tuple[Any, ...]]]

def Table(slow: Callable[..., Any], describe: Callable[..., Any], /) -> Callable[..., Any]: ...
def Launch(
    outputs: tuple[Any, ...],
    is_tuple: bool,
    scratch_bytes: int,
    make_scratch: Callable[[], Any] | None,
    spares: list[Any] | None,
    steps: tuple[tuple[int, tuple[Any, ...]], ...],
    parallel_for: int,
    keeps_gil: bool,
    in_place: int,
    report: Callable[[int, int], None],
    /,
) -> Callable[..., None] | None: ...
