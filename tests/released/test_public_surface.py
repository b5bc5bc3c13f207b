"""What programs may rely on. A line of surface.txt may gain optional parameters, and must never lose anything.

After adding to the surface on purpose, run this file as a script to write that list again.
"""

import importlib
import inspect
import re
from pathlib import Path

from topi import cli

PINNED = Path(__file__).with_name("surface.txt")
PACKAGES = (
    "genericfunc", "schedules", "schedules.analysis", "schedules.dtypes", "schedules.loops", "schedules.te", "targets",
    "targets.codegen", "targets.gpu", "targets.runtime", "topi", "topi.cluster",
    "topi.graph", "topi.onnx", "topi.onnx.backend", "topi.random", "topi.sparse", "topi.testing", "topi.tuning",
)  # fmt: skip
OURS = ("genericfunc", "schedules", "targets", "topi")


def signature(function):
    def spelled(default):
        return repr(default) if isinstance(default, bool | int | float | str | tuple | None) else "..."

    try:
        parameters = inspect.signature(function).parameters.values()
    except (TypeError, ValueError):
        return ""
    bare = [each.replace(annotation=each.empty, default=each.empty) for each in parameters]
    defaults = {
        each.name: f"={spelled(each.default)}" for each in parameters if each.default is not each.empty
    }
    words = str(inspect.Signature(bare, __validate_parameters__=False))[1:-1].split(", ")
    return f"({', '.join(word + defaults.get(word, '') for word in words)})"


def is_internal(value):
    return (getattr(value, "__doc__", None) or "").startswith("Internal:")


def documented(classes):
    """The first word of each member's docstring. For a field or a cached property, that is only in the source."""
    sources = "".join(inspect.getsource(each) for each in classes if "_hitpath" not in each.__module__)
    return dict(re.findall(r'^(?:    (?:def )?|        self\.)(\w+)\b.*\n +"""(\S+)', sources, re.MULTILINE))


def described(name, value):
    if not inspect.isclass(value):
        yield name + (signature(value) if callable(value) else "")
    elif issubclass(value, BaseException):
        yield f"{name}: {', '.join(each.__name__ for each in value.__bases__)}"
    else:
        yield name
        owners = [each for each in value.__mro__ if each.__module__.partition(".")[0] in OURS]
        members = {key for each in owners for key in (*vars(each), *inspect.get_annotations(each))}
        words = documented(owners)
        for key in sorted(key for key in members | words.keys() if not key.startswith("_")):
            member = inspect.getattr_static(value, key, None)
            function = inspect.unwrap(getattr(member, "__func__", member))
            if not (is_internal(member) or words.get(key) == "Internal:"):
                yield f"{name}.{key}" + (signature(function) if inspect.isfunction(function) else "")


def flags():
    commands = next(each.choices for each in cli.make_parser()._actions if each.choices)
    for command, parser in commands.items():
        words = [word for each in parser._actions for word in each.option_strings or [f"<{each.dest}>"]]
        yield f"$ topi {command} {' '.join(words)}"


def surface():
    for package in PACKAGES:
        module = importlib.import_module(package)
        for name in sorted(module.__all__):
            yield from described(f"{package}.{name}", getattr(module, name))
    yield from flags()


def test_the_public_surface_is_the_pinned_one():
    pinned, found = set(PINNED.read_text().splitlines()), set(surface())
    assert not pinned - found, "These were released, and programs rely on them."
    assert not found - pinned, "These are new. Make them private, or pin them."


if __name__ == "__main__":
    PINNED.write_text("".join(f"{line}\n" for line in surface()))
