"""Makes what mkdocstrings reads from the source agree with the public surface."""

import functools
import importlib
import inspect
import re
import textwrap

import griffe


class Surface(griffe.Extension):
    def on_package(self, *, pkg, **_):
        for owner in _owners(pkg):
            for name, member in list(owner.members.items()):
                member.runtime = True  # Names that load lazily are imported only for type checkers.
                if member.is_alias or member.docstring is None:
                    continue
                if member.docstring.value.startswith("Internal:"):
                    del owner.members[name]
                else:
                    member.docstring.value = _fenced(member.docstring.value)

    def on_attribute(self, *, attr, **_):
        """An operator that a call makes has its signature and its docstring only once it is imported."""
        if not attr.parent.is_module or attr.name not in _operators() or attr.package.name != "topi":
            return
        found = getattr(importlib.import_module(attr.parent.path), attr.name, None)
        if found is _operators()[attr.name]:
            parameters = griffe.Parameters(*map(_parameter, inspect.signature(found).parameters.values()))
            docstring = griffe.Docstring(found.__doc__ or "")
            attr.parent.set_member(
                attr.name, griffe.Function(attr.name, parameters=parameters, docstring=docstring)
            )


def _owners(owner):
    yield owner
    for member in list(owner.members.values()):
        if not member.is_alias and (member.is_module or member.is_class):
            yield from _owners(member)


@functools.cache
def _operators():
    topi = importlib.import_module("topi")
    return {name: each for name in topi.__all__ if isinstance(each := getattr(topi, name), topi.Operator)}


def _parameter(parameter):
    default = None if parameter.default is parameter.empty else repr(parameter.default)
    kind = griffe.ParameterKind[parameter.kind.name.lower()]
    return griffe.Parameter(parameter.name, kind=kind, default=default)


def _fenced(text):
    """Docstrings end a sentence with two colons to show the next paragraph as it stands."""
    return re.sub(
        r"::\n\n(.*?)(?=\n\n|\Z)",
        lambda match: f":\n\n```text\n{textwrap.dedent(match[1])}\n```",
        text,
        flags=re.DOTALL,
    )
