"""Turns a user's names into identifiers that every dialect of C accepts."""

import re
import unicodedata

from schedules.ir.text import Named
from schedules.loops import OPERATIONS
from targets.codegen.snippets import is_reserved

_KEYWORDS = """
    alignas alignof and and_eq asm auto bitand bitor bool break case catch char class co_await co_return co_yield
    compl complex concept const const_cast consteval constexpr constinit continue decltype default delete do double
    dynamic_cast else enum explicit export extern false float for friend goto if imaginary inline int long mutable
    namespace new noexcept not not_eq nullptr operator or or_eq private protected public register reinterpret_cast
    requires restrict return short signed sizeof static static_assert static_cast struct switch template this
    thread_local throw true try typedef typeid typename typeof typeof_unqual union unsigned using virtual void
    volatile while xor xor_eq
    constant generic global half kernel kernel_exec local pipe quad read_only read_write uchar uint ulong uniform
    ushort vec_step write_only barrier get_group_id get_local_id get_num_groups
    blockDim blockIdx dim3 gridDim threadIdx warpSize assert printf linux unix i386 defined fabs fabsf
    argument arguments begin end closure parallel_for
"""
_TAKEN = frozenset([*_KEYWORDS.split(), *OPERATIONS, *(f"{name}f" for name in OPERATIONS)])
# Macros, type names, and the kernels themselves.
_RISKY = re.compile(
    r"[A-Z][A-Z0-9]{2,}|[A-Z0-9]+_.*|(cl|cles|kernel|intrinsic|as|convert|atomic|memory)_.*|.*_t|cuda[A-Z].*"
    r"|(u?(char|short|int|long|longlong)|half|float|double|bool|quad)\d.*"
)


class Identifiers:
    """Gives each variable and buffer one identifier of its own."""

    def __init__(self) -> None:
        self._given: dict[object, str] = {}
        self._used: set[str] = set()
        self._counts: dict[str, int] = {}

    def __call__(self, named: Named) -> str:
        if named not in self._given:
            self._given[named] = self.fresh(named.name)
        return self._given[named]

    def declare(self, named: Named) -> str:
        """A new identifier, since two copies of one statement may have come to share a block."""
        self._given.pop(named, None)
        return self(named)

    def fresh(self, wanted: str) -> str:
        letters = unicodedata.normalize("NFKD", wanted.replace("ß", "ss")).encode("ascii", "ignore").decode()
        stem = "_".join(re.findall("[A-Za-z0-9]+", letters))[-48:].strip("_") or "value"
        stem = f"v{stem}" if stem[0].isdigit() else stem
        while True:
            count = self._counts[stem] = self._counts.get(stem, 0) + 1
            name = stem if count == 1 else f"{stem}_{count}"
            if name in _TAKEN or _RISKY.fullmatch(name) or is_reserved(name):
                name += "_"
            if name not in self._used:
                self._used.add(name)
                return name
