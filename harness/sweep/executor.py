"""The executor of `run`, `tune` and `audit`. It runs each spec in a fresh process."""

import logging
import os
import pickle
import pkgutil
import sys
from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from itertools import islice
from pathlib import Path
from time import sleep
from typing import Any, Protocol, Self

import cloudpickle

from harness.errors import UsageError
from harness.plugin.files import SnapshotFinder
from harness.plugin.source import SourceFile
from harness.records import Hardware, Status
from harness.records.versions import get_harness_digest
from harness.sweep.fingerprint import PluginCode
from harness.sweep.fork_server import ForkServer, ProcessFailure, WorkerLostError, idle_servers
from harness.sweep.machine import choose_hardware, describe_hardware, list_visible_gpus

type ProgressCallback = Callable[[float], None]

POLL_INTERVAL_S = 0.25
# A spec that loses this many workers is taken to be the cause.
MAX_ATTEMPTS = 3


class Spec[Result](Protocol):
    """A unit of work: a run, or the audit of one configuration."""

    @property
    def code(self) -> PluginCode: ...

    def bind_to_worker(self, hardware: Hardware, localize: Callable[[Path], Path]) -> Self:
        """`localize` maps a data set's directory to the worker's copy."""

    def execute(self, on_progress: ProgressCallback) -> Result: ...

    def create_failure(self, status: Status, message: str) -> Result: ...


