"""What a plugin's results depend on besides its code: libraries, files and the environment."""

import os
import re
import uuid
from collections.abc import Collection, Iterable
from functools import cache
from importlib.metadata import packages_distributions, version
from pathlib import Path
from types import CodeType

from harness.records.versions import get_builtin_packages

_FILE_READERS = re.compile(
    r"open|load(txt|mat|_npz|_file)?|fromfile|genfromtxt|memmap|mmread"
    r"|read_(text|bytes|csv|table|parquet|json|pickle|excel|feather)"
)
_WRITE_MODES = ("w", "wb", "a", "ab")
_ENVIRONMENT_READERS = {"environ", "getenv"}

_get_distributions = cache(packages_distributions)


def describe_libraries(packages: Iterable[str]) -> list[str]:
    """The releases of the installed packages that the key does not cover already."""
    others = set(packages) - {"torch", *get_builtin_packages()}
    names = {name for package in others for name in _get_distributions().get(package, ())}
    return [f"{name} {version(name)}" for name in sorted(names)]


def describe_reads(
    reachable: Collection[CodeType], others: Collection[CodeType], strings: Iterable[str]
) -> list[str]:
    """The state of the files and environment variables that the code may read.

    They are found by name, among its constants and `strings`. If `reachable` code reads a file
    and none is found, the result is random, so that no stored result matches.
    """
    all_code = [*reachable, *others]
    constants = [x for code in all_code for x in code.co_consts]
    constants += [item for x in constants if isinstance(x, tuple | frozenset) for item in x]
    names, descriptions = sorted({*strings, *(x for x in constants if isinstance(x, str))}), []
    if any(_ENVIRONMENT_READERS.intersection(code.co_names) for code in all_code):
        descriptions += [f"{x}={os.environ[x]}" for x in names if x.isascii() and x in os.environ]
    if any(map(_reads_file, all_code)):
        directories = {Path.cwd(), *(Path(code.co_filename).parent for code in all_code)}
        paths = {directory / name for directory in directories for name in names}
        # Before Python 3.14, Path.is_file raises on a name as long as a docstring.
        files = filter(os.path.isfile, paths)
        # A file may be too large to hash. A module's source is covered already.
        stats = [path.stat() for path in files if path.suffix != ".py"]
        # The files of /proc have the size 0, and a new time in each process.
        descriptions += sorted({f"{x.st_size} {x.st_size and x.st_mtime_ns}" for x in stats})
        if not stats and any(map(_reads_file, reachable)):
            descriptions.append(uuid.uuid4().hex)
    return descriptions


def _reads_file(code: CodeType) -> bool:
    readers = set(filter(_FILE_READERS.fullmatch, code.co_names))
    only_writes = any(mode in code.co_consts for mode in _WRITE_MODES)
    return bool(readers - {"open"} if only_writes else readers)
