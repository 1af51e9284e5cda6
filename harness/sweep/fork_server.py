"""The fork server imports torch and the kernels once, then makes each call in a fresh process.

Pickled calls arrive on its standard input. Progress (a float) and results leave on its standard
output. It runs no kernel and never touches a GPU: neither threads nor CUDA survive a fork.
The client side imports no torch, so that a Dask worker stays small.
"""

import ctypes
import gc
import multiprocessing
import os
import pickle
import re
import signal
import subprocess
import sys
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib import import_module
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from harness.records import Status
from harness.records.versions import get_harness_digest, get_library_versions
from harness.sweep.cpu import count_usable_cpus

_HEARTBEAT_INTERVAL_S = 0.2
_IS_LINUX = sys.platform == "linux"
_PR_SET_PDEATHSIG = 1
_THREAD_VARIABLES = [f"{library}_NUM_THREADS" for library in ("NUMBA", "OMP", "MKL", "OPENBLAS")]
_DEFAULT_ENVIRONMENT = {
    # Huge pages for torch's large tensors: page faults were a third of a full-batch step.
    "THP_MEM_ALLOC_ENABLE": "1",
    # By default an idle thread spins for milliseconds. Beside other processes it then spends its
    # time slice on waiting for a thread that has no CPU.
    "GOMP_SPINCOUNT": "1000",
    "KMP_BLOCKTIME": "0",
    "OPENBLAS_THREAD_TIMEOUT": "16",
}


class ProcessFailure(NamedTuple):
    """How a process ended that returned no result."""

    status: Status
    message: str


class WorkerLostError(Exception):
    """The fork server or the Dask worker ended during a call."""


class ForkServer:
    """The client. The server is a program of its own, so a script needs no `__main__` guard."""

    def __init__(self, threads: int, variables: Mapping[str, str] | None = None) -> None:
        self.threads = threads
        self.environment = {**_DEFAULT_ENVIRONMENT, **os.environ, **(variables or {})}
        self.environment |= dict.fromkeys(_THREAD_VARIABLES, str(threads))
        # Dask sets this for its own tasks, and it changes timings.
        self.environment.pop("MALLOC_TRIM_THRESHOLD_", None)
        self._process: subprocess.Popen[bytes] | None = None

    def __reduce__(self) -> tuple[type, tuple[int]]:
        return ForkServer, (self.threads,)  # Dask copies what a retiring worker holds.

    def call(
        self, payload: bytes, timeout: float | None, on_progress: Callable[[float], None]
    ) -> bytes | ProcessFailure:
        """From a pickled function of a progress callback to its pickled result."""
        process = self._process
        if process is None or process.poll() is not None:
            process = self.start()
        assert process.stdin and process.stdout
        try:
            pickle.dump((payload, timeout), process.stdin)
            process.stdin.flush()
            while isinstance(event := pickle.load(process.stdout), float):
                on_progress(event)
        except BaseException as error:
            self.close()
            if isinstance(error, EOFError | BrokenPipeError | pickle.UnpicklingError):
                raise WorkerLostError from None
            raise
        return event

    def close(self) -> None:
        if self._process is not None:
            self._process = None
            self._finalizer()

    def start(self) -> subprocess.Popen[bytes]:
        import_path = os.pathsep.join(map(os.path.abspath, sys.path))
        process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"import {__name__}; {__name__}.serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=self.environment | {"PYTHONPATH": import_path},
            start_new_session=True,  # Ctrl-C reaches only the caller, which then stops the server.
        )
        self._finalizer = weakref.finalize(self, _stop_server, process)
        self._process = process
        return process


# A server that awaits the next sweep, by (pid, working directory). It spares it the imports.
idle_servers: dict[tuple[int, Path], ForkServer] = {}


def start_server_early(threads: int | None) -> None:
    """Starts the next sweep's server, so that its imports overlap the caller's import of torch.

    Without `threads` it guesses torch's default. The sweep replaces a server that has another.
    """
    if "torch" in sys.modules or count_usable_cpus() == 1:
        return
    variable = os.environ.get("OMP_NUM_THREADS", "")
    default = int(variable) if variable.isdecimal() else psutil.cpu_count(logical=False) or 1
    threads = min(default, count_usable_cpus()) if threads is None else threads
    if 1 <= threads <= (os.cpu_count() or 1):
        server = idle_servers[os.getpid(), Path.cwd()] = ForkServer(threads)
        server.start()


