"""The exceptions of every package. Each also extends the built-in one that a caller would catch."""

from collections.abc import Iterable

_MOST_CHOICES_LISTED = 16


class Error(Exception):
    """The base of every exception that reports a mistake or a target that cannot work."""


class ArgumentError(Error, TypeError):
    """An argument is of the wrong type, missing or unexpected."""


class InvalidValueError(Error, ValueError):
    """An argument has the right type and a value that cannot be used."""


class UnknownNameError(Error, LookupError):
    """Nothing is registered under a name."""


class TargetError(Error, ValueError):
    """A description of a target cannot be understood."""


class RegistrationError(Error, ValueError):
    """A registration clashes with an earlier one."""


class PluginError(Error, ImportError):
    """A plugin is switched off, does not fit this installation, or failed with the `__cause__`."""


class UnavailableError(Error, RuntimeError):
    """A target cannot start on this machine."""


class PluginWarning(UserWarning):
    """A plugin failed to load, and the target can be made without it."""


def close_names(name: object, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choices nearest to `name`, and all of them if they are few."""
    import difflib  # Only errors need it, so `import genericfunc` does not pay for it.

    known = sorted(set(choices))
    if not known:
        return "There are none to choose from."
    wanted = str(name).lower()
    by_lower_case = {choice.lower(): choice for choice in known}
    # A name without its module is no near miss by edit distance, yet it is the commonest mistake.
    close = [choice for choice in known if choice.lower().endswith((f".{wanted}", f"/{wanted}"))]
    close += [by_lower_case[match] for match in difflib.get_close_matches(wanted, by_lower_case)]
    close = list(dict.fromkeys(close))[:3]
    question = f"Did you mean {' or '.join(map(repr, close))}?" if close else ""
    unlisted = len(known) - _MOST_CHOICES_LISTED
    if close and (unlisted > 0 or len(close) == len(known)):
        return question
    listed = ", ".join(known[:_MOST_CHOICES_LISTED]) + (f" and {unlisted} more" if unlisted > 0 else "")
    return f"{question} The choices are {listed}.".lstrip()
