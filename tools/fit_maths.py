"""Fit the polynomials of the CPU's maths functions, and write them as snippets.

Run ``python tools/fit_maths.py`` after changing `FITS`. It rewrites ``targets/cpu/snippets/polynomials.h``
and prints the error of each fit, as a fraction of the result of the function that uses it.
"""

import itertools
import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from mpmath import mp, mpf

OUTPUT = Path(__file__).parents[1] / "targets/cpu/snippets/polynomials.h"
HEADER = "// Minimax polynomials. Written by tools/fit_maths.py: change that, not this.\n"
GRID_POINTS = 600

mp.dps = 80


class Fit(NamedTuple):
    name: str
    meaning: str
    function: Callable[[mpf], mpf]
    weight: Callable[[mpf], mpf]
    """The relative error in the caller's result for each unit of error in the polynomial."""
    interval: tuple[float, float]
    terms: dict[str, int]
    """The number of coefficients for each type."""
    in_double: bool = False
    """Whether float32 callers evaluate it in float64."""


def of_square(function: Callable[[mpf], mpf]) -> Callable[[mpf], mpf]:
    return lambda z: function(mp.sqrt(z))


def odd_tail(name: str, function: Callable[[mpf], mpf], limit: float, **terms: int) -> Fit:
    """The fit for an odd function that starts with x."""
    return Fit(
        f"{name}_poly",
        f"({name}(r) - r) / r^3, where x = r^2",
        of_square(lambda r: (function(r) - r) / r**3),
        of_square(lambda r: r**3 / function(r)),
        (0, limit**2),
        terms,
    )


# Intervals are a little wider than in theory, because the reductions round.
FITS = [
    Fit(
        "root_exp_poly",
        "(exp(x / 2) - 1) / x",
        lambda x: mp.expm1(x / 2) / x,
        lambda x: x / mp.exp(x / 2),
        (-0.6932, 0.6932),
        {"f32": 6},
    ),
    Fit(
        "expm1_poly",
        "(expm1(x) - x) / x^2",
        lambda x: (mp.expm1(x) - x) / x**2,
        lambda x: x**2 / mp.expm1(x),
        (-0.3467, 0.3467),
        {"f32": 5, "f64": 10},
    ),
    Fit(
        "exp2_poly",
        "(2^x - 1) / x",
        lambda x: (2**x - 1) / x,
        lambda x: x / 2**x,
        (-0.5, 0.5),
        {"f32": 6, "f64": 11},
    ),
    Fit(
        "tanh_poly",
        "(r / tanh(r) - 1) / (2 r^2), where x = r^2",
        of_square(lambda r: (r / mp.tanh(r) - 1) / (2 * r**2)),
        lambda x: 2 * x,
        (0, 0.1734**2),
        {"f32": 2, "f64": 5},
    ),
    Fit(
        "erf_poly",
        "-log(erfc(x)) / x - 1",
        lambda x: -mp.log(mp.erfc(x)) / x - 1,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        (0, 4),
        {"f32": 9},
    ),
    Fit(
        "erf_poly",
        "-log(erfc(x)) / x - 1",
        lambda x: -mp.log(mp.erfc(x)) / x - 1,
        lambda x: x * mp.erfc(x) / mp.erf(x),
        (0, 6),
        {"f64": 24},
    ),
    Fit(
        "log1p_poly",
        "(log1p(x) - x) / x^2",
        lambda x: (mp.log1p(x) - x) / x**2,
        lambda x: x**2 / mp.log1p(x),
        (-0.2929, 0.4143),
        {"f32": 8},
    ),
    odd_tail("atanh", mp.atanh, 0.1716, f64=7),
    odd_tail("sinh", mp.sinh, 1, f32=3, f64=7),
    odd_tail("sin", mp.sin, 0.81, f32=3, f64=6),
    Fit(
        "cos_poly",
        "(cos(r) - 1) / r^2, where x = r^2",
        of_square(lambda r: (mp.cos(r) - 1) / r**2),
        of_square(lambda r: r**2 / mp.cos(r)),
        (0, 0.81**2),
        {"f32": 4, "f64": 7},
    ),
    odd_tail("atan", mp.atan, 1, f32=8, f64=20),
    odd_tail("asin", mp.asin, 0.5, f32=5, f64=12),
    Fit(
        "pow_log2_poly",
        "log2((1 + s) / (1 - s)) / s, where x = s^2",
        of_square(lambda s: 2 * mp.atanh(s) / mp.ln2 / s),
        of_square(lambda s: s * mp.ln2 / (2 * mp.atanh(s))),
        (0, 0.1716**2),
        {"f32": 5},
        in_double=True,
    ),
    Fit(
        "pow_exp2_poly",
        "(2^x - 1) / x",
        lambda x: (2**x - 1) / x,
        lambda x: x / 2**x,
        (-0.5001, 0.5001),
        {"f32": 6},
        in_double=True,
    ),
]


