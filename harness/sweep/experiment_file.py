"""An experiment's TOML file, and its schema."""

import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from harness.errors import UsageError, create_unknown_name_error
from harness.records.serialization import get_depth

MAX_FILE_MIB = 8
MAX_DEPTH = 32


def read_toml(path: str | Path) -> dict[str, Any]:
    try:
        with Path(path).open("rb") as file:
            content = file.read(MAX_FILE_MIB * 2**20 + 1)
        if len(content) > MAX_FILE_MIB * 2**20:
            raise UsageError(f"{path} is over the limit of {MAX_FILE_MIB} MiB for a TOML file")
        document = tomllib.loads(content.decode("utf-8-sig"))
        if get_depth(document) > MAX_DEPTH:
            raise RecursionError
        return document
    except RecursionError:
        raise UsageError(f"{path} is nested deeper than the limit of {MAX_DEPTH} levels") from None
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    except tomllib.TOMLDecodeError as error:
        raise UsageError(f"{path} is not valid TOML: {error}") from None


def _match_type(cls: type) -> Callable[[Any], bool]:
    return lambda value: type(value) is cls


def _match_one_or_more(cls: type) -> Callable[[Any], bool]:
    return lambda value: (
        type(value) is cls
        or (type(value) is list and bool(value) and all(map(_match_type(cls), value)))
    )


_SHARED_KEYS = {
    "datasets": (_match_one_or_more(str), "a name or a list of names"),
    "methods": (_match_one_or_more(str), "a name or a list of names"),
    "plugins": (
        lambda value: value == [] or _match_one_or_more(str)(value),
        "a file or a list of files",
    ),
    "seeds": (_match_one_or_more(int), "a count or a list of whole numbers"),
    "task": (_match_type(str), "text"),
    "link_split": (_match_type(str), "a file"),
    "split": (_match_type(str), "text"),
    "split_seed": (_match_type(int), "a whole number"),
    "inductive": (_match_type(bool), "true or false"),
    "metric": (_match_type(str), "text"),
    "tuning": (_match_type(str), "text"),
    "protocol": (_match_type(dict), "a table"),
    "settings": (_match_type(dict), "a table"),
}
TOP_KEYS = _SHARED_KEYS | {
    "runs": (
        lambda value: type(value) is list and _match_one_or_more(dict)(value),
        "[[runs]] tables",
    )
}
GROUP_KEYS = _SHARED_KEYS | {"name": (_match_type(str), "text")}


def validate_table(table: Mapping[str, Any], keys: Mapping[str, tuple[Callable, str]]) -> None:
    for key, value in table.items():
        if key not in keys:
            raise create_unknown_name_error("key", key, keys)
        is_valid, expected = keys[key]
        if not is_valid(value):
            raise UsageError(f"{key} must be {expected}, not {value!r}")
    for part in ("protocol", "settings"):
        for key, value in table.get(part, {}).items():
            if part == "protocol" and key in TOP_KEYS:
                raise UsageError(f"{key} is under [{part}]; move it above that line")
            if value == []:
                raise UsageError(f"{part}.{key} is an empty grid")


@contextmanager
def prefix_errors(prefix: str) -> Iterator[None]:
    """Puts the location in the file before the message of any UsageError."""
    try:
        yield
    except UsageError as error:
        raise type(error)(f"{prefix}{error}") from error.__cause__