def _stop_server(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(BrokenPipeError), process:  # Closes the pipes and waits.
        pass


def serve() -> None:
    calls, events = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # A plugin must not read the calls, nor print among the events.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    multiprocessing.set_start_method("fork" if _IS_LINUX else "spawn")

    def send(event: object) -> None:
        pickle.dump(event, events)
        events.flush()

    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        preload_modules(send)
        if _IS_LINUX:
            _continue_in_child()
            # A run that kept the pipes open would hide this process's death.
            os.register_at_fork(after_in_child=calls.close)
            os.register_at_fork(after_in_child=events.close)
        signal.signal(signal.SIGTERM, _exit_server)
        while True:
            payload, timeout = pickle.load(calls)
            send(_supervise_call(payload, timeout, send))
    _exit_server()


def preload_modules(send: Callable[[float], object]) -> None:
    """Does once what each run would otherwise spend seconds on."""
    gc.disable()  # Imports make no garbage, and looking for it slows them.
    import numba

    get_harness_digest()
    get_library_versions()
    send(0.0)
    import_module("harness.sweep.executor")
    import_module("harness.sweep.job")
    numba.njit(lambda: 0)()  # Initialises Numba's compiler.
    # The disk cache is filled in a child: the compiler's freed heap would hide the runs' peaks.
    _supervise_call(pickle.dumps(_import_kernels), None, send)
    if _IS_LINUX:
        _import_kernels()
    gc.freeze()
    gc.enable()


def _import_kernels(*_: object) -> None:
    import_module("harness.kernels.cpu")


def _continue_in_child() -> None:
    """Forks once more, and leaves this process waiting for the copy.

    Numba aborts a parallel kernel in a direct child of the process that loaded its OpenMP layer,
    since OpenMP's threads do not survive a fork. None has started here, so the runs are safe, and
    they are made grandchildren.
    """
    if pid := os.fork():
        signal.signal(signal.SIGTERM, lambda *_: os.kill(pid, signal.SIGTERM))
        os.waitpid(pid, 0)
        os._exit(0)
    _set_parent_death_signal(signal.SIGTERM)


def _exit_server(*_: object) -> None:
    for child in multiprocessing.active_children():
        _kill_process_group(child)
    os._exit(0)  # Finalising torch would keep the caller waiting.


def _supervise_call(
    payload: bytes, timeout: float | None, send: Callable[[float], object]
) -> bytes | ProcessFailure:
    reader, writer = multiprocessing.Pipe(duplex=False)
    child = multiprocessing.Process(target=_execute_call, args=(payload, writer))
    oom_kill_count = count_oom_kills()
    child.start()
    writer.close()
    deadline = time.monotonic() + (timeout or float("inf"))
    event: Any = 0.0
    try:
        while isinstance(event, float):
            send(event)  # Also while the child is silent, to notice that the caller has gone.
            was_alive = child.is_alive()
            if time.monotonic() > deadline:
                event = ProcessFailure("timeout", f"it did not finish in {timeout:g} s")
            elif reader.poll(_HEARTBEAT_INTERVAL_S):
                event = _receive_event(reader)
            elif not was_alive:  # A process that it started still holds the pipe.
                event = None
        if event is None:
            child.join()
            event = describe_exit_status(child.exitcode or 0, oom_kill_count)
    finally:
        _kill_process_group(child)
    return event


def _receive_event(reader: Connection) -> Any:
    with suppress(EOFError, OSError):
        return reader.recv()


def _kill_process_group(child: Any) -> None:
    if _IS_LINUX:
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)
    child.kill()
    child.join()


def _execute_call(payload: bytes, writer: Connection) -> None:
    from harness.plugin.source import format_error

    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    if _IS_LINUX:
        _set_parent_death_signal(signal.SIGKILL)
        os.setpgid(0, 0)  # The processes that a plugin starts end with its run.
        # When memory runs out, the system should kill this process first.
        Path("/proc/self/oom_score_adj").write_text("1000")
    last_report = time.monotonic()

    def report_progress(fraction: float) -> None:
        nonlocal last_report
        if time.monotonic() - last_report > _HEARTBEAT_INTERVAL_S:
            last_report = time.monotonic()
            writer.send(float(fraction))

    result: bytes | ProcessFailure
    try:
        result = pickle.dumps(pickle.loads(payload)(report_progress))
    except Exception as error:
        result = ProcessFailure("failed", format_error(error, ()))
    with suppress(OSError):  # The log may be on a full disk.
        sys.stdout.flush()
    writer.send(result)


def _set_parent_death_signal(signal_number: int) -> None:
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal_number)


def count_oom_kills() -> int | None:
    """How many processes the kernel has killed for lack of memory, where it reports that."""
    with suppress(OSError, IndexError):
        return int(re.findall(r"oom_kill (\d+)", Path("/proc/vmstat").read_text())[0])
    return None


def describe_exit_status(exit_code: int, oom_kills_before: int | None) -> ProcessFailure:
    if exit_code >= 0:
        return ProcessFailure("failed", f"its process exited with status {exit_code}")
    name = signal.Signals(-exit_code).name
    if name != "SIGKILL":
        return ProcessFailure("failed", f"its process died of {name}")
    # An OOM is not repeated without --retry, so a user's `kill -9` must not pass for one.
    if oom_kills_before is not None and count_oom_kills() == oom_kills_before:
        return ProcessFailure("failed", "its process was killed (SIGKILL) by a user or a watchdog")
    return ProcessFailure("OOM", "its process was killed, as the system does when memory runs out")
