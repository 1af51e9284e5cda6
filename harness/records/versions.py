"""The versions that decide whether a stored record is still valid."""

import hashlib
import platform
from functools import cache
from importlib import import_module
from importlib.metadata import distribution, version
from pathlib import Path

# Raise it with any change that alters scores: to the training, the data pipeline, or a built-in
# method or layer. A test of golden losses fails until it is raised.
RESULTS_VERSION = 1

# Raise it with any change that alters time or memory, or how they are measured.
MEASUREMENT_VERSION = 1


def compute_source_digest(plugin_digest: str) -> str:
    """`Identity.source_digest`, given the digest of the plugins' own code."""
    text = f"{RESULTS_VERSION} {MEASUREMENT_VERSION} {get_torch_release()} {plugin_digest}"
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def get_torch_release() -> str:
    """Without the build tag, so that a caller with "+cpu" can use a cluster's GPUs."""
    return get_library_versions()["torch"].partition("+")[0]


@cache
def get_library_versions() -> dict[str, str]:
    libraries = ("gnn-harness", "torch", "numba", "numpy")
    return {"python": platform.python_version()} | {name: version(name) for name in libraries}


@cache
def get_builtin_packages() -> list[str]:
    """The import names of the harness and of its built-in plugins."""
    entry_points = distribution("gnn-harness").entry_points
    return sorted({entry.module.partition(".")[0] for entry in entry_points})


@cache
def get_harness_digest() -> str:
    """A digest of the built-in packages' source, as this process first read it."""
    roots = [root for name in get_builtin_packages() for root in import_module(name).__path__]
    paths = (path for root in roots for path in sorted(Path(root).rglob("*.py"), key=Path.as_posix))
    return hashlib.sha256(b"".join(map(Path.read_bytes, paths))).hexdigest()[:16]
