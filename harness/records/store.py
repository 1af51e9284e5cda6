"""A directory of records, one file a run."""

import gc
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from datetime import datetime, timedelta
from itertools import zip_longest
from pathlib import Path
from typing import IO

from harness.errors import UsageError
from harness.records.atomic import write_atomically
from harness.records.record import Identity, Record, get_timestamp
from harness.records.serialization import decode_record, encode_record
from harness.records.supersession import filter_current_records, partition_records

_RESERVE_BYTES = 2**18


class Store:
    """The records under `directory`/records. Several processes may share one directory."""

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        self.directory = Path(directory)
        self._records_directory = self.directory / "records"
        self._reserve: IO[bytes] | None = None

    def check_writable(self) -> None:
        """Create the directory, and fail now, not after the first run, if it takes no files."""
        with self._translate_errors():
            self._records_directory.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryFile(dir=self._records_directory, buffering=0) as probe:
                probe.write(b"\n")

    @contextmanager
    def reserve_space(self) -> Iterator[None]:
        """Reserve some disk space, so that the run that meets a full disk is still recorded."""
        with self._translate_errors():
            file = tempfile.TemporaryFile(dir=self._records_directory, buffering=0)  # noqa: SIM115
        with file:
            with suppress(OSError):
                if file.write(os.urandom(_RESERVE_BYTES)) == _RESERVE_BYTES:
                    self._reserve = file
            if self._reserve is None:  # The little space that is left goes to the records.
                file.close()
            yield
        self._reserve = None

    def save(self, record: Record) -> None:
        """Write the record atomically. A failure never replaces a finished run."""
        with self._translate_errors():
            try:
                self._write_record(record)
            except OSError:
                if self._reserve is not None:
                    self._reserve.close()
                    self._write_record(record)
                raise

    def find(self, identity: Identity) -> Record | None:
        """The stored outcome of this run, or None to run it. Nothing is written."""
        record = _read_record(self._get_path(identity))
        if record is None or record.status == "failed" or record.identity.key != identity.key:
            return None
        return record

    def make_current(self, records: Sequence[Record], tunings: Sequence[str] = ()) -> list[Record]:
        """Let stored records count again if they were superseded.

        `tunings` names, for each, a search that has since chosen its settings.
        """
        directories = {
            _sanitize_name(name) for name in {record.identity.dataset for record in records}
        }
        known_files = {_get_file_name(record.identity) for record in records}
        paths = (
            p for name in directories for p in self._list_paths(name) if p.name not in known_files
        )
        candidates = [
            *records,
            *(replace(found, result=None) for found in map(_read_record, paths) if found),
        ]
        current = {(r.identity.key, r.current_since) for r in partition_records(candidates)[0]}
        # Another machine's clock may be ahead of this one.
        latest = datetime.fromisoformat(
            max((r.current_since for r in candidates), default=get_timestamp())
        )
        since = max(
            get_timestamp(), (latest + timedelta(microseconds=1)).isoformat(timespec="microseconds")
        )
        renewed = []
        for stored, tuning in zip_longest(records, tunings):
            record = stored
            if (record.identity.key, record.current_since) not in current:
                record = replace(record, current_since=since)
            if tuning and tuning != record.tuning:
                record = replace(record, tuning=tuning)
            if record is not stored:
                self.save(record)
            renewed.append(record)
        return renewed

    def load(self) -> list[Record]:
        """The current records. Damaged and superseded ones are named in warnings."""
        if not self.directory.is_dir():
            raise UsageError(f"there is no directory {self.directory}")
        records = []
        with pause_garbage_collection():
            for path in self._list_paths("*"):
                if record := _read_record(path):
                    records.append(record)
                else:
                    logging.getLogger("harness").warning(f"left out the damaged record {path}")
            if records:
                return filter_current_records(records)
        raise UsageError(
            f"no records in {self.directory}; "
            f"make some with: gnn-harness run --out {self.directory}"
        )

    def list_superseded_keys(self) -> set[str]:
        with pause_garbage_collection():
            current, superseded = partition_records(
                filter(None, map(_read_record, self._list_paths("*")))
            )
        return {r.identity.key for r in superseded} - {r.identity.key for r in current}

    def _write_record(self, record: Record) -> None:
        path = self._get_path(record.identity)
        if record.status == "ok" or not ((stored := _read_record(path)) and stored.status == "ok"):
            path.parent.mkdir(parents=True, exist_ok=True)
            write_atomically(path, encode_record(record))

    def _list_paths(self, dataset: str) -> list[Path]:
        return sorted(self._records_directory.glob(f"{dataset}/*.json"), key=str)

    def _get_path(self, identity: Identity) -> Path:
        return self._records_directory.joinpath(
            _sanitize_name(identity.dataset), _get_file_name(identity)
        )

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"cannot write records to {self.directory}: {error.strerror}"
            ) from error


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Records hold no cycles, and the collector would walk their curves again and again."""
    enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if enabled:
            gc.enable()


def _get_file_name(identity: Identity) -> str:
    return f"{_sanitize_name(identity.method)}-{identity.seed}-{identity.key}.json"


def _sanitize_name(name: str) -> str:
    return re.sub(r"[^A-Za-z0-9-]", "_", name)[:64] or "_"


def _read_record(path: Path) -> Record | None:
    try:
        return decode_record(path.read_bytes())
    except OSError:
        return None
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
