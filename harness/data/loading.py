"""Resolve a name, a directory or a PyG object to a Dataset."""

import hashlib
import os
from pathlib import Path
from typing import Any

from harness.data.dataset import Dataset
from harness.data.download import fetch_raw_files, get_data_root
from harness.data.published import PUBLISHED, Published
from harness.data.pyg import convert_pyg_graph
from harness.data.store import get_file_stamps, is_stored, load_or_build, open_stored
from harness.data.synthetic import SYNTHETIC, Synthetic, parse_fraction
from harness.errors import UsageError, create_unknown_name_error


def list_catalogue() -> dict[str, str]:
    """Return each data set's one-line description, by name."""
    entries: dict[str, Published | Synthetic] = {
        "demo": SYNTHETIC["demo"],
        **PUBLISHED,
        **SYNTHETIC,
    }
    return {name: entry.description for name, entry in entries.items()}


def check_source(source: Any) -> None:
    """Refuse what `load_dataset` does not know, without loading anything."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
        if find_catalogue_name(source) or is_stored(path):
            return
        if path.exists() or source != path.name:
            raise UsageError(f"{source} is not a directory written by `gnn-harness import`")
        raise create_unknown_name_error("data set", str(source), list_catalogue())
    # A PyG collection has an edge_index too, in which its graphs' ids collide.
    is_pyg_graph = hasattr(source, "edge_index") and hasattr(source, "node_stores")
    if not (isinstance(source, Dataset) or is_pyg_graph):
        raise UsageError(
            f"a {type(source).__name__} is not a data set; give a name, a directory, "
            "a PyG Data object, or the result of Dataset.from_arrays"
        )


def load_dataset(source: Any, data_dir: str | Path | None = None) -> Dataset:
    """Load a name from `catalogue`, a directory written by import, a Dataset or a PyG `Data`.

    A named data set is converted once, and memory-mapped from the cache afterwards.
    """
    check_source(source)
    if isinstance(source, Dataset):
        return source
    if not isinstance(source, str | os.PathLike):
        return convert_pyg_graph(source)
    if (name := find_catalogue_name(source)) is None:
        return open_stored(Path(source).expanduser())
    if name not in PUBLISHED:
        base_name, _, fraction = name.partition("@")
        generator = SYNTHETIC[base_name].scale(float(fraction or 1))
        return load_or_build(
            (name, generator, _hash_source_code()), lambda: generator.generate(name)
        )
    entry = PUBLISHED[name]
    directory = fetch_raw_files(get_data_root(data_dir), entry.folder, entry.downloads)
    stamps = get_file_stamps(
        directory / file for download in entry.downloads for file in download.files
    )
    code = _hash_source_code()
    return load_or_build((name, directory, stamps, code), lambda: entry.convert(name, directory))


def find_catalogue_name(source: Any) -> str | None:
    """Return the standard spelling of a built-in data set's name, or None for any other source.

    Only a plain string is a name, so `./cora` and a Path refer to a directory named cora.
    """
    if not isinstance(source, str):
        return None
    base_name, separator, suffix = source.lower().partition("@")
    name = next((name for name in list_catalogue() if name.lower() == base_name), None)
    if name is None or (source != name and is_stored(Path(source))):
        return None
    if not separator:
        return name
    fraction = parse_fraction(name, suffix)
    return name if fraction == 1 else f"{name}@{fraction:g}"


def _hash_source_code() -> str:
    """Hash the code that builds data sets, so that an upgrade invalidates their cache."""
    files = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(file.read_bytes() for file in files)).hexdigest()
