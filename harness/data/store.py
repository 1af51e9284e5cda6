"""Data sets on disk: a directory of .npy files and one JSON file, opened by memory-mapping."""

import glob
import hashlib
import json
import mmap
import os
import shutil
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from weakref import WeakKeyDictionary

import numpy as np
import scipy.sparse as sp
from filelock import FileLock
from numpy.lib import format as npy_format

from harness.data.cleaning import PARTS
from harness.data.columns import parse_columns
from harness.data.dataset import Dataset, Split
from harness.data.disk import MAX_CONVERSION_BYTES, advise_huge_pages, get_cache_directory, use_disk
from harness.data.link_split import LINK_ARRAYS, LinkSplit
from harness.errors import UsageError

FORMAT = 2
MANIFEST = "dataset.json"
DESCRIPTION = ("name", "num_classes", "metric", "inductive", "synthetic", "class_names")
OPTIONAL_ARRAYS = ("node_ids", "source_cells")  # They change no result, so no digest has them.
_MAP_NORESERVE = getattr(mmap, "MAP_NORESERVE", 0x4000)  # Python names it from 3.13 on.

_source_directories: WeakKeyDictionary[Dataset, Path] = WeakKeyDictionary()


def is_stored(directory: Path) -> bool:
    return (directory / MANIFEST).is_file()


def is_intact_store(directory: Path) -> bool:
    try:
        open_stored(directory)
    except UsageError:
        return False
    return True


def compute_content_key(dataset: Dataset) -> str:
    """Names a data set's directory in the cache of any machine."""
    key = hashlib.sha256(json.dumps(_build_manifest(dataset)).encode())
    for array in _get_optional_arrays(dataset).values():
        key.update(array.tobytes())
    return key.hexdigest()


def store_dataset(dataset: Dataset) -> Path:
    """A directory that holds `dataset`: the one that it was opened from, or one in the cache."""
    with suppress(KeyError, UsageError):  # Its directory may have been replaced or removed since.
        if open_stored(_source_directories[dataset]).digest == dataset.digest:
            return _source_directories[dataset]
    directory = get_cache_entry(compute_content_key(dataset))
    with report_write_errors(directory.parent), FileLock(directory.with_suffix(".lock")):
        if not is_intact_store(directory):
            shutil.rmtree(directory, ignore_errors=True)
            write_stored(dataset, directory)
    return directory


def load_or_build(recipe: object, build: Callable[[], Dataset]) -> Dataset:
    """What `build` returns, built once for each `recipe` and again if its directory is damaged."""
    pointer = get_cache_entry(hashlib.sha256(repr(recipe).encode()).hexdigest()).with_suffix(".txt")
    with ExitStack() as stack:
        with report_write_errors(pointer.parent):
            stack.enter_context(FileLock(pointer.with_suffix(".lock")))
        with suppress(OSError, ValueError):
            return open_stored(pointer.with_name(pointer.read_text()))
        with use_disk(MAX_CONVERSION_BYTES):
            directory = store_dataset(build())
        with report_write_errors(pointer.parent):
            pointer.write_text(directory.name)
        return open_stored(directory)


