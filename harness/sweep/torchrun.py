"""A sweep under torchrun, where every rank runs the same command and no disk is shared.

Rank 0 decides which runs are pending, announces each in torchrun's store, and keeps the records.
Every other rank finds the announced run among its own specs, so no code or data is sent.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, replace
from itertools import count
from time import monotonic
from typing import Any

from torch import distributed

from harness.distributed.rendezvous import RankLostError, Rendezvous, read_failure, report_failure
from harness.errors import UsageError
from harness.records import Hardware
from harness.records.versions import get_harness_digest
from harness.sweep.executor import LocalExecutor, LocalWorker, Worker
from harness.sweep.job import Outcome, RunSpec

# How long rank 0 waits for the report of the rank that caused a failure.
_CAUSE_TIMEOUT_S = 3
_END_OF_SWEEP = ""
# A script may call `run` several times. Every rank makes the same calls.
_sweep_indices = count()


def get_torchrun_world_size() -> int | None:
    """Return the number of ranks if torchrun started this process as one of several."""
    world_size = int(os.environ["WORLD_SIZE"]) if distributed.is_torchelastic_launched() else 1
    return world_size if world_size > 1 else None


class TorchrunExecutor(LocalExecutor):
    """Rank 0 uses it as any executor. The other ranks call `follow_first_rank`."""

    def __init__(self, hardware: Hardware, timeout: float | None, rank_timeout_s: float) -> None:
        super().__init__([hardware], timeout)
        environment = os.environ
        attempt = environment.get("TORCHELASTIC_RESTART_COUNT", "0")
        self._sweep = Rendezvous(
            rank=int(environment["RANK"]),
            local_rank=int(environment["LOCAL_RANK"]),
            world_size=int(environment["WORLD_SIZE"]),
            timeout_s=rank_timeout_s,
            address=(environment["MASTER_ADDR"], int(environment["MASTER_PORT"])),
            prefix=f"gnn-harness/{attempt}/{next(_sweep_indices)}",
        )
        self.rank, self._start_time, self._run_count = self._sweep.rank, monotonic(), 0
        with self._translate_errors():
            self._store = self._sweep.open_store()
        self._worker = self._workers[0]
        self._announcing_worker = _AnnouncingWorker(self._worker, self)

    def poll_workers(self) -> list[Worker]:
        return [self._announcing_worker]

    def close(self) -> None:
        if self.rank == 0:
            self._store.set(f"run/{self._run_count}", _END_OF_SWEEP)
        self._announcing_worker.close()
        super().close()

    def lead_run(self, spec: RunSpec) -> Outcome:
        """Execute `spec` on every rank, and return its outcome or the cause of its failure."""
        if spec.protocol.world_size == 1:  # A method without a network.
            return self._worker.execute(spec, self._timeout)
        spec = replace(spec, identity=replace(spec.identity, hardware=self._worker.hardware))
        try:
            # The timeout counts from the sweep's start, so an absent rank delays only one run.
            self._sweep.wait_for_ranks(self._store, self._start_time)
        except RankLostError as error:
            return spec.create_failure("failed", str(error))
        self._store.set(f"run/{self._run_count}", _compute_run_digest(spec))
        rendezvous = self._begin_run()
        outcome = self._execute_rank(spec, rendezvous)
        if outcome.record.status == "ok":
            return outcome
        failure = read_failure(rendezvous.open_store(), _CAUSE_TIMEOUT_S)
        return spec.create_failure(*failure) if failure else outcome

    def follow_first_rank(self, specs: Sequence[RunSpec]) -> None:
        """Take part in each run that rank 0 announces."""
        by_digest = {_compute_run_digest(spec): spec for spec in specs}
        with self._translate_errors():
            self._store.set(f"arrived/{self.rank}", "")
            while (digest := self._store.get(f"run/{self._run_count}").decode()) != _END_OF_SWEEP:
                rendezvous = self._begin_run()
                if digest in by_digest:
                    self._execute_rank(by_digest[digest], rendezvous)
                else:
                    message = "its command, data, plugins or gnn-harness differ from rank 0's"
                    report_failure(rendezvous.open_store(), self.rank, "failed", message)

    def _begin_run(self) -> Rendezvous:
        self._run_count += 1
        return replace(self._sweep, prefix=f"{self._sweep.prefix}/{self._run_count}")

    def _execute_rank(self, spec: RunSpec, rendezvous: Rendezvous) -> Outcome:
        outcome = self._worker.execute(replace(spec, rendezvous=rendezvous), self._timeout)
        if (record := outcome.record).status != "ok":  # A dead process has reported nothing.
            report_failure(rendezvous.open_store(), self.rank, record.status, record.message)
        return outcome

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        try:
            yield
        except distributed.DistError as error:
            raise UsageError(
                f"rank {self.rank} lost rank 0, or did not hear from it within "
                f"{self._sweep.timeout_s:g} s"
            ) from error


class _AnnouncingWorker(LocalWorker):
    def __init__(self, worker: LocalWorker, executor: TorchrunExecutor) -> None:
        super().__init__(worker.name, worker.hardware, worker.server)
        self._executor = executor

    def execute(self, spec: Any, timeout: float | None) -> Outcome:
        return self._executor.lead_run(spec)


def _compute_run_digest(spec: RunSpec) -> str:
    """Covers what all ranks must agree on. Their hardware may differ."""
    identity = asdict(spec.identity) | {"hardware": spec.identity.hardware.device}
    text = json.dumps([identity, get_harness_digest()], sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()
