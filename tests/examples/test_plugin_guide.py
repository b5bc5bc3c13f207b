"""The plugin author's guide quotes the examples."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_each_excerpt_stands_verbatim_in_the_file_that_it_names():
    blocks = re.findall(
        r"^```(?:py|toml)\n(.*?)\n(.*?)^```", (ROOT / "docs/plugins.md").read_text(), re.S | re.M
    )
    assert blocks
    for heading, excerpt in blocks:
        assert excerpt in (ROOT / heading.removeprefix("# ")).read_text()
