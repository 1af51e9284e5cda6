"""A sweep's progress on standard error: bars in a terminal, and lines in a log."""

from dataclasses import dataclass
from time import monotonic
from typing import Any, Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskID,
    TaskProgressColumn,
    TextColumn,
    TimeRemainingColumn,
)

from harness.records import Record
from harness.records.labels import format_value
from harness.sweep.job import RunSpec

LOG_INTERVAL_S = 30


@dataclass
class _RunState:
    title: str
    bar: TaskID
    start_time: float
    log_time: float
    fraction: float = 0


class ProgressDisplay:
    """Pass `update_run` to an executor as `on_progress`, and call `finish_run` with each record."""

    def __init__(self, run_count: int, enabled: bool) -> None:
        self._console = Console(stderr=True, quiet=not enabled, markup=False, highlight=False)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            console=self._console,
            transient=True,
            refresh_per_second=2,  # drawing shares the cores with the run that is being timed
            speed_estimate_period=3600,
            disable=not self._console.is_terminal,
        )
        self._total_bar = self._bars.add_task(f"{run_count} runs", total=run_count)
        self._run_count, self._started_count = run_count, 0
        self._running: dict[int, _RunState] = {}

    def __enter__(self) -> Self:
        self._bars.__enter__()
        return self

    def __exit__(self, *_: object) -> None:
        self._bars.__exit__(None, None, None)

    def print_line(self, line: str) -> None:
        self._console.print(line, soft_wrap=True)

    def update_run(self, spec: RunSpec, fraction: float) -> None:
        run = self._get_run(spec)
        run.fraction = min(fraction, 1)
        self._bars.update(run.bar, completed=run.fraction)
        self._update_total()
        if not self._console.is_terminal and monotonic() - run.log_time > LOG_INTERVAL_S:
            run.log_time = monotonic()
            self.print_line(
                f"{run.title}: {_describe_progress(run.fraction, run.log_time - run.start_time)}"
            )

    def finish_run(self, spec: RunSpec, record: Record) -> None:
        run = self._get_run(spec)
        del self._running[id(spec)]
        self._bars.remove_task(run.bar)
        self._update_total()
        requested = format_settings(spec.identity.settings | spec.identity.protocol)
        title = f"{run.title}, {requested}" if requested else run.title
        if (result := record.result) is None:
            self.print_line(f"{title}: {record.status}: {record.message}")
        elif not self._console.is_terminal:
            duration = f"{result.total_s:.1f} s{' (CPU contention)' * bool(result.cpu_contention)}"
            self.print_line(f"{title}: validation {result.valid_score:.1f} in {duration}")

    def _get_run(self, spec: RunSpec) -> _RunState:
        if id(spec) not in self._running:
            self._started_count += 1
            run, label = spec.identity, " (synthetic)" if spec.synthetic else ""
            position = f"[{self._started_count}/{self._run_count}]"
            title = f"{position} {run.dataset}{label}, {run.method}, seed {run.seed}"
            bar = self._bars.add_task(title, total=1)
            self._running[id(spec)] = _RunState(title, bar, monotonic(), monotonic())
        return self._running[id(spec)]

    def _update_total(self) -> None:
        remaining = sum(1 - run.fraction for run in self._running.values())
        self._bars.update(self._total_bar, completed=self._started_count - remaining)


def format_settings(values: dict[str, Any]) -> str:
    return ",".join(f"{name}={format_value(value)}" for name, value in values.items())


def _describe_progress(fraction: float, elapsed: float) -> str:
    if 0 < fraction < 1:
        return f"{fraction:.0%}, about {elapsed * (1 / fraction - 1):.0f} s left"
    return f"{'finishing' if fraction else 'preparing'} after {elapsed:.0f} s"