def remez(grid: list[mpf], values: list[mpf], weights: list[mpf], terms: int) -> tuple[list[mpf], mpf]:
    """The coefficients, lowest first, with the least weighted error on the grid, and that error."""
    reference = [round((k + 0.3) * (len(grid) - 1) / (terms + 0.7)) for k in range(terms + 1)]
    for _ in range(60):
        rows = [
            [*(grid[i] ** power for power in range(terms)), (-1) ** k / weights[i]]
            for k, i in enumerate(reference)
        ]
        *coefficients, level = mp.lu_solve(mp.matrix(rows), mp.matrix([values[i] for i in reference]))
        errors = [
            weight * (mp.fdot(coefficients, (x**power for power in range(terms))) - value)
            for x, value, weight in zip(grid, values, weights, strict=True)
        ]
        worst = max(map(abs, errors))
        if worst < abs(level) * 1.001:
            return coefficients, worst
        reference = alternating_peaks(errors, terms + 1)
    raise ArithmeticError("the exchange did not converge")


def alternating_peaks(errors: list[mpf], count: int) -> list[int]:
    """Where `count` neighbouring extremes of alternating sign lie, the largest among them."""
    runs = itertools.groupby(range(len(errors)), key=lambda i: errors[i] > 0)
    peaks = [max(run, key=lambda i: abs(errors[i])) for _, run in runs]
    while len(peaks) > count:
        peaks.pop(0 if abs(errors[peaks[0]]) < abs(errors[peaks[-1]]) else -1)
    return peaks


def solve(fit: Fit, terms: int) -> tuple[list[mpf], mpf]:
    low, high = map(mpf, fit.interval)
    # Chebyshev's nodes crowd where the error moves fastest, and miss 0, where the functions are 0 / 0.
    angles = (mp.pi * (k + 0.5) / GRID_POINTS for k in range(GRID_POINTS))
    grid = [low + (high - low) * (1 - mp.cos(angle)) / 2 for angle in angles]
    return remez(grid, [fit.function(x) for x in grid], [abs(fit.weight(x)) for x in grid], terms)


def literal(value: mpf, suffix: str) -> str:
    return f"{np.float32(float(value))!s}f" if suffix == "f32" else repr(float(value))


def definition(fit: Fit, suffix: str, coefficients: list[mpf]) -> str:
    if fit.in_double:
        # A macro, because a vector wider than a register cannot be passed to a function without a warning.
        *rest, text = (literal(coefficient, "f64") for coefficient in coefficients)
        for term in reversed(rest):
            text = f"{term} + x * \\\n  ({text})"
        return f"#define {fit.name}_$t(x) \\\n  ({text})"
    literals = " ".join(literal(coefficient, suffix) for coefficient in coefficients)
    return textwrap.fill(f"$POLYNOMIAL({literals})", 110, subsequent_indent=" " * 12, break_on_hyphens=False)


def main() -> None:
    sections = [HEADER]
    for fit in FITS:
        for suffix, terms in fit.terms.items():
            coefficients, error = solve(fit, terms)
            print(f"{fit.name:14} {suffix} {terms:2} terms, error 2^{float(mp.log(error, 2)):.1f}")
            comment = f"// {fit.meaning}, for x in [{fit.interval[0]:.4g}, {fit.interval[1]:.4g}]."
            sections.append(
                f"//: {fit.name} {suffix}xN\n{comment}\n{definition(fit, suffix, coefficients)}\n"
            )
    OUTPUT.write_text("\n".join(sections), encoding="utf-8")


if __name__ == "__main__":
    main()
