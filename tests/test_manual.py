"""The examples of the manual really run, and what the manual lists is what there is."""

import builtins
import importlib
import pkgutil
import re
from pathlib import Path

import pytest

from benchmarks import chart

ROOT = Path(__file__).parents[1]
README = ROOT / "README.md"
PAGES = [README, *sorted(ROOT.glob("docs/**/*.md"))]


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text_of(page), re.DOTALL | re.MULTILINE)


def prose(page):
    return re.sub(r"^```.*?^```", "", text_of(page), flags=re.DOTALL | re.MULTILINE)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings}


def documented_modules():
    return re.findall(r"^::: (\S+)", "".join(map(text_of, PAGES)), re.MULTILINE)


@pytest.mark.parametrize(
    "page", [each for each in PAGES if blocks(each, "python")], ids=lambda page: page.name
)
def test_the_examples_of_a_page_run_in_order(python, page):
    assert python("\n".join([*blocks(page, "python"), "print('done')"]))[-1] == "done"


@pytest.mark.opencl
@pytest.mark.nvrtc
def test_the_readme_shows_lines_that_its_example_prints(python):
    def portable(line):
        return re.sub(r"\S*\.py:", "FILE:", line).replace("arm_cpu", "x86")

    printed = map(portable, python(blocks(README, "python")[0], CUDA_VISIBLE_DEVICES=""))
    for line in map(portable, blocks(README, "text")[0].splitlines()):
        pattern = re.escape(line).replace(re.escape("..."), ".*")
        # The iterator moves on, so they must come in this order.
        assert any(re.fullmatch(pattern, each) for each in printed), line


@pytest.mark.nvrtc
def test_the_page_of_levels_shows_the_loops_and_source_that_it_prints(python):
    page = ROOT / "docs/levels.md"
    printed = "\n".join([*python("\n".join(blocks(page, "python"))), ""])
    shown = blocks(page, "(?:text|c|cuda)")
    assert len(shown) == 4
    for output in shown:
        assert output.replace("...\n", "") in printed


def test_every_link_leads_to_a_page_and_a_heading():
    links = [
        (page, *link.partition("#")[::2])
        for page in PAGES
        for link in re.findall(r"\]\(([^)]+)\)", re.sub(r"`[^`]*`", "", prose(page)))
    ]
    assert links
    for page, path, anchor in links:
        destination = page.parent / path if path else page
        assert destination.exists(), f"{page.name}: {path}"
        assert not anchor or anchor in anchors(destination), f"{page.name}: {path}#{anchor}"


def test_every_path_that_the_manual_names_exists():
    folders = "benchmarks|examples|genericfunc|schedules|targets|tests|tools|topi"
    paths = set(re.findall(rf"`((?:{folders})/[\w./]*)`", "".join(map(prose, PAGES))))
    paths.remove("genericfunc/tuning")  # It lies in the user's data folder.
    assert not [each for each in paths if not (ROOT / each).exists()]


def test_every_exported_error_and_warning_is_listed_with_its_bases():
    rows = dict(re.findall(r"^\| `([\w.]+)` \| (.*?) \|", prose(ROOT / "docs/errors.md"), re.MULTILINE))
    exported = {
        f"{module.__name__}.{name}": value
        for module in map(importlib.import_module, documented_modules())
        for name in module.__all__
        if isinstance(value := getattr(module, name), type) and issubclass(value, BaseException)
    }
    del exported["genericfunc.Error"]
    assert exported.keys() == {name for name in rows if "." in name}
    for name, error in exported.items():
        for base in re.findall(r"`(.*?)`", rows[name]):
            assert issubclass(error, exported.get(base) or getattr(builtins, base)), name


def test_every_name_that_the_manual_gives_in_full_exists():
    pages = [each for each in PAGES if each.name != "tvm.md"]  # That one gives TVM's names too.
    names = set(
        re.findall(r"`((?:genericfunc|schedules|targets|topi)(?:\.\w+)+)", "".join(map(prose, pages)))
    )
    names -= {"genericfunc.h", "genericfunc.hpp"}
    assert names
    for name in names:
        pkgutil.resolve_name(name)


def test_contributing_lists_every_command_of_the_makefile():
    commands = set(re.search(r"^\.PHONY: (.*)", text_of(ROOT / "Makefile"), re.MULTILINE)[1].split())
    listed = re.findall(r"^\| `make (\w+)`", text_of(ROOT / "docs/contributing.md"), re.MULTILINE)
    assert commands - set(listed) == {"clean"}


def test_the_chart_shows_the_figures_of_its_page():
    assert len(list(chart.ratios())) > 10
    assert text_of(chart.CHART) == chart.drawing(), "Run python -m benchmarks.chart."
