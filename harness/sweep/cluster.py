"""The executor for the workers of a Dask scheduler. They may join and leave during a sweep."""

import logging
import pickle
import threading
from collections import Counter, defaultdict
from collections.abc import Callable
from concurrent.futures import CancelledError
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from pkgutil import resolve_name
from time import sleep
from typing import Any

from distributed import Client, KilledWorker
from distributed.client import ClosedClientError
from distributed.comm import get_address_host

from harness.data import transfer
from harness.errors import UsageError
from harness.plugin.source import format_error
from harness.records import Hardware
from harness.records.versions import get_harness_digest, get_torch_release
from harness.sweep import cluster_tasks
from harness.sweep.executor import POLL_INTERVAL_S, Executor, ProgressCallback, Worker
from harness.sweep.fork_server import ProcessFailure, WorkerLostError
from harness.sweep.machine import choose_hardware

_CONNECT_TIMEOUT_S = 10

_logger = logging.getLogger("harness")


@dataclass
class Host:
    # The most workers that it has had. It does not decrease, since a lost worker may return.
    worker_count: int = 0
    transfer_lock: threading.Lock = field(default_factory=threading.Lock)


class RemoteWorker(Worker):
    def __init__(
        self, client: Client, address: str, host: Host, device: str, threads: int | None
    ) -> None:
        super().__init__(f"the worker {address}")
        self._client, self._address, self._host = client, address, host
        self._datasets: dict[Path, Path] = {}
        self.is_rejected = False
        self.handshake = self.thread.submit(self._query_hardware, device, threads)

    @property
    def hardware(self) -> Hardware:
        return replace(self.handshake.result(), shared=self._host.worker_count > 1)

    def call(self, payload: bytes, timeout: float | None) -> bytes | ProcessFailure:
        task, topic = cluster_tasks.call_fork_server, self._client.id
        return self._run_task(task, self._server, payload, timeout, topic)

    def localize_dataset(self, directory: Path) -> Path:
        if directory not in self._datasets:
            with self._host.transfer_lock:  # The host's other workers then find it in their cache.
                self._datasets[directory] = transfer.send(directory, self._run_task)
        return self._datasets[directory]

    def _query_hardware(self, device: str, threads: int | None) -> Hardware:
        try:  # By name, since a task that a worker cannot unpickle ends that worker.
            self._run_task(resolve_name, f"{cluster_tasks.__name__}:create_fork_server")
        except (ImportError, AttributeError) as error:
            raise UsageError(f"{cluster_tasks.MISMATCH} ({error})") from None
        arguments = get_harness_digest(), get_torch_release(), threads, self._host.worker_count
        self._server = self._submit_task(cluster_tasks.create_fork_server, *arguments)
        threads = self._run_task(cluster_tasks.get_thread_count, self._server)
        # In a fresh process, since the fork server must not touch the GPU.
        result = self.call(pickle.dumps(partial(_choose_hardware, device, threads)), None)
        if isinstance(result, ProcessFailure):
            raise UsageError(result.message)
        return pickle.loads(result)

    def _submit_task(self, function: Callable[..., Any], *arguments: Any) -> Any:
        return self._client.submit(function, *arguments, workers=[self._address], pure=False)

    def _run_task(self, function: Callable[..., Any], *arguments: Any) -> Any:
        with suppress(KilledWorker, InterruptedError, CancelledError, ClosedClientError):
            future = self._submit_task(function, *arguments)
            while not self.is_closed:  # Dask would wait for ever for a worker that has left.
                with suppress(TimeoutError):
                    return future.result(timeout=0.5)
        self.is_closed = True
        raise WorkerLostError


class ClusterExecutor(Executor):
    def __init__(
        self, address: str, device: str, threads: int | None, timeout: float | None
    ) -> None:
        super().__init__(timeout)
        self._address, self._device, self._threads = address, device, threads
        self._workers: dict[str, RemoteWorker] = {}
        self._hosts: defaultdict[str, Host] = defaultdict(Host)
        self._cleanup = ExitStack()
        self._is_waiting = False

    def list_hardware(self) -> list[Hardware]:
        """Waits for at least one worker, and for the handshakes of all that have joined."""
        while not (workers := self.poll_workers()) or len(workers) < len(self._list_accepted()):
            sleep(POLL_INTERVAL_S)
        return [worker.hardware for worker in workers]

    def poll_workers(self) -> list[Worker]:
        self._synchronize_workers()
        for worker in self._list_accepted():
            error = worker.handshake.done() and worker.handshake.exception()
            if error and not isinstance(error, WorkerLostError):
                worker.is_rejected = True
                if not self._list_accepted():
                    raise UsageError(f"cannot use {worker.name}: {format_error(error, ())}")
                _logger.warning(f"Left out {worker.name}: {format_error(error, ())}")
        accepted = self._list_accepted()
        if not accepted and not self._is_waiting:
            _logger.warning(f"Waiting for a worker to join {self._address}")
        self._is_waiting = not accepted
        return [w for w in accepted if w.handshake.done() and not w.handshake.exception()]

    def close(self) -> None:
        for worker in self._workers.values():
            worker.close()
        self._cleanup.close()

    @cached_property
    def _client(self) -> Client:
        dask_logger = logging.getLogger("distributed.client")
        self._cleanup.callback(dask_logger.setLevel, dask_logger.level)
        dask_logger.setLevel(logging.CRITICAL)  # It would report a lost scheduler with tracebacks.
        try:
            client = Client(self._address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
        except (OSError, ValueError) as error:
            raise UsageError(f"cannot reach a Dask scheduler at {self._address}: {error}") from None
        self._cleanup.callback(client.close)
        client.subscribe_topic(client.id, self._handle_progress_event)
        return client

    def _handle_progress_event(self, event: tuple[float, Any]) -> None:
        address, fraction = event[1]
        if worker := self._workers.get(address):
            worker.progress = fraction

    def _list_accepted(self) -> list[RemoteWorker]:
        return [worker for worker in self._workers.values() if not worker.is_rejected]

    def _synchronize_workers(self) -> None:
        client = self._client
        try:
            if client.status != "running":  # It would try to reconnect.
                raise ConnectionError
            host_names = {address: get_address_host(address) for address in client.nthreads()}
        except (OSError, RuntimeError, AttributeError, CancelledError):
            message = f"lost the scheduler at {self._address}; finished runs are kept"
            raise UsageError(message) from None
        for address, worker in list(self._workers.items()):
            if worker.is_closed or address not in host_names:
                self._workers.pop(address).close()
        worker_counts = Counter(host_names.values())
        for address, name in host_names.items():
            host = self._hosts[name]
            host.worker_count = max(host.worker_count, worker_counts[name])
            if address not in self._workers:
                worker = RemoteWorker(client, address, host, self._device, self._threads)
                self._workers[address] = worker


def _choose_hardware(device: str, threads: int, on_progress: ProgressCallback) -> Hardware:
    return choose_hardware(device, threads)
