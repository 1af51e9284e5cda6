"""The errors that are shown to users as one line."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """A mistake in what the user asked for or supplied."""


class PluginError(UsageError):
    """A method broke a rule of the plugin contract."""


class UnsupportedError(UsageError):
    """A method cannot run with the requested model. Its table cell reads n/a."""


def create_unknown_name_error(kind: str, name: object, known: Iterable[str]) -> UsageError:
    """The error for a name that is not among `known`, with the nearest that is."""
    choices = sorted(known)
    if not choices:
        return UsageError(f"unknown {kind} {name!r}; there are none")
    nearest = get_close_matches(str(name).lower(), choices, n=1, cutoff=0.4)
    hint = f"did you mean {nearest[0]!r}?" if nearest else f"choose from {', '.join(choices)}"
    return UsageError(f"unknown {kind} {name!r}; {hint}")
