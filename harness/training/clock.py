"""The clock of a run."""

from time import perf_counter
from typing import Any, Literal

import torch

Phase = Literal["prepare", "sample", "compute", "evaluate", "bookkeeping"]


class Clock:
    """Every moment since its start is charged to exactly one phase."""

    def __init__(self) -> None:
        self._seconds: dict[Phase, float] = dict.fromkeys(
            ("prepare", "sample", "compute", "evaluate", "bookkeeping"), 0.0
        )
        self._last = perf_counter()

    @property
    def seconds(self) -> dict[Phase, float]:
        return self._seconds

    def charge(self, phase: Phase) -> None:
        """Charge the time since the last call to `phase`."""
        now = perf_counter()
        self._seconds[phase] += now - self._last
        self._last = now

    def get_training_seconds(self) -> float:
        """Return what a time to target counts: preparation and training, without evaluation."""
        return self.seconds["prepare"] + self.seconds["sample"] + self.seconds["compute"]


class DeviceClock(Clock):
    """A phase ends when the device has done its work. Only reading the clock waits for that."""

    _MAX_PENDING_EVENTS = 4096

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._runtime = torch.get_device_module(device)
        self._stream = self._runtime.current_stream()
        self._last_event, self._pending_events = self._record_event(), list[tuple[Phase, Any]]()

    @property
    def seconds(self) -> dict[Phase, float]:
        self._read_events()
        return self._seconds

    def charge(self, phase: Phase) -> None:
        self._pending_events.append((phase, self._record_event()))
        if len(self._pending_events) == self._MAX_PENDING_EVENTS:
            self._read_events()

    def _record_event(self) -> Any:
        return self._stream.record_event(self._runtime.Event(enable_timing=True))

    def _read_events(self) -> None:
        if self._pending_events:
            self._pending_events[-1][1].synchronize()
        for phase, event in self._pending_events:
            self._seconds[phase] += self._last_event.elapsed_time(event) / 1000
            self._last_event = event
        self._pending_events.clear()


def start_clock(device: torch.device) -> Clock:
    return Clock() if device.type == "cpu" else DeviceClock(device)
