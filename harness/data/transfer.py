"""Copying a stored data set into the cache of a machine that shares no disk with this one."""

import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from filelock import FileLock

from harness.data.store import (
    compute_content_key,
    get_cache_entry,
    is_intact_store,
    list_files,
    open_stored,
    report_write_errors,
)

CHUNK_BYTES = 2**23


def send(directory: Path, call_remote: Callable[..., Any]) -> Path:
    """The copy's directory on the machine where `call_remote(function, *arguments)` runs."""
    key = compute_content_key(open_stored(directory))
    if found := call_remote(_find_entry, key):
        return found
    for path in list_files(directory):
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                call_remote(_write_chunk, key, path.name, file.tell() - len(chunk), chunk)
    return call_remote(_install_draft, key)


def _find_entry(key: str) -> Path | None:
    return get_cache_entry(key) if is_intact_store(get_cache_entry(key)) else None


def _get_draft_path(key: str) -> Path:
    """All senders write the same bytes to the same offsets, so they can share one draft."""
    return get_cache_entry(key).with_suffix(".arriving")


def _write_chunk(key: str, name: str, offset: int, chunk: bytes) -> None:
    path = _get_draft_path(key) / name
    with report_write_errors(path.parent.parent):
        path.parent.mkdir(exist_ok=True)
        path.touch()
        with path.open("r+b") as file:
            file.seek(offset)
            file.write(chunk)


def _install_draft(key: str) -> Path:
    directory, draft = get_cache_entry(key), _get_draft_path(key)
    with report_write_errors(directory.parent), FileLock(directory.with_suffix(".lock")):
        try:
            if not is_intact_store(directory):
                open_stored(draft)  # checks the arrays against their digest
                shutil.rmtree(directory, ignore_errors=True)
                draft.rename(directory)
        finally:
            shutil.rmtree(draft, ignore_errors=True)
    return directory
