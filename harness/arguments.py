"""Conveniences that the Python calls share."""

from typing import Any


def as_list(given: Any) -> list[Any]:
    """Lets an argument be one thing or several."""
    return list(given) if isinstance(given, list | tuple | set) else [given]
