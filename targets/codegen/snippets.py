"""Small C functions that generated source calls, instantiated by type and printed only where used."""

import functools
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from string import Template

import attrs

_SUFFIX = r"[fiu](?:8|16|32|64)"
_MENTION = re.compile(rf"\b(?:([a-z][a-z0-9_]*?)_)?({_SUFFIX}(?:x\d+)?)\b")
_GROUPS = {"float": "f", "signed": "i", "unsigned": "u", "integer": "iu", "any": "fiu"}
_LONGEST_CHAIN = 9  # A polynomial with more terms takes two chains, since one would wait on its own latency.


def is_reserved(name: str) -> bool:
    """Whether `name` has the form of a snippet or a vector type, so that no variable may take it."""
    return _MENTION.fullmatch(name) is not None


def _size(suffix: str) -> int:
    scalar, _, lanes = suffix.partition("x")
    return int(scalar[1:]) // 8 * int(lanes or 1)


@attrs.frozen
class _Section:
    types: tuple[str, ...]
    features: frozenset[str]
    values: Mapping[str, str]
    text: str

    def serves(self, suffix: str) -> bool:
        scalar, _, lanes = suffix.partition("x")
        for pattern in self.types:
            group, _, length = pattern.partition("x")
            same_lane = group == scalar or scalar[0] in _GROUPS.get(group, "")
            if same_lane and (length == lanes or (length == "N" and lanes)):
                return True
        return False


@functools.cache
def _read(files: tuple[Path, ...]) -> dict[str, list[_Section]]:
    sections: dict[str, list[_Section]] = {}
    for file in files:
        parts = re.split(r"((?:^//: .*\n)+)", file.read_text(encoding="utf-8"), flags=re.MULTILINE)
        for headers, text in zip(parts[1::2], parts[2::2], strict=True):
            for _, name, *words in map(str.split, headers.splitlines()):
                types = tuple(filter(str.isalnum, words))
                features = frozenset(word[1:] for word in words if word.startswith("+"))
                values = dict(word.split("=", 1) for word in [f"NAME={name}", *words] if "=" in word)
                sections.setdefault(name, []).append(_Section(types, features, values, text.strip()))
    return sections


def _polynomial(coefficients: list[str]) -> str:
    """The function that evaluates a polynomial by Horner's rule."""

    def chain(name: str, variable: str, terms: list[str]) -> list[str]:
        start = f"$T {name} = mad_$t({variable}, {terms[-1]}, {terms[-2]});"
        return [start, *(f"{name} = mad_$t({name}, {variable}, {term});" for term in reversed(terms[:-2]))]

    if len(coefficients) <= _LONGEST_CHAIN:
        lines = [*chain("p", "x", coefficients), "return p;"]
    else:
        chains = [*chain("odd", "z", coefficients[1::2]), *chain("even", "z", coefficients[2::2])]
        lines = ["$T z = x * x;", *chains, f"return mad_$t(mad_$t(even, x, odd), x, {coefficients[0]});"]
    return "\n  ".join(["$INLINE $T ${NAME}_$t($T x) {", *lines]) + "\n}"


@attrs.frozen
class Snippets:
    """The small functions of some files, spelled for one dialect on one machine.

    A snippet file is C in sections. A section starts with a line such as::

        //: sqrt f32x4 f32x8 +avx op=vsqrtps

    which gives its name, the types that it serves, and the features that it needs. A type is a suffix
    (``f32``, ``u8x16``) or a group (``float``, ``signed``, ``unsigned``, ``integer``, ``any``), and a
    trailing ``xN`` stands for vectors of any length. The first section that fits is used, so special cases
    come first. One that needs features serves no vector wider than a register. The section defines
    ``<name>_$t``, and may call other snippets by their full names. Several such lines may share one text,
    in which a word such as ``op=vsqrtps`` gives the value of ``$op``.

    ======================  =====================================================================
    ``$T``, ``$t``          the C type and its suffix
    ``$S``, ``$s``          the same for one lane
    ``$I``, ``$i``          signed integers of the same width and length, which is what masks are
    ``$U``, ``$u``          unsigned ones
    ``$N``, ``$B``          the number of lanes, and the bits in each
    ``$NAME``, ``$LANES``   the section's name, and the lanes' numbers: ``0, 1, 2, 3``
    ``$INLINE``             the dialect's qualifiers for a small function
    ``$LIBM(name)``         its maths library's function of that name, for this type
    ``$POLYNOMIAL(a b c)``  a whole function, ``a + b x + c x^2``, in terms of the snippet ``mad``
    ======================  =====================================================================
    """

    files: tuple[Path, ...]
    """The snippet files, in the order in which they are searched."""
    scalar_types: Mapping[str, str]
    """The C type of each scalar suffix."""
    inline: str = "static inline"
    """The qualifiers of a small function."""
    features: frozenset[str] = frozenset()
    library: tuple[str, str] = ("{}f", "{}")
    """How the maths library spells a function of float32, and of float64."""
    register_bytes: int = 64
    """The width of a vector register."""

    def has(self, name: str, suffix: str) -> bool:
        """Whether there is a snippet of this name for the type `suffix`."""
        return self._find(name, suffix) is not None

    def libm(self, name: str, suffix: str) -> str:
        """The maths library's name for a function of the type `suffix`."""
        return self.library[suffix == "f64"].format("fabs" if name == "abs" else name)

    def used_by(self, source: str) -> list[str]:
        """The vector types and the functions that `source` needs, each after those that it needs."""
        types: dict[str, str] = {}
        functions: dict[str, str] = {}
        seen: set[tuple[str, str]] = set()

        def include(mentions: Iterable[tuple[str, str]]) -> None:
            for name, suffix in mentions:
                if (name, suffix) in seen:
                    continue
                seen.add((name, suffix))
                if not name and "x" in suffix:
                    types[suffix] = self._vector_type(suffix)
                elif section := self._find(name, suffix):
                    text = self._instance(section, suffix)
                    include(_MENTION.findall(text))
                    functions[f"{name}_{suffix}"] = text

        include(_MENTION.findall(source))
        return (["\n".join(types.values())] if types else []) + list(functions.values())

    def _find(self, name: str, suffix: str) -> _Section | None:
        features = self.features if _size(suffix) <= self.register_bytes else frozenset()
        for section in _read(self.files).get(name, ()):
            if section.features <= features and section.serves(suffix):
                return section
        return None

    def _instance(self, section: _Section, suffix: str) -> str:
        text = re.sub(r"\$LIBM\((\w+)\)", lambda found: self.libm(found[1], suffix), section.text)
        text = re.sub(r"\$POLYNOMIAL\(([^)]*)\)", lambda found: _polynomial(found[1].split()), text)
        return Template(text).substitute(section.values, **self._spellings(suffix))

    def _vector_type(self, suffix: str) -> str:
        lane = self.scalar_types[suffix.partition("x")[0]]
        return f"typedef {lane} {suffix} __attribute__((vector_size({_size(suffix)})));"

    def _spellings(self, suffix: str) -> dict[str, str]:
        scalar, _, lanes = suffix.partition("x")
        spellings = {"N": lanes or "1", "B": scalar[1:], "INLINE": self.inline}
        spellings["LANES"] = ", ".join(map(str, range(int(lanes or 1))))
        for letter, short in {"t": suffix, "s": scalar, "i": "i" + suffix[1:], "u": "u" + suffix[1:]}.items():
            spellings[letter] = short
            spellings[letter.upper()] = short if "x" in short else self.scalar_types[short]
        return spellings
