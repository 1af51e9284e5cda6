"""How the ranks of one run find each other, and tell each other why the run failed."""

import json
from dataclasses import dataclass
from datetime import timedelta
from time import monotonic, sleep

from torch import distributed

from harness.records import Status

DEFAULT_RANK_TIMEOUT_S = 300.0
_POLL_INTERVAL_S = 0.02
# A rank's own error is the cause. Another rank's lost connection is only its effect.
_CAUSE_KEY, _EFFECT_KEY = "failure/cause", "failure/effect"


class RankLostError(Exception):
    """Another rank did not arrive, ended, or did not answer within the timeout."""


@dataclass(frozen=True)
class Rendezvous:
    """What one rank needs to join its run.

    Attributes:
        address: The path of a FileStore, or the host and port of torchrun's TCPStore.
        prefix: Separates this run's keys from those of other runs in the store.
    """

    rank: int
    local_rank: int
    world_size: int
    timeout_s: float
    address: str | tuple[str, int]
    prefix: str = ""

    def open_store(self) -> distributed.Store:
        if isinstance(self.address, str):
            return distributed.FileStore(self.address)
        store = distributed.TCPStore(*self.address, timeout=timedelta(seconds=self.timeout_s))
        return distributed.PrefixStore(self.prefix, store)

    def wait_for_ranks(self, store: distributed.Store, start_time: float) -> None:
        """Announce this rank, and return when all have, or raise if the timeout has passed."""
        store.set(f"arrived/{self.rank}", "")
        absent = list(range(self.world_size))
        while absent := [rank for rank in absent if not store.check([f"arrived/{rank}"])]:
            if monotonic() > start_time + self.timeout_s or store.check([_CAUSE_KEY]):
                ranks = f"rank{'s' * (len(absent) > 1)} {', '.join(map(str, absent))}"
                raise RankLostError(f"{ranks} did not arrive within {self.timeout_s:g} s")
            sleep(_POLL_INTERVAL_S)


def report_failure(
    store: distributed.Store, rank: int, status: Status, message: str, is_cause: bool = True
) -> None:
    """Only a rank's first report counts, and only the first cause and effect are kept."""
    if store.check([f"reported/{rank}"]):
        return
    # These statuses do not depend on the rank.
    prefix = "" if status in ("n/a", "diverged") else f"rank {rank}: "
    store.set(f"reported/{rank}", "")
    report = json.dumps([status, prefix + message])
    store.compare_set(_CAUSE_KEY if is_cause else _EFFECT_KEY, "", report)


def read_failure(store: distributed.Store, timeout_s: float = 0) -> tuple[Status, str] | None:
    """Return the cause if it is reported within `timeout_s`, and otherwise its effect."""
    deadline = monotonic() + timeout_s
    while monotonic() < deadline and not store.check([_CAUSE_KEY]):
        sleep(_POLL_INTERVAL_S)
    for key in _CAUSE_KEY, _EFFECT_KEY:
        if store.check([key]):
            status, message = json.loads(store.get(key))
            return status, message
    return None