class Worker(ABC):
    """Runs one spec at a time, from a thread of its own."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.progress = 0.0
        self.is_closed = False
        self.thread = ThreadPoolExecutor(1)

    @property
    @abstractmethod
    def hardware(self) -> Hardware: ...

    @abstractmethod
    def call(self, payload: bytes, timeout: float | None) -> bytes | ProcessFailure:
        """See `ForkServer.call`."""

    def localize_dataset(self, directory: Path) -> Path:
        return directory

    def execute(self, spec: Spec[Any], timeout: float | None) -> Any:
        spec = spec.bind_to_worker(self.hardware, self.localize_dataset)
        try:
            pickled = cloudpickle.dumps((spec.code.values, spec))
        except Exception as error:  # The objects' own pickling code runs here.
            return spec.create_failure("failed", f"it cannot be sent to a fresh process: {error}")
        function = partial(_execute_spec, get_harness_digest(), sys.path, spec.code.files, pickled)
        result = self.call(pickle.dumps(function), timeout)
        return pickle.loads(result) if isinstance(result, bytes) else spec.create_failure(*result)

    def close(self) -> None:
        self.is_closed = True
        self.thread.shutdown(wait=False)


class LocalWorker(Worker):
    def __init__(self, name: str, hardware: Hardware, server: ForkServer) -> None:
        super().__init__(name)
        self._hardware, self.server = hardware, server

    @property
    def hardware(self) -> Hardware:
        return self._hardware

    def call(self, payload: bytes, timeout: float | None) -> bytes | ProcessFailure:
        return self.server.call(payload, timeout, self._set_progress)

    def _set_progress(self, fraction: float) -> None:
        if self.is_closed:
            raise WorkerLostError
        self.progress = fraction


class Executor(ABC):
    """Schedules specs on workers, and stores nothing. Use it in a `with` block."""

    def __init__(self, timeout: float | None) -> None:
        self._timeout = timeout
        self._running: dict[Worker, tuple[Any, Future[Any]]] = {}

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @abstractmethod
    def poll_workers(self) -> list[Worker]:
        """The workers that can be used now."""

    @abstractmethod
    def close(self) -> None: ...

    def list_hardware(self) -> list[Hardware]:
        return [worker.hardware for worker in self.poll_workers()]

    def run[S: Spec[Any]](
        self, specs: Iterable[S], on_progress: Callable[[S, float], None] = lambda *_: None
    ) -> Iterator[tuple[S, Any]]:
        """Yields each spec with its result as it ends. It may be called any number of times.

        A spec is drawn only when a worker is free, so a generator can use the results so far.
        `on_progress` gets the completed fraction as a spec starts, and then several times a second.
        """
        source, queue, running = iter(specs), deque[S](), self._running
        losses: Counter[int] = Counter()

        def has_next() -> bool:
            queue.extend(islice(source, 0 if queue else 1))
            return bool(queue)

        while running or has_next():
            for worker in self.poll_workers():
                if worker not in running and has_next():
                    spec, worker.progress = queue.popleft(), 0
                    on_progress(spec, 0)
                    future = worker.thread.submit(worker.execute, spec, self._timeout)
                    running[worker] = spec, future
            if not running:
                sleep(POLL_INTERVAL_S)
            wait([future for _, future in running.values()], POLL_INTERVAL_S, FIRST_COMPLETED)
            for worker, (spec, future) in list(running.items()):
                if not future.done():
                    on_progress(spec, worker.progress)
                    continue
                del running[worker]
                if not isinstance(future.exception(), WorkerLostError):
                    yield spec, future.result()
                    continue
                losses[id(spec)] += 1
                if losses[id(spec)] < MAX_ATTEMPTS:
                    queue.append(spec)
                    logging.getLogger("harness").warning(f"Lost {worker.name}; its run restarts")
                else:
                    message = f"{MAX_ATTEMPTS} workers were lost while they ran it"
                    bound = spec.bind_to_worker(worker.hardware, Path)
                    yield spec, bound.create_failure("failed", message)


class LocalExecutor(Executor):
    """One fork server for each entry of `hardware`. With `gpus`, each sees one of them."""

    def __init__(
        self, hardware: list[Hardware], timeout: float | None, gpus: list[str] | None = None
    ) -> None:
        super().__init__(timeout)
        self._workers: list[LocalWorker] = []
        for index, entry in enumerate(hardware):
            server = ForkServer(
                entry.threads, {"CUDA_VISIBLE_DEVICES": gpus[index]} if gpus else {}
            )
            idle = idle_servers.pop((os.getpid(), Path.cwd()), None)
            server = idle if idle and idle.environment == server.environment else server
            self._workers.append(LocalWorker(f"worker {index + 1}", entry, server))

    def poll_workers(self) -> list[Worker]:
        return list(self._workers)

    def close(self) -> None:
        for worker in self._workers:
            worker.close()
            if len(self._workers) > 1 or self._running:
                worker.server.close()
            else:
                idle_servers.clear()
                idle_servers[os.getpid(), Path.cwd()] = worker.server


def open_executor(
    *,
    workers: int | None = None,
    scheduler: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    timeout: float | None = None,
) -> Executor:
    """Validates the options. No process starts until the executor is first used."""
    if timeout is not None and not timeout > 0:
        raise UsageError(f"timeout={timeout} is impossible; it must be above 0")
    for name, count in ("workers", workers), ("threads", threads):
        if count is not None and count < 1:
            raise UsageError(f"{name}={count} is impossible; the least is 1")
    if scheduler is not None:
        if workers is not None:
            raise UsageError("give workers or scheduler, not both: a scheduler has its own workers")
        if not scheduler:
            raise UsageError("the scheduler's address is empty; it looks like tcp://HOST:8786")
        if find_spec("distributed") is None:
            raise UsageError("a scheduler needs Dask: pip install 'dask[distributed]'")
        from harness.sweep.cluster import ClusterExecutor

        return ClusterExecutor(scheduler, device, threads, timeout)
    hardware = choose_hardware(device, threads)
    if workers is None or workers == 1:
        return LocalExecutor([hardware], timeout)
    gpus = list_visible_gpus() if hardware.device == "cuda" else []
    if 0 < len(gpus) < workers:
        raise UsageError(f"workers={workers} needs as many GPUs, and there are {len(gpus)}")
    threads = threads or max(hardware.threads // workers, 1)
    described = [describe_hardware(hardware.device, threads, index) for index in range(workers)]
    return LocalExecutor([replace(entry, shared=True) for entry in described], timeout, gpus)


def _execute_spec(
    harness_digest: str,
    import_path: list[str],
    files: dict[str, SourceFile],
    pickled: bytes,
    on_progress: ProgressCallback,
) -> Any:
    """In the fresh process: restores the caller's plugin code, then executes the spec."""
    if harness_digest != get_harness_digest():
        raise UsageError("gnn-harness has changed on disk since it was imported; start again")
    sys.path += [directory for directory in import_path if directory not in sys.path]
    sys.meta_path.insert(0, SnapshotFinder(files))
    values, spec = pickle.loads(pickled)
    for (owner_name, name), value in values.items():
        with suppress(AttributeError):  # A class that its module does not bind by name.
            owner = pkgutil.resolve_name(owner_name)
            if repr(getattr(owner, name, ...)) != repr(value):
                setattr(owner, name, value)
    return spec.execute(on_progress)
