"""Running the specs whose records an output directory lacks, and storing the results."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

from harness.errors import UsageError
from harness.records import Hardware, Identity, Record, Store
from harness.records.atomic import write_atomically
from harness.records.store import pause_garbage_collection
from harness.sweep.executor import Executor, open_executor
from harness.sweep.job import RunSpec
from harness.sweep.machine import choose_hardware
from harness.sweep.progress import ProgressDisplay
from harness.sweep.torchrun import get_torchrun_world_size
from harness.training.saved_model import SUFFIX, read_model


@dataclass(frozen=True)
class RunOptions:
    """Where and how runs happen. An experiment file holds none of this.

    Attributes:
        workers: Run this many at once, on this machine.
        scheduler: The address of a Dask scheduler, whose workers do the runs.
        timeout: The seconds that one run may take.
        rank_timeout: The seconds that one of a run's ranks waits for another.
        retry: Repeat the runs that ended as OOM, timeout or diverged, or met CPU contention.
            Failed runs are always repeated.
        save_model: Keep each run's best weights in `out`/models. A run without them is repeated.
    """

    out: str | Path = "runs"
    data_dir: str | Path | None = None
    device: str = "auto"
    threads: int | None = None
    workers: int | None = None
    scheduler: str | None = None
    timeout: float | None = None
    rank_timeout: float | None = None
    retry: bool = False
    save_model: bool = False
    progress: bool = True

    def __post_init__(self) -> None:
        if self.rank_timeout is not None and not self.rank_timeout > 0:
            raise UsageError(f"rank_timeout={self.rank_timeout} is impossible; it must be above 0")

    @classmethod
    def split_keywords(cls, keywords: dict[str, Any]) -> tuple[Self, dict[str, Any]]:
        """The options among the keywords, and the remaining keywords."""
        names = {field.name for field in fields(cls)}
        remaining = {name: value for name, value in keywords.items() if name not in names}
        return cls(**{name: keywords[name] for name in names & keywords.keys()}), remaining

    @cached_property
    def hardware(self) -> Hardware:
        """For creating specs. The worker that gets a spec replaces it with its own."""
        if self.scheduler:  # The caller need not have the workers' GPUs or cores.
            device = "cuda" if self.device == "cuda" else "cpu"
            return replace(choose_hardware("cpu", None), device=device)
        return choose_hardware(self.device, self.threads)

    def open_executor(self) -> Executor:
        if get_torchrun_world_size():
            raise UsageError("only `run` works under torchrun, and without --dry-run")
        names = "workers", "scheduler", "device", "threads", "timeout"
        return open_executor(**{name: getattr(self, name) for name in names})


class ModelStore:
    """The saved models under `directory`/models, one file a run."""

    def __init__(self, directory: str | Path) -> None:
        self.directory = Path(directory, "models")

    def check_writable(self) -> None:
        with self._translate_errors():
            self.directory.mkdir(exist_ok=True)

    def has_model(self, identity: Identity) -> bool:
        try:
            read_model(self._get_path(identity))
        except UsageError:  # Missing or damaged.
            return False
        return True

    def save(self, identity: Identity, model: bytes) -> None:
        with self._translate_errors():
            write_atomically(self._get_path(identity), model)

    def _get_path(self, identity: Identity) -> Path:
        return self.directory / f"{identity.method}-{identity.seed}-{identity.key}{SUFFIX}"

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise UsageError(
                f"cannot write models to {self.directory}: {error.strerror}"
            ) from error


def run_specs(
    specs: Sequence[RunSpec], options: RunOptions, executor: Executor | None = None
) -> list[Record]:
    """Each spec's record, from `options.out` or from a new run. It closes `executor`."""
    store = Store(options.out)
    models = ModelStore(options.out) if options.save_model else None
    unique = {spec.identity.key: spec for spec in specs}
    with executor or options.open_executor() as executor:
        store.check_writable()
        if models:
            models.check_writable()
        hardware = executor.list_hardware()
        records = _load_reusable_records(unique, store, hardware, options.retry)
        pending = [spec for key, spec in unique.items() if not _is_done(records.get(key), models)]
        if models:
            pending = [replace(spec, method_digest=spec.code.digest) for spec in pending]

        def filter_pending_specs() -> Iterator[RunSpec]:
            for spec in pending:
                # Another sweep on the same directory may have finished it in the meantime.
                record = _find_record(spec, store, hardware, options.retry)
                if spec.unsupported_reason:
                    bound = spec.bind_to_worker(hardware[0], Path)
                    store.save(record := bound.create_record("n/a", spec.unsupported_reason))
                if record and _is_done(record, models):
                    records[spec.identity.key] = record
                    display.finish_run(spec, record)
                else:
                    yield replace(spec, rank_timeout_s=options.rank_timeout or spec.rank_timeout_s)

        with store.reserve_space(), ProgressDisplay(len(pending), options.progress) as display:
            if reused_count := len(unique) - len(pending):
                display.print_line(
                    f"{reused_count} of {len(unique)} runs are already in {options.out}"
                )
            for spec, (record, model) in executor.run(filter_pending_specs(), display.update_run):
                key = spec.identity.key
                if key not in records or not _has_same_scores(records[key], record):
                    store.save(record)
                    records[key] = record
                if models and model:
                    models.save(records[key].identity, model)
                display.finish_run(spec, record)
            if models:
                count = sum(models.has_model(record.identity) for record in records.values())
                display.print_line(
                    f"Models of {count} of {len(unique)} runs are in {models.directory}"
                )
    return [records[spec.identity.key] for spec in specs]


def find_finished_runs(specs: Sequence[RunSpec], options: RunOptions) -> list[Record | None]:
    """For each spec, the record that `run_specs` would reuse, or None. Nothing is written."""
    with options.open_executor() as executor:
        hardware = executor.list_hardware()
    store, models = Store(options.out), ModelStore(options.out) if options.save_model else None
    records = [_find_record(spec, store, hardware, options.retry) for spec in specs]
    return [record if _is_done(record, models) else None for record in records]


@pause_garbage_collection()
def _load_reusable_records(
    specs: dict[str, RunSpec], store: Store, hardware: list[Hardware], retry: bool
) -> dict[str, Record]:
    found = {key: _find_record(spec, store, hardware, retry) for key, spec in specs.items()}
    records = {key: record for key, record in found.items() if record}
    tunings = [specs[key].tuning for key in records]
    return dict(zip(records, store.make_current(list(records.values()), tunings), strict=True))


def _find_record(
    spec: RunSpec, store: Store, hardware: list[Hardware], retry: bool
) -> Record | None:
    """The spec's record on any of the workers' hardware. A success comes before a failure."""
    found = [store.find(replace(spec.identity, hardware=h)) for h in dict.fromkeys(hardware)]
    usable = [record for record in found if record and not (retry and _is_retryable(record))]
    return min(usable, key=lambda record: record.status != "ok", default=None)


def _is_retryable(record: Record) -> bool:
    return bool(record.result.cpu_contention) if record.result else record.status != "n/a"


def _is_done(record: Record | None, models: ModelStore | None) -> bool:
    if record is None:
        return False
    return models is None or record.status != "ok" or models.has_model(record.identity)


def _has_same_scores(stored: Record, repeated: Record) -> bool:
    """A run that is repeated for its model keeps its record, unless the scores differ."""
    if stored.result is None:
        return False
    old, new = stored.result, repeated.result or stored.result
    return (old.valid_score, old.test_score) == (new.valid_score, new.test_score)
