"""Which records still count after the code or the data has changed."""

import json
import logging
from collections import defaultdict
from collections.abc import Iterable
from operator import attrgetter

from harness.records.record import Identity, Record


def configuration(identity: Identity) -> tuple[object, ...]:
    """The identity without the seed and the digests: what one table row stands for."""
    requested = json.dumps([identity.settings, identity.protocol], sort_keys=True)
    return (*identity.section, identity.method, requested)


def partition_records(records: Iterable[Record]) -> tuple[list[Record], list[Record]]:
    """The current records and the superseded ones, each newest first."""
    current: list[Record] = []
    superseded: list[Record] = []
    data_digests: dict[str, str] = {}
    source_digests: dict[object, str] = {}
    seeds: set[object] = set()
    for record in sorted(records, key=lambda record: record.current_since, reverse=True):
        run, row = record.identity, configuration(record.identity)
        is_current = (
            data_digests.setdefault(run.dataset, run.data_digest) == run.data_digest
            and source_digests.setdefault(row, run.source_digest) == run.source_digest
            and (row, run.seed) not in seeds
        )
        if is_current:
            seeds.add((row, run.seed))
        (current if is_current else superseded).append(record)
    return current, superseded


def filter_current_records(records: Iterable[Record]) -> list[Record]:
    """The records that count, by data set, method and seed. The rest are named in a warning."""
    current, superseded = partition_records(records)
    data = {record.identity.dataset: record.identity.data_digest for record in current}
    dropped: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
    for run in (record.identity for record in superseded):
        changed = run.data_digest != data[run.dataset]
        reason = "the data set has changed since" if changed else "superseded by a later run"
        dropped[run.dataset, reason].append(run.method)
    for (dataset, reason), methods in sorted(dropped.items()):
        runs = f"{len(methods)} run{'s' * (len(methods) > 1)}"
        names = ", ".join(sorted(set(methods)))
        logging.getLogger("harness").warning(f"left out {runs} of {names} on {dataset}: {reason}")
    return sorted(current, key=attrgetter("identity.dataset", "identity.method", "identity.seed"))
