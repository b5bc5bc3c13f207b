"""Holds a function of Python that is to fill its outputs to doing so."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from schedules import DefinitionError
from targets.runtime.memory import overlap


def check_filled(name: str, returned: object, outputs: Sequence[Any]) -> None:
    """Raises if it has returned a result that lies elsewhere, since the outputs then hold whatever was there."""
    if returned is None or any(returned is output for output in outputs):
        return
    from targets.runtime.arrays import view_of  # It builds on the executables, which call this.

    several = [*returned.values()] if isinstance(returned, Mapping) else returned
    own = [view for output in outputs if (view := view_of(output)) is not None and view.size]
    for result in several if isinstance(several, tuple | list) else [several]:
        if (view := view_of(result)) is not None:
            is_lost = bool(view.size) and not any(overlap(view, output) for output in own)
        else:  # A plain integer is taken for a library's status.
            is_lost = isinstance(result, np.generic | float) and any(output.size == 1 for output in own)
        if is_lost and own:
            raise DefinitionError(
                f"{name} returned a result instead of writing it into the output that it was given. "
                "Write it there, as with out[...] = result, and return nothing."
            )
