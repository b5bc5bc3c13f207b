"""``python -m benchmarks.chart`` draws the manual's chart from its own tables, so that each figure stands once."""

import html
import re
from collections.abc import Iterator
from pathlib import Path

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
CHART = PAGE.with_name("performance.svg")
_SECTIONS = ("Whole models", "Integers, sparse matrices and training")
_LEFT, _UNIT, _ROW = 360, 170, 20


def ratios() -> Iterator[tuple[str, float]]:
    """For each row of those sections' tables, our speed beside the fastest peer."""
    for section in PAGE.read_text("utf-8").split("\n## "):
        for line in section.splitlines() if section.startswith(_SECTIONS) else ():
            label, *cells = line.strip("| ").split(" | ")
            if found := [
                float(match[1])
                for cell in cells
                if (match := re.match(r"([\d.]+) \N{MULTIPLICATION SIGN}", cell))
            ]:
                yield label.replace("`", ""), min(found)


def drawing() -> str:
    rows = list(ratios())
    width, height = _LEFT + round(_UNIT * max(ratio for _, ratio in rows)) + 60, _ROW * len(rows) + 40
    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" font-family="sans-serif" '
        'font-size="12"><rect width="100%" height="100%" fill="white"/>'
    ]
    for place, (label, ratio) in enumerate(rows):
        top, length, colour = 30 + _ROW * place, round(_UNIT * ratio), "#3b78b0" if ratio >= 1 else "#d1603d"
        parts.append(
            f'<text x="{_LEFT - 8}" y="{top + 12}" text-anchor="end">{html.escape(label)}</text>'
            f'<rect x="{_LEFT}" y="{top}" width="{length}" height="15" fill="{colour}"/>'
            f'<text x="{_LEFT + max(length, _UNIT) + 6}" y="{top + 12}">{ratio:.2f}</text>'
        )
    parts.append(
        f'<path d="M{_LEFT + _UNIT} 24V{height - 8}" stroke="black"/>'
        f'<text x="{_LEFT + _UNIT}" y="18" text-anchor="middle">the speed of the fastest peer</text></svg>\n'
    )
    return "\n".join(parts)


if __name__ == "__main__":
    CHART.write_text(drawing(), "utf-8")
