"""From loops to source, for any dialect of C.

A compiler passes each kernel through `legalize_kernel` and `schedules.loops.name_values`, prints its body with a
`Printer` for its `Dialect`, and joins the functions with `translation_unit`. `targets.gpu.generate` does it for a GPU.
"""

from typing import TYPE_CHECKING

from targets.lazy import lazy_exports

if TYPE_CHECKING:
    from targets.codegen.grid import GRID_LIMITS, check_block, check_memory
    from targets.codegen.legalize import argument_type, bytes_in, bytes_of, legalize_kernel, stored_type
    from targets.codegen.printer import (
        SCALAR_SNIPPETS,
        Dialect,
        Printer,
        braced,
        function_name,
        indented,
        signature,
        suffix,
        translation_unit,
    )
    from targets.codegen.processes import run_process, temporary_folder
    from targets.codegen.snippets import Snippets
else:
    __getattr__ = lazy_exports(
        __name__,
        "codegen.processes",
        "codegen.grid",
        "codegen.snippets",
        "codegen.legalize",
        "codegen.printer",
    )

__all__ = [
    "GRID_LIMITS",
    "SCALAR_SNIPPETS",
    "Dialect",
    "Printer",
    "Snippets",
    "argument_type",
    "braced",
    "bytes_in",
    "bytes_of",
    "check_block",
    "check_memory",
    "function_name",
    "indented",
    "legalize_kernel",
    "run_process",
    "signature",
    "stored_type",
    "suffix",
    "temporary_folder",
    "translation_unit",
]  # fmt: skip
