"""Locate a published data set's raw files, and download the missing ones."""

import json
import os
import shutil
import tarfile
import zipfile
import zlib
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import platformdirs

from harness.data.disk import get_cache_directory
from harness.data.progress import print_progress
from harness.errors import UsageError

# What the readers and decompressors raise for a truncated or corrupt file.
FORMAT_ERRORS = (
    ValueError,
    LookupError,
    EOFError,
    zipfile.BadZipFile,
    tarfile.TarError,
    zlib.error,
)


@dataclass(frozen=True)
class Download:
    """One URL and the raw files that the reader needs from it.

    Attributes:
        files: Paths relative to the data set's directory.
        unpack_to: The subdirectory that receives an archive's contents.
        fallbacks: Other directories that may hold `files`, absolute or relative to the data root.
    """

    url: str
    files: tuple[str, ...]
    sha256: str | None = None
    is_pickle: bool = False
    unpack_to: str = ""
    fallbacks: tuple[str, ...] = ()

    @property
    def is_archive(self) -> bool:
        return self.url.endswith((".zip", ".tar.gz"))


def get_data_root(data_dir: str | Path | None) -> Path:
    root = data_dir or os.environ.get("GNN_HARNESS_DATA")
    return Path(root or platformdirs.user_data_dir("gnn-harness")).expanduser().resolve()


def fetch_raw_files(root: Path, relative: str, downloads: tuple[Download, ...]) -> Path:
    """Return a directory that holds all files of `downloads`, downloading them if necessary."""
    directory = _choose_directory(root, relative, downloads)
    for download in _list_missing(directory, downloads):
        try:
            _download_files(download, directory)
        except (OSError, *FORMAT_ERRORS) as error:
            action = "unpack it to give" if download.is_archive else "save it as"
            num_others = len(_list_missing(directory, downloads)) - 1
            raise UsageError(
                f"cannot download {download.url} ({_describe_error(error)}); fetch it yourself "
                f"and {action} {', '.join(download.files)} in {root / relative}"
                + (f" ({num_others} more files are missing there)" if num_others > 0 else "")
            ) from error
    return directory


def is_downloaded(root: Path, relative: str, downloads: tuple[Download, ...]) -> bool:
    return not _list_missing(_choose_directory(root, relative, downloads), downloads)


def verify_pickles(directory: Path, downloads: tuple[Download, ...]) -> None:
    """Unpickling runs code, so a pickle must match the publisher's checksum."""
    for download in downloads:
        path = directory / download.files[0]
        if download.is_pickle and not _is_intact(path, download.sha256):
            raise UsageError(
                f"{path} fails its checksum and is not read; "
                f"delete it, or replace it with {download.url}"
            )


def find_corrupt_files(directory: Path, downloads: tuple[Download, ...]) -> list[Path]:
    return [
        directory / file
        for download in downloads
        for file in download.files
        if not _is_intact(directory / file, None if download.is_archive else download.sha256)
    ]


def _choose_directory(root: Path, relative: str, downloads: tuple[Download, ...]) -> Path:
    """Return the first complete directory, or else the one to download into."""
    directory, cache_directory = root / relative, get_cache_directory() / "raw" / relative
    fallbacks = (root / fallback for download in downloads for fallback in download.fallbacks)
    for candidate in (directory, *fallbacks):
        if not _list_missing(candidate, downloads):
            return candidate
    existing_parent = next(path for path in (directory, *directory.parents) if path.exists())
    return directory if os.access(existing_parent, os.W_OK) else cache_directory


def _list_missing(directory: Path, downloads: tuple[Download, ...]) -> list[Download]:
    return [d for d in downloads if not all((directory / file).is_file() for file in d.files)]


def _describe_error(error: Exception) -> str:
    if (response := getattr(error, "response", None)) is not None:
        return f"HTTP {response.status_code}"
    if isinstance(error, (*FORMAT_ERRORS, shutil.ReadError)):
        return "it arrived damaged"
    return getattr(error, "strerror", None) or "the connection failed"


def _download_files(download: Download, directory: Path) -> None:
    """Files get their final paths only after verification. Existing files are kept."""
    import pooch

    directory.mkdir(parents=True, exist_ok=True)
    print_progress(f"Downloading {download.url}")
    with TemporaryDirectory(dir=directory, prefix=".downloading-") as temporary:
        path = Path(
            temporary, Path(download.url if download.is_archive else download.files[0]).name
        )
        pooch.HTTPDownloader(progressbar=True, chunk_size=2**20)(download.url, str(path), None)
        if not _is_intact(path, download.sha256):
            raise ValueError(f"{path.name} is corrupt")
        sources = (
            _unpack_archive(path, download) if download.is_archive else {download.files[0]: path}
        )
        # The required files move last, so an interrupted move leaves the download incomplete.
        for file in sorted(sources, key=lambda file: file in download.files):
            if not (directory / file).exists():
                (directory / file).parent.mkdir(parents=True, exist_ok=True)
                sources[file].replace(directory / file)


def _unpack_archive(archive: Path, download: Download) -> dict[str, Path]:
    """Map final paths to unpacked files. All are kept, since PyG and OGB share the directory."""
    root = archive.with_name("unpacked")
    options: dict[str, Any] = {} if archive.suffix == ".zip" else {"filter": "data"}
    shutil.unpack_archive(archive, root, **options)
    # Publishers may wrap the files in a directory, which the first file's path reveals.
    first_file = Path(download.files[0]).relative_to(download.unpack_to)
    if match := next(root.rglob(first_file.as_posix()), None):
        root = match.parents[len(first_file.parts) - 1]
    paths = (path for path in root.rglob("*") if path.is_file())
    sources = {Path(download.unpack_to, path.relative_to(root)).as_posix(): path for path in paths}
    if missing := set(download.files) - set(sources):
        raise ValueError(f"{archive.name} lacks {sorted(missing)}")
    return sources


def _is_intact(path: Path, sha256: str | None) -> bool:
    """Compare the checksum if it is known. Otherwise check that the file parses."""
    import pandas as pd
    import pooch

    if sha256:
        return pooch.file_hash(str(path)) == sha256
    try:
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix == ".npy":
            np.load(path, mmap_mode="r")
        elif path.suffix == ".npz":
            with zipfile.ZipFile(path) as archive:
                return archive.testzip() is None
        elif path.name.endswith(".csv.gz"):
            pd.read_csv(path, header=None, dtype=np.float32)
    except (OSError, *FORMAT_ERRORS):
        return False
    return True