@contextmanager
def report_write_errors(cache: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        reason = error.strerror or error
        raise UsageError(
            f"cannot write to the cache {cache}: {reason}; free space, or set GNN_HARNESS_CACHE"
        ) from error


def list_files(directory: Path) -> list[Path]:
    """A stored data set's arrays, and then its manifest."""
    arrays = [directory / f"{name}.npy" for name in _read_manifest(directory)["arrays"]]
    return [*arrays, directory / MANIFEST]


def check_replaceable(directory: Path) -> None:
    """Refuse a directory that holds anything but a stored data set, which writing would delete."""
    if not directory.exists():
        return
    try:
        own = {file.name for file in list_files(directory)}
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        own = set()
    if (
        directory.is_file()
        or directory == Path.cwd()
        or {file.name for file in directory.iterdir()} - own
    ):
        raise UsageError(
            f"{directory} is in use; give a new directory, or one with an earlier import"
        )


def write_stored(dataset: Dataset, directory: Path) -> None:
    """Write all or nothing. `directory` must be absent, empty, or a stored data set to replace."""
    arrays = dataset.arrays() | _get_optional_arrays(dataset)
    manifest = _build_manifest(dataset) | {"arrays": list(arrays)}
    directory.parent.mkdir(parents=True, exist_ok=True)
    recover_interrupted_writes(directory)
    with (
        TemporaryDirectory(dir=directory.parent, prefix=_get_scratch_prefix(directory)) as scratch,
        FileLock(Path(scratch, "lock")),
    ):
        draft, backup = Path(scratch, "new"), Path(scratch, "old")
        draft.mkdir()
        for name, array in arrays.items():
            _write_array(draft / f"{name}.npy", array)
        (draft / MANIFEST).write_text(json.dumps(manifest, indent=1))
        open_stored(draft)  # Compares the written arrays with their digest.
        try:
            if directory.exists():
                _sync_files(list_files(draft))
                directory.rename(backup)
            draft.rename(directory)
        finally:
            if backup.exists() and not directory.exists():
                backup.rename(directory)


def recover_interrupted_writes(directory: Path) -> None:
    """Remove the scratch directories of killed writers, and undo a half-finished swap."""
    for scratch in directory.parent.glob(glob.escape(_get_scratch_prefix(directory)) + "[!-]" * 8):
        # A running writer holds the lock, and Timeout is an OSError.
        with suppress(OSError):
            with FileLock(scratch / "lock", blocking=False):
                if (scratch / "old").exists() and not directory.exists():
                    (scratch / "old").rename(directory)
            shutil.rmtree(scratch)


def _get_scratch_prefix(directory: Path) -> str:
    return f".writing-{directory.name[:60]}-"


def _write_array(path: Path, array: np.ndarray) -> None:
    """`np.save` reports a failed write without its cause, or not at all."""
    array = np.ascontiguousarray(array)
    with path.open("wb") as file:
        npy_format.write_array_header_1_0(file, npy_format.header_data_from_array_1_0(array))
        file.write(array.ravel().view(np.uint8).data)


def _sync_files(paths: list[Path]) -> None:
    for path in paths:
        with path.open("r+b") as file:
            os.fsync(file)


def _get_optional_arrays(dataset: Dataset) -> dict[str, np.ndarray]:
    return {name: a for name in OPTIONAL_ARRAYS if (a := getattr(dataset, name)) is not None}


def open_stored(directory: str | Path) -> Dataset:
    """Map a stored data set, copy-on-write, so that the files never change."""
    directory = Path(directory).resolve()
    try:
        manifest = _read_manifest(directory)
        if (version := manifest["format"]) > FORMAT:
            raise ValueError(f"its format is {version}, and this version reads up to {FORMAT}")
        manifest.setdefault("array_digest", manifest["digest"])  # In format 1 they are equal.
        files = list_files(directory)
        marker = _get_validation_marker(files)
        arrays = {file.stem: _map_array(file) for file in files[:-1]}
        dataset = _build_dataset(manifest, arrays)
        if not os.access(marker, os.F_OK):
            if dataset.array_digest != manifest["array_digest"]:
                raise ValueError("its arrays were changed")
            with suppress(OSError):  # Without a marker, it is only hashed again.
                marker.parent.mkdir(parents=True, exist_ok=True)
                marker.touch()
        vars(dataset).update({key: manifest[key] for key in ("digest", "array_digest")})
    except (OSError, ValueError, EOFError, KeyError, TypeError, RecursionError) as error:
        raise UsageError(f"cannot open the data set in {directory}: {error}") from error
    _source_directories[dataset] = directory
    return dataset


def _map_array(path: Path) -> np.ndarray:
    """Map it copy-on-write. By default Linux refuses that for a file larger than its memory."""
    if sys.platform != "linux":
        return np.asarray(np.load(path, mmap_mode="c"))
    layout = np.load(path, mmap_mode="r")
    with path.open("rb") as file:
        mapping = mmap.mmap(file.fileno(), 0, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)
    advise_huge_pages(mapping)
    return np.ndarray(layout.shape, layout.dtype, mapping, layout.offset, layout.strides)


def get_file_stamps(files: Iterable[Path]) -> list[tuple[int, ...]]:
    """The change time moves on every write, even one that restores the size and the date."""
    stats = map(Path.stat, files)
    return [(stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]


def _get_validation_marker(files: list[Path]) -> Path:
    """Exists once these very files have been found to match their digest."""
    return (
        get_cache_directory()
        / "checked"
        / hashlib.sha256(repr(get_file_stamps(files)).encode()).hexdigest()[:24]
    )


def get_cache_entry(key: str) -> Path:
    directory = get_cache_directory() / "datasets"
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
    if not os.access(directory, os.W_OK):
        raise UsageError(f"cannot write to the cache {directory}; set GNN_HARNESS_CACHE")
    return directory / key[:24]


def _read_manifest(directory: Path) -> dict:
    return json.loads((directory / MANIFEST).read_text())


def _build_manifest(dataset: Dataset) -> dict[str, object]:
    return {
        "format": FORMAT,
        "digest": dataset.digest,
        "array_digest": dataset.array_digest,
        "is_published": dataset.is_published,
        "num_features": int(dataset.features.shape[1]),
        "num_splits": len(dataset.public_splits),
        "columns": list(map(asdict, dataset.columns)),
        **{field: getattr(dataset, field) for field in DESCRIPTION},
    }


def _build_dataset(manifest: dict, arrays: dict[str, np.ndarray]) -> Dataset:
    features = arrays.get("features")
    if features is None:
        features = sp.csr_array(
            tuple(arrays[f"features_{part}"] for part in ("data", "indices", "indptr")),
            shape=(len(arrays["labels"]), manifest["num_features"]),
        )
    splits = [
        Split(*(arrays[f"{part}_{number}"] for part in PARTS))
        for number in range(manifest["num_splits"])
    ]
    description = {field: manifest[field] for field in DESCRIPTION}
    description["class_names"] = tuple(description["class_names"])
    return Dataset(
        indptr=arrays["indptr"],
        indices=arrays["indices"],
        features=features,
        labels=arrays["labels"],
        public=splits[0] if splits else None,
        more_public=tuple(splits[1:]),
        is_published=manifest.get("is_published", False),
        first_copy=arrays.get("first_copy"),
        node_ids=arrays.get("node_ids"),
        source_cells=arrays.get("source_cells"),
        link_split=LinkSplit(*(arrays[k] for k in LINK_ARRAYS)) if "test_pos" in arrays else None,
        columns=parse_columns(manifest.get("columns", ())),
        **description,
    )
