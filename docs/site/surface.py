"""Makes what mkdocstrings reads from the source agree with the public surface."""

import importlib
import inspect
import re
import textwrap
import types

import griffe


class Surface(griffe.Extension):
    def on_package(self, *, pkg, **_):
        for owner in list(_owners(pkg)):
            if owner.is_module and owner.exports:
                _add_made_functions(owner)
            for name, member in list(owner.members.items()):
                member.runtime = True  # Names that load lazily are imported only for type checkers.
                if name.startswith("__") and name != "__init__":
                    del owner.members[name]
                    continue
                if member.is_alias or member.docstring is None:
                    continue
                if member.docstring.value.startswith("Internal:"):
                    del owner.members[name]
                else:
                    member.docstring.value = _fenced(member.docstring.value)


def _owners(owner):
    yield owner
    for member in owner.members.values():
        if not member.is_alias and (member.is_module or member.is_class):
            yield from _owners(member)


def _add_made_functions(module):
    """What a call makes, such as `topi.add`, has its signature and its docstring only once it is imported."""
    for name in [name for name in map(str, module.exports) if not _is_spelled_out(module, name)]:
        found = getattr(importlib.import_module(module.path), name)
        if callable(found) and not isinstance(found, type | types.GenericAlias):
            parameters = griffe.Parameters(*map(_parameter, inspect.signature(found).parameters.values()))
            docstring = _docstring(module, name) or griffe.Docstring(inspect.getdoc(found) or "")
            module.members[name] = griffe.Function(
                name, parameters=parameters, docstring=docstring, parent=module
            )


def _is_spelled_out(module, name):
    try:
        member = module.members[name]
        # A function hides the file that it shares its name with.
        return name not in member.members if member.is_module else not member.is_attribute
    except (KeyError, griffe.AliasResolutionError):
        return False


def _docstring(module, name):
    """That under an assignment, which says more than the class of what is assigned."""
    try:
        return module.members[name].docstring
    except (KeyError, griffe.AliasResolutionError):
        return None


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
